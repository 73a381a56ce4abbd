"""Text to token ids, equal to those of transformers' tokenizers. Nothing here imports JAX.

As in transformers, the files give the vocabulary and the special tokens, and the encoder gives the rules.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxenc.errors import RequestError, describe
from jaxenc.models.loading.files import Folder
from jaxenc.transforms import byt5

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Json = dict[str, Any]


class Rules(NamedTuple):
    steps: Json
    """The parts of a `tokenizer.json` that normalise and split."""
    ids: dict[str, int]
    """Of the vocabulary."""
    implied: list[str]
    """Special tokens that no file lists."""


class TokenizerKind(NamedTuple):
    special_tokens: dict[str, str]
    """The defaults, by role. With a `bos`, every text starts with that token."""
    read_rules: Callable[[Folder, Json, Json], Rules]
    """Takes the tokenizer's folder, its `tokenizer.json` (empty if there is none), and its config."""
    uses_saved_rules: bool = False
    """Whether a `tokenizer.json` says how to normalise and split, as it does for a generic class."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTokenizer:
    definition: str | None = dataclasses.field(repr=False)
    """In the format of `tokenizer.json`. None for ByT5, whose tokens are bytes."""
    start_ids: tuple[int, ...]
    end_id: int
    pad_id: int
    size: int
    """Of the vocabulary, without added tokens."""
    max_length: int | None = None
    expansions: tuple[tuple[int, str, str], ...] = ()
    """For each textual inversion of several vectors: its token's id and text, and the text of them all."""

    def encode(self, text: str, length: int) -> tuple[list[int], bool]:
        """At most `length` ids with the start and end tokens, and whether the text was cut to fit."""
        if self.definition is None:
            return byt5.cut_ids(text, length)
        tokenizer = compiled(self.definition)
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        if found := [(token, whole) for number, token, whole in self.expansions if number in ids]:
            for token, whole in found:
                text = text.replace(token, whole)
            ids = tokenizer.encode(text, add_special_tokens=False).ids
        room = length - len(self.start_ids) - 1
        return [*self.start_ids, *ids[:room], self.end_id], len(ids) > room


@functools.lru_cache(maxsize=8)
def compiled(definition: str) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise RequestError("--text_model needs the tokenizers package: pip install 'jaxenc[text]'") from None
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # Since tokenizers 1.0.


def load_text_tokenizer(
    folder: Folder, kind: TokenizerKind, *, stated_class: str | None = None, textual_inversion: bool = False
) -> TextTokenizer:
    """`stated_class` is the model's own `tokenizer_class`, for a tokenizer's config that names none."""
    config = folder.read_json("tokenizer_config.json", optional=True)
    named_class = config.get("tokenizer_class") or stated_class
    if named_class in ("PreTrainedTokenizerFast", "TokenizersBackend"):
        kind = kind._replace(uses_saved_rules=True)
    if config.get("split_special_tokens"):
        raise RequestError(f"{folder.label}: split_special_tokens is not supported.")
    for name in ("padding_side", "truncation_side"):
        if config.get(name, "right") != "right":
            raise RequestError(f"{folder.label}: its {name} is {config[name]}, and only right is supported.")
    if named_class == "ByT5Tokenizer":
        return TextTokenizer(
            definition=None, start_ids=(), end_id=byt5.END, pad_id=byt5.PAD, size=byt5.FIRST_EXTRA
        )
    with errors_of_tokenizer(folder):
        saved = folder.read_json("tokenizer.json", optional=True)
        definition = read_definition(folder, kind, config, saved)

        def id_of(role: str) -> int:
            return definition.added[added_token(definition.config[f"{role}_token"])["content"]]

        tokenizer = TextTokenizer(
            definition=definition.text,
            start_ids=(id_of("bos"),) if "bos" in kind.special_tokens else (),
            end_id=id_of("eos"),
            pad_id=id_of("pad"),
            size=definition.size,
            max_length=definition.config.get("model_max_length"),
            expansions=_expansions(definition.added) if textual_inversion else (),
        )
        tokenizer.encode("", 2)
    return tokenizer


@contextlib.contextmanager
def errors_of_tokenizer(folder: Folder) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        raise RequestError(f"{folder.label}: the tokenizer can't be read ({describe(error)}).") from error


