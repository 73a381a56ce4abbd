"""The lines of a text table, and JSON Lines itself."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from jaxenc import text
from jaxenc.errors import RequestError
from jaxenc.sources.base import Context, Input
from jaxenc.sources.tables.table import Row, TextTable
from jaxenc.storage import streams


def read_lines(input: Input, context: Context, *, newline: str) -> Iterator[str]:
    """Decoded lines with their ends. Without a byte-order mark, each line's encoding is its own."""
    with streams.open_stream(input.url, context.access) as stream:
        content: Any = streams.decompressed(stream)
        head = content.peek(400)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise RequestError(f"{input.name} is a spreadsheet workbook or a zip file; save it as CSV")
        marked = text.marked_encoding(head)
        number = 0
        try:
            with contextlib.closing(io.TextIOWrapper(content, marked or "latin-1", newline=newline)) as lines:
                for number, line in enumerate(lines, 1):  # noqa: B007 - The message below names it.
                    if not marked and not line.isascii():
                        line = text.decode(line.encode("latin-1"), context.text_encoding)
                    yield line.lstrip("\ufeff")
        except ValueError as error:
            raise RequestError(f"{input.name}, line {number}: {error}") from None


class JsonLines(TextTable):
    def _lines(self) -> Iterator[tuple[int, str]]:
        lines = enumerate(read_lines(self.input, self.context, newline=""), 1)
        return ((number, line) for number, line in lines if line.strip(" \t\r\n\x1a"))

    def scan(self) -> tuple[int, None]:
        count = 0
        for _, line in self._lines():
            if not count and (line.lstrip().startswith("[") or line.strip() == "{"):
                raise RequestError(f"{self.input.name} is one JSON document, not one JSON object a line")
            count += 1
        return count, None

    def all_rows(self, notes: dict[str, Any]) -> Iterator[Row]:
        for number, line in self._lines():
            try:
                row = text.parse_json(line)
            except ValueError as error:
                yield f"line {number} isn't valid JSON: {error}"
            else:
                yield row if isinstance(row, dict) else f"line {number} isn't a JSON object"
