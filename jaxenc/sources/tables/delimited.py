"""CSV and TSV, as programs write them and as spreadsheets do. The first lines show separator and header."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from jaxenc.errors import RequestError, UnitError
from jaxenc.sources.sample import REFERENCE_NAMES
from jaxenc.sources.tables import cell_types
from jaxenc.sources.tables.lines import MAX_ROW_BYTES, TOO_LONG, read_lines
from jaxenc.sources.tables.table import (
    Reading,
    Row,
    Table,
    is_usual_name,
    names_media_file,
    points_to_media,
)
from jaxenc.wording import counted

_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.I)  # Excel's first line.
_ID = re.compile(r"\S*\d\S*")
_HEAD_LINES = 100
_HEAD_BYTES = 1 << 24
_MAX_QUOTED_BYTES = 1 << 24  # Of a row of several lines. Beyond it, a quote is surely left open.
_SURE_NAMES = {"caption", "prompt", "key"}  # Unlike `video` or `text`, these are hardly ever a cell's value.
_NO_PICTURE = {"", *"- ? na n/a nan null none #n/a missing".split()}
_NUMBER = re.compile(r"[+-]?\d[\d.,:/ -]*")
_HEADER_ROWS = 10

Cells = list[str]


@dataclasses.dataclass(frozen=True)
class CsvReading(Reading):
    delimiter: str
    is_quoted: bool
    """False if quotes are text like any other."""
    rows_before: int
    """Rows that aren't empty above the first one of data: a title, the header."""
    header: list[str] | None
    """Its cells as they are written."""
    names: list[str]
    picture_column: int | None
    types: dict[str, str] = dataclasses.field(default_factory=dict)
    """By name, for the columns that aren't text. See `cell_types`."""


class Delimited(Table):
    details_type = CsvReading

    def scan(self) -> tuple[int, CsvReading]:
        head, size = [], 0
        for line in itertools.islice(self._lines(), _HEAD_LINES):
            head.append(line)
            if (size := size + len(line)) > _HEAD_BYTES:
                break
        declared = _DECLARED.fullmatch(head[0]) if head else None
        delimiter = declared[1] if declared else _find_delimiter(head)
        try:
            return self._with_types(self._read_head(head, delimiter, is_quoted=True))
        except csv.Error as error:
            if delimiter != "\t":
                raise RequestError(f"{self.input.name}, {error}") from None
            reading = self._read_head(head, delimiter, is_quoted=False)  # As in web-scraped TSV files.
            line = str(error).partition(":")[0]
            reading.remarks["stray_quotes"] = f"{line} has a stray quote, so all quotes are read as text"
            return self._with_types(reading)

    def _read_head(self, head: list[str], delimiter: str, *, is_quoted: bool) -> CsvReading:
        declared = int(bool(head and _DECLARED.fullmatch(head[0])))
        rows = _filled_rows(head, delimiter, quoted=is_quoted)[declared:]
        named = {*self.context.fields, *filter(None, [self.context.encoded_field])}
        top = _FirstRows(rows if is_quoted else list(map(_unquoted, rows)), named)
        if (doubtful := top.doubtful_row()) is not None:
            raise RequestError(
                f"{self.input.name}: the row {', '.join(rows[doubtful])[:80]!r} may be the header, or a row "
                "of data. Start the file with a header that has a column `path` or `key`; or if that row is "
                "the header and no picture is above it, name its column of pictures in --image_fields"
            )
        names, remarks = top.names(), {}
        if titles := min(top.picture_rows, default=0) if top.header is None else top.header:
            count, first = counted(titles, "row"), " ".join(rows[0]).strip()[:60]
            remarks["title_rows"] = f"took {count} above the data for a title, from {first!r} on"
        if top.header is None and names:
            remarks["guessed_header"] = f"found no header, and called the columns {', '.join(names[:10])}"
        written = None if top.header is None else rows[top.header]
        before = declared + titles + bool(written)
        return CsvReading(delimiter, is_quoted, before, written, names, top.picture_column, remarks=remarks)

    def _with_types(self, reading: CsvReading) -> tuple[int, CsvReading]:
        """Goes through all the rows, and counts them."""
        names, remarks = reading.names, dict(reading.remarks)
        columns = {at: cell_types.Column(name) for at, name in enumerate(names) if not is_usual_name(name)}
        count, repeats = 0, 0
        for line, cells, lines in self._data(reading):
            if cells in (reading.header, names):
                repeats += 1
                continue
            if reading.delimiter == "\t" and _are_several_rows(lines, reading):
                raise csv.Error(f"line {line}")
            count += 1
            if len(cells) <= len(names):
                for at, column in columns.items():
                    column.add(cells[at] if at < len(cells) else "")
        if repeats:
            remarks["repeated_headers"] = f"left out {counted(repeats, 'row')} equal to the header"
        settled = {column.name: column.settle(reading.delimiter) for column in columns.values()}
        if doubts := [f"the column {name!r} {doubt}" for name, (_, doubt) in settled.items() if doubt]:
            remarks["number_formats"] = "; ".join(doubts[:5])
        types = {name: kind for name, (kind, _) in settled.items() if kind}
        return count, dataclasses.replace(reading, types=types, remarks=remarks)

    def all_rows(self, reading: CsvReading) -> Iterator[Row]:
        types = [reading.types.get(name) for name in reading.names]
        for line, cells, lines in self._data(reading):
            if cells in (reading.header, reading.names):  # Files joined with `cat` repeat the header.
                continue
            if _are_several_rows(lines, reading):
                yield (
                    f"quotes make one row of lines {line} to {line + len(lines) - 1}, which look like "
                    "several; mend the stray quote, or save the table as JSON Lines"
                )
            elif len(cells) > len(types):
                yield (
                    f"line {line} has {len(cells)} cells, and the header {len(types)}; "
                    f"put quotes round a cell that holds {reading.delimiter!r}"
                )
            else:
                values = itertools.starmap(cell_types.value, itertools.zip_longest(cells, types))
                yield dict(zip(reading.names, values, strict=True))

    def _data(self, reading: CsvReading) -> Iterator[tuple[int, Cells, list[str]]]:
        """The rows below the header."""
        rows = _parse(self._lines(), reading.delimiter, reading.is_quoted)
        above = [cells for _, cells, _ in itertools.islice(rows, reading.rows_before)]
        if reading.header and above[-1:] != [reading.header]:
            raise UnitError(f"its header was {', '.join(reading.names)} when the job began, and has changed")
        return rows

    def _lines(self) -> Iterator[str]:
        csv.field_size_limit(MAX_ROW_BYTES)
        for number, line in enumerate(read_lines(self.input, self.context), 1):
            if line is None:  # It may leave a quote open, so the rows below it can't be told apart.
                raise RequestError(f"{self.input.name}, line {number} {TOO_LONG}; remove it")
            yield line


