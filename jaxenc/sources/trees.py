"""A tree of files on disk or in a bucket, and the walk through its groups in the sorted order of their paths.

`zips` has the third kind of tree. Few folders are in memory at a time.
"""

import abc
import bisect
import collections
import contextlib
import dataclasses
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxenc.format.manifest import PROGRESS
from jaxenc.progress import Activity
from jaxenc.sources import grouping
from jaxenc.sources.grouping import Group, is_hidden
from jaxenc.sources.sample import File, read_file, sniff
from jaxenc.storage import locations, remote_file, streams
from jaxenc.storage.failures import AccessDenied

FILES_A_UNIT = 1000
REMOTE_READERS = 16
_BUCKET_LISTING_SECONDS = 60.0
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_MAYBE_MEDIA = ("bin", "dat", "img", "image", "picture", "php")  # Or no extension, or a number.
_GROUPS_KEPT = 20_000  # Besides those of the folders that are being walked.


class ListedFile(NamedTuple):
    path: str
    """From the tree's root. A folder's ends with a slash."""
    size: int = 0
    """Known where files are read ahead."""
    mark: str = ""
    """Changes with the file's bytes, where a listing gives that away."""


class Tree(abc.ABC):
    readers = 1
    """How many files are best read at once."""
    files_a_unit = FILES_A_UNIT

    @abc.abstractmethod
    def list(self, folder: str) -> tuple[Sequence[ListedFile], object]:
        """What lies directly in `folder`, which is '' or ends with a slash; and the listing's version."""

    def is_current(self, folder: str, version: Any, start: str, stop: str | None) -> bool:
        """Whether a listing still holds for the paths from `start` to `stop`, and for their sidecars."""
        return True

    def identity(self, folder: str) -> str:
        """The same for a folder and for a link to it."""
        return folder

    @abc.abstractmethod
    def read(self, path: str, *, clip: bool) -> bytes | File:
        """Raises SampleError for what is wrong with this one file."""

    @abc.abstractmethod
    def head(self, path: str) -> bytes:
        """Enough of a file's start to tell its kind."""

    def stamps(self, entries: Sequence[ListedFile]) -> Sequence[str | None]:
        """Of files that the walk has just passed."""
        return [entry.mark for entry in entries]

    def table_stamp(self, table: ListedFile) -> str | None:
        """Of a metadata file, which may lie outside the range that was walked."""
        return self.stamps([table])[0]

    @abc.abstractmethod
    def as_url(self, path: str) -> contextlib.AbstractContextManager[str]:
        """Where a table's reader can open the file."""


class _Files(Tree):
    def __init__(self, root: str) -> None:
        self._root = root

    def _url(self, path: str) -> str:
        return locations.join(self._root, path)

    def read(self, path: str, *, clip: bool) -> bytes | File:
        return read_file(self._url(path), clip=clip, look_in_zips=False)

    def head(self, path: str) -> bytes:
        try:
            with streams.open_uncached(self._url(path), timeout=300) as file:
                return file.read(16)
        except PermissionError:
            return b""

    def table_stamp(self, table: ListedFile) -> str | None:
        return locations.stamps([self._url(table.path)])[0]

    @contextlib.contextmanager
    def as_url(self, path: str) -> Iterator[str]:
        yield self._url(path)


class _Disk(_Files):
    def list(self, folder: str) -> tuple[Sequence[ListedFile], object]:
        version = self._version(folder)
        # A file that is added within the same tick of the file system's clock leaves the time as it is.
        tick = 0.05 if version[-1] % 1_000_000_000 else 2.0
        is_settled = abs(time.time() - version[-1] / 1e9) > tick
        found = locations.list_folder(self._url(folder))
        entries = [
            ListedFile(f"{folder}{name}/" if is_folder else folder + name) for name, is_folder in found
        ]
        return entries, version if is_settled else None

    def _version(self, folder: str) -> tuple[int, ...]:
        status = os.stat(self._url(folder))
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def is_current(self, folder: str, version: Any, start: str, stop: str | None) -> bool:
        return bool(self._version(folder) == version)

    def identity(self, folder: str) -> str:
        return os.path.realpath(self._url(folder))

    def stamps(self, entries: Sequence[ListedFile]) -> Sequence[str | None]:
        return locations.stamps([self._url(entry.path) for entry in entries])

    def head(self, path: str) -> bytes:
        try:
            status = locations.local_status(self._url(path))
        except AccessDenied:
            return b""
        return super().head(path) if status and stat.S_ISREG(status.st_mode) else b""


