"""zstd parquet, as dalle-mini reads it: `caption`, and `encoding`, a flat list of codes.

With buckets a flat list doesn't say what its grid is, so a column `NAME_shape` is added for each.
"""

import functools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from jaxenc.dataset.fields import varies_in_size
from jaxenc.export import arrow, checks
from jaxenc.export.export import Export
from jaxenc.export.rows import Rows
from jaxenc.format.specs import TIME

_SHAPE = pa.list_(pa.int32())


def check(export: Export) -> Iterator[str]:
    if (export.model.get("codebook_size"), export.model["stride"]) == (
        16384,
        16,
    ):  # It could be its tokenizer.
        yield from checks.pixel_range(export, "dalle-mini", "unit")
    yield from checks.large_codebook(export, "dalle-mini", "start token")
    if any(s.role != "codes" or TIME in s.axes or varies_in_size(s) for s in export.pictures.values()):
        yield (
            "dalle-mini reads VQ codes of stills of one size, so this format flattens each picture. "
            "--format=hub keeps the fields' names and shapes"
        )
    if (kind := export.fields.get("caption", {"type": "text"})["type"]) != "text":
        yield f"dalle-mini reads caption as text, and the dataset's is of type {kind}"


def write(export: Export, rows: Rows, path: str) -> None:
    names = export.names({export.main_codes: "encoding"}, verbatim=True)
    columns = [
        arrow.column(export, name, new, flat=name in export.pictures, halves=False)
        for name, new in names.items()
    ]
    if "caption" not in (*names, *names.values()):  # dalle-mini needs the column, even if it is empty.
        columns.append(
            arrow.Column(pa.field("caption", pa.string()), lambda group: pa.array([""] * len(group)))
        )
    for name in (name for name, spec in export.pictures.items() if varies_in_size(spec)):
        new = f"{names[name]}_shape"
        while new in (column.field.name for column in columns):
            new += "_"
        columns.append(arrow.Column(pa.field(new, _SHAPE), functools.partial(_shapes, name)))
    arrow.write(export, rows, path, columns)


def _shapes(name: str, rows: list[dict[str, Any]]) -> pa.Array:
    return pa.array([None if row[name] is None else row[name].shape for row in rows], _SHAPE)
