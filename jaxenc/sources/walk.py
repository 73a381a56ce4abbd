"""A folder's files as groups, in the sorted order of their paths, one folder in memory at a time."""

import os
from collections.abc import Iterator

from jaxenc.sources import grouping
from jaxenc.sources.grouping import Group
from jaxenc.sources.sample import sniff
from jaxenc.storage import locations, streams

METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_MAYBE_MEDIA = ("bin", "dat", "img", "image", "picture", "php")  # Or no extension, or a number.


class Walk:
    """Group payloads are paths relative to `root`. With `only`, no other picture is seen."""

    def __init__(self, root: str, only: frozenset[str] | None = None) -> None:
        self._root, self._only = root, only
        self._folders = only and {path[: i + 1] for path in only for i, c in enumerate(path) if c == "/"}
        self._listings: dict[int, tuple[str, list[tuple[str, Group | None]], str | None]] = {}

    def groups(self, start: str | None = None, stop: str | None = None) -> Iterator[tuple[str, Group]]:
        """The groups that hold a picture or clip, each after the path of its first one, within a range."""
        return self._walk("", start or "", stop, ())

    def metadata_file(self, path: str) -> str | None:
        """The nearest Hub-style metadata file at or above the file `path`."""
        pieces = path.split("/")[:-1]
        folders = ["".join(f"{piece}/" for piece in pieces[:depth]) for depth in range(len(pieces) + 1)]
        return next(filter(None, (self._list(folder)[1] for folder in reversed(folders))), None)

    def _walk(
        self, folder: str, start: str, stop: str | None, above: tuple[str, ...]
    ) -> Iterator[tuple[str, Group]]:
        url = locations.join(self._root, folder)
        real = url if locations.scheme(url) else os.path.realpath(url)
        if real in above:  # A link to a folder that we are already in.
            return
        for path, group in self._list(folder)[0]:
            if stop is not None and path >= stop:
                return
            if group is None and (path >= start or start.startswith(path)):
                yield from self._walk(path, start, stop, (*above, real))
            elif group and path >= start:
                yield path, group

    def _list(self, folder: str) -> tuple[list[tuple[str, Group | None]], str | None]:
        """Groups and subfolders (None), sorted. The last listing at each depth is kept for the next unit."""
        depth = folder.count("/")
        if depth not in self._listings or self._listings[depth][0] != folder:
            self._listings[depth] = (folder, *self._read(folder))
        return self._listings[depth][1:]

    def _read(self, folder: str) -> tuple[list[tuple[str, Group | None]], str | None]:
        items: list[tuple[str, Group | None]] = []
        stems: dict[str, grouping.Files] = {}
        entries = sorted(locations.list_folder(locations.join(self._root, folder)))
        for name, is_folder in entries:
            path = folder + name
            if is_folder:
                if not grouping.is_hidden(name) and (
                    self._only is None or f"{path}/" in (self._folders or ())
                ):
                    items.append((f"{path}/", None))
            elif parsed := grouping.parse_name(path):
                if self._only is None or path in self._only or not parsed[1].is_media:
                    stems.setdefault(parsed[0], []).append((parsed[1], path))
        for stem, files in stems.items():
            group = grouping.with_sniffed_media(Group(stem, files), self._sniff)
            if first := next((path for part, path in group.files if part.is_media), None):
                items.append((first, group))
        metadata = next((folder + name for name in METADATA_FILES if (name, False) in entries), None)
        return sorted(items, key=lambda item: item[0]), metadata

    def _sniff(self, path: str) -> str | None:
        extension = os.path.splitext(path)[1][1:].lower()
        url = locations.join(self._root, path)
        if (extension.isalpha() and extension not in _MAYBE_MEDIA) or self._only is not None:
            return None
        if not locations.scheme(url) and not os.path.isfile(url):
            return None
        try:
            with streams.open_uncached(url, timeout=300) as file:
                return sniff(file.read(16))
        except PermissionError:
            return None
