"""Folders of pictures and clips, with sidecar files, class folders or a metadata file."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import posixpath
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from jaxenc import text
from jaxenc.errors import RequestError, SampleError, describe
from jaxenc.sources import grouping, labels, splits
from jaxenc.sources.base import Context, FileSource, SplitChoice, Unit, even_pieces
from jaxenc.sources.grouping import Group, composed
from jaxenc.sources.joins.index import Facts, RowsByName, normalized, storable, store
from jaxenc.sources.sample import CLIPS, Sample
from jaxenc.sources.tables.formats import open_whole
from jaxenc.sources.tables.table import Row, names_media_file
from jaxenc.sources.trees import FILES_A_UNIT, ListedFile, Tree, Walk, open_tree
from jaxenc.storage import locations
from jaxenc.storage.database import Database, temporary_index
from jaxenc.threads import ordered_map

_PATH_COLUMNS = ("filename", "file", "path", "imagepath", "image")
_BYTES_READ_AHEAD = 128 << 20

_Listed = tuple[Sample, grouping.Files]


class Metadata:
    """The rows of the table at `url`, which is `path` in its tree. It is a join whose rule is known."""

    def __init__(self, url: str, path: str, context: Context) -> None:
        self.path = path
        table, unit = open_whole(url, path, context)
        self.notes = table.notes(unit)
        self.others: dict[str, str] = {}
        """By column, the first picture that a row names apart from its own sample's files."""

        def build(database: Database) -> Facts:
            def entries() -> Iterator[tuple[list[str], tuple[str, Row]]]:
                for picture, row in map(self._picture_and_fields, table.rows(unit)):
                    database.run("insert into paths values (?)", picture)
                    yield [picture], (picture, row)

            database.script("create table paths (path text); create index in_order on paths (path)")
            return store(database, entries(), Facts())

        self._index = temporary_index(build)
        self._rows = RowsByName(self._index)
        if not self._rows.facts.rows:
            raise RequestError(f"{path} has no rows. To encode the pictures without it, remove it")

    def _picture_and_fields(self, row: Row) -> tuple[str, Row]:
        if isinstance(row, str):
            raise RequestError(f"{self.path}: {row}")
        names = {name.lower().replace("_", "").replace(" ", ""): name for name in row}
        usual = (names[name] for name in _PATH_COLUMNS if name in names)
        column = "file_name" if "file_name" in row else next(usual, None)
        if column is None:
            raise RequestError(
                f"{self.path} has no file_name column, only {', '.join(row)}. If its rows are the samples, "
                "give that file as --input; if it isn't about the pictures, rename it"
            )
        picture = self._path_of(str(row.pop(column) or ""))
        for name, cell in row.items():
            if name not in self.others and isinstance(cell, str) and names_media_file(cell):
                own, other = map(grouping.parse_name, (picture, path := self._path_of(cell)))
                if own and other and own[0] != other[0] and not path.startswith(("/", "../")):
                    self.others[name] = path
        return picture, row

    def _path_of(self, cell: str) -> str:
        name = storable(cell).strip().replace("\\", "/") or "(an empty name)"
        return posixpath.normpath(posixpath.join(posixpath.dirname(self.path), name))

    def rows_of(self, path: str) -> list[dict[str, Any]]:
        """Those that spell `path` as it is; or else those that spell its accents otherwise."""
        found = self._rows.values_of([normalized(path)])
        exact = [row for written, row in found if written == path]
        return exact or [row for written, row in found if composed(written) == composed(path)]

    def paths(self, start: str | None, stop: str | None) -> Iterator[str]:
        """As the rows spell them."""
        query = "select path from paths where path >= ?1 and (?2 is null or path < ?2) order by path"
        return (path for (path,) in self._index.each(query, start or "", stop))


