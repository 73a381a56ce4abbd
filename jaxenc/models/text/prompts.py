"""From a caption to a language model's prompt, and to the item of its step. Nothing here imports JAX."""

import dataclasses
import datetime

import numpy as np

from jaxenc.errors import RequestError, SampleError, describe
from jaxenc.format.notes import Note
from jaxenc.format.specs import CHANNEL, LAYER, TOKEN, Spec
from jaxenc.models.encoders.protocol import Task
from jaxenc.models.text import chat
from jaxenc.models.text.decoder_tokenizer import DecoderTokenizer
from jaxenc.models.text.items import KEPT_PADDING, item_length
from jaxenc.models.text.pipelines import Prompt

_SOME_DAY = datetime.date(2000, 1, 1)


@dataclasses.dataclass(frozen=True)
class Prompter:
    """Gives the ids that a pipeline gives its language model, without padding."""

    prompt: Prompt
    tokenizer: DecoderTokenizer
    template: str | None
    length: int
    """The pipeline's `max_sequence_length`."""

    def text(self, caption: str, today: datetime.date = _SOME_DAY) -> str:
        prompt = self.prompt
        caption = caption.replace(prompt.removed, "")
        if prompt.chat is None or self.template is None:
            return prompt.before + caption + prompt.after
        try:
            return chat.render(self.template, prompt.chat, caption, self.tokenizer.special_tokens, today)
        except RequestError:
            raise
        except Exception as error:  # A template can raise anything.
            raise SampleError(f"the chat template fails ({describe(error)})") from error

    def ids(self, caption: str) -> tuple[list[int], bool]:
        """Also whether the prompt was cut to fit."""
        text = self.text(caption)
        start, end = self._around(text)
        ids, room = self.tokenizer.encode(text), max(0, self._limit - len(start) - len(end))
        if not (ids or start or end):  # A model can't run on nothing, and an embedding needs a row.
            special = self.tokenizer.special_tokens
            stand_in = special.get("bos_token") or special.get("eos_token") or special.get("pad_token", "")
            ids = self.tokenizer.encode(stand_in)
        return [*start, *ids[:room], *end, *self._closing_ids()], len(ids) > room

    def most_ids(self) -> int:
        return self._limit + len(self._closing_ids())

    def shared_ids(self) -> list[int]:
        """The system prompt, as far as its last added token. What follows that may merge with a caption."""
        if not (self.prompt.before or (self.prompt.chat and self.prompt.chat.system)):
            return []
        one, other = (self.ids(caption)[0][: self._limit - 1] for caption in "ab")
        added = self.tokenizer.added_ids
        ends = (n for n in range(1, len(one) + 1) if one[n - 1] in added and one[:n] == other[:n])
        return one[: max(ends, default=0)]

    def depends_on_the_date(self) -> bool:
        return self.text("a") != self.text("a", datetime.date(2011, 11, 11))

    @property
    def _limit(self) -> int:
        return self.length + self.prompt.dropped - self.prompt.closing_tokens

    def _closing_ids(self) -> list[int]:
        if not (closing := self.prompt.closing):
            return []
        start, end = self._around(closing)
        return [*start, *self.tokenizer.encode(closing), *end]

    def _around(self, text: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        rule, first = self.prompt.special_tokens, self.tokenizer.special_tokens.get("bos_token")
        if rule == "never" or (rule == "unless present" and first and text.startswith(first)):
            return (), ()
        return self.tokenizer.start_ids, self.tokenizer.end_ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptTask:
    """An item is as in `items`, and leaves out the ids that every prompt starts with."""

    field: str
    prompter: Prompter
    shared_ids: list[int]
    most_ids: int
    vocab_size: int
    stores_padding: bool
    length_ratio: int
    dtype: str
    row_shape: tuple[int, ...]
    """Of one token's states."""

    def __call__(self, caption: str, notes: list[Note]) -> Task:
        prompt, length, shared = self.prompter.prompt, self.prompter.length, len(self.shared_ids)
        ids, is_cut = self.prompter.ids(caption)
        if is_cut and not prompt.may_be_cut:
            raise SampleError(f"the {self.field} is over the {length} tokens that this pipeline takes")
        if is_cut:
            notes.append(Note("truncated_captions", f"the {self.field} was cut to {length} tokens"))
        if (highest := max(ids, default=0)) >= self.vocab_size:
            raise SampleError(
                f"{self.field} has the token {highest}, and the text model has only {self.vocab_size}"
            )
        if len(ids) <= prompt.dropped:
            raise SampleError("the prompt has no tokens to store")
        if ids[:shared] != self.shared_ids:
            raise SampleError(f"the prompt of this {self.field} doesn't start with the whole system prompt")
        if self.stores_padding and not self.prompter.tokenizer.pads_left:
            item = np.full(self.most_ids - shared, KEPT_PADDING, np.int32)
        else:
            item = np.zeros(
                item_length(len(ids) - shared, self.most_ids - shared, self.length_ratio), np.int32
            )
        item[: len(ids) - shared] = np.add(ids[shared:], 1)
        rows = (self.most_ids if self.stores_padding else len(ids)) - prompt.dropped
        axes = (TOKEN, LAYER, CHANNEL) if len(self.row_shape) > 1 else (TOKEN, CHANNEL)
        spec = Spec(self.dtype, (rows, *self.row_shape), axes, "embedding")
        return Task([item], ((f"{self.field}_embedding", spec),))
