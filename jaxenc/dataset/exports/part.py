"""What an export format is given: some records, and what the manifest says of their fields."""

import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxenc.sample import MASK_NAMES
from jaxenc.storage.store import Store

_GROUP_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Part:
    """The records of one exported file."""

    manifest: dict[str, Any]
    numbers: range
    """Their positions in the export."""
    records: Iterator[dict[str, Any]]
    store: Store

    @property
    def fields(self) -> dict[str, dict[str, Any]]:
        return dict(self.manifest["fields"])

    @property
    def main_codes(self) -> str | None:
        """The field that a trainer takes for the picture. Pairs have none, and keep their names."""
        names = [n for n, f in self.fields.items() if f.get("role") == "codes" and n != self.segmentation]
        if len(names) == 1:
            return names[0]
        return next((name for name in ("video_codes", "image_codes") if name in names), None)

    @property
    def segmentation(self) -> str | None:
        """The one mask, whether it was kept as class ids or encoded as a picture."""
        names = [
            name
            for name, field in self.fields.items()
            if field.get("role") == "mask"
            or (field.get("role") and name.removesuffix("_codes") in MASK_NAMES)
        ]
        return names[0] if len(names) == 1 else None

    def names(self, usual: Mapping[str | None, str], *, reserved: tuple[str, ...] = ()) -> dict[str, str]:
        """Each field's exported name: the trainer's where it has one. All differ, and hold no slash."""
        chosen = {name: new for name, new in usual.items() if name in self.fields}
        taken = {*chosen.values(), *reserved}
        for name in self.fields:
            if name not in chosen:
                new = re.sub(r"[^\w-]", "_", name) or "_"
                while new.lower() in taken:
                    new += "_"
                chosen[name] = new
                taken.add(new.lower())
        return {name: chosen[name] for name in self.fields}

    def widened(self, name: str, array: np.ndarray, dtype: type) -> np.ndarray:
        """Codes and class ids as the trainer's integer type; other arrays as they are."""
        role = self.fields[name].get("role")
        is_index = role == "mask" or (role == "codes" and self.manifest["model"]["kind"] == "vq")
        return array.astype(dtype) if is_index else array

    def groups(self) -> Iterator[list[dict[str, Any]]]:
        """The records, a few megabytes at a time."""
        size = self.manifest["written"] * _GROUP_BYTES // sum(s["bytes"] for s in self.manifest["shards"])
        while group := list(itertools.islice(self.records, min(max(1, size), 10_000))):
            yield group


def npy_bytes(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()
