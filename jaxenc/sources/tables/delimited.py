"""CSV and TSV, as programs write them and as spreadsheets do."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxenc.errors import RequestError
from jaxenc.sources.sample import CAPTION_NAMES, MAX_MEMBER_BYTES, MEDIA, REFERENCE_NAMES
from jaxenc.sources.tables.lines import read_lines
from jaxenc.sources.tables.table import Row, TextTable

_HEAD_LINES = 100
_ALWAYS_TEXT = {*CAPTION_NAMES, *REFERENCE_NAMES, "key"}
# What stands for a missing number, a spreadsheet's errors included. In a column of text, only "" is null.
_NULLS = {"", *"- na n/a nan inf -inf null none #n/a #div/0! #value! #ref! #num! #name? #null!".split()}

# A column takes the first type that fits all its cells. Leading zeros make text: 007 is a name.
_WHOLE = r"[+-]?(0|[1-9]\d*)"
_TYPES: dict[str, tuple[re.Pattern[str], Callable[[str], Any]]] = {
    "int": (re.compile(_WHOLE), int),
    "float": (re.compile(rf"({_WHOLE}(\.\d*)?|[+-]?\.\d+)([eE][+-]?\d{{1,2}})?"), float),
    "comma": (re.compile(rf"{_WHOLE}(,\d+)?([eE][+-]?\d{{1,2}})?"), lambda x: float(x.replace(",", "."))),
    "bool": (re.compile("true|false", re.I), lambda cell: cell.lower() == "true"),
}
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}|[^,]*")


class _Shape(NamedTuple):
    delimiter: str
    names: list[str]
    rows_before: int
    """Rows that aren't empty above the first one of data: a title, the header."""


class Delimited(TextTable):
    def scan(self) -> tuple[int, dict[str, Any]]:
        try:
            return self._scan(quoted=True)
        except csv.Error as error:
            if self._shape().delimiter == "\t":
                return self._scan(quoted=False)  # Web-scraped TSV files don't escape their quotes.
            raise RequestError(f"{self.input.name}, {error}") from None

    def _scan(self, *, quoted: bool) -> tuple[int, dict[str, Any]]:
        shape = self._shape()
        fitting = {name: [] if name.lower() in _ALWAYS_TEXT else list(_TYPES) for name in shape.names}
        filled, decimal_comma, count = set(), set(), 0
        for _, cells in self._cells(shape, quoted):
            count += 1
            for name, cell in zip(shape.names, cells if len(cells) <= len(shape.names) else (), strict=False):
                if fitting[name] and (cell := cell.strip()).lower() not in _NULLS:
                    fitting[name] = [kind for kind in fitting[name] if _TYPES[kind][0].fullmatch(cell)]
                    filled.add(name)
                    if not _MAYBE_THOUSANDS.fullmatch(cell):
                        decimal_comma.add(name)
        types = {name: kinds[0] for name, kinds in fitting.items() if kinds and name in filled}
        # Where every cell is like 1,234, it may be a thousand or a fraction, so it stays text.
        types = {name: kind for name, kind in types.items() if kind != "comma" or name in decimal_comma}
        return count, {"quoted": quoted, "types": types}

    def all_rows(self, notes: dict[str, Any]) -> Iterator[Row]:
        shape = self._shape()
        types = [notes["types"].get(name) for name in shape.names]
        for line, cells in self._cells(shape, notes["quoted"]):
            if len(cells) > len(types):
                yield (
                    f"line {line} has {len(cells)} cells, and the header {len(types)}; "
                    f"put quotes round a cell that holds {shape.delimiter!r}"
                )
            else:
                values = itertools.starmap(_value, itertools.zip_longest(cells, types))
                yield dict(zip(shape.names, values, strict=True))

    def _cells(self, shape: _Shape, quoted: bool) -> Iterator[tuple[int, list[str]]]:
        """Each row of data, with its line number."""
        lines = read_lines(self.input, self.context, newline="")
        rows = _parse(lines, shape.delimiter, quoted=quoted, strict=True)
        for line, cells in itertools.islice(rows, shape.rows_before, None):
            if cells != shape.names:  # Files joined with `cat` repeat the header.
                yield line, cells

    def _shape(self) -> _Shape:
        head = list(itertools.islice(read_lines(self.input, self.context, newline=""), _HEAD_LINES))
        declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.I) if head else None
        readings = {
            delimiter: [cells for _, cells in _parse(iter(head), delimiter, quoted=True, strict=False)]
            for delimiter in (declared[1] if declared else ",\t;|")
        }
        delimiter = max(readings, key=lambda delimiter: _plausibility(readings[delimiter]))
        return _find_header(readings[delimiter], delimiter, bool(declared))


