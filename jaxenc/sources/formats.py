"""The table of input formats. A new one is a file in this package and a row here."""

from jaxenc.sources.base import Context, Format, Input, Source
from jaxenc.sources.converted import Converted
from jaxenc.sources.folder import Folder
from jaxenc.sources.joins import joined
from jaxenc.sources.tables.formats import TABLE_FORMATS
from jaxenc.sources.tfds import Tfds
from jaxenc.sources.webdataset import WebDataset

FORMATS = {
    "webdataset": Format(WebDataset, ("tar", "tgz", "tbz2", "txz", "tzst")),
    **TABLE_FORMATS,
    "folder": Format(Folder),
    "tfds": Format(Tfds),
    "converted": Format(Converted),
}


def open_source(input: Input, context: Context) -> Source:
    return joined(FORMATS[input.format].source(input, context))
