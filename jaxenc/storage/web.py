"""Files on a web server, at addresses that the user gave. URLs in data go to `transforms.download`."""

import contextlib
import functools
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any

from jaxenc.errors import StorageError
from jaxenc.storage import client, failures
from jaxenc.storage.connections import Timer
from jaxenc.storage.failures import RETRIES, TransientError, retried
from jaxenc.storage.redaction import without_secrets

_EMPTY = 416  # The status with which a server refuses the first byte of an empty file.


@contextlib.contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        error.args = (f"{without_secrets(url)}: {error}",)
        raise


def _get(url: str, timeout: float, span: str | None = None) -> client.Reply:
    with _naming(url):
        reply = client.get(url, Timer(silence=timeout), {"Range": f"bytes={span}"} if span else None)
    if reply.status == 200 or (span and reply.status == 206) or (span == "0-0" and reply.status == _EMPTY):
        return reply
    reply.close()
    wait = reply.headers.get("Retry-After")
    raise failures.for_status(reply.status, reply.reason, without_secrets(url), wait)


def _first_byte(url: str, timeout: float, retries: int) -> client.Reply:
    """For its headers. Signed URLs refuse HEAD."""
    with retried(lambda: _get(url, timeout, "0-0"), retries) as reply:
        return reply


def _validator(reply: client.Reply) -> str | None:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified")


def _get_rest(url: str, timeout: float, start: int, stop: int, size: int, of: str | None) -> client.Reply:
    """A range of the same version `of` the file that was begun."""
    try:
        reply = _get(url, timeout, f"{start}-{stop - 1}")
    except FileNotFoundError:
        raise StorageError(f"{without_secrets(url)}: it was removed while it was being read") from None
    span = reply.headers.get("Content-Range", "")
    if reply.status != 206 or not span.startswith(f"bytes {start}-"):
        problem = "the server didn't send the range of bytes asked for"
    elif not span.endswith((f"/{size}", "/*")) or _validator(reply) != of:
        problem = "it changed while it was being read"
    else:
        return reply
    reply.close()
    raise StorageError(f"{without_secrets(url)}: {problem}")


def version(url: str, retries: int = RETRIES) -> list[str | None]:
    """The headers that tell one version of a file from another."""
    headers = _first_byte(url, 30, retries).headers
    return [headers.get(name) for name in ("ETag", "Last-Modified", "Content-Range", "Content-Length")]


class Download(io.RawIOBase):
    """A file, read in order. A reply that breaks off is continued if the server allows, or else raises."""

    _reply: client.Reply | None = None

    def __init__(self, url: str, timeout: float, retries: int = RETRIES) -> None:
        self._url, self._timeout, self.retries, self._at = url, timeout, retries, 0
        self._reply = reply = retried(lambda: _get(url, timeout), retries)
        self._version = _validator(reply)
        self.content_type = reply.headers.get_content_type()
        self._unzipped = None
        if reply.headers.get("Content-Encoding") == "gzip":  # Though we didn't ask for it.
            self._unzipped = gzip.GzipFile(fileobj=reply, mode="rb")  # type: ignore[call-overload]
        self.size = None if self._unzipped else reply.length
        self._resumable = bool(self.size and self._version and reply.headers.get("Accept-Ranges") == "bytes")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = retried(lambda: self._read(len(buffer)), self.retries if self._resumable else 0)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        if self._reply is None:
            if not self._resumable or not self.size:
                raise StorageError(f"{without_secrets(self._url)}: the reply broke off")
            self._reply = _get_rest(self._url, self._timeout, self._at, self.size, self.size, self._version)
        try:
            with _naming(self._url):
                try:
                    data: bytes = (self._unzipped or self._reply).read(count)
                except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                    raise TransientError(f"the compressed reply is damaged: {error}") from None
                if count and not data and self._at < (self.size or 0):
                    raise TransientError(f"the reply stopped after {self._at:,} of {self.size:,} bytes")
                return data
        except StorageError:
            self._reply.close()
            self._reply = None
            raise

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
        super().close()


class Ranges:
    """A file on a server that serves ranges."""

    def __init__(self, url: str, timeout: float, retries: int, size: int, version: str | None) -> None:
        self._url, self._timeout, self._retries, self._version = url, timeout, retries, version
        self.size = size

    @classmethod
    def open(cls, url: str, timeout: float, retries: int = RETRIES) -> "Ranges | None":
        """None if the server doesn't serve ranges."""
        reply = _first_byte(url, timeout, retries)
        size = reply.headers.get("Content-Range", "").rpartition("/")[2]
        if reply.status != 206 or not size.isdigit():
            return None
        return cls(url, timeout, retries, int(size), _validator(reply))

    def read_at(self, offset: int, count: int) -> bytes:
        stop, data = min(offset + count, self.size), b""
        while (start := offset + len(data)) < stop:  # A server may send less than was asked for.
            data += retried(functools.partial(self._read, start, stop), self._retries)
        return data

    def _read(self, start: int, stop: int) -> bytes:
        reply = _get_rest(self._url, self._timeout, start, stop, self.size, self._version)
        with reply, _naming(self._url):
            if not (data := reply.read(stop - start)):
                raise TransientError("the server sent none of the bytes asked for")
            return data
