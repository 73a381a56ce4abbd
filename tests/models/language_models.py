"""Small language models and their pipelines, in the published file layouts, with seeded weights.

`scripts/make_language_answers.py` gives the same folders to diffusers and transformers.
"""

from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file
from seeded_weights import seeded_weights
from text_models import sketch, write_json, write_t5, write_t5_tokenizer

ANSWERS = Path(__file__).parent / "data" / "language_answers.npz"
CAPTIONS = [
    "a cat on the sofa",
    "",
    "\n the  2 Cafe\u0301s<|im_end|>[IMG] 猫",  # The line break merges with the one that ends a template.
    "{{ 7 * 7 }} {} {% x",
    "the long road, " * 300,
]
_WORDS = """the image by detailing color shape size texture quantity text spatial relationships of objects and
background a cat on sofa long road"""
_VOCABULARY = 480

_CHATML = """{% for message in messages %}
    {% set parts = [{"text": message.content}] if message.content is string else message.content %}
<|im_start|>{{ message.role }}
{{ parts | map(attribute="text") | join }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
    {% if enable_thinking is false %}{{ "<think>\\n\\n</think>\\n\\n" }}{% endif %}
{% endif %}"""
_MISTRAL = """{% set today = strftime_now("%Y-%m-%d") %}{{ bos_token }}{% for message in messages %}
{% if message.role == "system" %}[SYSTEM]{{ message.content[0].text }}[/SYSTEM]
{%- else %}[INST]{{ message.content[0].text }}[/INST]{% endif %}
{% endfor %}{% if add_generation_prompt %}{{ today }}{% endif %}"""


def summary(embedding):
    """For each token, two numbers to which every channel adds, and the length of its states."""
    rows = np.asarray(embedding, np.float32).reshape(len(embedding), np.prod(embedding.shape[1:]))
    return np.column_stack([sketch(rows), np.linalg.norm(rows, axis=1)])


def _bpe(letters, space):
    words = [
        *(space + word for word in _WORDS.split()),
        "system",
        "Describe",
        "user",
        "assistant",
        "ĊĊ",
        "ĠĠ",
    ]
    merges = list(dict.fromkeys((word[:n], word[n]) for word in words for n in range(1, len(word))))
    tokens = dict.fromkeys([*letters, *map("".join, merges)])
    return {token: number for number, token in enumerate(tokens)}, merges


