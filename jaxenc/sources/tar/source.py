"""WebDataset shards: a tar, plain or compressed, whose files share a key where they share a sample.

In a tar of tars that can be read by ranges, such as ImageNet's, each inner tar is a unit.
"""

import contextlib
import dataclasses
import functools
import itertools
import posixpath
import re
from collections.abc import Generator, Iterable, Iterator
from typing import Literal

from jaxenc.errors import UnitError
from jaxenc.sources import grouping, labels, splits
from jaxenc.sources.base import Context, FileSource, SplitChoice, Unit, damage_as, damage_in, is_damage
from jaxenc.sources.grouping import Files, Group, has_media
from jaxenc.sources.sample import Sample
from jaxenc.sources.tar import pieces
from jaxenc.sources.tar.headers import Member, archive_stem, is_archive
from jaxenc.sources.tar.pieces import Piece
from jaxenc.sources.tar.samples import (
    INNER_ARCHIVE,
    Regrouped,
    TarSamples,
    any_members,
    as_groups,
    has_picture,
    is_compressed,
    is_metadata,
    load,
    look_through,
    on_disk,
    plain_members,
    streamed_members,
    unread_metadata,
)
from jaxenc.storage import locations, streams
from jaxenc.storage.ranges import OnDisk, Ranges, ReadAhead, Window, as_stream
from jaxenc.storage.spill import spool

_LARGEST_COPY = 1 << 30  # A remote inner tar up to this size is copied to disk, where it can be regrouped.


@dataclasses.dataclass(frozen=True)
class InnerTar:
    """Where it lies in the outer tar, as a `Member` says."""

    name: str
    offset: int
    size: int
    start: int

    def open(self, outer: Ranges) -> Ranges:
        with damage_as(pieces.changed):
            member = next(plain_members(outer, self.start), None)
        if not member or InnerTar(*member[:4]) != self:
            raise pieces.changed(f"{self.name} has moved, or has another size")
        return content(member)


class OuterListing:
    """What one pass through the headers of a tar of tars finds."""

    def __init__(self, members: Iterable[Member], context: Context) -> None:
        self.inner_tars: list[InnerTar] = []
        self.with_pictures: list[str] = []
        """The names of those that may be classes."""
        self.has_own_samples = False
        self.damage = damage_in(lambda: self._add(members, context))

    def _add(self, members: Iterable[Member], context: Context) -> None:
        for member in members:
            if is_inner_tar(member):
                context.progress.count += 1
                if may_be_a_class(member.name, any_members(content(member))):
                    self.with_pictures.append(member.name)
                self.inner_tars.append(InnerTar(*member[:4]))
            elif is_metadata(member) and not context.joins.join:
                raise unread_metadata(member.name)
            elif parsed := grouping.parse_name(member.name):
                self.has_own_samples |= parsed[1].is_media or is_archive(member.name)


def is_inner_tar(member: Member) -> bool:
    if member.file is None or member.link or member.name.lower().endswith(".zip"):
        return False
    return is_archive(member.name) and grouping.parse_name(member.name) is not None


def content(member: Member) -> Ranges:
    assert member.file is not None
    return Window(member.file, member.offset, member.size)


def full_key(inner: str | None, key: str) -> str:
    """The key that a sample would have if each inner tar were unpacked into a folder of its name."""
    if inner is None:
        return key
    folder = archive_stem(inner)
    has_own_folder = key.startswith(posixpath.basename(folder) + "/")
    return posixpath.join(posixpath.dirname(folder) if has_own_folder else folder, key.lstrip("/"))


def may_be_a_class(name: str, members: Iterable[Member]) -> bool:
    """False for a tar without pictures, such as a devkit. A number or WordNet id is taken on trust."""
    if re.fullmatch(r"n?\d+", labels.of_archive(name)):
        return True
    try:
        return has_picture(members)
    except Exception as error:
        if not is_damage(error):
            raise
        return True  # It will have pictures once it is repaired.


def part_of(unit: Unit, name: str) -> Unit | None:
    """`unit` as it applies to the inner tar `name`. None if that is named after another split."""
    if not unit.split or not (split := splits.of_file(name, unit.split.name)):
        return unit
    return dataclasses.replace(unit, split=None) if splits.takes(unit.split, split) else None


