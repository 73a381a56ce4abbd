"""Draws one of each record's captions for a batch, with its own embeddings."""

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxenc.dataset.columns import Columns
from jaxenc.errors import SampleError
from jaxenc.sources.encoded import text_field
from jaxenc.transforms.captions import ALL, ONE, captions_in


class CaptionDraw:
    def __init__(self, manifest: dict[str, Any], loaded: Collection[str]) -> None:
        fields, text = manifest["fields"], text_field(manifest)
        self._embeddings = [name for name in loaded if "longest_list" in fields[name]]
        has_lists = text in fields and fields[text]["type"] in ("json", "mixed")
        self._replaces_first = has_lists and text == ALL and ONE in loaded
        """Whether `caption` holds the first of `captions`, and so must become the drawn one."""
        self._text = text if self._replaces_first or (has_lists and text in loaded) else None
        self.fields = [*self._embeddings, *([self._text] if self._text else [])]
        """The columns that it needs. Without any, there is nothing to draw."""

    def choose(self, columns: Columns, draws: np.ndarray) -> None:
        """Replaces each list in `columns` by one entry. `draws` has a number in 0..1 for each record."""
        for name in self._embeddings:
            columns[name] = [_drawn(value, draw) for value, draw in zip(columns[name], draws, strict=True)]
        texts = columns[self._text] if self._text else []
        for row, value in enumerate(texts):
            with contextlib.suppress(SampleError):  # It is other JSON than captions, and stays as it is.
                captions = captions_in(value, "")
                texts[row] = _drawn(captions, draws[row]) if captions else ""
                if self._replaces_first and captions and columns[ONE][row] == captions[0]:
                    columns[ONE][row] = texts[row]


def _drawn(value: Any, draw: float) -> Any:
    return value[int(draw * len(value))] if isinstance(value, list) else value
