"""zstd parquet, as dalle-mini reads it: `caption`, and `encoding`, a flat list of codes."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from jaxenc import records
from jaxenc.dataset.exports.part import Part

_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "bytes": pa.binary(),
}


def write(part: Part, path: str) -> None:
    fields = {"caption": {"type": "text"}} | part.fields
    names = {name: "encoding_" if name == "encoding" and part.main_codes else name for name in fields}
    names |= {part.main_codes: "encoding"} if part.main_codes else {}
    schema = pa.schema([(names[name], _type(part, name, field)) for name, field in fields.items()])
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for group in part.groups():
            columns = [
                _column([record.get(name, "") for record in group], field, kind)
                for (name, field), kind in zip(fields.items(), schema.types, strict=True)
            ]
            writer.write_table(pa.table(columns, schema=schema))


def _type(part: Part, name: str, field: dict[str, Any]) -> pa.DataType:
    """Codes are flat lists, other arrays nested ones, and JSON is its text."""
    if field["type"] != "tensor" or "complex" in field["dtype"]:
        return _TYPES.get(field["type"], pa.string())
    dtype = part.widened(name, np.zeros(0, field["dtype"]), np.int32).dtype
    kind = pa.from_numpy_dtype(np.float32 if dtype == np.float16 else dtype)
    for _ in range(1 if field.get("role") == "codes" else len(field["shape"])):
        kind = pa.list_(kind)
    return kind


def _column(values: list[Any], field: dict[str, Any], kind: pa.DataType) -> pa.Array:
    if field["type"] in _TYPES:
        return pa.array(values, kind)
    if kind == pa.string():
        return pa.array([None if value is None else records.to_json(value).text for value in values], kind)
    if field.get("role") == "codes":
        dtype = kind.value_type.to_pandas_dtype()
        return pa.array([None if value is None else value.astype(dtype).ravel() for value in values], kind)
    return pa.array([None if value is None else value.tolist() for value in values], kind)
