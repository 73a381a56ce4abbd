"""The rows of a dataset in which a record may have several captions, each with its embeddings.

Every row then has a list of captions, and each embedding is one array whose first axis is the captions.
Where tokens vary, they are padded with zeros to the row's longest caption, and `NAME_lengths` counts them.
"""

from typing import Any

import numpy as np

from jaxenc.sources.encoded import text_field

CAPTION = "caption"
"""The name of that axis."""


class CaptionLists:
    """With no lists of embeddings in the dataset, it changes nothing."""

    def __init__(self, manifest: dict[str, Any]) -> None:
        self.fields: dict[str, dict[str, Any]] = dict(manifest["fields"])
        """As the rows have them. An embedding's `lengths` names the field that counts its tokens."""
        self._embeddings = [name for name, field in self.fields.items() if "longest_list" in field]
        for name in self._embeddings:
            self._add_axis(name, **self.fields[name])
        self._text = text_field(manifest) if self._embeddings else None
        if self._text and self._text in self.fields:
            self.fields[self._text] = {"type": "json", "count": manifest["written"]}

    def _add_axis(self, name: str, longest_list: int, **field: Any) -> None:
        first = {"shape": None, "largest": longest_list, "axes": CAPTION}
        self.fields[name] = {key: [first[key], *it] if key in first else it for key, it in field.items()}
        if None in field["shape"]:
            lengths = f"{name}_lengths"
            while lengths in self.fields:
                lengths += "_"
            sizes = {"shape": [None], "largest": [longest_list], "axes": [CAPTION], "count": field["count"]}
            self.fields[name]["lengths"] = lengths
            self.fields[lengths] = {"type": "tensor", "dtype": "int32", **sizes}

    def row(self, record: dict[str, Any]) -> dict[str, Any]:
        row = dict(record)
        if self._text and self._text in row:
            row[self._text] = _listed(row[self._text]) or [""]
        for name in self._embeddings:
            arrays = _listed(record[name])
            counts = np.array([len(array) for array in arrays], np.int32)
            if arrays:
                row[name] = np.zeros((len(arrays), counts.max(), *arrays[0].shape[1:]), arrays[0].dtype)
            for index, array in enumerate(arrays):
                row[name][index, : len(array)] = array
            if lengths := self.fields[name].get("lengths"):
                row[lengths] = counts if arrays else None
        return row


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
