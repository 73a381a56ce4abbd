"""A zip is read as the folder that unpacking it would give: sorted, with its classes, splits and metadata."""

import contextlib
import functools
import posixpath
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxenc import text
from jaxenc.errors import RequestError, SampleError, UnitError, describe
from jaxenc.sources import grouping, splits
from jaxenc.sources.base import Source, SplitChoice, Unit, damage_in
from jaxenc.sources.folder import Folder, Metadata
from jaxenc.sources.sample import MAX_MEMBER_BYTES, File, Sample
from jaxenc.sources.trees import METADATA_FILES, REMOTE_READERS, ListedFile, Tree, Walk, files_under
from jaxenc.sources.zip_file import Member, ZipFile
from jaxenc.storage import locations

_MAX_TABLE_BYTES = 16 << 30
_MAX_DEPTH = 64
_NAMES_TO_PLACE_A_ZIP = 200


class _Placed(NamedTuple):
    """A zip whose folder `inside` appears in the tree as the folder `at`."""

    archive: ZipFile
    at: str = ""
    inside: str = ""

    def name_of(self, path: str) -> str | None:
        return self.inside + path.removeprefix(self.at) if path.startswith(self.at) else None


class _Unpacked(Tree):
    """The members of some zips; and the metadata `tables` beside them, as URLs by their paths."""

    def __init__(self, zips: list[_Placed], tables: dict[str, str] | None = None) -> None:
        self.zips, self._tables = zips, tables or {}
        self.readers = REMOTE_READERS if any(placed.archive.is_remote for placed in zips) else 1
        if any(placed.archive.is_temporary_copy for placed in zips):
            self.files_a_unit = 1 << 60  # Every host that took a unit would download all of it.

    def list(self, folder: str) -> tuple[Sequence[ListedFile], object]:
        if folder.count("/") > _MAX_DEPTH:
            raise RequestError(f"the zip has folders more than {_MAX_DEPTH} deep")
        found: dict[str, int] = {}
        for placed in self.zips:
            if (name := placed.name_of(folder)) is not None:
                for path, size in placed.archive.list(name):
                    found[placed.at + path.removeprefix(placed.inside)] = size
            elif placed.at.startswith(folder):
                found[placed.at[: placed.at.index("/", len(folder)) + 1]] = 0
        found |= {
            path: 0 for path in self._tables if path.startswith(folder) and "/" not in path[len(folder) :]
        }
        return [ListedFile(path, size) for path, size in found.items()], None

    def _find(self, path: str) -> tuple[ZipFile, Member]:
        names = ((placed.archive, placed.name_of(path)) for placed in self.zips)
        found = [(archive, member) for archive, name in names if name and (member := archive.find(name))]
        if len({member.crc for _, member in found}) != 1:
            raise SampleError(
                f"the zips hold different files called {path}" if found else f"no zip has {path}"
            )
        return found[0]

    def read(self, path: str, *, clip: bool) -> bytes | File:
        archive, member = self._find(path)
        return archive.read(member, MAX_MEMBER_BYTES)

    def head(self, path: str) -> bytes:
        with contextlib.suppress(SampleError):
            archive, member = self._find(path)
            return archive.head(member)
        return b""

    @contextlib.contextmanager
    def as_url(self, path: str) -> Iterator[str]:
        if path in self._tables:
            yield self._tables[path]
            return
        with tempfile.NamedTemporaryFile(prefix="jaxenc-") as copy:
            try:
                archive, member = self._find(path)
                archive.copy(member, copy, _MAX_TABLE_BYTES)
            except SampleError as error:
                raise UnitError(describe(error)) from None
            copy.flush()
            yield copy.name


class Zip(Folder):
    details_type = bool
    """True if planning couldn't list the zip, and so knew nothing of its folders."""

    def open_tree(self) -> Tree:
        url, access = self.input.url, self.context.access
        try:
            return _Unpacked([_Placed(ZipFile(url, access, self.context.name_encoding))])
        except Exception:
            if cache := access.cache_for(url):
                cache.forget(url)  # Or a zip repaired at its source would never be seen.
            raise

    @functools.cached_property
    def _damage(self) -> str | None:
        return damage_in(lambda: self.census)

    def damage(self) -> str | None:
        return self._damage

    def folders_if_cheap(self) -> Iterable[str] | None:
        return None if self._damage else super().folders_if_cheap()

    def split(self, index: int, chosen: SplitChoice | None = None) -> list[Unit]:
        if self._damage:  # It fails when it is read, and waits there to be repaired.
            return [Unit(index, split=chosen, details=True)]
        return super().split(index, chosen)

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        if unit.details:
            self.forget()
            folders = self.census.counts
            may_matter = (it and (self.context.classes or splits.suspected(it)) for it in folders)
            if len(folders) > 1 or any(may_matter):
                raise RequestError(
                    f"it has folders such as {max(folders)!r}, which may be classes or splits that the plan "
                    "lacks, since the zip was damaged when the job began. Start again with another --output"
                )
        yield from super().read(unit)

    stamp = Source.stamp  # That of the one file, which a job asks for once for all its units.


