"""Models at URLs, kept in a cache whose files are checked against their SHA-256 each time they are used."""

import contextlib
import hashlib
import http.client
import os
import posixpath
import re
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import tqdm

from jaxenc.errors import RequestError, describe
from jaxenc.models.checkpoints.locate import Files
from jaxenc.storage import locations

_TIMEOUT_SECONDS = 60
_Opener = Callable[[], AbstractContextManager[tuple[IO[bytes], int | None]]]


def without_secrets(url: str) -> str:
    """A URL without its user, password and query, which may sign it; anything else unchanged."""
    return re.sub(r"(?<=://)[^/]*@", "", re.split(r"[?#]", url)[0], count=1) if "://" in url else url


def url_files(url: str) -> tuple[Files, str]:
    """The tree that a URL points into, and the path in it. An http(s) URL is one file, alone."""
    if locations.scheme(url) == "http":
        return Files(lambda _: [], lambda _: _download(url), lambda _: without_secrets(url)), "file"
    filesystem, root = locations.filesystem(url)

    def label(path: str) -> str:
        return without_secrets(filesystem.unstrip_protocol(path))

    def entries(folder: str) -> list[str]:
        with _explained(label(folder)):
            found = filesystem.ls(folder, detail=True) if filesystem.isdir(folder) else []
        found = [entry for entry in found if entry["name"].strip("/") != folder.strip("/")]
        return sorted(
            posixpath.basename(e["name"].rstrip("/")) + "/" * (e["type"] == "directory") for e in found
        )

    def fetch(path: str) -> Path:
        @contextlib.contextmanager
        def opened() -> Iterator[tuple[IO[bytes], int | None]]:
            with filesystem.open(path, "rb") as file:
                yield file, filesystem.size(path)

        with _explained(label(path)):
            # A bucket's objects get replaced, as by a training run, so the key holds the version too.
            return _cached(f"{label(path)} {filesystem.ukey(path)}", label(path), opened, None)

    return Files(entries, fetch, label), root


def _download(url: str) -> Path:
    """A fragment `#sha256=HEX` states what the file must hash to."""

    @contextlib.contextmanager
    def opened() -> Iterator[tuple[IO[bytes], int | None]]:
        parts = urllib.parse.urlsplit(address)
        login, _, host = parts.netloc.rpartition("@")
        request = urllib.request.Request(
            parts._replace(netloc=host).geturl(), headers={"User-Agent": "jaxenc"}
        )
        if login:
            credentials = b64encode(urllib.parse.unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {credentials}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            if response.headers.get_content_type() == "text/html":  # Cached, it would outlast the outage.
                raise RequestError("this is a web page, not the file. Use the file's direct download link.")
            yield response, response.length

    address, _, fragment = url.partition("#")
    expected = fragment.removeprefix("sha256=").lower() if fragment.startswith("sha256=") else None
    with _explained(url):
        return _cached(address, without_secrets(url), opened, expected)


def _cached(key: str, label: str, opened: _Opener, expected: str | None) -> Path:
    """Each file is named by its checksum and renamed into place, so processes can share the cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home / "jaxenc" / "models" / hashlib.sha256(key.encode()).hexdigest()[:32]
    for path in folder.glob("[0-9a-f]" * 64):
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == path.name == (expected or path.name):
                return path
    folder.mkdir(parents=True, exist_ok=True)
    with opened() as (source, size), tempfile.TemporaryDirectory(dir=folder) as scratch:
        partial, digest = Path(scratch, "partial"), hashlib.sha256()
        bar = tqdm.tqdm(desc=label, total=size, unit="B", unit_scale=True, disable=None, leave=False)
        with bar, partial.open("wb") as target:
            while block := source.read(1 << 20):
                target.write(block)
                digest.update(block)
                bar.update(len(block))
        if size is not None and (received := partial.stat().st_size) != size:
            raise RequestError(f"the download stopped after {received:,} of {size:,} bytes. Try again.")
        if expected and digest.hexdigest() != expected:
            raise RequestError(f"its SHA-256 is {digest.hexdigest()}, not the stated {expected}.")
        return partial.replace(folder / digest.hexdigest())


@contextlib.contextmanager
def _explained(url: str) -> Iterator[None]:
    """Names the URL and the cause, whichever storage library raised it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RequestError):
            cause = describe(error)
        elif isinstance(error, urllib.error.HTTPError):
            error.close()
            cause = (
                f"the server answered {error.code} {error.reason}. Check the address and your access to it."
            )
        elif isinstance(error, http.client.InvalidURL):  # Its message would repeat the query.
            cause = "this is not a valid URL."
        elif isinstance(error, FileNotFoundError):
            cause = "no such file or folder."
        else:
            cause = (
                f"it isn't in the cache, and its download failed ({describe(error)}). Check the network."
                " Or download it elsewhere, and pass the file as the model."
            )
        raise RequestError(f"{without_secrets(url)}: {cause}") from None
