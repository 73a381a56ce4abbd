"""Language models' files: the spellings that load, what is fetched, and what is refused."""

import json
import pickle
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest
import text_models
from embed_captions import embed_captions
from language_models import write_case, write_published, write_tokenizer
from model_files import torch_bytes
from safetensors.numpy import load_file, save_file
from text_models import write_json

from jaxenc.errors import RequestError, SampleError
from jaxenc.models.encoders.text import files_to_ship, load_text_encoder
from jaxenc.models.text.settings import TextSettings

ONE = np.ones(1, np.float32)


def load(path, *weights, **flags):
    settings = TextSettings(text_model=str(path), text_weights=tuple(map(str, weights)), **flags)
    return load_text_encoder(settings, precision="exact", store_dtype=None)


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def take_weights(folder, prefix=""):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return {name.removeprefix(prefix): weight for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("tower", "others"),
    [
        ("model.", ["visual.merger.mlp.0.bias", "lm_head.weight"]),
        ("language_model.", ["visual.merger.mlp.0.bias"]),
        ("model.language_model.", ["model.visual.merger.mlp.0.bias", "lm_head.weight"]),
        ("language_model.model.", ["model.vision_tower.ln_pre.weight", "language_model.lm_head.weight"]),
    ],
)
def test_each_spelling_of_a_text_tower_gives_the_same_model(tower, others, tmp_path):
    before, folder = load(write_case("qwen_image", tmp_path)).identity, tmp_path / "text_encoder"
    weights = {tower + name: weight for name, weight in take_weights(folder, "model.").items()}
    save_file(weights | dict.fromkeys(others, ONE), folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "qwen2_5_vl_text"}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": text.pop("rope_theta")}
    del text["rope_scaling"]
    write_json(folder / "config.json", {"model_type": "qwen2_5_vl", "text_config": text})
    assert load(tmp_path).identity == before


def test_only_the_layers_that_are_used_are_fetched_and_held(tmp_path):
    before, folder = load(write_case("z_image", tmp_path)), tmp_path / "text_encoder"
    weights = take_weights(folder)
    used = {name: weight for name, weight in weights.items() if ".layers.2." not in name}
    del used["model.norm.weight"]
    save_file(used, folder / "used.safetensors")
    shards = {
        name: f"{'used' if name in used else 'absent'}.safetensors" for name in [*weights, "lm_head.weight"]
    }
    write_json(folder / "model.safetensors.index.json", {"weight_map": shards})
    after = load(tmp_path)
    assert after.identity == before.identity
    assert after.weight_bytes == sum(weight.nbytes for weight in used.values())
    with pytest.raises(RequestError, match=r"lists absent\.safetensors"):
        load(tmp_path, text_layer=-1)


