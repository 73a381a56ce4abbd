"""From a sample's field to its caption, and the task that embeds it. It runs in the loader, without JAX."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxenc.errors import SampleError
from jaxenc.format.notes import Note
from jaxenc.models.encoders.protocol import CutSample, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrepareCaption:
    field: str
    task: Callable[[str, list[Note]], Task]
    """The model's part: a caption's one item, and the specs of its results. It may add notes."""

    def __call__(self, sample: CutSample) -> list[Task]:
        text = self._as_text(sample.field(self.field))
        if text is None:
            message = f"there is no {self.field}, so the embedding is that of the empty text"
            sample.notes.append(Note("missing_captions", message))
        return [self.task(text or "", sample.notes)]

    def _as_text(self, value: Any) -> str | None:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise SampleError(f"{self.field} is not UTF-8 text, so it can't be embedded") from None
        if not isinstance(value, str | int | float):
            raise SampleError(f"{self.field} is a {type(value).__name__}, and only text can be embedded")
        # JSON can hold half of a surrogate pair, which is no character.
        return str(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