class Definition(NamedTuple):
    text: str
    """In the format of `tokenizer.json`."""
    added: dict[str, int]
    """The ids of the added tokens, which include the special ones."""
    size: int
    config: Json
    """With what the other files and the defaults add to it."""


def read_definition(folder: Folder, kind: TokenizerKind, config: Json, saved: Json) -> Definition:
    """`saved` is the folder's `tokenizer.json`, or empty."""
    if "added_tokens_decoder" in config:
        added = {int(number): token for number, token in config["added_tokens_decoder"].items()}
    else:  # The older layout.
        config = config | folder.read_json("special_tokens_map.json", optional=True)
        listed = folder.read_json("added_tokens.json", optional=True)
        special = {added_token(token)["content"] for token in _special_tokens(config)}
        added = {
            number: {"content": text, "special": text in special, "normalized": text not in special}
            for text, number in listed.items()
        }
        added |= {token["id"]: token for token in saved.get("added_tokens", ())}
    config = {f"{role}_token": text for role, text in kind.special_tokens.items()} | {
        name: value for name, value in config.items() if value is not None
    }
    rules, ids, implied = kind.read_rules(folder, saved, config)
    if saved and kind.uses_saved_rules:
        rules, implied = saved_rules(saved), []
    size = max(ids.values()) + 1
    tokens: dict[str, Json] = {}
    for token in map(added_token, [*(added[n] for n in sorted(added)), *_special_tokens(config), *implied]):
        tokens.setdefault(token["content"], token)
    new = [text for text in tokens if text not in ids]
    ids |= {text: size + index for index, text in enumerate(new)}
    listing = sorted(({"id": ids[text], **token} for text, token in tokens.items()), key=lambda t: t["id"])
    unused = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
    definition = json.dumps({"version": "1.0", **unused, "added_tokens": listing, **rules})
    return Definition(definition, {text: ids[text] for text in tokens}, size - len(implied), config)


def _special_tokens(config: Json) -> list[str | Json]:
    named = [config.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or ()
    tokens = filter(None, (*named, *(extra.values() if isinstance(extra, dict) else extra)))
    return [token if isinstance(token, str) else token | {"special": True} for token in tokens]


def added_token(token: str | Json) -> Json:
    """An entry of `added_tokens`, without its id. Such a token is matched before the text is split."""
    stated: Json = {"content": token, "special": True} if isinstance(token, str) else token
    stated = {"normalized": not stated.get("special"), **stated}
    return {"content": stated["content"], **{flag: bool(stated.get(flag)) for flag in _FLAGS}}


def _expansions(added: dict[str, int]) -> tuple[tuple[int, str, str], ...]:
    found = []
    for text, number in added.items():
        vectors = [text]
        while f"{text}_{len(vectors)}" in added:
            vectors.append(f"{text}_{len(vectors)}")
        if len(vectors) > 1:
            found.append((number, text, " ".join(vectors)))
    return tuple(found)


def saved_model(folder: Folder, saved: Json, kind: str) -> Json:
    if (found := saved["model"].get("type", kind)) != kind:
        raise RequestError(f"{folder.label}: the tokenizer is {found}, and this encoder's should be {kind}.")
    return saved["model"]


def saved_rules(saved: Json) -> Json:
    steps = ("normalizer", "piece_normalizer", "pre_tokenizer", "model")
    return {step: saved[step] for step in steps if step in saved}


def read_bpe(folder: Folder, saved: Json) -> Json:
    """The vocabulary and the merges, as the `model` of a `tokenizer.json`."""
    if saved:
        vocabulary, merges = saved_model(folder, saved, "BPE")["vocab"], saved["model"]["merges"]
    elif "vocab.json" in folder.entries():
        vocabulary = folder.read_json("vocab.json")
        lines = folder.fetch("merges.txt").read_text(encoding="utf-8").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
    else:
        raise RequestError(f"{folder.label}: no tokenizer.json, nor vocab.json with merges.txt.")
    return {
        "type": "BPE",
        "vocab": dict(sorted(vocabulary.items(), key=lambda item: item[1])),
        "merges": [merge.split(" ") if isinstance(merge, str) else merge for merge in merges],
    }