@dataclasses.dataclass
class Census:
    """What one walk through the whole input found."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    """The number of groups in each folder."""
    has_metadata: bool = False
    stray_mask: tuple[str, str] | None = None
    """See `grouping.stray_mask`."""


class Folder(FileSource):
    """A unit is a range of paths, so files may be mended, added or removed in one that isn't finished."""

    _metadata: tuple[object, Metadata] | None = None

    def open_tree(self) -> Tree:
        return open_tree(self.input.url)

    @functools.cached_property
    def walk(self) -> Walk:
        return Walk(self.open_tree(), self.input.only, self.context.progress, self.context.encoded_field)

    @functools.cached_property
    def census(self) -> Census:
        census = Census()
        for folder, groups in itertools.groupby(self.walk.groups(), lambda it: it[0].rpartition("/")[0]):
            stems = {group.stem for _, group in groups}
            census.stray_mask = census.stray_mask or grouping.stray_mask(stems)
            census.has_metadata = census.has_metadata or bool(self.walk.metadata_file(folder))
            census.counts[text.from_file_name(folder)] += len(stems)
        return census

    def folders(self) -> Iterable[str]:
        return self.census.counts

    def folders_if_cheap(self) -> Iterable[str] | None:
        return self.census.counts

    def archive_names(self) -> Iterable[str]:
        return [self.input.name] if self.census.counts else []

    def split(self, index: int, chosen: SplitChoice | None = None) -> list[Unit]:
        count = sum(count for it, count in self.census.counts.items() if splits.takes_folder(chosen, it))
        pieces = dict(even_pieces(count, self.context.shard_size or self.walk.tree.files_a_unit))
        self.context.progress.start(f"dividing {self.input.name} into shards")
        groups = self._groups(Unit(index, split=chosen))
        cuts = [path for i, (path, _) in enumerate(groups) if i and i in pieces]
        ranges = zip([None, *cuts], [*cuts, None], pieces.items(), strict=False)
        return [Unit(index, start, stop, size=b - a, split=chosen) for start, stop, (a, b) in ranges]

    def is_left_out(self, path: str, unit: Unit) -> bool:
        """Whether a picture that the metadata lists belongs to another split than the one that is read."""
        return not splits.takes_folder(unit.split, path.rpartition("/")[0])

    def _groups(
        self, unit: Unit, ignored: collections.Counter[str] | None = None
    ) -> Iterator[tuple[str, Group]]:
        chosen = unit.split
        if chosen is None:
            return self.walk.groups(unit.start, unit.stop, ignored=ignored)

        def enters(folder: str) -> bool:
            split = splits.of_folder(folder, chosen.name) or ""
            is_final = splits.is_plain(split) and splits.is_split_folder(chosen.name)
            return not is_final or splits.takes(chosen, split)

        found = self.walk.groups(unit.start, unit.stop, enters=enters, ignored=ignored)
        return (item for item in found if splits.takes_folder(chosen, item[0].rpartition("/")[0]))

    def stamp(self, unit: Unit) -> str | None:
        entries: dict[ListedFile, None] = {}
        tables: dict[ListedFile, None] = {}
        folder = None
        try:
            for first, group in self._groups(unit):
                entries.update({entry: None for _, entry in group.files})
                if folder != (folder := first.rpartition("/")[0]):
                    if table := self.walk.metadata_file(folder):
                        tables[table] = None
        except FileNotFoundError:
            if not locations.is_folder(self.input.url):
                return None
            return f"changing-{os.urandom(8).hex()}"  # A folder went while it was being listed.
        tree = self.walk.tree
        stamps = [*tree.stamps(list(entries)), *map(tree.table_stamp, tables)]
        return locations.short_hash([entry.path for entry in (*entries, *tables)], stamps)

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        try:
            readers = self.walk.tree.readers
            if readers == 1:
                yield from map(self._load, self._listed(unit))
            else:
                for some in _in_portions(self._listed(unit)):
                    yield from ordered_map(self._load, some, readers)
        except Exception:
            self.forget()  # A retry looks afresh.
            raise

    def outlines(self, unit: Unit) -> Generator[Sample, None, None]:
        for sample, found in self._listed(unit):
            sample.members = {part.member: b"" for part, _ in found}
            yield sample

    def forget(self) -> None:
        self._metadata = None
        vars(self).pop("walk", None)
        vars(self).pop("census", None)

    def _listed(self, unit: Unit) -> Iterator[_Listed]:
        groups = (group for _, group in self._groups(unit, self.context.ignored))
        seen, missing = set[str](), set[str]()
        folder, table, metadata = None, None, None
        known = self.context.fields | {(self.context.encoded_field or "").removesuffix(".npy")} - {"", "npy"}
        for key, found in grouping.Grouper(known, loose=True).samples(groups):
            paths = [text.from_file_name(entry.path) for part, entry in found if part.is_media]
            if not paths:
                self.context.ignored.update(grouping.extension_of(entry.path) for _, entry in found)
                continue
            seen.update(map(composed, paths))
            if folder != (folder := found[0][1].path.rpartition("/")[0]):
                if table != (table := self.walk.metadata_file(folder)):
                    metadata = self._read_metadata(table) if table else None
                    if metadata and self.input.only is None:
                        self._require_no_partners(metadata, unit)
                        missing.update(metadata.paths(unit.start, unit.stop))
            rows: list[dict[str, object]] = []
            notes = metadata.notes if metadata else []
            if metadata:
                rows, *others = [*filter(None, map(metadata.rows_of, paths))] or [[]]
                if any(repr(other) != repr(rows) for other in others):
                    problem = f"{' and '.join(paths[:2])} are one sample, but differ in {metadata.path}"
                    yield Sample(text.from_file_name(key), problem=problem), []
                    continue
            elif unit.class_root is not None and not any(part.member == "cls" for part, _ in found):
                inside = paths[0].removeprefix(unit.class_root).rpartition("/")[0]
                rows = [{"label": self.context.label_of(labels.in_tree(inside, self.context.labels_by_name))}]
            for row in rows or [{}]:
                yield Sample(text.from_file_name(key), columns=row, notes=[*notes]), found
        for path in sorted(missing):
            if composed(path) not in seen and not self.is_left_out(path, unit):
                problem = f"the metadata lists {path}, which isn't there"
                yield Sample(os.path.splitext(path)[0], problem=problem), []

    def _require_no_partners(self, metadata: Metadata, unit: Unit) -> None:
        """A row's control or source would be taken for a sample that has no row."""
        for column, path in metadata.others.items():
            if not metadata.rows_of(path) and not self.is_left_out(path, unit):
                with contextlib.suppress(SampleError):  # There is no such file.
                    self.walk.tree.read(path, clip=True)
                    raise RequestError(
                        f"{metadata.path} names a second picture in {column!r}, and {path} would become a "
                        "sample of its own. Give that table as --input, unpacked if it is in a zip. Each "
                        "row is then a sample, and --image_fields or --pixel_fields can name its columns"
                    )

    def _read_metadata(self, table: ListedFile) -> Metadata:
        version = (table.path, self.walk.tree.table_stamp(table))
        if self._metadata is None or self._metadata[0] != version:
            with self.walk.tree.as_url(table.path) as url:
                self._metadata = (version, Metadata(url, table.path, self.context))
        return self._metadata[1]

    def _load(self, listed: _Listed) -> Sample:
        """A new sample, since whatever still holds `listed` mustn't hold the files' bytes too."""
        planned, found = listed
        sample = Sample(planned.key, columns=planned.columns, problem=planned.problem, notes=planned.notes)
        try:
            for part, entry in found:
                sample.members[part.member] = self.walk.tree.read(entry.path, clip=part.extension in CLIPS)
        except SampleError as error:
            sample.problem = describe(error)
        return sample


def _in_portions(listed: Iterable[_Listed]) -> Iterator[list[_Listed]]:
    """Runs of samples that may all be in memory at once."""
    some, held = list[_Listed](), 0
    for item in listed:
        size = sum(entry.size for _, entry in item[1])
        if some and (held + size > _BYTES_READ_AHEAD or len(some) >= FILES_A_UNIT):
            yield some
            some, held = [], 0
        some.append(item)
        held += size
    yield some
