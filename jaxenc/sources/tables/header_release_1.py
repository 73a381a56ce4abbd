"""How release 1 found a header. Its plans don't say which row that was, and their row numbers rest on it."""

from jaxenc.sources.tables import header
from jaxenc.sources.tables.header import Shape, is_known, points_to_media, usual_width


def find_shape(head: list[str]) -> Shape:
    declared = header.declared_delimiter(head)
    readings = {mark: header.split_lines(head, mark, quoted=True) for mark in declared or ",\t;|"}
    delimiter = max(readings, key=lambda mark: _plausibility(readings[mark]))
    rows, start = readings[delimiter], int(bool(declared))
    if not rows[start:]:
        return Shape(delimiter, [], start, has_header=False)
    data = next((i for i, cells in enumerate(rows) if any(map(points_to_media, cells))), len(rows))
    width = usual_width(rows[data:] or rows)[0]
    named = [i for i in range(start, len(rows)) if any(map(is_known, rows[i])) and i < data + 10]
    named = [i for i in named if not any(map(points_to_media, rows[i])) and (i < data or len(rows[i]) > 1)]
    wide = [i for i in range(start, data) if len(rows[i]) >= width]
    if named:
        row = max(named, key=lambda i: (sum(map(is_known, rows[i])), len(rows[i]), -i))
    elif wide:
        row = max(wide, key=lambda i: (sum(map(bool, rows[i])), -i))
    else:
        names = header.invented_names(rows[data], max(width, len(rows[data])))
        return Shape(delimiter, names, data, has_header=False)
    return Shape(delimiter, header.column_names(rows[row]), row + 1)


def _plausibility(rows: list[list[str]]) -> tuple[int, int, int]:
    width, alike = usual_width(rows)
    known = max((sum(map(is_known, cells)) for cells in rows), default=0)
    return known, alike if width > 1 else 0, width