@dataclasses.dataclass(frozen=True)
class TarDetails:
    """What a unit is, where it isn't simply the whole tar."""

    inner: InnerTar | None = None
    outer: Literal["all", "own samples"] | None = None
    """Of a tar of tars: all of one that can only be streamed, or what lies outside the inner tars."""
    piece: Piece | None = None
    is_regrouped: bool = False
    """Whether a piece's bookmark is a place in `Regrouped`, since the members lie apart."""


class CannotDivide(Exception):
    """The message says why not, and follows the tar's name."""


class WebDataset(FileSource):
    details_type = TarDetails
    _regrouped: tuple[object, Regrouped] | None = None

    @property
    def _is_remote(self) -> bool:
        return bool(locations.scheme(self.input.url))

    def members(self) -> Iterator[Member]:
        """In the cheapest way, for planning."""
        if file := self._plain_file():
            yield from plain_members(file)
        else:
            with streams.open_stream(self.input.url, self.context.access) as stream:
                yield from streamed_members(stream)

    def _plain_file(self) -> Ranges | None:
        """None if the tar is compressed, or can only be read from its start."""
        file = streams.open_ranges(self.input.url, self.context.access)
        if file is None or is_compressed(file):
            return None
        return ReadAhead(file) if self._is_remote else file

    def _file_of(self, details: TarDetails) -> Ranges:
        if (file := self._plain_file()) is None:
            raise pieces.changed("it is compressed now, or can't be read by ranges")
        return details.inner.open(file) if details.inner else file

    @functools.cached_property
    def outer_listing(self) -> OuterListing:
        return OuterListing(self.members(), self.context)

    def split(self, index: int, chosen: SplitChoice | None = None) -> list[Unit]:
        whole = Unit(index, split=chosen)
        if not self.context.nested:
            return [whole]
        if is_stream := not self._plain_file():
            self.context.progress.log(
                "warning: a tar of tars that is compressed or streamed is one shard, and is read twice: "
                "first for its classes. Give the plain tar, on disk or by ranges, to spread it over hosts"
            )
        if is_stream or self.outer_listing.damage:  # It fails at the damage, and waits there to be repaired.
            return [dataclasses.replace(whole, details=TarDetails(outer="all"))]
        parts = ((part_of(whole, inner.name), inner) for inner in self.outer_listing.inner_tars)
        units = [dataclasses.replace(part, details=TarDetails(inner)) for part, inner in parts if part]
        if self.outer_listing.has_own_samples or not units:
            units.append(dataclasses.replace(whole, details=TarDetails(outer="own samples")))
        return units

    def archive_names(self) -> Iterable[str]:
        if not self.context.nested:
            is_class = self.context.encoded_field or may_be_a_class(self.input.name, self.members())
            return [self.input.name] if is_class else []
        has_own = self.outer_listing.has_own_samples and not self.context.split
        return [*self.outer_listing.with_pictures, *([self.input.name] if has_own else [])]

    def folders(self) -> Iterable[str]:
        return self._folders

    def folders_if_cheap(self) -> Iterable[str] | None:
        if self.context.nested or not self.context.few_inputs or self._is_remote:
            return None
        with contextlib.suppress(UnitError):  # Reading it will report the damage.
            return self._folders if self._plain_file() else None
        return None

    @functools.cached_property
    def _folders(self) -> set[str]:
        folders = set()
        for inner, run in _runs(self.members(), opens_tars=self.context.nested):
            found = as_groups(any_members(content(inner)) if inner else run)
            for key, files in TarSamples(self.context, None, is_stream=False).of(found):
                self.context.progress.count += 1
                if has_media(files) or self.context.encoded_field:
                    folders.add(posixpath.dirname(full_key(inner.name if inner else None, key)))
        return folders

    def divide(self, unit: Unit) -> list[Unit]:
        """Pieces that give the samples of `unit`. The context must be the one that reading will have."""
        details = unit.details or TarDetails()
        if details.outer == "all" or not self._plain_file():
            raise CannotDivide("is compressed, or can only be read from its start")
        if is_compressed(file := self._file_of(details)):
            raise CannotDivide("holds compressed tars")
        with damage_as(lambda how: CannotDivide(f"can't be listed: {how}")):
            if not self._is_remote and not look_through(plain_members(file))[0]:
                details = dataclasses.replace(details, is_regrouped=True)
            unit = dataclasses.replace(unit, details=details)
            samples = TarSamples(self.context, unit.split, is_stream=self._is_remote)
            found = self._groups_from(unit, 0)
            found = _without_links(found) if self._is_remote else found
            return pieces.divide(unit, found, samples, self.context)

    def _groups_from(self, unit: Unit, start: int) -> Iterator[Group]:
        file = self._file_of(unit.details)
        if not unit.details.is_regrouped:
            yield from _own(unit, as_groups(plain_members(file, start)))
            return
        version = (unit.details.inner, self.stamp(unit))
        if self._regrouped is None or self._regrouped[0] != version:
            self._regrouped = (version, Regrouped(file))
        yield from _own(unit, self._regrouped[1].groups(start))

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        details: TarDetails = unit.details or TarDetails()
        inner = details.inner.name if details.inner else None
        try:
            if piece := details.piece:
                found = pieces.read(unit, piece, self._groups_from(unit, piece.bookmark.start), self.context)
                yield from self._samples(unit, inner, found, piece)
            elif inner:
                yield from self._inner(unit, inner, self._file_of(details), is_remote=self._is_remote)
            else:
                yield from self._from_start(unit, details)
        except Exception:
            if cache := self.context.access.cache_for(self.input.url):
                cache.forget(self.input.url)  # Or a shard repaired at its source would never be seen.
            raise

    def _from_start(self, unit: Unit, details: TarDetails) -> Iterator[Sample]:
        url, access = self.input.url, self.context.access
        with streams.open_stream(url, access) as stream:
            if details.outer != "all" and streams.is_on_disk(url, access) and stream.seekable():
                found = on_disk(OnDisk(stream), salvage=self.context.salvage)
                yield from self._whole(unit, None, found, is_stream=False)
                return
            for inner, run in _runs(streamed_members(stream), opens_tars=details.outer == "all"):
                if inner is None:
                    yield from self._whole(unit, None, as_groups(run), is_stream=True)
                elif part := part_of(unit, inner.name):
                    yield from self._inner(part, inner.name, content(inner), is_remote=False)

    def _inner(self, unit: Unit, name: str, file: Ranges, *, is_remote: bool) -> Iterator[Sample]:
        if is_stream := is_remote and file.size > _LARGEST_COPY:
            found = as_groups(streamed_members(as_stream(file)))
        else:
            file = OnDisk(spool(as_stream(file))) if is_remote else file
            found = on_disk(file, salvage=self.context.salvage)
        with damage_as(lambda how: UnitError(f"{name}: {how}")):
            yield from self._whole(unit, name, found, is_stream=is_stream)

    def _whole(
        self, unit: Unit, inner: str | None, found: Iterator[Group], *, is_stream: bool
    ) -> Iterator[Sample]:
        samples = TarSamples(self.context, unit.split, is_stream=is_stream)
        return self._samples(unit, inner, samples.of(_own(unit, found)), samples)

    def _samples(
        self, unit: Unit, inner: str | None, found: Iterable[tuple[str, Files]], part: Piece | TarSamples
    ) -> Iterator[Sample]:
        """The archives that `part` passed over come last, so that they move no place that seeds a crop."""
        for position, (key, files) in enumerate(found, unit.start or 0):
            sample = load(key, files)
            if isinstance(part, Piece):
                sample.origin = (unit.origin or 0, position)
            if inner:
                sample.key, sample.shard = full_key(inner, key), f"{self.input.name}/{inner}"
                if unit.class_root is not None and "cls" not in sample.members:
                    sample.columns["label"] = self.context.label_of(labels.of_archive(inner))
            yield sample
            del sample  # Its bytes needn't be held while the next one's are read.
        self.context.ignored.update(part.ignored)
        for name in part.archives:
            yield Sample(full_key(inner, name), problem=INNER_ARCHIVE)


def _runs(members: Iterator[Member], *, opens_tars: bool) -> Iterable[tuple[Member | None, Iterator[Member]]]:
    """Each inner tar that is to be opened; and with None, each run of the other members."""
    if not opens_tars:
        return [(None, members)]
    return itertools.groupby(members, lambda member: member if is_inner_tar(member) else None)


def _own(unit: Unit, found: Iterator[Group]) -> Iterator[Group]:
    """The inner tars of an outer one are units of their own."""
    if not unit.details or unit.details.outer != "own samples":
        return found
    rest = (Group(stem, [f for f in files if not is_inner_tar(f[1])]) for stem, files in found)
    return (group for group in rest if group.files)


def _without_links(found: Iterator[Group]) -> Iterator[Group]:
    """Whether a remote tar's links are followed depends on --cache_dir, which a plan mustn't."""
    for group in found:
        if any(member.link for _, member in group.files):
            raise UnitError("it holds links")
        yield group