def test_one_file_stands_in_for_a_pipelines_weights(tmp_path):
    """ComfyUI's for FLUX.2 dev holds its tokenizer too, and only 30 layers."""
    root, file = write_case("dev", tmp_path / "dev"), tmp_path / "mistral.safetensors"
    before, weights = load(root).identity, take_weights(root / "text_encoder", "language_model.")
    weights = {
        name: w for name, w in weights.items() if not name.startswith(("model.layers.30", "model.norm"))
    }
    save_file(weights | {"tekken_model": np.ones(4, np.uint8)}, file)
    edit_json(root / "text_encoder" / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert load(root, file).identity == before
    _, shipped = files_to_ship(TextSettings(text_model=str(root), text_weights=(str(file),)))
    assert "tokenizer/chat_template.jinja" in shipped
    with pytest.raises(RequestError, match="as --text_weights, and their pipeline as --text_model"):
        load(file)
    with pytest.raises(RequestError, match="is not a file"):
        load(root, root)


@pytest.mark.parametrize("name", ["krea_layers", "ideogram"])
def test_qwen3s_file_is_not_taken_for_qwen3_vls(name, tmp_path):
    """ComfyUI's files of the two have the same names and shapes, but for the vision tower."""
    before, file = load(write_case(name, tmp_path)).identity, tmp_path / "qwen.safetensors"
    tower = take_weights(tmp_path / "text_encoder")
    flat = {name.replace("language_model.", ""): weight for name, weight in tower.items()}
    for weights in (tower, flat | {"model.visual.pos_embed.weight": ONE}):
        save_file(weights, file)
        assert load(tmp_path, file).identity == before
    save_file(flat, file)
    with pytest.raises(RequestError, match=r"qwen\.safetensors: .*Qwen3's weights"):
        load(tmp_path, file)
    file.rename(tmp_path / "text_encoder" / "model.safetensors")
    assert load(tmp_path).identity == before


@pytest.mark.parametrize(("name", "is_heeded"), [("z_image", False), ("dev", True)])
def test_only_a_processor_prefers_chat_template_json(name, is_heeded, tmp_path):
    before = load(write_case(name, tmp_path)).identity
    write_json(tmp_path / "tokenizer" / "chat_template.json", {"chat_template": "a"})
    assert (load(tmp_path).identity != before) == is_heeded


def test_a_bare_qwen2_gets_qwens_tokenizer_whatever_its_files_name(tmp_path):
    write_tokenizer(write_case("qwen2", tmp_path), "tekken")
    task = load(tmp_path).prepare.task
    np.testing.assert_array_equal(task("Caf\u00e9", []).items, task("Cafe\u0301", []).items)


@pytest.mark.parametrize(("version", "splits"), [("4.57.3", True), ("5.0.0", False)])
def test_fix_mistral_regex_is_heeded_where_transformers_heeds_it(version, splits, tmp_path):
    saved = json.loads((write_case("mistral", tmp_path) / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"_{n}": n for n in range(len(vocabulary), 100_001)} | {"aC": 100_001}
    saved["model"]["merges"].insert(0, ["a", "C"])
    write_json(tmp_path / "tokenizer.json", saved)
    edit_json(tmp_path / "tokenizer_config.json", fix_mistral_regex=True)
    edit_json(tmp_path / "config.json", transformers_version=version)
    encode = load(tmp_path).prepare.task.prompter.tokenizer.encode
    assert (encode("aCat") == encode("a") + encode("Cat")) == splits


def test_the_pad_token_stands_in_for_an_empty_caption_if_no_other_can(tmp_path):
    edit_json(write_case("llama", tmp_path) / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    task = load(tmp_path).prepare.task
    np.testing.assert_array_equal(task("", []).items, task("<|im_end|>", []).items)


def test_a_sliding_window_that_no_layer_has_is_no_fault(tmp_path):
    before = load(write_case("z_image", tmp_path)).identity
    _config(use_sliding_window=True, sliding_window=8, max_window_layers=3)(tmp_path)
    assert load(tmp_path).identity == before


def test_clip_and_t5_take_a_file_each(tmp_path):
    root = text_models.write_case("flux1", tmp_path / "flux")
    before, files = load(root).identity, [tmp_path / "clip_l.safetensors", tmp_path / "t5xxl.safetensors"]
    for folder, file in zip(("text_encoder", "text_encoder_2"), files, strict=True):
        (root / folder / "model.safetensors").rename(file)
    assert load(root, *files).identity == before
    with pytest.raises(RequestError, match="in order: CLIP, T5"):
        load(root, files[1])
    with pytest.raises(RequestError, match=r"t5xxl\.safetensors: the weights don't fit"):
        load(root, *files[::-1])


def test_wans_own_file_of_umt5(tmp_path):
    before = load(text_models.write_case("wan", tmp_path)).identity
    weights = take_weights(tmp_path / "text_encoder", "encoder.")
    layer = {"norm1": "0.layer_norm", "norm2": "1.layer_norm", "ffn.gate.0": "1.DenseReluDense.wi_0"}
    layer |= {"ffn.fc1": "1.DenseReluDense.wi_1", "ffn.fc2": "1.DenseReluDense.wo"}
    layer |= {f"attn.{name}": f"0.SelfAttention.{name}" for name in "qkvo"}
    layer["pos_embedding.embedding"] = "0.SelfAttention.relative_attention_bias"
    names = {f"blocks.{n}.{wan}": f"block.{n}.layer.{hf}" for wan, hf in layer.items() for n in range(2)}
    names |= {"token_embedding": "shared", "norm": "final_layer_norm"}
    file = tmp_path / "umt5.pth"
    file.write_bytes(torch_bytes({f"{wan}.weight": weights[f"{hf}.weight"] for wan, hf in names.items()}))
    assert load(tmp_path, file).identity == before


def _config(**changes):
    return lambda root: edit_json(root / "text_encoder" / "config.json", **changes)


def _weights(changes):
    def change(root):
        weights = take_weights(root / "text_encoder") | changes
        save_file(
            {n: w for n, w in weights.items() if w is not None}, root / "text_encoder/model.safetensors"
        )

    return change


def _tokenizer(**changes):
    return lambda root: edit_json(root / "tokenizer" / "tokenizer_config.json", **changes)


UP = "model.layers.0.mlp.up_proj"
FAULTS = {
    "rope_type yarn": _config(rope_scaling={"type": "yarn", "factor": 4.0}),
    "rope_type llama3": _config(rope_parameters={"rope_type": "llama3"}),
    "partial_rotary_factor 0.5": _config(partial_rotary_factor=0.5),
    "layer_types linear_attention": _config(layer_types=["linear_attention"] * 3),
    "is_causal False": _config(is_causal=False),
    "sliding_window of 511 tokens": _config(use_sliding_window=True, sliding_window=511, max_window_layers=0),
    "model type is qwen3_moe": _config(model_type="qwen3_moe"),
    "text model is ministral3": _config(model_type="mistral3", text_config={"model_type": "ministral3"}),
    "can't share 3 rotary keys": _config(num_key_value_heads=3),
    "wrong type": _config(rope_theta="high"),
    "unexpected weights: model.layers.2": _config(num_hidden_layers=2),
    "unexpected weights: model.visual": _weights({"model.visual.pos_embed.weight": ONE}),
    f"unexpected weights: {UP}.bias": _weights({f"{UP}.bias": ONE}),
    f"missing weights: {UP}.weight": _weights({f"{UP}.weight": None}),
    r"quantized weights \(awq\)": _config(quantization_config={"quant_method": "awq"}),
    "float8.*quantized": _weights({f"{UP}.weight": np.ones((24, 16), ml_dtypes.float8_e4m3fn)}),
    "scale_weight, and quantized": _weights({f"{UP}.scale_weight": ONE}),
    "weight_scale, and quantized": _weights({f"{UP}.weight_scale": ONE}),
    "absmax, and quantized": _weights({f"{UP}.weight.absmax": ONE}),
    "qweight, and quantized": _weights({f"{UP}.weight": None, f"{UP}.qweight": ONE}),
    "GGUF files": lambda root: (root / "text_encoder/model.safetensors").rename(root / "text_encoder/q.gguf"),
    "needs a chat template": _tokenizer(chat_template=None),
    "chat template fails.*no users": _tokenizer(chat_template="{{ raise_exception('no users') }}"),
    "chat template fails.*SecurityError": _tokenizer(chat_template="{{ messages.pop() }}"),
    "gives the date": _tokenizer(chat_template="{{ strftime_now('%Y') }}"),
    "truncation_side is left": _tokenizer(truncation_side="left"),
    "GemmaTokenizer is not supported": _tokenizer(tokenizer_class="GemmaTokenizer"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message, tmp_path):
    FAULTS[message](write_case("z_image", tmp_path))
    with pytest.raises(RequestError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("krea_layers", {"text_layer": 1}, "takes its own 3 layers"),
        ("krea_layers", {"text_length": 5}, "closing tokens"),
        ("qwen_image", {"text_length": 1025}, "at most 1024"),
        ("z_image", {"text_layer": 4}, "hidden states 0 to 3"),
    ],
)
def test_impossible_flags_are_refused(name, flags, message, tmp_path):
    with pytest.raises(RequestError, match=message):
        load(write_case(name, tmp_path), **flags)


def test_only_states_before_the_final_norm_default_to_bfloat16(tmp_path):
    write_case("llama", tmp_path)
    assert [load(tmp_path, text_layer=n).identity["text_dtype"] for n in (None, 3, 2)] == [
        "float16",
        "float16",
        "bfloat16",
    ]


def test_whatever_changes_the_output_changes_the_identity(tmp_path):
    identities = [load(write_case("klein", tmp_path), text_length=9).identity, load(tmp_path).identity]
    changes = (_config(rope_theta=9), _tokenizer(padding_side="left"), _tokenizer(pad_token="<|im_end|>"))
    for change in (*changes, _tokenizer(chat_template="{{ messages[0].content }}")):
        change(tmp_path)
        identities.append(load(tmp_path).identity)
    assert len(set(map(json.dumps, identities))) == len(identities)


def test_an_item_holds_no_system_prompt_and_little_padding(tmp_path):
    encoder = load(write_case("qwen_image", tmp_path))
    (item,), ((_, spec),), _ = encoder.prepare.task("a cat", [])
    assert (len(item), np.count_nonzero(item), spec.shape) == (32, 2 + 2 + 5, (2 + 5, 16))


def test_ideogram_skips_a_caption_that_its_pipeline_refuses(tmp_path):
    with pytest.raises(SampleError, match="over the 16 tokens"):
        load(write_case("ideogram", tmp_path), text_length=16).prepare.task("a cat " * 9, [])


def test_a_loader_needs_no_jax(tmp_path):
    task = load(write_case("z_image", tmp_path)).prepare.task
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)('a', []).items, 'jax' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(task))
    assert printed.decode().strip() == f"{task('a', []).items} False"


@pytest.mark.slow
def test_a_cpu_widens_one_layer_of_bfloat16_at_a_time(tmp_path):
    settings = TextSettings(text_model=str(write_published("Z-Image", tmp_path)))
    encoder = load_text_encoder(settings, precision="balanced", store_dtype=None, weights=False)
    function, params = encoder.step(None, "cpu")
    memory = jax.jit(function).lower(params, np.zeros((16, 32), np.int32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.1 * encoder.weight_bytes


@pytest.mark.slow
def test_bfloat16_weights_give_what_their_float32_values_give(tmp_path):
    weights, found = take_weights(write_case("qwen_image", tmp_path) / "text_encoder"), []
    for dtype in (ml_dtypes.bfloat16, np.float32):
        weights = {name: weight.astype(dtype) for name, weight in weights.items()}
        save_file(weights, tmp_path / "text_encoder" / "model.safetensors")
        found += embed_captions(load(tmp_path), ["a cat"])
    np.testing.assert_array_equal(*(record["caption_embedding"] for record in found))