class ZipsWithMetadata(Zip):
    """A folder with its pictures in zips, and a metadata file beside them, as is common on the Hub."""

    _opened_at: object = None
    _left_out: list[_Placed]
    """The zips that `--input_split` rules out by their names, once the tree is open."""
    _zip_splits: set[str]

    def _files(self) -> dict[str, str]:
        """The URLs of its zips and metadata files, by their paths."""
        root = self.input.url
        found = {url.removeprefix(root).lstrip("/"): url for url in files_under(root)}
        return {
            it: url for it, url in found.items() if _is_zip(it) or posixpath.basename(it) in METADATA_FILES
        }

    def stamp(self, unit: Unit) -> str | None:
        try:
            files = self._files()
        except FileNotFoundError:
            return None
        return locations.short_hash(list(files), locations.stamps(list(files.values()))) if files else None

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        if self._opened_at != (stamp := self.stamp(unit)):
            self._opened_at = stamp
            self.forget()
        yield from super().read(unit)

    def zip_splits(self) -> set[str]:
        """The splits that only a zip's name gives, since its members' paths don't."""
        return set() if self._damage else self._zip_splits

    def is_left_out(self, path: str, unit: Unit) -> bool:
        return super().is_left_out(path, unit) or any(
            (name := placed.name_of(path)) and placed.archive.find(name) for placed in self._left_out
        )

    def folders(self) -> Iterable[str]:
        own = super().folders()
        others = Walk(_Unpacked(self._left_out), encoded_field=self.context.encoded_field).groups()
        return {*own, *(text.from_file_name(path.rpartition("/")[0]) for path, _ in others)}

    def open_tree(self) -> Tree:
        files, wanted = self._files(), self.context.split
        tables = {path: url for path, url in files.items() if not _is_zip(path)}
        metadata = functools.cache(lambda path: Metadata(tables[path], path, self.context))
        found, self._zip_splits = list[tuple[_Placed, str | None]](), set()
        for path in filter(_is_zip, files):
            archive = ZipFile(files[path], self.context.access, self.context.name_encoding)
            above = [table for table in tables if path.startswith(_folder_of(table))]
            nearest = max(above, key=lambda table: table.count("/"), default=None)
            placed = _place(archive, path, metadata(nearest) if nearest else None)
            split = splits.of_file(path, wanted)
            if split and not _shows_a_split(placed, wanted):
                self._zip_splits.add(split)
            found.append((placed, split))
        kept, self._left_out = list[_Placed](), []
        for placed, split in found:
            is_kept = not wanted or not self._zip_splits or (split and splits.is_same(split, wanted))
            (kept if is_kept else self._left_out).append(placed)
        return _Unpacked(kept, tables)


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def _folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _shows_a_split(placed: _Placed, wanted: str | None) -> bool:
    names = placed.archive.first_names(_NAMES_TO_PLACE_A_ZIP)
    paths = (placed.at + name.removeprefix(placed.inside) for name in names)
    return bool(splits.found_in(map(posixpath.dirname, paths), wanted))


def _place(archive: ZipFile, path: str, metadata: Metadata | None) -> _Placed:
    """Where the metadata expects the members: beside the zip, under its name, or without its top folder."""
    folder, stem = _folder_of(path), posixpath.splitext(path)[0]
    if metadata is None:
        return _Placed(archive, f"{stem}/")
    names = list(archive.first_names(_NAMES_TO_PLACE_A_ZIP))
    tops = [top for top, _ in archive.list("") if top.endswith("/") and not grouping.is_hidden(top[:-1])]
    places = [_Placed(archive, at) for at in (folder, f"{stem}/", f"{path}/", _folder_of(metadata.path))]
    if len(tops) == 1 and all(name.startswith(tops[0]) for name in names if grouping.parse_name(name)):
        places.append(_Placed(archive, folder, tops[0]))

    def matches(placed: _Placed) -> int:
        return sum(bool(metadata.rows_of(placed.at + name.removeprefix(placed.inside))) for name in names)

    return max(places, key=matches)
