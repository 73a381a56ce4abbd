"""The formats in which a row is a sample. A new one is a file in this package and a row here."""

import posixpath
import re

from jaxenc.errors import RequestError
from jaxenc.sources.base import Context, Format, Input, Unit
from jaxenc.sources.tables.columnar import Arrow, Parquet
from jaxenc.sources.tables.delimited import Delimited
from jaxenc.sources.tables.documents import JsonDocument
from jaxenc.sources.tables.hdf5 import Hdf5
from jaxenc.sources.tables.lines import JsonLines, PathList
from jaxenc.sources.tables.table import Table

TABLE_FORMATS = {
    "parquet": Format(Parquet, ("parquet", "pq")),
    "csv": Format(Delimited, ("csv",)),
    "tsv": Format(Delimited, ("tsv", "tab")),
    "jsonl": Format(JsonLines, ("jsonl", "ndjson")),
    "arrow": Format(Arrow, ("arrow", "arrows", "feather")),
    "json": Format(JsonDocument, ("json",)),
    "txt": Format(PathList, ("txt",)),
    "hdf5": Format(Hdf5, ("h5", "hdf5")),
}


def open_whole(url: str, name: str, context: Context) -> tuple[Table, Unit]:
    """A table about another input's samples, by the extension of `name`; and a unit of all its rows."""
    extension = posixpath.splitext(re.sub(r"\.(gz|bz2|xz|zst)$", "", name.lower()))[1][1:]
    kind = next((kind for kind, format in TABLE_FORMATS.items() if extension in format.extensions), None)
    if kind is None:
        endings = ", ".join(f".{format.extensions[0]}" for format in TABLE_FORMATS.values())
        raise RequestError(f"{name}: a table's name must end in one of {endings}")
    table = TABLE_FORMATS[kind].source(Input(url, kind, name), context)
    if isinstance(table, PathList) and table.has_columns():
        table = Delimited(table.input, context)
    assert isinstance(table, Table)
    return table, Unit(0, 0, details=table.split(0)[0].details)
