"""A record's wire format: a dict of values as a `tf.train.Example` that says what type each one has.

Text, integers and floats are the Example's own lists. Bytes, JSON, booleans and arrays are named in
the feature `jaxenc/types`, so fields may come, go and change shape from one record to the next.
"""

import base64
import dataclasses
import datetime
import decimal
import functools
import json
import math
import os
import re
import struct
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import CallerError, SampleError
from jaxenc.format import lists
from jaxenc.format.floats import is_float

_TYPES = "jaxenc/types"
_EXACT = "jaxenc/exact/"  # An Example's floats have 32 bits; this holds the 64 where they differ.
_ELEMENT = re.compile(f"{lists.PREFIX}[0-9]+/")
LARGE_BYTES = 16 << 20
_STORED_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, os.PathLike)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Json(NamedTuple):
    """A value that is stored as this text and read back parsed."""

    text: str


class Tensor(NamedTuple):
    """An array's type. As a value, it stands for an array that `tensor_prefix` adds later."""

    dtype: str
    shape: tuple[int, ...]


Signature = tuple[tuple[str, str | Tensor], ...]
"""The name and type of each field of one record."""


@functools.cache
def _example() -> Any:
    from tensorflow_datasets.proto import tf_example_pb2  # Slow to import, and `status` doesn't need it.

    return tf_example_pb2.Example


def import_protobuf() -> None:
    """Call it before starting threads. While TFDS loads, it replaces `import` for the whole process."""
    _example()


def to_json(value: Any) -> Json:
    return Json(json.dumps(value, ensure_ascii=False, default=_jsonable))


