"""The table of input formats. A new one is a file in this package and a row here."""

import posixpath
import re

from jaxenc.sources.base import Context, Format, Input, Source
from jaxenc.sources.converted import Converted
from jaxenc.sources.encoded import Encoded
from jaxenc.sources.folder import Folder
from jaxenc.sources.frame_folders import FrameFolders
from jaxenc.sources.joins.source import joined
from jaxenc.sources.memory import Memory
from jaxenc.sources.npy_folders import NpyFolders
from jaxenc.sources.sample import MEDIA
from jaxenc.sources.tables.formats import TABLE_FORMATS
from jaxenc.sources.tar.source import WebDataset
from jaxenc.sources.tfds import Tfds
from jaxenc.sources.zips import Zip, ZipsWithMetadata

FORMATS = {
    "webdataset": Format(WebDataset, ("tar", "tgz", "tbz2", "txz", "tzst")),
    **TABLE_FORMATS,
    "zip": Format(Zip, ("zip",)),
    "folder": Format(Folder),
    "frames": Format(FrameFolders),
    "npy": Format(NpyFolders),
    "zips_with_metadata": Format(ZipsWithMetadata),
    "tfds": Format(Tfds),
    "converted": Format(Converted),
    "memory": Format(Memory),
    "encoded": Format(Encoded),
}
NAMED_FORMATS = tuple(name for name in FORMATS if name not in ("zips_with_metadata", "memory", "encoded"))
"""What `--input_format` takes."""

LOOSE = "loose"
"""Stands for the format of a picture or clip that is given by its own path."""

_BY_EXTENSION = {extension: name for name, format in FORMATS.items() for extension in format.extensions}


def kind_of(url: str) -> str | None:
    """The format that a file's name announces."""
    name = re.sub(r"\.(gz|bz2|xz|zst)$", "", url.lower())
    extension = posixpath.splitext(name)[1][1:]
    return LOOSE if extension in MEDIA else _BY_EXTENSION.get(extension)


def open_source(input: Input, context: Context) -> Source:
    return joined(plain_source(input, context))


def plain_source(input: Input, context: Context) -> Source:
    return FORMATS[input.format].source(input, context)
