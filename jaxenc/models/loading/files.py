"""A model's files, wherever they are, and how messages name them."""

import contextlib
import dataclasses
import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxenc.errors import RequestError, describe


@dataclasses.dataclass(frozen=True)
class Files:
    """A tree of files, wherever it is. Paths are joined with `/`."""

    entries: Callable[[str], list[str]]
    """A folder's own entries, its subfolders with a final `/`; none if it isn't a folder."""
    fetch: Callable[[str], Path]
    """A local copy of a file."""
    label: Callable[[str], str]
    """How messages name a path."""


def entries_among(paths: Collection[str], folder: str) -> list[str]:
    """`Files.entries` for a tree that is known as a flat list of its files."""
    prefix = f"{folder.rstrip('/')}/" if folder else ""
    inside = (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
    return sorted({"".join(path.partition("/")[:2]) for path in inside} - {""})


@dataclasses.dataclass(frozen=True)
class Folder:
    files: Files
    path: str

    @property
    def label(self) -> str:
        return self.files.label(self.path)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.files, posixpath.join(self.path, name))

    def entries(self) -> list[str]:
        return self.files.entries(self.path)

    def fetch(self, name: str) -> Path:
        if name not in self.entries():
            raise RequestError(f"{self.label}: there is no {name}.")
        local = self.files.fetch((self / name).path)
        with errors_naming((self / name).label):
            refuse_lfs_pointer(local)
        return local

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and name not in self.entries():
            return {}
        local = self.fetch(name)
        with errors_naming((self / name).label):
            try:
                content = json.loads(local.read_bytes())
            except ValueError as error:
                raise RequestError(f"this is not valid JSON ({error}). Copy or download it again.") from error
            if not isinstance(content, dict):
                raise RequestError("this should be a JSON object.")
        return content


def all_shards(path: str) -> list[str]:
    """`model-00001-of-00003.safetensors` stands for all three, and any other file for itself."""
    if not (shard := re.fullmatch(r"(.*)-\d{5}-of-(?!0{5})(\d{5})(\.\w+)", path)):
        return [path]
    stem, count, suffix = shard.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


@contextlib.contextmanager
def errors_naming(label: str) -> Iterator[None]:
    """Puts a file's name before whatever is found wrong with it."""
    try:
        yield
    except (RequestError, OSError) as error:
        raise RequestError(f"{label}: {describe(error)}") from error


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise RequestError("this is a Git LFS pointer, not the file. Run `git lfs pull` in its clone.")


def first_few(names: Iterable[str]) -> str:
    """For a message about a list that may be long."""
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")
