"""Cells that hold a list of pictures. Each picture becomes a sample, with the rest of its row."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

from PIL import Image

from jaxenc.sources.sample import CAPTION_NAMES, MASK_NAMES, MEDIA, REFERENCE_NAMES, Sample, sniff

_NO_PICTURE, _POINTS_TO_ONE, _HOLDS_ONE = range(3)
_SPELLED_OUT = ("data:", "/9j/", "iVBORw0KGgo", "UklGR", "R0lGOD")  # JPEG, PNG, WebP and GIF in base64.


def one_for_each_picture(sample: Sample, fields: Collection[str]) -> Iterator[Sample]:
    """`fields` name the columns of pictures and masks, where known. Several lists are taken in step."""
    row = sample.columns
    names = _list_columns(row, fields) if any(isinstance(cell, list) for cell in row.values()) else []
    lengths = {len(row[name]) for name in names} - {0}
    if not names:
        yield sample
    elif len(lengths) > 1:
        sizes = ", ".join(f"{len(row[name])} in {name}" for name in names)
        yield Sample(
            sample.key, problem=f"its lists of pictures differ in length ({sizes}); see --image_fields"
        )
    else:
        for index in range(max(lengths, default=1)):
            cells = {name: row[name][index] if row[name] else None for name in names}
            columns = {"list_index": index} | row | cells
            yield dataclasses.replace(sample, columns=columns, members={}, fetched={}, notes=[*sample.notes])


def _list_columns(row: dict[str, Any], fields: Collection[str]) -> list[str]:
    """As in the layout, a picture that is held wins over one that is pointed to. A single one wins a tie."""
    wanted = {field.lower() for field in fields}
    named = [name for name in row if name.lower() in wanted]
    lists = [name for name, cell in row.items() if isinstance(cell, list)]
    chosen = [name for name in lists if name in named and not isinstance(next(iter(row[name]), None), list)]
    if wanted - MASK_NAMES:
        return chosen
    kinds = {name: _kind(name, next((it for it in row[name] if it is not None), None)) for name in lists}
    single = max((_kind(name, row[name]) for name in row if name not in lists + named), default=_NO_PICTURE)
    best = max(kinds.values())
    return [name for name in lists if name in chosen or kinds[name] == best > single]


def _kind(name: str, cell: Any) -> int:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path") or cell.get("url") or cell.get("src")
    if isinstance(cell, Image.Image) or (isinstance(cell, bytes) and sniff(cell[:16])):
        return _HOLDS_ONE
    if not isinstance(cell, str) or name.lower() in CAPTION_NAMES:
        return _NO_PICTURE
    if cell.startswith(_SPELLED_OUT):
        return _HOLDS_ONE
    _, dot, extension = cell.partition("?")[0].lower().rpartition(".")
    is_named = name.lower() in REFERENCE_NAMES or name.lower().removesuffix("s") in REFERENCE_NAMES
    is_url = "url" in name.lower() and cell.startswith("http")
    return _POINTS_TO_ONE if (dot and extension in MEDIA) or is_named or is_url else _NO_PICTURE
