"""Files being written. Each is locked by its writer, so those of a killed one can be told and removed."""

import contextlib
import fcntl
import os
import shutil
import uuid
from typing import Self


class Scratch:
    """A new empty file or folder inside `parent`. Closing removes it, unless it was renamed."""

    def __init__(self, parent: str, *, folder: bool = False) -> None:
        while True:
            os.makedirs(parent, exist_ok=True)
            self.path = os.path.join(parent, f"{uuid.uuid4().hex}.partial")
            # Another worker's sweep may take the parent, or this entry before it is locked.
            with contextlib.suppress(FileNotFoundError):
                if folder:
                    os.mkdir(self.path)
                flags = os.O_RDONLY if folder else os.O_RDWR | os.O_CREAT | os.O_EXCL
                self._descriptor = os.open(self.path, flags, 0o666)
                with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                if os.path.exists(self.path):
                    return
                os.close(self._descriptor)

    def close(self) -> None:
        if self._descriptor >= 0:
            _remove(self.path)
            os.close(self._descriptor)
            self._descriptor = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def sweep(parent: str) -> None:
    """Removes the entries of `parent` whose writers are gone, then `parent` if that empties it."""
    with contextlib.suppress(OSError):
        for name in os.listdir(parent):
            path = os.path.join(parent, name)
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path)
                finally:
                    os.close(descriptor)
        os.rmdir(parent)


def _remove(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
