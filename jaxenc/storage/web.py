"""Shards served over http(s), at addresses that the user gave. URLs found in data go to `fetch`."""

import io
from typing import Any

import requests

from jaxenc.errors import UnitError

_AS_STORED = {"Accept-Encoding": "identity"}


def _get(url: str, timeout: float, span: str | None = None) -> requests.Response:
    headers = _AS_STORED | ({"Range": f"bytes={span}"} if span else {})
    reply = requests.get(url, headers=headers, timeout=timeout, stream=True)
    if not reply.ok:
        reply.close()
        raise OSError(f"HTTP {reply.status_code} {reply.reason}")
    return reply


def version(url: str) -> list[str | None]:
    """The headers that tell one version of a file from another. Signed URLs refuse HEAD."""
    with _get(url, 30, "0-0") as reply:
        names = ("ETag", "Last-Modified", "Content-Range", "Content-Length")
        return [reply.headers.get(name) for name in names]


class Download(io.RawIOBase):
    """One reply, read in order. It raises if the reply ends before its declared length."""

    _reply: requests.Response | None = None

    def __init__(self, url: str, timeout: float) -> None:
        self._reply = _get(url, timeout)
        self._body = self._reply.raw
        self._body.decode_content = True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return int(self._body.readinto(buffer))

    def close(self) -> None:
        if self._reply is not None:
            self._reply.close()
        super().close()


class Ranges(io.RawIOBase):
    """A seekable file, read by range requests."""

    def __init__(self, url: str, timeout: float, size: int) -> None:
        self._url, self._timeout, self._size, self._at = url, timeout, size, 0

    @classmethod
    def open(cls, url: str, timeout: float) -> "Ranges | None":
        """None if the server doesn't serve ranges."""
        with _get(url, timeout, "0-0") as reply:
            size = reply.headers.get("Content-Range", "").rpartition("/")[2]
        return cls(url, timeout, int(size)) if reply.status_code == 206 and size.isdigit() else None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = (0, self._at, self._size)[whence] + offset
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._at)
        if count <= 0:
            return 0
        with _get(self._url, self._timeout, f"{self._at}-{self._at + count - 1}") as reply:
            if reply.status_code != 206 or len(reply.content) != count:
                raise UnitError(f"the server didn't send the {count} bytes asked for")
            buffer[:count] = reply.content
        self._at += count
        return count