def _parse(lines: Iterator[str], delimiter: str, is_quoted: bool) -> Iterator[tuple[int, Cells, list[str]]]:
    """For each row: the number of its first line, its cells, and its lines."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for line in lines:
            size = size + len(line) if taken else 0
            if size > _MAX_QUOTED_BYTES:
                raise csv.Error(f"the row runs on for over {_MAX_QUOTED_BYTES:,} bytes")
            taken.append(line)
            yield line

    number = 1
    try:
        for cells in _cells(feed(), delimiter, quoted=is_quoted, strict=True):
            if cells:
                yield number, cells, taken
            number, taken = number + len(taken), []
    except csv.Error as error:
        raise csv.Error(f"line {number}: a quote isn't closed, or text follows it ({error})") from None


def _unquoted(cells: list[str]) -> list[str]:
    return [cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in cells]


def _are_several_rows(lines: list[str], reading: CsvReading) -> bool:
    """Whether the lines of one row look like rows that two stray quotes have joined."""
    if len(lines) == 1:
        return False
    rows, width = _filled_rows(lines, reading.delimiter, quoted=False), len(reading.names)
    full = [cells for cells in rows if len(cells) >= width]
    if len(full) < 2 or (reading.delimiter == "\t" and width > 1):
        return len(full) > 1
    if (at := reading.picture_column) is None:
        return width > 1 and full == rows and all(_ID.fullmatch(cells[0]) for cells in rows[1:])
    # A caption of several lines may well hold an address and a comma, but not on every line.
    pictures = [cells[at].strip('"') for cells in rows if at < len(cells)]
    files = [cells[at] for cells in full if at < len(cells) and names_media_file(cells[at])]
    return sum(map(points_to_media, pictures)) == len(rows) or len(files) > 1


def _cells(lines: Iterable[str], delimiter: str, *, quoted: bool, strict: bool = False) -> Iterator[Cells]:
    """Of each row, less the empty ones at its end."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=True)
    for cells in rows:
        while cells and not cells[-1].strip().strip("\x1a"):
            cells.pop()
        yield cells


def _filled_rows(lines: list[str], delimiter: str, *, quoted: bool) -> list[Cells]:
    return list(filter(None, _cells(lines, delimiter, quoted=quoted)))


