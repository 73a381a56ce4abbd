"""Local copies of remote shards, keyed by the whole URL; the least recently used go first."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable
from typing import IO

from jaxenc.storage.scratch import Scratch, sweep

_SUFFIX = ".shard"  # The folder may hold the user's own files, which eviction must leave alone.


class ShardCache:
    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = os.path.expanduser(folder), limit

    def open(self, url: str, download: Callable[[], IO[bytes]]) -> IO[bytes]:
        """The copy of `url`, made now if need be. An open copy stays readable though evicted."""
        path = self._path(url)
        with contextlib.suppress(FileNotFoundError):
            os.utime(path)
            return open(path, "rb")
        staging = os.path.join(self._folder, "jaxenc-staging")
        with Scratch(staging) as scratch:
            with download() as remote, open(scratch.path, "wb") as local:
                shutil.copyfileobj(remote, local, 1 << 20)
            copy = open(scratch.path, "rb")  # noqa: SIM115 - The caller closes it.
            os.replace(scratch.path, path)
        sweep(staging)
        self._evict()
        return copy

    def forget(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._path(url))

    def _path(self, url: str) -> str:
        return os.path.join(self._folder, hashlib.sha256(os.fsencode(url)).hexdigest() + _SUFFIX)

    def _evict(self) -> None:
        copies = []
        for entry in list(os.scandir(self._folder)):
            if entry.name.endswith(_SUFFIX) and len(entry.name) == 64 + len(_SUFFIX):
                with contextlib.suppress(FileNotFoundError):
                    copies.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        room = self._limit
        for _, size, path in sorted(copies, reverse=True):
            if size <= room:
                room -= size
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
