"""zstd parquet, as dalle-mini reads it: `caption`, and `encoding`, a flat list of codes.

With buckets a flat list doesn't say what its grid is, so a column `NAME_shape` is added for each.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from jaxenc.dataset.exports.part import Part, json_text
from jaxenc.dataset.shapes import varies_in_size

_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "bytes": pa.binary(),
}
_SHAPE = pa.list_(pa.int32())
_NUMPY = {pa.from_numpy_dtype(np.dtype(code)): np.dtype(code) for code in "?bBhHiIqQfd"}


def write(part: Part, path: str) -> None:
    fields = dict(part.fields)
    names = part.names({part.main_codes: "encoding"}, verbatim=True)
    if "caption" not in (*fields, *names.values()):  # dalle-mini needs the column, even if it is empty.
        fields["caption"], names["caption"] = {"type": "text"}, "caption"
    schema = pa.schema([(names[name], _type(part, name, field)) for name, field in fields.items()])
    shaped = [name for name, spec in part.pictures.items() if varies_in_size(spec)]
    for name in shaped:
        column = f"{names[name]}_shape"
        while column in schema.names:
            column += "_"
        schema = schema.append(pa.field(column, _SHAPE))
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for group in part.groups():
            columns = []
            for (name, field), kind in zip(fields.items(), schema.types, strict=False):
                values = [record.get(name, "") for record in group]
                part.require_floats(name, values)
                if name in part.pictures:
                    values = [None if value is None else value.ravel() for value in values]
                columns.append(_column(values, field, kind))
            for name in shaped:
                shapes = [None if record[name] is None else record[name].shape for record in group]
                columns.append(pa.array(shapes, _SHAPE))
            writer.write_table(pa.table(columns, schema=schema))


def _type(part: Part, name: str, field: dict[str, Any]) -> pa.DataType:
    """Codes are flat lists, other arrays nested ones, and JSON is its text."""
    if field["type"] != "tensor" or field["dtype"].startswith(("complex", "float128")):
        return _TYPES.get(field["type"], pa.string())
    dtype = part.widened(name, np.zeros(0, field["dtype"]), np.int32).dtype
    kind = pa.from_numpy_dtype(np.float32 if dtype == np.float16 else dtype)
    for _ in range(1 if name in part.pictures else len(field["shape"])):
        kind = pa.list_(kind)
    return kind


def _column(values: list[Any], field: dict[str, Any], kind: pa.DataType) -> pa.Array:
    if field["type"] in _TYPES:
        return pa.array(values, kind)
    if kind == pa.string():
        return pa.array([None if value is None else json_text(value) for value in values], kind)
    return _nested(values, kind)


def _nested(values: list[Any], kind: pa.DataType) -> pa.Array:
    """Lists of lists, built from their offsets: `tolist` would make an object of every number."""
    if not pa.types.is_list(kind):
        return pa.array([None if value is None else value.item() for value in values], kind)
    arrays, depth = [value for value in values if value is not None], 0
    if not arrays:
        return pa.nulls(len(values), kind)
    while pa.types.is_list(kind):
        kind, depth = kind.value_type, depth + 1
    column = pa.array(np.concatenate([array.ravel() for array in arrays]).astype(_NUMPY[kind]))
    for axis in range(depth - 1, 0, -1):
        sizes = np.repeat([a.shape[axis] for a in arrays], [math.prod(a.shape[:axis]) for a in arrays])
        column = pa.ListArray.from_arrays(_offsets(sizes), column)
    absent = pa.array([value is None for value in values])
    sizes = np.array([0 if value is None else len(value) for value in values])
    return pa.ListArray.from_arrays(_offsets(sizes), column, mask=absent)


def _offsets(sizes: np.ndarray) -> pa.Array:
    return pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
