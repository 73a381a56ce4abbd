"""A shard's index: a `.npy` file beside it, with a row for each record.

It lets a reader find a key, or sort records by bucket, without opening the shard. A shard's entry in the
manifest names the file as `index`. Format 1 has none.
"""

import array
import io
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from jaxenc.format.records import Signature, Tensor
from jaxenc.format.specs import HEIGHT, Spec
from jaxenc.storage.store import Store, checksum

FOLDER = "index"
_NAME = re.compile(r"(?:index|digests)/\d+-([0-9a-f]{8})\.np[yz]")
ROW = np.dtype([("key", "<u8"), ("bucket", "<u2")])
"""The key's hash, and the bucket's position in the manifest's `buckets` (0 without buckets)."""
ROW_WITH_REFERENCES = np.dtype([*ROW.descr, ("references", "<u8")])
"""In a shard that has any, also a hash of the names, heights and widths of each record's references."""


def key_hash(key: str) -> int:
    return xxh3_64_intdigest(key.encode(errors="replace"))


def references_hash(specs: Iterable[tuple[str, Spec]], signature: Signature) -> int:
    """0 for a record without references. A rewritten record's specs are its dataset's, and lack its sizes."""
    heights = {name: spec.axes.index(HEIGHT) for name, spec in specs if spec.is_reference}
    tensors = ((name, kind) for name, kind in signature if name in heights and isinstance(kind, Tensor))
    sizes = [(name, *tensor.shape[heights[name] :][:2]) for name, tensor in tensors]
    return key_hash(json.dumps(sorted(sizes))) if sizes else 0


class Builder:
    def __init__(self) -> None:
        self._keys, self._buckets, self._references = array.array("Q"), array.array("H"), array.array("Q")

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: str, bucket: int, references: int = 0) -> None:
        self._keys.append(key_hash(key))
        self._buckets.append(bucket)
        self._references.append(references)

    def rows(self) -> np.ndarray:
        rows = np.empty(len(self), ROW_WITH_REFERENCES if any(self._references) else ROW)
        rows["key"], rows["bucket"] = self._keys, self._buckets
        if rows.dtype != ROW:
            rows["references"] = self._references
        return rows


def to_bytes(rows: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, rows, allow_pickle=False)
    return file.getvalue()


def is_sound(name: str, data: bytes | None) -> bool:
    """For an index, or a shard's digests. Their names end with the start of their checksum."""
    named = _NAME.fullmatch(name)
    return bool(named and data and checksum(io.BytesIO(data)).startswith(named[1]))


def load_checked(store: Store, name: str) -> Any:
    """What `np.load` gives for either file. None if it is missing or damaged."""
    data = store.read(name) if _NAME.fullmatch(name) else None
    return np.load(io.BytesIO(data), allow_pickle=False) if data and is_sound(name, data) else None


def constant_of(data: bytes, entry: dict[str, str]) -> np.ndarray:
    """A constant's array, from its file and its entry in the manifest, which names a type that .npy lacks."""
    array: np.ndarray = np.load(io.BytesIO(data), allow_pickle=False)
    return array.astype(entry.get("dtype", array.dtype), copy=False)


def read_index(store: Store, name: str) -> np.ndarray:
    """Raises OSError if the file is missing or damaged."""
    rows: np.ndarray | None = load_checked(store, name)
    if rows is None:
        raise OSError(f"{store.path(name)} is missing or damaged. `jaxenc verify` checks the whole dataset")
    return rows