def _jsonable(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _stored_json(name: str, value: Any) -> Json:
    """Only a caller of `jaxenc.encode` can give a value that has no faithful form in JSON."""

    def plain(item: Any) -> Any:
        if isinstance(item, (bytes, np.ndarray, np.generic, *_STORED_AS_TEXT)):
            return _jsonable(item)
        raise TypeError(f"a value of type {type(item).__name__} can't be stored")

    try:
        return Json(json.dumps(value, ensure_ascii=False, default=plain))
    except (TypeError, ValueError) as error:
        raise CallerError(
            f"the field {name}: {error}. Convert it or drop it, or name a picture in image_fields"
        ) from None


def serialize(values: Mapping[str, Any]) -> tuple[bytes, Signature]:
    """The same values give the same bytes. None, NaN and infinity are stored as absent."""
    example = _example()()
    features = example.features.feature
    signature, large = [], {}
    for name, value in values.items():
        if isinstance(value, bytes) and len(value) >= LARGE_BYTES:
            large[name], value = value, b""
        if name.startswith("jaxenc/") and not (
            _ELEMENT.match(name) and isinstance(value, Tensor | np.ndarray)
        ):
            raise SampleError(f"the field name {name!r} is reserved; use --rename or --drop")
        if kind := _put(features, name, value):
            signature.append((name, kind))
    frozen = tuple(signature)
    features[_TYPES].bytes_list.value.append(_describe(frozen))
    record = example.SerializeToString(deterministic=True)
    return _spliced(record, large) if large else record, frozen


def _spliced(record: bytes, large: Mapping[str, bytes]) -> Any:
    """`record` with its empty values filled in. Protobuf would copy each three times to give the same bytes.

    The result is a bytearray, so that the writer can free it as soon as it has joined the codes to it.
    """
    pieces: list[bytes] = []
    at = _read_length(record, 1)[1]
    while at < len(record):  # Each is a map entry: a tag, a length, and the name and the feature.
        length, start = _read_length(record, at + 1)
        size, named = _read_length(record, start + 1)
        name = record[named : named + size].decode()
        if name in large:
            header, size_of_value = b"", len(large[name])
            for tag in (b"\x0a", b"\x0a", record[start : named + size] + b"\x12", b"\x0a"):
                header = tag + _length(len(header) + size_of_value) + header
            pieces += (header, large[name])
        else:
            pieces.append(record[at : start + length])
        at = start + length
    return bytearray().join([b"\x0a" + _length(sum(map(len, pieces))), *pieces])


def _length(count: int) -> bytes:
    """A varint."""
    return bytes([count]) if count < 0x80 else bytes([count & 0x7F | 0x80]) + _length(count >> 7)


def _read_length(record: bytes, at: int) -> tuple[int, int]:
    """The varint at `at`, and where it ends."""
    if record[at] < 0x80:
        return record[at], at + 1
    rest, end = _read_length(record, at + 1)
    return record[at] & 0x7F | rest << 7, end


def _put(features: Any, name: str, value: Any) -> str | Tensor | None:
    if isinstance(value, str):
        features[name].bytes_list.value.append(value.encode(errors="replace"))
        return "text"
    if isinstance(value, Tensor) or value is None:
        return value
    if isinstance(value, Json):
        features[name].bytes_list.value.append(value.text.encode(errors="backslashreplace"))
        return "json"
    if isinstance(value, bytes):
        features[name].bytes_list.value.append(value)
        return "bytes"
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        features[name].int64_list.value.append(int(value))
        return "bool" if isinstance(value, bool) else "int"
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        single = float(np.float32(max(-_FLOAT32_MAX, min(value, _FLOAT32_MAX))))
        features[name].float_list.value.append(single)
        if single != value:
            features[_EXACT + name].bytes_list.value.append(struct.pack("<d", value))
        return "float"
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        return _put(features, name, value.item())
    if isinstance(value, np.ndarray) and (value.dtype.kind in "biuc" or is_float(value.dtype)):
        if value.dtype.kind not in "biu" and not np.isfinite(value).all():
            raise SampleError(f"{name} holds NaN or infinity")
        little = value.byteswap() if value.dtype.byteorder == ">" else value
        features[name].bytes_list.value.append(little.tobytes())
        return Tensor(value.dtype.name, value.shape)
    return _put(features, name, _stored_json(name, value))


@functools.lru_cache(256)
def _describe(signature: Signature) -> bytes:
    types = {name: kind for name, kind in signature if kind not in ("text", "int", "float")}
    return json.dumps(types, separators=(",", ":"), sort_keys=True).encode()


@functools.lru_cache(256)
def tensor_prefix(name: str, size: int) -> bytes:
    """`record + tensor_prefix(name, len(data)) + data` is the record with that array filled in.

    Joined protocol buffers read as one, so the process that drives the devices serializes nothing.
    """
    example = _example()()
    example.features.feature[name].bytes_list.value.append(bytes(size))
    return bytes(example.SerializeToString()[:-size])


@functools.lru_cache(256)
def _types(description: bytes) -> dict[str, Any]:
    types = json.loads(description)
    return {
        name: kind if isinstance(kind, str) else (np.dtype(kind[0]), tuple(kind[1]))
        for name, kind in types.items()
    }


def parse(record: bytes, *, parse_json: bool = True) -> dict[str, Any]:
    """The fields that the record has. Without `parse_json`, JSON fields come back as `Json`."""
    features = _example().FromString(record).features.feature
    types = _types(features[_TYPES].bytes_list.value[0])
    values: dict[str, Any] = {}
    elements = {}
    for name in features:
        if name.startswith("jaxenc/"):
            if name.startswith(lists.PREFIX):
                elements[name] = _array(features[name].bytes_list.value[0], *types[name])
            continue
        feature, kind = features[name], types.get(name)
        if stored := feature.bytes_list.value:
            data = stored[0]
            if kind is None:
                values[name] = data.decode()
            elif kind == "bytes":
                values[name] = data
            elif kind == "json":
                values[name] = json.loads(data) if parse_json else Json(data.decode())
            else:
                values[name] = _array(data, *kind)
        elif stored := feature.int64_list.value:
            values[name] = bool(stored[0]) if kind == "bool" else stored[0]
        elif _EXACT + name in features:
            values[name] = struct.unpack("<d", features[_EXACT + name].bytes_list.value[0])[0]
        else:
            values[name] = feature.float_list.value[0]
    return values | lists.gathered(elements) if elements else values


def _array(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


@dataclasses.dataclass
class Schema:
    """What each field is over many records, as plain JSON.

    `fields[name]` has `type` (text, int, float, bool, bytes, json, tensor or mixed) and `count`, the
    records that hold it. A tensor also has `dtype` and `shape`, with None where sizes vary,
    and `largest`, the greatest size of each axis. One that jaxenc made has a `role` and `axes`.
    If some records hold a list of such tensors, `longest_list` is the most that one has.
    """

    fields: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def add(self, signature: Signature, count: int) -> None:
        for name, kind in signature:
            if isinstance(kind, Tensor):
                field, index = lists.place_of(name)
                sizes: dict[str, Any] = {"shape": list(kind.shape), "largest": list(kind.shape)}
                sizes |= {} if index is None else {"longest_list": index + 1}
                self._merge(field, {"type": "tensor", "dtype": kind.dtype, **sizes}, 0 if index else count)
            else:
                self._merge(name, {"type": kind}, count)

    def update(self, fields: Mapping[str, dict[str, Any]]) -> None:
        for name, field in fields.items():
            self._merge(name, field, field["count"])

    def _merge(self, name: str, new: dict[str, Any], count: int) -> None:
        old = self.fields.get(name, new | {"count": 0})
        kinds = {old["type"], new["type"]}
        merged: dict[str, Any] = {"type": "mixed"}
        if kinds == {"tensor"}:
            if old["dtype"] == new["dtype"] and len(old["shape"]) == len(new["shape"]):
                shape = [a if a == b else None for a, b in zip(old["shape"], new["shape"], strict=True)]
                largest = list(map(max, old["largest"], new["largest"]))
                merged = {"type": "tensor", "dtype": new["dtype"], "shape": shape, "largest": largest}
        elif len(kinds) == 1 or kinds == {"int", "float"}:
            merged = {"type": min(kinds)}
        self.fields[name] = merged | {"count": old["count"] + count}
        if longest := max(old.get("longest_list", 0), new.get("longest_list", 0)):
            self.fields[name]["longest_list"] = longest
        for entry in ("role", "reference"):
            if value := old.get(entry) or new.get(entry):
                self.fields[name][entry] = value
        if merged["type"] == "tensor" and (axes := old.get("axes") or new.get("axes")):
            self.fields[name]["axes"] = axes
