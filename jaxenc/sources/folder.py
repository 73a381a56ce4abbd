"""Folders of pictures and clips, with sidecar files, class folders or a metadata file."""

import os
import re
from collections.abc import Generator, Iterator

from jaxenc import text
from jaxenc.errors import SampleError, describe
from jaxenc.sources import grouping
from jaxenc.sources.base import Context, Input, Source, Unit, even_pieces
from jaxenc.sources.metadata import Metadata
from jaxenc.sources.sample import CLIPS, Sample, read_file
from jaxenc.sources.walk import Walk
from jaxenc.storage import locations
from jaxenc.threads import ordered_map

_FILES_A_UNIT = 1000
_SPLITS = re.compile(r"train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval", re.I)
_REMOTE_READERS = 16


class Folder(Source):
    """A unit is a range of paths, so files may be mended, added or removed in one that isn't finished."""

    def __init__(self, input: Input, context: Context) -> None:
        super().__init__(input, context)
        self._walk = Walk(input.url, input.only)
        self._labels = {name: label for label, name in enumerate(context.classes)}
        self._metadata: Metadata | None = None

    def split(self, index: int) -> list[Unit]:
        count, classes, described = 0, set(), False
        for path, _ in self._walk.groups():
            count += 1
            classes.add(_class_of(path))
            described = described or bool(self._walk.metadata_file(path))
        names = sorted(filter(None, classes))
        if len(names) > 1 and not described and not self._is_from_img2dataset(names):
            self.classes = names
        pieces = dict(even_pieces(count, self.context.shard_size or _FILES_A_UNIT))
        cuts = [path for i, (path, _) in enumerate(self._walk.groups()) if i and i in pieces]
        notes = {"labelled": True} if self.classes else None
        ranges = zip([None, *cuts], [*cuts, None], pieces.items(), strict=False)
        return [Unit(index, start, stop, size=b - a, notes=notes) for start, stop, (a, b) in ranges]

    def _is_from_img2dataset(self, folders: list[str]) -> bool:
        """Its numbered folders are shards, not classes."""
        names = {entry.name for entry in locations.list_folder(self.input.url)}
        if any(f"{folder}_stats.json" in names or f"{folder}.parquet" in names for folder in folders):
            return True
        path = next(self._walk.groups())[0]
        return bool(re.match(r"(\d{5,})/\1\d+\.", path))

    def stamp(self, unit: Unit) -> str | None:
        paths: dict[str, None] = {}
        try:
            for first, group in self._walk.groups(unit.start, unit.stop):
                paths.update({path: None for _, path in group.files})
                paths[self._walk.metadata_file(first) or first] = None
        except FileNotFoundError:
            return None
        return locations.short_hash(list(paths), locations.stamps([self._url(path) for path in paths]))

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        threads = _REMOTE_READERS if locations.scheme(self.input.url) else 1
        try:
            yield from ordered_map(self._load, self._listed(unit), threads)
        except Exception:
            self._walk, self._metadata = Walk(self.input.url, self.input.only), None  # A retry looks afresh.
            raise

    def _listed(self, unit: Unit) -> Iterator[tuple[Sample, grouping.Files]]:
        groups = (group for _, group in self._walk.groups(unit.start, unit.stop))
        seen, missing = set[str](), set[str]()
        metadata_path = None
        for key, found in grouping.samples(groups, self.context.fields, loose=True):
            paths = [text.from_file_name(path) for part, path in found if part.is_media]
            if not paths:
                continue
            seen.update(paths)
            rows: list[dict[str, object]] = []
            if path := self._walk.metadata_file(found[0][1]):
                if self._metadata is None or self._metadata.path != path:
                    self._metadata = Metadata(self.input.url, path, self.context)
                if path != metadata_path and self.input.only is None:
                    missing.update(self._metadata.paths(unit.start, unit.stop))
                metadata_path, rows = path, next(filter(None, map(self._metadata.rows_of, paths)), [])
            elif unit.notes and not any(part.member == "cls" for part, _ in found):
                rows = [{"label": self._labels.get(_class_of(paths[0]))}]
            for row in rows or [{}]:
                yield Sample(text.from_file_name(key), columns=row), found
        for path in sorted(missing - seen):
            yield (
                Sample(os.path.splitext(path)[0], problem=f"the metadata lists {path}, which isn't there"),
                [],
            )

    def _load(self, listed: tuple[Sample, grouping.Files]) -> Sample:
        sample, found = listed
        try:
            for part, path in found:
                sample.members[part.member] = read_file(self._url(path), clip=part.extension in CLIPS)
        except SampleError as error:
            sample.problem = describe(error)
        return sample

    def _url(self, path: str) -> str:
        return locations.join(self.input.url, path)


def _class_of(path: str) -> str:
    """The first folder on the path, passing over `train/` and its like."""
    folders = text.from_file_name(path).split("/")[:-1]
    return next((folder for folder in folders if not _SPLITS.fullmatch(folder)), "")
