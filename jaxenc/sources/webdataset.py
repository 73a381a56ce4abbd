"""WebDataset shards: a tar, plain or compressed, whose files share a key where they share a sample."""

import array
import collections
import contextlib
import itertools
import os
import re
import sqlite3
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any

import numpy as np

from jaxenc.errors import UnitError
from jaxenc.sources import grouping, tar
from jaxenc.sources.base import Source, Unit
from jaxenc.sources.grouping import Group
from jaxenc.sources.sample import MASK_NAMES, Sample, sniff
from jaxenc.storage import streams

_MEMBERS_KEPT = 40_000  # Some 20 MB. A larger tar has its headers parsed a second time.
_PAPERWORK = re.compile(r"(^|/)(readme|licen[cs]e|copying|notice|notes|credits|changelog)[^/]*$", re.I)


class WebDataset(Source):
    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        url, access = self.input.url, self.context.access
        try:
            with streams.open_stream(url, access) as stream:
                if streams.is_on_disk(url, access) and stream.seekable():
                    yield from self._samples(self._file_groups(stream), None)
                else:
                    yield from self._samples(_groups(streams.decompressed(stream)), _Strays())
        except Exception:
            if cache := access.cache_for(url):
                cache.forget(url)  # Or a shard repaired at its source would never be seen.
            raise

    def _file_groups(self, file: IO[bytes]) -> Iterator[Group]:
        """Looks through the names first: it costs little, and finds a cut before any work is done."""
        try:
            content = streams.decompressed(file)
            in_order, listing = _survey(tar.members(content, with_data=False, seekable=content is file))
        except Exception:
            if not self.context.salvage:
                raise
            in_order, listing = True, None
        file.seek(0)
        content = streams.decompressed(file)
        if in_order and listing and content is file:
            for stem, files in listing:
                yield Group(stem, [(part, _with_data(file, member)) for part, member in files])
        elif in_order:
            yield from _groups(content)
        else:
            with contextlib.nullcontext(file) if content is file else streams.spool(content) as plain:
                yield from _regrouped(plain)

    def _samples(self, groups: Iterable[Group], strays: "_Strays | None") -> Iterator[Sample]:
        sniffed = (grouping.with_sniffed_media(group, lambda file: sniff(file.data[:16])) for group in groups)
        for key, files in grouping.samples(sniffed, self.context.fields, loose=False):
            if strays:
                strays.add(key, files)
            sample = Sample(key, {part.member: file.data for part, file in files})
            for _, file in files:
                if file.problem:
                    sample.problem = f"{file.name} {file.problem}"
            if any(part.is_media for part, _ in files) or self._lost_its_picture(sample):
                yield sample
        if strays:
            strays.check()

    def _lost_its_picture(self, sample: Sample) -> bool:
        """A caption like the others' is a sample to account for. A README isn't."""
        known = self.context.sidecars
        return not _PAPERWORK.search(sample.key) and (known is None or not known.isdisjoint(sample.members))


def _groups(stream: IO[bytes]) -> Iterator[Group]:
    return grouping.runs((member.name, member) for member in tar.members(stream))


def _survey(members: Iterable[tar.Member]) -> tuple[bool, list[Group] | None]:
    """Whether each sample's members lie together; and their groups, unless there are too many to keep."""
    stems, links, count, listing = array.array("q"), False, 0, []
    for group in grouping.runs((member.name, member) for member in members):
        if (count := count + len(group.files)) <= _MEMBERS_KEPT:
            listing.append(group)
        stems.append(hash(group.stem))
        links = links or any(member.link for _, member in group.files)
    ordered = np.frombuffer(stems, np.int64)
    ordered.sort()
    return not links and not (ordered[1:] == ordered[:-1]).any(), listing if count <= _MEMBERS_KEPT else None


def _with_data(file: IO[bytes], member: tar.Member) -> tar.Member:
    if member.problem:
        return member
    data = os.pread(file.fileno(), member.size, member.offset)
    if len(data) < member.size:
        raise UnitError("the tar was cut short while it was being read")
    return tar.Member(member.name, member.offset, member.size, data)