class _Bucket(_Files):
    """A bucket doesn't say when a folder changed, and listing a flat one takes a request a thousand files.

    So a folder is listed whole once, and then only over each unit's range. Where the store can't list a
    range, a listing serves for a minute, or for twenty times as long as it took. A new source lists afresh.
    """

    readers = REMOTE_READERS

    def list(self, folder: str) -> tuple[Sequence[ListedFile], object]:
        started = time.monotonic()
        entries = self._entries(folder, None, None)
        if not entries and not folder:
            raise FileNotFoundError(f"there is nothing in {self._root}")
        now = time.monotonic()
        return entries, (entries, now + max(_BUCKET_LISTING_SECONDS, 20 * (now - started)))

    def _entries(self, folder: str, first: str | None, last: str | None) -> Sequence[ListedFile]:
        entries = []
        for name, info in locations.list_remote(self._url(folder), first, last).items():
            if info["type"] == "directory":
                entries.append(ListedFile(f"{folder}{name}/"))
            else:
                mark = locations.short_hash(remote_file.version(info))
                entries.append(ListedFile(folder + name, int(info.get("size") or 0), mark))
        return _between(sorted(entries), folder, first, last)

    def is_current(self, folder: str, version: Any, start: str, stop: str | None) -> bool:
        entries, deadline = version
        if not locations.lists_ranges(self._root):
            return bool(time.monotonic() < deadline)
        first = _stem_in(folder, start) if start.startswith(folder) else None
        last = _stem_in(folder, stop) + "0" if stop and stop.startswith(folder) else None  # After . and /
        return self._entries(folder, first, last) == _between(entries, folder, first, last)


def _stem_in(folder: str, path: str) -> str:
    return path[len(folder) :].partition("/")[0].partition(".")[0]


def _between(
    entries: Sequence[ListedFile], folder: str, first: str | None, last: str | None
) -> Sequence[ListedFile]:
    start = bisect.bisect_left(entries, (folder + (first or ""),))
    return entries[start : bisect.bisect_left(entries, (folder + last,)) if last else None]


def open_tree(root: str) -> Tree:
    return _Bucket(root) if locations.scheme(root) else _Disk(root)


