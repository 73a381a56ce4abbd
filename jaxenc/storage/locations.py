"""What a path, URL or pipe is, what lies there, and how to name it without its secrets."""

import hashlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from jaxenc.errors import RequestError

T = TypeVar("T")
R = TypeVar("R")

PIPE_SAID = " It said: "
"""Precedes a pipe's own error text, which may repeat its secrets and so is never stored."""

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")
_EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}
_LIST_RATHER_THAN_ASK = 1000  # Objects in one remote folder from which a listing is cheaper.


class Entry(NamedTuple):
    name: str
    is_folder: bool


def scheme(url: str) -> str:
    """'' for a local path, 'pipe' for a command, 'http' for http(s), else the URL's scheme."""
    if url.startswith("pipe:"):
        return "pipe"
    found = _SCHEME.match(url)
    name = found[1].lower() if found else ""
    return "http" if name == "https" else name


def normalise(url: str) -> str:
    """Expands `~`, and turns a `file://` URL into a path."""
    url = url.removeprefix("file://")
    return url if scheme(url) else os.path.expanduser(url)


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of an object-store URL, and the path within it."""
    import fsspec

    name = scheme(url)
    options = {"requests_timeout": 300} if _EXTRAS.get(name) == "gcs" else {}
    try:
        # Listings aren't cached, since other workers write to the same folders.
        system = fsspec.filesystem(name, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        remedy = f"install jaxenc with its [{_EXTRAS[name]}] extra" if name in _EXTRAS else error
        raise RequestError(f"{redact(url)}: can't open {name}:// addresses: {remedy}") from None
    return system, url.split("://", 1)[1].rstrip("/")


def join(folder: str, name: str) -> str:
    return posixpath.join(folder, name) if name else folder


def redact(text: str) -> str:
    """`text` less the credentials and queries of any URL in it, and less what a pipe said."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text.partition(PIPE_SAID)[0])
    return re.sub(r"(/[^\s?]*)\?[^\s]*=[^\s]*", r"\1", text)


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def public_name(url: str) -> str:
    """A name for `url` that may be stored in a dataset which gets shared."""
    if scheme(url) == "pipe":
        shards = re.findall(r"[\s/'\":]([\w.-]+\.(?:tar|tgz|parquet|csv|tsv|jsonl))\b", redact(url))
        return f"pipe:{shards[-1] if shards else 'command'}#{short_hash(url)[:8]}"
    if scheme(url) == "http":
        bare = redact(url).partition("?")[0]
        return bare if bare == url else f"{bare}#{short_hash(url)[:8]}"
    return url


def in_parallel(function: Callable[[T], R], items: Iterable[T], *, threads: int = 32) -> list[R]:
    """`map`, for calls that mostly wait on a network."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def is_folder(url: str) -> bool:
    if scheme(url) in ("pipe", "http"):
        return False
    if not scheme(url):
        return os.path.isdir(url)
    system, path = filesystem(url)
    return bool(system.isdir(path))


def list_folder(url: str) -> list[Entry]:
    if not scheme(url):
        with os.scandir(url) as entries:
            return [Entry(entry.name, _leads_to_folder(entry)) for entry in entries]
    return [Entry(name, info["type"] == "directory") for name, info in list_remote(url).items()]


def _leads_to_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that points at itself.
        return False


def list_remote(url: str) -> dict[str, dict[str, Any]]:
    """fsspec's details of what lies directly in a remote folder, by name."""
    system, path = filesystem(url)
    try:
        found = system.ls(path, detail=True)
    except FileNotFoundError:
        return {}
    inside = (info for info in found if info["name"].rstrip("/") != path)
    return {posixpath.basename(info["name"].rstrip("/")): info for info in inside}


def size_of(url: str) -> int | None:
    """Bytes in a file, where that is known without reading it."""
    if scheme(url) in ("pipe", "http"):
        return None
    try:
        if not scheme(url):
            return os.path.getsize(url)
        system, path = filesystem(url)
        return int(system.size(path))
    except OSError:
        return None


def stamps(urls: Sequence[str]) -> list[str | None]:
    """For each file, a cheap mark that changes whenever its bytes may have. None if it is absent.

    A changed stamp proves nothing: copying a file changes it too. A pipe's stamp is its command's hash.
    """
    found: dict[str, str | None] = {}
    folders, single = defaultdict(list), []
    for url in dict.fromkeys(urls):
        if scheme(url) in ("", "pipe"):
            found[url] = _stamp(url)
        else:
            folders[posixpath.dirname(url)].append(url)
    for folder, inside in folders.items():
        if len(inside) < _LIST_RATHER_THAN_ASK or scheme(folder) == "http":
            single += inside
            continue
        listing = list_remote(folder)
        for url in inside:
            info = listing.get(posixpath.basename(url))
            found[url] = _remote_stamp(url, info) if info else None
    found.update(zip(single, in_parallel(_stamp, single), strict=True))
    return [found[url] for url in urls]


def _stamp(url: str) -> str | None:
    try:
        if scheme(url) == "pipe":
            return short_hash(url)
        if scheme(url) == "http":
            from jaxenc.storage import web

            return short_hash(url, web.version(url))
        if scheme(url):
            system, path = filesystem(url)
            return _remote_stamp(url, system.info(path))
        status = os.stat(url)
        return short_hash(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError:
        return None


def _remote_stamp(url: str, info: dict[str, Any]) -> str:
    marks = ("size", "generation", "crc32c", "ETag", "blob_id")
    return short_hash(url, [str(info.get(mark)) for mark in marks])
