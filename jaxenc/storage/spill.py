"""Holds bodies until their turn comes: in memory up to a budget, and beyond it in a file without a name."""

import os
import tempfile
import threading
from collections.abc import Iterator
from typing import IO

BLOCK = 1 << 16


class Spill:
    """Threads may share one. The file is made when first needed, and its freed blocks are used again."""

    def __init__(self, memory: int) -> None:
        self._memory_left = memory
        self.held = 0
        """Bytes in memory and on disk together."""
        self.disk_failed = False
        """If so, all further blocks stay in memory, and the caller should stop adding more."""
        self._file: IO[bytes] | None = None
        self._free: list[int] = []
        self._end, self._closed = 0, False
        self._lock = threading.Lock()

    def put(self, block: bytes) -> bytes | tuple[int, int]:
        """The block itself, or its offset and length in the file. It has at most BLOCK bytes."""
        with self._lock:
            if len(block) > self._memory_left and not (self.disk_failed or self._closed):
                try:
                    return self._write(block)
                except OSError:
                    self.disk_failed = True
            self._memory_left -= len(block)
            self.held += len(block)
            return block

    def _write(self, block: bytes) -> tuple[int, int]:
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - See `close`.
        offset = self._free.pop() if self._free else self._end
        if os.pwrite(self._file.fileno(), block, offset) < len(block):
            raise OSError("the disk is full")
        self._end = max(self._end, offset + BLOCK)
        self.held += BLOCK
        return offset, len(block)

    def get(self, place: bytes | tuple[int, int]) -> bytes:
        if isinstance(place, bytes):
            return place
        with self._lock:
            assert self._file is not None
            return os.pread(self._file.fileno(), place[1], place[0])

    def free(self, place: bytes | tuple[int, int]) -> None:
        with self._lock:
            if isinstance(place, bytes):
                self._memory_left += len(place)
                self.held -= len(place)
                return
            self._free.append(place[0])
            self.held -= BLOCK
            if self._file and not self._closed and len(self._free) * BLOCK == self._end:
                self._file.truncate(0)
                self._free, self._end = [], 0

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._file:
                self._file.close()


class Body:
    """Bytes that are added piece by piece. Without a spill they all stay in memory."""

    __slots__ = ("_places", "_spill", "size")

    def __init__(self, spill: Spill | None = None) -> None:
        self._spill = spill or Spill(memory=1 << 62)
        self._places: list[bytes | tuple[int, int]] = []
        self.size = 0

    def append(self, data: bytes) -> None:
        self._places += (self._spill.put(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK))
        self.size += len(data)

    def blocks(self) -> Iterator[bytes]:
        return map(self._spill.get, self._places)

    def take(self) -> bytes:
        """Returns the bytes, and frees their room."""
        data = b"".join(self.blocks())
        self.clear()
        return data

    def clear(self) -> None:
        for place in self._places:
            self._spill.free(place)
        self._places, self.size = [], 0
