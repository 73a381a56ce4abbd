"""From a table's cell to a picture's bytes: held in the cell, in a file, or at a URL."""

import math
import os
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxenc.errors import SampleError
from jaxenc.fetch.wrapping import unwrap
from jaxenc.sources import zip_lookup
from jaxenc.sources.sample import CLIPS, File, Sample, read_file, sniff
from jaxenc.storage import locations


class Reference(NamedTuple):
    """A cell that points to a file."""

    name: str
    """Under which the file goes into `Sample.fetched`."""
    cell: Any
    trusted: bool = False


def is_empty(cell: Any) -> bool:
    """In any of the ways that tables say so: null, blank text, pandas' NaN, or a Hub struct of nulls."""
    if isinstance(cell, dict):
        return all(map(is_empty, cell.values()))
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def embedded(cell: Any) -> bytes | None:
    """The file that a cell holds: as bytes, in a Hub-style struct, or spelled out as text."""
    if isinstance(cell, dict):
        cell = cell.get("bytes")
    if isinstance(cell, str) and len(cell) > 40:
        data = unwrap(cell.encode(errors="replace"))
        return data if sniff(data[:16]) else None
    return unwrap(cell) if isinstance(cell, bytes) else None


def reference(cell: Any) -> str | None:
    """The path or URL in a cell."""
    if isinstance(cell, dict):
        cell = cell.get("path") or cell.get("url") or cell.get("src")
    return cell.strip() if isinstance(cell, str) else None


def extension(path: str) -> str:
    return posixpath.splitext(path.partition("?")[0] if "://" in path else path)[1][1:].lower()


def locate(path: str, base: str) -> str:
    """Where a path in a table at `base` leads. It can't name a pipe, or leave a remote table's store."""
    if locations.scheme(path) or "\0" in path:
        raise SampleError(
            f"a URL in the data must be http or https, not {locations.public_name(path)[:80]!r}"
        )
    if locations.scheme(base):
        path = posixpath.normpath(path.replace("\\", "/"))
        kind, _, folder = base.partition("://")
        joined = posixpath.normpath(posixpath.join(folder, path))
        if joined.split("/")[0] != folder.split("/")[0] or "::" in path:
            raise SampleError(f"the path {path!r} leads out of the table's own store")
        return f"{kind}://{joined}"
    exact = os.path.join(base or os.getcwd(), path)
    return exact if "\\" not in path or os.path.lexists(exact) else exact.replace("\\", "/")


class Location(NamedTuple):
    url: str
    is_download: bool = False
    is_own_server: bool = False
    """Whether it lies beside a table whose server the user named, which may then be a private one."""
    name_encoding: str | None = None
    """Of the names in a zip that it leads into."""


def location(cell: Any, sample: Sample, *, trusted: bool = False) -> Location:
    """With `trusted`, the cell came from the user's own template, which may name a bucket."""
    path = reference(cell)
    if not path:
        raise SampleError("the cell is empty" if not cell else "the cell holds no picture, path or URL")
    if locations.scheme(path) == "http":
        return Location(path, is_download=True)
    url = path if trusted and locations.scheme(path) not in ("", "pipe") else locate(path, sample.base)
    if locations.scheme(url) == "http" and not zip_lookup.names_member(url):
        return Location(url, is_download=True, is_own_server=True)
    return Location(url, name_encoding=sample.name_encoding)


def locations_of(references: list[Reference], sample: Sample) -> dict[str, Location]:
    return {name: location(cell, sample, trusted=trusted) for name, cell, trusted in references}


def public_urls(places: Mapping[str, Location]) -> dict[str, str]:
    """Empty unless all are downloads that the data names. A file beside a table may be replaced."""
    if all(place.is_download and not place.is_own_server for place in places.values()):
        return {name: place.url for name, place in places.items()}
    return {}


def read(place: Location) -> bytes | File:
    """A file on disk, in a bucket, or inside a zip."""
    return read_file(place.url, clip=extension(place.url) in CLIPS, name_encoding=place.name_encoding)
