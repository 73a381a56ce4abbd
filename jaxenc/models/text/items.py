"""From a caption to the item that a text encoder's step takes. It runs in the loader, without JAX.

An item is int32: the ids of each of the model's encoders, end to end. Each id is stored plus one, and
padding as 0, so that the zeros which fill up a batch are captions with nothing to compute.
"""

import dataclasses
import html
import re
from typing import NamedTuple

import numpy as np

from jaxenc.errors import RequestError, SampleError
from jaxenc.format.notes import Note
from jaxenc.format.specs import CHANNEL, TOKEN, Spec
from jaxenc.models.encoders.protocol import Task
from jaxenc.models.text.pipelines import Cleaning
from jaxenc.models.text.tokenizer import TextTokenizer

KEPT_PADDING = -1
"""In an item: padding that no token attends to, but whose states are stored."""
_SHORTEST_ITEM = 32
_WHITE_SPACE = re.compile(r"[^\S\x1c-\x1f]+")  # Unicode's, which lacks four of Python's.


class EncoderInput(NamedTuple):
    """What the loader knows of one of the model's encoders."""

    name: str
    tokenizer: TextTokenizer
    length: int
    vocab_size: int
    """The model's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptionTask:
    field: str
    cleaning: Cleaning
    inputs: tuple[EncoderInput, ...]
    drops_padding: bool
    """If so there is one input, and an item is only as long as its caption needs."""
    kept_padding: int
    length_ratio: int
    dtype: str
    embedding_shape: tuple[int, int]
    """At most."""
    pooled_width: int

    def __call__(self, text: str, notes: list[Note]) -> Task:
        text = clean(text, self.cleaning)
        encoded = [each.tokenizer.encode(text, each.length) for each in self.inputs]
        notes += self._truncation_notes(
            [each for each, (_, cut) in zip(self.inputs, encoded, strict=True) if cut]
        )
        rows, width = self.embedding_shape
        lengths = [each.length for each in self.inputs]
        if self.drops_padding:
            rows = min(len(encoded[0][0]) + self.kept_padding, lengths[0])
            lengths = [item_length(rows, lengths[0], self.length_ratio)]
        item, start = np.zeros(sum(lengths), np.int32), 0
        if self.kept_padding:
            item[:rows] = KEPT_PADDING
        for each, (ids, _), length in zip(self.inputs, encoded, lengths, strict=True):
            if max(ids) >= each.vocab_size:
                raise SampleError(
                    f"{self.field} has the token {max(ids)}, and the text model has only {each.vocab_size}"
                )
            item[start : start + len(ids)] = np.add(ids, 1)
            start += length
        outputs = [
            (f"{self.field}_embedding", Spec(self.dtype, (rows, width), (TOKEN, CHANNEL), "embedding"))
        ]
        if self.pooled_width:
            pooled = Spec(self.dtype, (self.pooled_width,), (CHANNEL,), "embedding")
            outputs.append((f"{self.field}_pooled", pooled))
        return Task([item], tuple(outputs))

    def _truncation_notes(self, cut: list[EncoderInput]) -> list[Note]:
        if not cut:
            return []
        limits = dict.fromkeys(f"{each.name}'s {each.length}" for each in self.inputs)
        notes = [Note("truncated_captions", f"the {self.field} was cut to {' or '.join(limits)} tokens")]
        # A long caption nearly always exceeds CLIP's limit, which says nothing of the T5 that follows it.
        if len(limits) > 1 and cut[-1] is self.inputs[-1]:
            message = f"the {self.field} was too long for {cut[-1].name}"
            notes.append(Note(f"truncated_for_{cut[-1].name.lower()}", message, is_warning=False))
        return notes


def item_length(tokens: int, longest: int, ratio: int) -> int:
    """One of a few lengths, each `ratio` times the one before. Each is compiled when it first occurs."""
    powers = (_SHORTEST_ITEM * ratio**power for power in range(longest.bit_length()))
    return next((length for length in powers if tokens <= length and 4 * length <= 3 * longest), longest)


def clean(text: str, cleaning: Cleaning) -> str:
    if cleaning == "lowercase":
        return text.lower().strip()
    if cleaning == "ftfy":
        try:
            import ftfy
        except ImportError:
            raise RequestError(
                "this pipeline cleans captions with ftfy: pip install 'jaxenc[text]'"
            ) from None
        return _WHITE_SPACE.sub(" ", html.unescape(html.unescape(ftfy.fix_text(text)))).strip()
    return text