def _parse(lines: Iterator[str], delimiter: str, *, quoted: bool, strict: bool) -> Iterator[Any]:
    csv.field_size_limit(MAX_MEMBER_BYTES)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip().strip("\x1a"):
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: a quote isn't closed, or text follows it ({error})") from None


def _points_to_media(cell: str) -> bool:
    cell = cell.strip().lower()
    return cell.startswith(("http://", "https://", "data:")) or (
        "." in cell and cell.rpartition(".")[2] in MEDIA
    )


def _is_known(cell: str) -> bool:
    return cell.strip().lower() in _ALWAYS_TEXT


def _usual_width(rows: list[list[str]]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    return max(collections.Counter(map(len, rows)).items(), key=lambda item: item[::-1], default=(0, 0))


def _plausibility(rows: list[list[str]]) -> tuple[int, int, int]:
    width, alike = _usual_width(rows)
    known = max((sum(map(_is_known, cells)) for cells in rows), default=0)
    return known, alike if width > 1 else 0, width


def _find_header(rows: list[list[str]], delimiter: str, declared: bool) -> _Shape:
    """The header is above the first picture. Of the rows there, it is the one with the most known names."""
    if not rows[declared:]:
        return _Shape(delimiter, [], declared)
    data = next((i for i, cells in enumerate(rows) if any(map(_points_to_media, cells))), len(rows))
    width = _usual_width(rows[data:] or rows)[0]
    named = [i for i in range(declared, len(rows)) if any(map(_is_known, rows[i])) and i < data + 10]
    wide = [i for i in range(declared, data) if len(rows[i]) >= width]
    candidates = [
        i for i in named if not any(map(_points_to_media, rows[i])) and (i < data or len(rows[i]) > 1)
    ]
    if candidates:
        header = max(candidates, key=lambda i: (sum(map(_is_known, rows[i])), len(rows[i]), -i))
    elif wide:
        header = max(wide, key=lambda i: (sum(map(bool, rows[i])), -i))
    else:
        return _Shape(delimiter, _invent_names(rows[data], max(width, len(rows[data]))), data)
    names: list[str] = []
    for number, cell in enumerate(rows[header]):
        name = cell.strip() or f"column_{number}"
        names.append(f"{name}_{number}" if name in names else name)
    return _Shape(delimiter, names, header + 1)


def _invent_names(cells: list[str], width: int) -> list[str]:
    """For a file without a header, such as Conceptual Captions: a caption and a URL."""
    at = next(i for i, cell in enumerate(cells) if _points_to_media(cell))
    names = [f"column_{i}" for i in range(width)]
    if width == 2:
        names[1 - at] = "label" if cells[1 - at :][:1] and cells[1 - at].strip().isdigit() else "caption"
    names[at] = "url" if "://" in cells[at] else "path"
    return names


def _value(cell: str | None, kind: str | None) -> Any:
    if not cell or kind is None:
        return cell or None
    pattern, convert = _TYPES[kind]
    bare = cell.strip()
    return None if bare.lower() in _NULLS else convert(bare) if pattern.fullmatch(bare) else cell