def files_under(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """The URLs of all files but hidden ones, and those in a job's output, in sorted order."""
    real = folder if locations.scheme(folder) else os.path.realpath(folder)
    entries = locations.list_folder(folder)
    if real not in above and (PROGRESS, True) not in entries:
        for name, is_folder in sorted(entries, key=lambda entry: entry.name + "/" * entry.is_folder):
            if not is_hidden(name):
                url = locations.join(folder, name)
                yield from files_under(url, (*above, real)) if is_folder else [url]


@dataclasses.dataclass
class _Listing:
    items: list[tuple[str, Group | None]]
    """Groups and subfolders (None), sorted."""
    ignored: list[str]
    """The files that are part of no group, sorted."""
    metadata: ListedFile | None
    version: object
    checked_in: int
    """The last walk during which it was known to be current."""


class Walk:
    """Group payloads are the tree's entries. With `only`, no other picture is seen."""

    def __init__(
        self,
        tree: Tree,
        only: frozenset[str] | None = None,
        progress: Activity | None = None,
        encoded_field: str | None = None,
    ):
        self._encoded_field = encoded_field
        self.tree, self._only, self._progress = tree, only, progress or Activity()
        self._folders = {path[: i + 1] for path in only or () for i, c in enumerate(path) if c == "/"}
        self._listings: dict[str, _Listing] = {}
        self._groups_kept = self._walks = 0

    def groups(
        self,
        start: str | None = None,
        stop: str | None = None,
        *,
        enters: Callable[[str], bool] = lambda folder: True,
        ignored: collections.Counter[str] | None = None,
    ) -> Iterator[tuple[str, Group]]:
        """The groups that hold a picture or clip, each after the path of its first one, within a range.

        Each call sees the folders as they are now. It counts the range's other files in `ignored`.
        """
        self._walks += 1
        return self._walk("", start or "", stop, enters, ignored, ())

    def metadata_file(self, folder: str) -> ListedFile | None:
        """The nearest Hub-style metadata file at or above `folder`, which has no slash at its end."""
        above = ["", *itertools.accumulate(f"{name}/" for name in folder.split("/") if name)]
        return next(filter(None, (self._list(folder).metadata for folder in reversed(above))), None)

    def _walk(
        self,
        folder: str,
        start: str,
        stop: str | None,
        enters: Callable[[str], bool],
        ignored: collections.Counter[str] | None,
        above: tuple[str, ...],
    ) -> Iterator[tuple[str, Group]]:
        identity = self.tree.identity(folder)
        if identity in above:  # A link to a folder that we are already in.
            return
        listing = self._list(folder, start, stop)
        items, others = listing.items, listing.ignored
        if ignored is not None:
            end = None if stop is None else bisect.bisect_left(others, stop)
            ignored.update(map(grouping.extension_of, others[bisect.bisect_left(others, start) : end]))
        for at in range(max(0, bisect.bisect_left(items, start, key=lambda item: item[0]) - 1), len(items)):
            path, group = items[at]
            if stop is not None and path >= stop:
                return
            if group is None and (path >= start or start.startswith(path)) and enters(path):
                yield from self._walk(path, start, stop, enters, ignored, (*above, identity))
            elif group and path >= start:
                yield path, group

    def _list(self, folder: str, start: str = "", stop: str | None = None) -> _Listing:
        listing = self._listings.get(folder)
        if listing and (
            listing.checked_in == self._walks or self.tree.is_current(folder, listing.version, start, stop)
        ):
            listing.checked_in = self._walks
            return listing
        self._forget(folder)
        while self._groups_kept > _GROUPS_KEPT:
            if (oldest := next((f for f in self._listings if not folder.startswith(f)), None)) is None:
                break
            self._forget(oldest)
        listing = self._listings[folder] = self._read(folder)
        self._groups_kept += 1 + len(listing.items)
        return listing

    def _forget(self, folder: str) -> None:
        if listing := self._listings.pop(folder, None):
            self._groups_kept -= 1 + len(listing.items)

    def _read(self, folder: str) -> _Listing:
        items: list[tuple[str, Group | None]] = []
        stems: dict[str, grouping.Files] = {}
        tables: dict[str, ListedFile] = {}
        entries, version = self.tree.list(folder)
        for entry in sorted(entries):
            self._progress.count += 1
            path, name = entry.path, entry.path[len(folder) :]
            if path.endswith("/"):
                if not grouping.is_hidden(name[:-1]) and (self._only is None or path in self._folders):
                    items.append((path, None))
            elif parsed := grouping.parse_name(path):
                if name in METADATA_FILES:
                    tables[name] = entry
                else:
                    stems.setdefault(parsed[0], []).append((parsed[1], entry))
        ignored: list[str] = []
        for group in _with_sidecars_of_other_spelling(stems):
            if self._encoded_field:
                group = grouping.with_codes_as_media(group, self._encoded_field)
            if self._only is not None and grouping.has_media(group.files):
                group.files[:] = [it for it in group.files if it[1].path in self._only or not it[0].is_media]
            else:
                group = group if self._only is not None else self._with_sniffed_media(group)
                ignored += () if grouping.has_media(group.files) else (it.path for _, it in group.files)
            # A mask's name may sort far from its picture's.
            if media := sorted((bool(part.middle), it.path) for part, it in group.files if part.is_media):
                items.append((media[0][1], group))
        items.sort(key=lambda item: item[0])
        metadata = next((tables[name] for name in METADATA_FILES if name in tables), None)
        return _Listing(items, sorted(ignored), metadata, version, self._walks)

    def _with_sniffed_media(self, group: Group) -> Group:
        def sniffed(entry: ListedFile) -> str | None:
            extension = os.path.splitext(entry.path)[1][1:].lower()
            is_other = extension.isalpha() and extension not in _MAYBE_MEDIA
            return None if is_other and not grouping.has_caption(group) else sniff(self.tree.head(entry.path))

        return grouping.with_captioned_file(grouping.with_sniffed_media(group, sniffed))


def _with_sidecars_of_other_spelling(stems: dict[str, grouping.Files]) -> Iterator[Group]:
    """Files without a picture go to the one picture whose name differs only in how accents are composed."""
    spellings: dict[str, list[str]] = collections.defaultdict(list)
    for stem in stems:
        if not stem.isascii():
            spellings[grouping.composed(stem)].append(stem)
    for alike in spellings.values():
        pictures = [stem for stem in alike if grouping.has_media(stems[stem])]
        for stem in alike if len(pictures) == 1 else ():
            if stem != pictures[0] and not dict(stems[stem]).keys() & dict(stems[pictures[0]]):
                stems[pictures[0]] += stems.pop(stem)
    return itertools.starmap(Group, stems.items())
