"""The table of input formats. A new one is a file in this package and a row here."""

from typing import NamedTuple

from jaxenc.sources.base import Context, Input, Source
from jaxenc.sources.converted import Converted
from jaxenc.sources.delimited import Delimited
from jaxenc.sources.folder import Folder
from jaxenc.sources.lines import JsonLines
from jaxenc.sources.parquet import Parquet
from jaxenc.sources.tfds import Tfds
from jaxenc.sources.webdataset import WebDataset


class Format(NamedTuple):
    source: type[Source]
    extensions: tuple[str, ...] = ()
    """Empty for a format whose input is a folder."""


FORMATS = {
    "webdataset": Format(WebDataset, ("tar", "tgz", "tbz2", "txz", "tzst")),
    "parquet": Format(Parquet, ("parquet", "pq")),
    "csv": Format(Delimited, ("csv",)),
    "tsv": Format(Delimited, ("tsv", "tab")),
    "jsonl": Format(JsonLines, ("jsonl", "ndjson")),
    "folder": Format(Folder),
    "tfds": Format(Tfds),
    "converted": Format(Converted),
}


def open_source(input: Input, context: Context) -> Source:
    return FORMATS[input.format].source(input, context)