def write_tokenizer(folder, kind, **settings):
    """As with the published vocabulary, Qwen-Image's system prompt takes 34 tokens and its closing 5."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    if kind == "sentencepiece":
        letters = [*ascii_lowercase, *"DĊĠ▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary, merges = _bpe(letters, "▁" if kind == "sentencepiece" else "Ġ")
    is_qwen = kind == "qwen"
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    if kind in ("tekken", "sentencepiece"):
        special = ["<unk>", "<s>", "</s>", "<pad>", "[SYSTEM]", "[/SYSTEM]", "[INST]", "[/INST]", "[IMG]"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    added = [{"id": len(vocabulary) + n, "content": text, **flags} for n, text in enumerate(special)]
    listed = {token["id"]: {"content": token["content"], **flags} for token in added}
    if is_qwen:  # As transformers 4 published it, without a tokenizer.json.
        config = {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": listed,
            "chat_template": _CHATML,
        }
        write_json(folder / "tokenizer_config.json", config | {"unk_token": None} | settings)
        write_json(folder / "vocab.json", vocabulary)
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, merges)]), "utf-8")
        return
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    digits = {"type": "Digits", "individual_digits": True}
    saved = {"version": "1.0", "added_tokens": added, "post_processor": None, "normalizer": None}
    saved["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, as_bytes]}
    vocabulary |= {token["content"]: token["id"] for token in added}
    saved["model"] = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    config = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<|im_end|>"}
    if kind != "gpt2":
        config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "pad_token": "<pad>"}
        texts = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
        saved["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, texts[0]],
            "pair": texts,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [vocabulary["<s>"]], "tokens": ["<s>"]}},
        }
    if kind == "sentencepiece":
        saved["pre_tokenizer"] = None
    write_json(folder / "tokenizer.json", saved)
    write_json(folder / "tokenizer_config.json", config | settings)
    (folder / "chat_template.jinja").write_text(_MISTRAL)


def write_decoder(folder, model_type, layers=3, prefix="model.", nested=True, **settings):
    head = settings.setdefault("head_dim", 8) if model_type != "qwen2_5_vl" else 4
    config = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"num_hidden_layers": layers, "vocab_size": _VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    config |= settings
    matrices = {"q_proj": (4 * head, 16), "k_proj": (2 * head, 16), "v_proj": (2 * head, 16)}
    biased = list(matrices) if model_type.startswith("qwen2") else []
    matrices["o_proj"] = (16, 4 * head)
    layer = {f"self_attn.{name}.weight": shape for name, shape in matrices.items()}
    for name in matrices if settings.get("attention_bias") else biased:
        layer[f"self_attn.{name}.bias"] = matrices[name][:1]
    for name, shape in {"gate": (24, 16), "up": (24, 16), "down": (16, 24)}.items():
        layer[f"mlp.{name}_proj.weight"] = shape
        if settings.get("mlp_bias"):
            layer[f"mlp.{name}_proj.bias"] = shape[:1]
    layer |= {f"{name}_layernorm.weight": (16,) for name in ("input", "post_attention")}
    if model_type.startswith("qwen3"):
        layer |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    shapes = {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens.weight": (_VOCABULARY, 16), "norm.weight": (16,)}
    if model_type in ("qwen2_5_vl", "qwen3_vl", "mistral3"):
        vision = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8}
        vision |= {"num_heads": 1, "num_attention_heads": 1, "out_hidden_size": 16, "patch_size": 2}
        config = ({"text_config": config} if nested else config) | {"vision_config": vision}
    write_json(folder / "config.json", {"model_type": model_type, **config})
    weights = {prefix + name: weight for name, weight in seeded_weights(shapes, {}).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


class Case(NamedTuple):
    pipeline: str | None
    model: dict
    tokenizer: dict
    flags: dict[str, int] = {}  # noqa: RUF012
    index: dict = {}  # noqa: RUF012


# `rope_theta` and `rope_scaling` are transformers 4's spelling, and `rope_parameters` is 5's.
_QWEN3 = {"model_type": "qwen3", "rope_theta": 1000, "rope_scaling": None}
_QWEN25_VL = {"model_type": "qwen2_5_vl", "nested": False, "rope_theta": 5000.0}
_QWEN25_VL["rope_scaling"] = {"type": "mrope", "mrope_section": [1, 1, 0]}
_QWEN3_VL = {"model_type": "qwen3_vl", "prefix": "model.language_model.", "layers": 36}
_QWEN3_VL["rope_parameters"] = {"rope_type": "default", "rope_theta": 200.0, "mrope_section": [2, 1, 1]}
_MISTRAL3 = {
    "model_type": "mistral3",
    "prefix": "language_model.model.",
    "layers": 31,
    "sliding_window": None,
}
_LLAMA = {"model_type": "llama"}
_QWEN, _LEFT = {"kind": "qwen"}, {"padding_side": "left"}

CASES = {
    "z_image": Case("ZImagePipeline", _QWEN3, _QWEN),
    "klein": Case("Flux2KleinPipeline", _QWEN3 | {"layers": 28}, _QWEN),
    "dev": Case("Flux2Pipeline", _MISTRAL3, {"kind": "tekken"} | _LEFT),
    "qwen_image": Case("QwenImagePipeline", _QWEN25_VL, _QWEN),
    "krea": Case("Krea2Pipeline", _QWEN3_VL, _QWEN),
    "ideogram": Case("Ideogram4Pipeline", _QWEN3_VL, _QWEN),
    "chroma": Case("ChromaPipeline", {}, {}),
    "llama": Case(None, _LLAMA | {"attention_bias": True, "mlp_bias": True}, {"kind": "gpt2"}),
    "z_image_left": Case(
        "ZImageImg2ImgPipeline", _QWEN3 | {"prefix": ""}, _QWEN | _LEFT, {"text_length": 16}
    ),
    "klein_left": Case("Flux2KleinPipeline", _QWEN3 | {"layers": 27}, _QWEN | _LEFT, {"text_length": 40}),
    "dev_right": Case(
        "Flux2Pipeline", _MISTRAL3, {"kind": "tekken", "padding_side": "right"}, {"text_length": 200}
    ),
    "dev_short": Case("Flux2Pipeline", _MISTRAL3, {"kind": "tekken"} | _LEFT, {"text_length": 20}),
    "qwen_image_short": Case("QwenImagePipeline", _QWEN25_VL | {"nested": True}, _QWEN, {"text_length": 12}),
    "krea_layers": Case(
        "Krea2Pipeline",
        _QWEN3_VL | {"layers": 3},
        _QWEN,
        {"text_length": 12},
        {"text_encoder_select_layers": [3, 0, 2]},
    ),
    "llama_sentencepiece": Case(
        None, _LLAMA, {"kind": "sentencepiece"}, {"text_layer": 2, "text_length": 32}
    ),
    "mistral": Case(
        None, {"model_type": "mistral"}, {"kind": "tekken"}, {"text_layer": 0, "text_length": 32}
    ),
    "qwen2": Case(None, {"model_type": "qwen2"}, _QWEN, {"text_length": 32}),
}


def write_case(name, root):
    case, root = CASES[name], Path(root)
    encoder, tokenizer = (root / "text_encoder", root / "tokenizer") if case.pipeline else (root, root)
    if case.model:
        write_decoder(encoder, **case.model)
        write_tokenizer(tokenizer, **case.tokenizer)
    else:
        write_t5(encoder)
        write_t5_tokenizer(tokenizer)
    if case.pipeline:
        write_json(root / "model_index.json", {"_class_name": case.pipeline, **case.index})
    return root


_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
PUBLISHED = {
    "Z-Image": ("z_image", (2560, 9728, 36, 32, 8, 151936)),
    "FLUX.2 klein 4B": ("klein", (2560, 9728, 36, 32, 8, 151936)),
    "FLUX.2 klein 9B": ("klein", (4096, 12288, 36, 32, 8, 151936)),
    "Qwen-Image": ("qwen_image", (3584, 18944, 28, 28, 4, 152064)),
    "Krea 2": ("krea", (2560, 9728, 36, 32, 8, 151936)),
    "Ideogram 4": ("ideogram", (4096, 12288, 36, 32, 8, 151936)),
    "FLUX.2 dev": ("dev", (5120, 32768, 40, 32, 8, 131072)),
}


def write_published(name, root):
    """A pipeline whose config has the published sizes. Its weights don't."""
    case, sizes = PUBLISHED[name]
    config = dict(zip(_SIZES, sizes, strict=True), head_dim=128, sliding_window=None)
    config["model_type"] = CASES[case].model["model_type"].replace("mistral3", "mistral")
    write_json(write_case(case, root) / "text_encoder" / "config.json", config)
    return root
