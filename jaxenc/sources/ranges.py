"""A file that can be read at any offset: on disk, in a bucket, or on a server that serves ranges."""

import collections
import io
import os
import stat
from typing import IO

from jaxenc.errors import UnitError
from jaxenc.storage import locations
from jaxenc.storage import ranges as remote
from jaxenc.storage.ranges import Ranges
from jaxenc.storage.streams import Access

_BUFFER = 1 << 16
_LARGEST_BLOCK = 16 << 20
_BYTES_KEPT = 3 * _LARGEST_BLOCK
_WORTH_A_REQUEST = 4 << 20  # A shorter gap is quicker to read through than to jump over.


class OnDisk:
    """Closes `file` when the last reference goes, since members that are yet to be read point here."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = os.fstat(file.fileno()).st_size

    def read_at(self, offset: int, count: int) -> bytes:
        return os.pread(self.file.fileno(), count, offset)

    def __del__(self) -> None:
        self.file.close()


def open_ranges(url: str, access: Access) -> Ranges | None:
    """None for a pipe, and for a server that only sends whole files. The cache is passed by."""
    if locations.scheme(url):
        return remote.open_ranges(url, access.read_timeout, access.retries)
    status = locations.local_status(url)
    return None if status and not stat.S_ISREG(status.st_mode) else OnDisk(open(url, "rb", buffering=0))


class Window:
    """The part of a file that holds an inner archive."""

    def __init__(self, whole: Ranges, start: int, size: int) -> None:
        self._whole, self._start, self.size = whole, start, size

    def read_at(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        return self._whole.read_at(self._start + offset, count) if count > 0 else b""


class ReadAhead:
    """Few requests for a remote file that is mostly read in order. For one thread.

    Blocks grow while reads follow each other closely, and shrink again after a jump.
    """

    def __init__(self, file: Ranges) -> None:
        self._remote, self.size = file, file.size
        self._blocks: collections.deque[tuple[int, bytes]] = collections.deque()
        self._end, self._block_size = -_WORTH_A_REQUEST, _BUFFER

    def read_at(self, offset: int, count: int) -> bytes:
        stop, head = min(offset + count, self.size), b""
        for start, block in self._blocks:
            if start <= offset + len(head) < start + len(block):
                head += block[offset + len(head) - start : stop - start]
        offset += len(head)
        if offset >= stop:
            return head
        if stop - offset >= _LARGEST_BLOCK or 0 < self._end - offset <= _BYTES_KEPT:  # Large, or jumped over.
            return head + self._remote.read_at(offset, stop - offset)
        if 0 <= offset - self._end < _WORTH_A_REQUEST:
            start, self._block_size = self._end, min(2 * self._block_size, _LARGEST_BLOCK)
        else:
            start, self._block_size = offset, _BUFFER
        block = self._remote.read_at(start, max(stop - start, self._block_size))
        self._blocks.append((start, block))
        self._end = start + len(block)
        while len(self._blocks) > 16 or sum(len(block) for _, block in self._blocks) > _BYTES_KEPT:
            self._blocks.popleft()
        return head + block[offset - start : stop - start]


def read_exactly(file: Ranges, offset: int, count: int) -> bytes:
    data = file.read_at(offset, count)
    if len(data) < count:
        raise UnitError("the archive was cut short while it was being read")
    return data


def as_stream(file: Ranges, start: int = 0) -> IO[bytes]:
    """A seekable stream with a position of its own."""
    raw = remote.RangeReader(file)
    raw.seek(start)
    return io.BufferedReader(raw, _BUFFER)
