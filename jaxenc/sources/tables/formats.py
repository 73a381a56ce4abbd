"""The formats in which a row is a sample. A new one is a file in this package and a row here."""

from jaxenc.sources.base import Format
from jaxenc.sources.tables.arrow import Arrow
from jaxenc.sources.tables.delimited import Delimited
from jaxenc.sources.tables.documents import JsonDocument
from jaxenc.sources.tables.lines import JsonLines, PathList
from jaxenc.sources.tables.parquet import Parquet

TABLE_FORMATS = {
    "parquet": Format(Parquet, ("parquet", "pq")),
    "csv": Format(Delimited, ("csv",)),
    "tsv": Format(Delimited, ("tsv", "tab")),
    "jsonl": Format(JsonLines, ("jsonl", "ndjson")),
    "arrow": Format(Arrow, ("arrow", "arrows", "feather")),
    "json": Format(JsonDocument, ("json",)),
    "txt": Format(PathList, ("txt",)),
}