def _regrouped(file: IO[bytes]) -> Iterator[Group]:
    """Brings each sample's members together, in the order of their first, through an index on disk."""
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as index:
        _fill_index(index, file)
        rows = index.execute("select * from members order by sample, offset")
        for _, together in itertools.groupby(rows, key=lambda row: row[0]):
            yield from grouping.runs((row[1], _load(file, index, *row[1:])) for row in together)


def _listing(file: IO[bytes]) -> Iterator[Group]:
    file.seek(0)
    return grouping.runs((m.name, m) for m in tar.members(file, with_data=False, seekable=True))


def _fill_index(index: sqlite3.Connection, file: IO[bytes]) -> None:
    index.executescript("""
        create table members (sample, name, offset, size, link, problem);
        create table latest (stem primary key, sample, parts);
        create index by_name on members (name);
    """)
    middles: collections.Counter[str] = collections.Counter()
    for _, files in itertools.takewhile(lambda _: len(middles) < 100_000, _listing(file)):
        middles.update(part.middle for part, _ in files if part.is_media and part.middle)
    for sample, (stem, files) in enumerate(_listing(file)):
        middle = files[0][0].middle
        if middles[middle] == 1 and middle not in MASK_NAMES and all(p.middle == middle for p, _ in files):
            stem = f"{stem}.{middle}"  # `my.cat.jpg` and `my.dog.jpg` keep their own places.
        parts = {repr(part) for part, _ in files}
        row = index.execute("select sample, parts from latest where stem = ?", [stem]).fetchone()
        # A key that comes again with the same members is a new sample, not the rest of the old one.
        if row and parts.isdisjoint(earlier := row[1].split("\n")) and len(earlier) < grouping.MAX_GROUP:
            sample, parts = row[0], parts.union(earlier)
        index.execute("replace into latest values (?, ?, ?)", [stem, sample, "\n".join(parts)])
        rows = [(sample, m.name, m.offset, m.size, m.link, m.problem) for _, m in files]
        index.executemany("insert into members values (?, ?, ?, ?, ?, ?)", rows)


def _load(file: IO[bytes], index: sqlite3.Connection, name: str, *place: Any) -> tar.Member:
    query = "select offset, size, link, problem from members where name = ?"
    for _ in range(8):  # A link may lead to a link, or round in a circle.
        place = (place[2] and index.execute(query, [place[2]]).fetchone()) or place
    offset, size, _, problem = place
    return _with_data(file, tar.Member(name, offset, size, problem=problem))


class _Strays:
    """Notices a sample whose members lie apart in a stream, at 16 bytes a sample."""

    def __init__(self) -> None:
        self._keys, self._members = array.array("q"), array.array("Q")
        self._next_check = 1024

    def add(self, key: str, files: grouping.Files) -> None:
        keys, members = {key}, 0
        orphan = not any(part.is_media for part, _ in files)
        for part, _ in files:
            # Bit 0 is any unnamed picture: `k.jpg` and a later `k.png` are two samples.
            members |= 1 if part.is_media and not part.middle else 2 << zlib.crc32(part.member.encode()) % 63
            if orphan and part.middle:
                keys.add(f"{key}.{part.middle}")
        for one in keys:
            self._keys.append(hash(one))
            self._members.append(members)
        if len(self._keys) >= self._next_check:
            self._next_check *= 2
            self.check()

    def check(self) -> None:
        order = np.argsort(self._keys, kind="stable")
        keys, members = np.asarray(self._keys)[order], np.asarray(self._members)[order]
        if ((keys[1:] == keys[:-1]) & (members[1:] & members[:-1] == 0)).any():
            raise UnitError(
                "the members of a sample lie apart, and a stream can't be regrouped. Give --cache_dir so "
                "that it is read from disk, or pack it in order (tar --sort=name)"
            )