def _find_delimiter(head: list[str]) -> str:
    def plausibility(reading: tuple[str, bool]) -> tuple[bool, int, int, int]:
        top = _FirstRows(_filled_rows(head, reading[0], quoted=reading[1]))
        names = 0 if top.header is None else sum(map(is_usual_name, top.rows[top.header]))
        width, alike = _usual_width(top.rows)
        return 2 * len(top.picture_rows) > len(top.rows), names, alike if width > 1 else 0, width

    # A stray quote in a TSV file can swallow all the lines below it.
    readings = [*((delimiter, True) for delimiter in ",\t;|"), ("\t", False)]
    return max(readings, key=plausibility)[0]


class _FirstRows:
    """The header is the first row that has a usual name of a column, or else the only one that could be it.

    It stands above the first row with a picture. `fields` are the columns that the user has named.
    """

    def __init__(self, rows: list[Cells], fields: Collection[str] = ()) -> None:
        self.rows, self._sure_names = rows, _SURE_NAMES | {name.lower() for name in fields}
        pointers = [[i for i, cell in enumerate(cells) if points_to_media(cell)] for cells in rows]
        counts = collections.Counter(column for columns in pointers for column in columns)
        self.picture_column = counts.most_common(1)[0][0] if counts else None
        self.picture_rows = [i for i, columns in enumerate(pointers) if columns]
        self._width = _usual_width(rows[min(self.picture_rows, default=0) :])[0]
        # An address alone on its row may be a title.
        data = (i for i in self.picture_rows if len(rows[i]) >= min(2, self._width))
        first = next((i for i in data if points_to_media(self._picture_cell(i))), _HEADER_ROWS)
        self._above = [i for i in range(min(first, len(rows))) if not pointers[i]]
        self._full = [i for i in self._above if len(rows[i]) >= self._width]
        self.header = self._find_header()

    def _find_header(self) -> int | None:
        if named := [i for i in self._above if self._has_usual_name(i)]:
            return next((i for i in named if i in self._full), named[0])
        if self.picture_column is None:  # Nothing marks the data's start, so one row at most is a title.
            return next(filter(self._could_be_names, self._full[:2]), None)
        possible = list(filter(self._could_be_names, self._full))
        return possible[0] if len(possible) == 1 else None

    def doubtful_row(self) -> int | None:
        """If no header was found, a row that may be one all the same."""
        if self.header is not None:
            return None
        misplaced = (i for i in range(len(self.rows)) if is_usual_name(self._picture_cell(i)))
        wide = (i for i in self._above if len(self.rows[i]) > 1)
        return next(iter([*self._full, *misplaced, *wide]), None)

    def names(self) -> list[str]:
        """Without a header, as in Conceptual Captions, two columns are a picture and its caption or label."""
        names: list[str] = []
        if self.header is not None:
            for number, cell in enumerate(self.rows[self.header]):
                name = cell.strip() or f"column_{number}"
                names.append(f"{name}_{number}" if name in names else name)
        elif self.picture_rows:
            cells = self.rows[self.picture_rows[0]]
            at = next(i for i, cell in enumerate(cells) if points_to_media(cell))
            names = [f"column_{i}" for i in range(max(self._width, len(cells)))]
            if len(names) == 2:
                names[1 - at] = "label" if _cell(cells, 1 - at).isdigit() else "caption"
            names[at] = "url" if "://" in cells[at] else "path"
        return names

    def _has_usual_name(self, row: int) -> bool:
        """Where a header would have it, since `video` and `text` may also be values."""
        cells = [cell.strip().lower() for cell in self.rows[row]]
        if self._full and row > self._full[0]:
            is_named = not self._sure_names.isdisjoint(cells) or is_usual_name(self._picture_cell(row))
            return is_named and self._could_be_names(row)
        return any(
            cell in self._sure_names
            or (is_usual_name(cell) and (cell not in REFERENCE_NAMES or self.picture_column in (None, at)))
            for at, cell in enumerate(cells)
        )

    def _could_be_names(self, row: int) -> bool:
        """A number, a sentence or a missing picture makes it a title or data."""
        if self.picture_column is not None and self._picture_cell(row) in _NO_PICTURE:
            return False
        return not any(_NUMBER.fullmatch(cell.strip()) or len(cell.split()) > 3 for cell in self.rows[row])

    def _picture_cell(self, row: int) -> str:
        return _cell(self.rows[row], self.picture_column)


def _usual_width(rows: list[Cells]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    return max(collections.Counter(map(len, rows)).items(), key=lambda item: item[::-1], default=(0, 0))


def _cell(cells: Cells, column: int | None) -> str:
    return cells[column].strip().lower() if column is not None and column < len(cells) else ""
