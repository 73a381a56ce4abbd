"""A language model's tokenizer, with the ids that transformers 5 gives. Nothing here imports JAX."""

import dataclasses
import functools

from jaxenc.errors import RequestError
from jaxenc.models.loading.files import Folder
from jaxenc.models.text.tokenizer import (
    Json,
    Rules,
    TokenizerKind,
    added_token,
    compiled,
    errors_of_tokenizer,
    read_bpe,
    read_definition,
    saved_rules,
)

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MISTRAL_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GENERIC = ("", "PreTrainedTokenizer", "TokenizersBackend")
_END = "<|endoftext|>"
_SPECIAL_TOKENS = {
    "Qwen2Tokenizer": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
    "GPT2Tokenizer": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderTokenizer:
    definition: str = dataclasses.field(repr=False)
    """In the format of `tokenizer.json`."""
    start_ids: tuple[int, ...]
    end_ids: tuple[int, ...]
    """What transformers' `add_special_tokens` puts around a text. Most of these models have neither."""
    pad_id: int | None
    pads_left: bool
    special_tokens: dict[str, str]
    """By the names that a chat template knows, such as `bos_token`."""
    added_ids: frozenset[int] = dataclasses.field(repr=False)
    """These tokens are matched first, so none merges with the text beside it."""

    def encode(self, text: str) -> list[int]:
        return compiled(self.definition).encode(text, add_special_tokens=False).ids


def kind_for(family: str) -> TokenizerKind:
    return TokenizerKind({}, functools.partial(_rules, family))


def load_decoder_tokenizer(folder: Folder, kind: TokenizerKind, named_class: str | None) -> DecoderTokenizer:
    """`named_class` is the one that a pipeline loads it with, if the pipeline says."""
    config = folder.read_json("tokenizer_config.json", optional=True)
    saved = folder.read_json("tokenizer.json", optional=True)
    for name in ("split_special_tokens", "sanitize_control_tokens"):
        if config.get(name):
            raise RequestError(f"{folder.label}: {name} is not supported.")
    model = folder.read_json("config.json", optional=True)
    if not named_class and model.get("model_type") == "qwen2":
        named_class = "Qwen2Tokenizer"  # `AutoTokenizer` distrusts the class that these models state.
    with errors_of_tokenizer(folder):
        if _side("truncation", config, saved, "right") != "right":
            raise RequestError(f"{folder.label}: its truncation_side is left, and only right is supported.")
        if config.get("fix_mistral_regex") and _has_old_mistral_words(model, saved):
            saved["pre_tokenizer"]["pretokenizers"][0] = _split(_MISTRAL_WORDS)
        name = (named_class or config.get("tokenizer_class") or "").removesuffix("Fast")
        config = _SPECIAL_TOKENS.get(name, {}) | config | {"tokenizer_class": name}
        if "added_tokens_decoder" in config and name not in ("Qwen2Tokenizer", "GPT2Tokenizer"):
            listed = {str(token["id"]): token for token in saved.get("added_tokens", ())}
            config["added_tokens_decoder"] = listed | config["added_tokens_decoder"]
        definition = read_definition(folder, kind, config, saved)
        roles = ("bos_token", "eos_token", "unk_token", "pad_token")
        special = {r: added_token(definition.config[r])["content"] for r in roles if definition.config.get(r)}
        ids = {role: definition.added[text] for role, text in special.items()}
        start, end = ([ids[role]] if config.get(f"add_{role}") and role in ids else [] for role in roles[:2])
        if saved:
            start, end = _around(folder, saved.get("post_processor"))
        tokenizer = DecoderTokenizer(
            definition=definition.text,
            start_ids=tuple(start),
            end_ids=tuple(end),
            pad_id=ids.get("pad_token", (saved.get("padding") or {}).get("pad_id")),
            pads_left=_side("padding", config, saved, "left" if name == "LlamaTokenizer" else "right")
            == "left",
            special_tokens=special,
            added_ids=frozenset(definition.added.values()),
        )
        tokenizer.encode("")
    return tokenizer


def _has_old_mistral_words(model: Json, saved: Json) -> bool:
    """As transformers decides. It needs the model's config.json, which no pipeline keeps by its tokenizer."""
    is_old = (model.get("transformers_version") or "") < "5"
    return (
        is_old
        and model.get("model_type") in ("mistral", "mistral3")
        and len(saved["model"]["vocab"]) > 100_000
    )


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _side(what: str, config: Json, saved: Json, default: str) -> str:
    return (config.get(f"{what}_side") or (saved.get(what) or {}).get("direction", default)).lower()


def _around(folder: Folder, processor: Json | None) -> tuple[list[int], list[int]]:
    """The ids that a post-processor puts before a text, and after it."""
    steps = processor.get("processors", [processor]) if processor else []
    steps = [step for step in steps if step["type"] != "ByteLevel"]
    if not steps:
        return [], []
    if [step["type"] for step in steps] != ["TemplateProcessing"]:
        raise RequestError(f"{folder.label}: its post-processor, {steps[-1]['type']}, is not supported.")
    sides: list[list[int]] = [[]]
    for piece in steps[0]["single"]:
        if "Sequence" in piece:
            sides.append([])
        else:
            sides[-1] += steps[0]["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    start, end = sides
    return start, end


def _rules(family: str, folder: Folder, saved: Json, config: Json) -> Rules:
    """transformers' classes have rules of their own, and take only the vocabulary from the files."""
    name = config["tokenizer_class"] or ("Qwen2Tokenizer" if family.startswith("qwen") else "")
    if name not in (*_GENERIC, *_SPECIAL_TOKENS):
        raise RequestError(
            f"{folder.label}: {name} is not supported, only {', '.join(_SPECIAL_TOKENS)} and a generic "
            "tokenizer.json."
        )
    if name in (*_GENERIC, "LlamaTokenizer") and not saved:
        raise RequestError(f"{folder.label}: there is no tokenizer.json.")
    is_sentencepiece = family == "llama" and "ByteLevel" not in str(saved.get("pre_tokenizer"))
    if name in _GENERIC or (name == "LlamaTokenizer" and not is_sentencepiece):
        return Rules(saved_rules(saved), read_bpe(folder, saved)["vocab"].copy(), [])
    model, normalizer = read_bpe(folder, saved), None
    spaced = bool(config.get("add_prefix_space", name == "LlamaTokenizer"))
    splitter: Json = {
        "type": "ByteLevel",
        "add_prefix_space": spaced,
        "trim_offsets": True,
        "use_regex": True,
    }
    if name == "Qwen2Tokenizer":
        words = _split(_QWEN_WORDS)
        splitter = {"type": "Sequence", "pretokenizers": [words, splitter | {"use_regex": False}]}
        normalizer = {"type": "NFC"}
    elif name == "LlamaTokenizer":
        scheme = "never" if not spaced else "always" if config.get("legacy") else "first"
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        model |= {"fuse_unk": True, "byte_fallback": True}
    return Rules(
        {"normalizer": normalizer, "pre_tokenizer": splitter, "model": model}, dict(model["vocab"]), []
    )
