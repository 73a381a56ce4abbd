"""What all tables share: a row is a sample, and a unit is a range of rows."""

import abc
import dataclasses
import itertools
import posixpath
from collections.abc import Collection, Generator, Iterable, Iterator
from typing import Any, ClassVar

from PIL import Image

from jaxenc.format.notes import Note
from jaxenc.sources.base import Context, Source, Unit, even_pieces
from jaxenc.sources.sample import CAPTION_NAMES, MASK_NAMES, MEDIA, REFERENCE_NAMES, Sample, sniff
from jaxenc.storage import locations
from jaxenc.storage.redaction import bare_address

_ROWS_A_UNIT = 10_000
_USUAL_NAMES = frozenset({*CAPTION_NAMES, *REFERENCE_NAMES, "key"})

Row = dict[str, Any] | str
"""Cells by column, or what is wrong with the row."""
_NO_PICTURE, _POINTS_TO_ONE, _HOLDS_ONE = range(3)
_SPELLED_OUT = ("data:", "/9j/", "iVBORw0KGgo", "UklGR", "R0lGOD")  # JPEG, PNG, WebP and GIF in base64.


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a table is read, as planning found. A format with more to decide has a subclass."""

    remarks: dict[str, str] = dataclasses.field(default_factory=dict, kw_only=True)
    """What the user is told of it, by the name of the note."""


class Table(Source):
    """Most formats can only be read from their start, so a table keeps its place from unit to unit."""

    details_type: ClassVar[type[Reading]] = Reading
    _cursor: tuple[int, Iterator[Row]] | None = None

    @abc.abstractmethod
    def scan(self) -> tuple[int, Reading | None]:
        """Counts the rows, and decides all that `all_rows` must know."""

    @abc.abstractmethod
    def all_rows(self, reading: Any) -> Iterator[Row]: ...

    def ranges(self, count: int, size: int) -> Iterable[tuple[int, int]]:
        """The units' rows, after `scan`."""
        return even_pieces(count, size)

    def split(self, index: int) -> list[Unit]:
        count, reading = self.scan()
        ranges = self.ranges(count, self.context.shard_size or _ROWS_A_UNIT)
        return [Unit(index, a, b if b < count else None, size=b - a, details=reading) for a, b in ranges]

    def rows(self, unit: Unit) -> Iterator[Row]:
        cursor, self._cursor = self._cursor, None
        at, rows = cursor if cursor and cursor[0] <= unit.start else (0, self.all_rows(unit.details))
        yield from itertools.islice(rows, unit.start - at, None if unit.stop is None else unit.stop - at)
        if unit.stop is not None:
            self._cursor = (unit.stop, rows)

    def notes(self, unit: Unit) -> list[Note]:
        """How the table was read, where that isn't plain, for each sample that takes a row of `unit`."""
        remarks = unit.details.remarks if unit.details else {}
        return [Note(name, f"in the table {self.input.name}, {it}", False) for name, it in remarks.items()]

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        url = self.input.url
        base = posixpath.dirname(bare_address(url) if locations.scheme(url) == "http" else url)
        base = "" if locations.scheme(url) == "pipe" else base
        notes = self.notes(unit)
        for number, row in enumerate(self.rows(unit), unit.start or 0):
            key = f"{self.input.name}:{number}"
            if isinstance(row, str):
                yield Sample(key, problem=row)
            else:
                sample = Sample(take_key(row) or key, columns=row, base=base, notes=[*notes])
                sample.name_encoding = self.context.name_encoding
                yield from one_for_each_picture(sample, self.context)


def take_key(row: dict[str, Any]) -> str | None:
    for name in ("key", "Key", "KEY", "__key__"):
        if name in row:
            key = row.pop(name)
            if isinstance(key, bytes):
                return key.decode(errors="backslashreplace")
            return "" if key is None else str(key)
    return None


def is_usual_name(cell: str) -> bool:
    """Whether it is what a column of pictures, captions or keys is usually called."""
    return cell.strip()[:20].lower() in _USUAL_NAMES


def points_to_media(cell: str) -> bool:
    return cell.strip()[:8].lower().startswith(("http://", "https://", "data:")) or names_media_file(cell)


def names_media_file(cell: str) -> bool:
    _, dot, extension = cell.strip()[-8:].lower().rpartition(".")
    return bool(dot) and extension in MEDIA


def one_for_each_picture(sample: Sample, context: Context) -> Iterator[Sample]:
    """Each picture in a cell's list is a sample, with the rest of its row. Several lists go in step."""
    row = sample.columns
    has_lists = not context.encoded_field and any(isinstance(cell, list) for cell in row.values())
    names = _list_columns(row, context.fields) if has_lists else []
    lengths = {len(row[name]) for name in names} - {0}
    if not names:
        yield sample
    elif max(lengths, default=0) > 1 and context.references.issuperset(map(str.lower, names)):
        problem = f"it lists several references in {' and '.join(names)}; give each a column of its own"
        yield Sample(sample.key, problem=problem)
    elif len(lengths) > 1:
        sizes = ", ".join(f"{len(row[name])} in {name}" for name in names)
        problem = f"its lists of pictures differ in length ({sizes}); see --image_fields"
        yield Sample(sample.key, problem=problem)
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
