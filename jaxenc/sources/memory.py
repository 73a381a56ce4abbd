"""The rows that `jaxenc.encode` is given: a list of dicts, a Hugging Face dataset, a grain source."""

import dataclasses
import io
import os
import threading
import uuid
from collections.abc import Generator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from jaxenc.errors import CallerError, RequestError, describe
from jaxenc.sources.base import Input, Source, Unit, even_pieces
from jaxenc.sources.sample import MASK_NAMES, Sample
from jaxenc.sources.tables.table import one_for_each_picture, take_key
from jaxenc.storage import locations

_ROWS_A_UNIT = 1000
_READING = threading.RLock()  # A source may refill one buffer, so a row is copied before the next is read.
_FAILED = "jaxenc: failed to load"
_PICTURE_NAMES = {"image", "img", *MASK_NAMES} - {"label", "labels"}


@dataclasses.dataclass(frozen=True, slots=True)
class Rows(Input):
    rows: Any = None
    version: str = ""
    """Stands for the rows' content."""

    @classmethod
    def of(cls, rows: Any, version: str | None) -> "Rows":
        """Without a version, a rerun reads the finished rows again to compare them."""
        if isinstance(rows, Mapping):
            raise RequestError(f"the input is a dict of {', '.join(map(str, rows))}; give one split's rows")
        if not hasattr(rows, "__len__") or not hasattr(rows, "__getitem__"):
            raise RequestError(
                f"the input must be a path or a sequence of dicts, not {type(rows).__name__}: "
                "resuming needs its length and its rows by number"
            )
        # A Hugging Face dataset would decode its pictures one by one, and raise on a damaged one.
        for name, feature in dict(getattr(rows, "features", None) or {}).items():
            if type(feature).__name__ in ("Image", "Video") and not rows.format["format_kwargs"]:
                rows = rows.cast_column(name, dataclasses.replace(feature, decode=False))
        return cls("", "memory", "rows", rows=rows, version=version or uuid.uuid4().hex)


class Memory(Source):
    input: Rows

    def split(self, index: int) -> list[Unit]:
        features = getattr(self.input.rows, "features", None) or {}
        self.classes = list(getattr(features.get("label"), "names", ()))
        count = len(self.input.rows)
        pieces = even_pieces(count, self.context.shard_size or _ROWS_A_UNIT)
        return [Unit(index, a, b if b < count else None, size=b - a) for a, b in pieces]

    def stamp(self, unit: Unit) -> str:
        """The first row is included, since a caller may forget to change the version."""
        count = len(self.input.rows)
        first = self._sample(unit.start).digest(0) if unit.start < count else None
        return locations.short_hash(self.input.version, count, first)

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        count = len(self.input.rows)
        for number in range(unit.start, count if unit.stop is None else min(unit.stop, count)):
            yield from one_for_each_picture(self._sample(number), self.context)

    def _sample(self, number: int) -> Sample:
        with _READING:
            return self._copy_of_row(number)

    def _copy_of_row(self, number: int) -> Sample:
        try:
            row = self.input.rows[number]
        except Exception as error:
            raise CallerError(f"row {number} of the input raised {describe(error)}") from error
        if not isinstance(row, Mapping):
            raise CallerError(f"row {number} of the input is a {type(row).__name__}, not a dict")
        columns = {str(name): value for name, value in row.items()}
        columns |= {name: as_key(columns[name]) for name in columns if name.lower() in ("key", "__key__")}
        key = take_key(columns) or f"{self.input.name}:{number}"
        for name, value in columns.items():
            try:
                columns[name] = as_cell(value, is_picture=name in self.context.fields | _PICTURE_NAMES)
            except TypeError as error:
                raise CallerError(f"{name} in row {number} of the input: {error}") from None
            except (OSError, ValueError, SyntaxError) as error:
                return Sample(key, problem=f"{name}: a damaged picture: {describe(error)}")
        return Sample(key, columns=columns)


def as_key(value: Any) -> Any:
    key = _copied(value)
    if not isinstance(key, str | bytes | int | float | uuid.UUID | None):
        raise CallerError(f"the field key must be text or a number, not a value of type {type(key).__name__}")
    return key


def as_cell(value: Any, *, is_picture: bool) -> Any:
    """A copy. Arrays of pixels become pictures: uint8 `[H, W, 3 or 4]` always, and a grid if `is_picture`."""
    array = _copied(value)
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] in (3, 4):
        return Image.fromarray(array)
    if not is_picture or array.ndim == 1:
        return array
    grid = array[..., 0] if array.shape[2:] == (1,) else array
    if grid.ndim != 2 or grid.dtype.kind not in "biuf":
        raise ValueError(f"pixels must be uint8 [H, W, 3] or a grid, not {array.dtype} {list(array.shape)}")
    if grid.dtype in (np.uint8, np.uint16):
        return Image.fromarray(grid)
    if grid.dtype.kind in "iu" and not np.array_equal(grid, grid.astype(np.int32)):
        raise ValueError("a grid's integers must fit in 32 bits")
    return Image.fromarray(grid.astype({"b": np.uint8, "f": np.float32}.get(grid.dtype.kind, np.int32)))


def _copied(value: Any) -> Any:
    """It shares nothing that can change with `value`, which the caller may refill for the next row."""
    if isinstance(value, str | bytes | int | float) and not isinstance(value, np.generic):
        return value
    if isinstance(value, Image.Image):
        return _loaded(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, Mapping):
        return {name: _copied(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_copied, value))
    if not hasattr(value, "__array__"):
        return value  # It can't change, or else can't be stored.
    array = np.asarray(value)
    if array.dtype.kind in "OmM":  # As a list, a date may become a bare count of nanoseconds.
        return _copied((array if array.dtype.kind == "O" else array.astype(str)).tolist())
    return array.copy() if array.ndim else array.item()


def _loaded(picture: Image.Image) -> Image.Image:
    """A copy. A picture that is open and not yet decoded is decoded from its file, and left as it is.

    So the caller's list doesn't come to hold every picture's pixels; and once a load has failed, Pillow's
    next would give part of the picture without an error.
    """
    file, name = getattr(picture, "fp", None), getattr(picture, "filename", "")
    if getattr(picture, "tile", None) and (name or isinstance(file, io.BytesIO)):
        with Image.open(name or io.BytesIO(file.getvalue())) as own:  # type: ignore[union-attr]
            own.seek(picture.tell())
            own.load()
            return own.copy()
    if _FAILED in picture.info:
        raise OSError(picture.info[_FAILED])
    try:
        picture.load()
    except OSError as error:
        picture.info[_FAILED] = str(error)
        raise
    return picture.copy()
