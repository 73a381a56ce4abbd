"""One host's batches, each from one bucket. Every host is at the same bucket at each step.

In an epoch the shards are put in an order, which gives each record a position in its bucket. Each host
takes one run of each bucket's positions. A batch's number gives its positions, so no order is stored.
"""

import collections
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxenc.dataset.fields import Size, varies_in_size
from jaxenc.dataset.files import DatasetFiles
from jaxenc.dataset.order import Interleaving, permuted, random_keys
from jaxenc.dataset.stream import Split, Stream
from jaxenc.errors import StorageError
from jaxenc.format.specs import specs_of
from jaxenc.storage.database import Database
from jaxenc.threads import ordered_map

_REMEMBERED_ROWS = 16_000_000  # Of the shards' indexes, at up to 4 bytes each.
_BUCKET_NUMBERS = 1 << 16
_SPARE_SPOOL_BYTES = 256 << 20
_SPOOL_SCHEMA = "create table records (bucket, position, data, primary key (bucket, position))"


class _BucketIndex:
    """Which records are in which bucket. Empty buckets aren't numbered, and no buckets count as one.

    Records whose references differ in size can't share a batch, so they count as different buckets.
    """

    def __init__(self, files: DatasetFiles) -> None:
        self._files, listed, shards = files, files.manifest.get("buckets") or [], files.shards
        specs = specs_of(files.manifest).values()
        self._has_references = any(spec.is_reference and varies_in_size(spec) for spec in specs)
        self._groups = [number for number, bucket in enumerate(listed) if bucket["count"]] or [0]
        if self._has_references or (len(self._groups) > 1 and "buckets" not in shards[0]):
            found = list(ordered_map(self._count, range(len(shards)), 8))
            self._groups = sorted({group for counts in found for group in counts})
            in_shards = ([counts.get(group, 0) for group in self._groups] for counts in found)
        elif len(self._groups) > 1:
            in_shards = ([shard["buckets"][group] for group in self._groups] for shard in shards)
        else:
            in_shards = ([shard["written"]] for shard in shards)
        self.counts = np.fromiter(in_shards, np.dtype((np.uint32, (len(self._groups),))), len(shards)).T
        """`[bucket, shard]`"""
        self.sizes: list[Size | None] = [
            tuple(listed[group % _BUCKET_NUMBERS]["size"]) if listed else None for group in self._groups
        ]
        self._sorted: collections.OrderedDict[int, np.ndarray] = collections.OrderedDict()
        self._held = 0

    def _groups_in(self, shard: int) -> np.ndarray:
        """For each record, a number that joins its bucket's and its references'."""
        rows = self._files.index(shard)
        if self._has_references and "references" in (rows.dtype.names or ()):
            return np.asarray(rows["references"] // _BUCKET_NUMBERS * _BUCKET_NUMBERS + rows["bucket"])
        return rows["bucket"]

    def _count(self, shard: int) -> dict[int, int]:
        return _tally(self._groups_in(shard))

    def row(self, bucket: int, shard: int, rank: int) -> int:
        """The place in a shard of that shard's record number `rank` in this bucket. Not thread-safe."""
        if len(self.sizes) == 1:
            return rank
        if shard not in self._sorted:
            self._sorted[shard] = self._sort(shard)
            self._held += len(self._sorted[shard])
            while self._held > _REMEMBERED_ROWS and len(self._sorted) > 1:
                self._held -= len(self._sorted.popitem(last=False)[1])
        self._sorted.move_to_end(shard)
        return int(self._sorted[shard][sum(self.counts[:bucket, shard].tolist()) + rank])

    def _sort(self, shard: int) -> np.ndarray:
        """The shard's rows, bucket by bucket."""
        buckets = self._groups_in(shard)
        counts = zip(self._groups, self.counts[:, shard].tolist(), strict=True)
        if _tally(buckets) != {group: count for group, count in counts if count}:
            raise self._files.unreadable(shard, ValueError("its index and the manifest differ in buckets"))
        return np.argsort(buckets, kind="stable").astype(np.min_scalar_type(len(buckets)))


def _tally(numbers: np.ndarray) -> dict[int, int]:
    return dict(zip(*(part.tolist() for part in np.unique(numbers, return_counts=True)), strict=True))


class _Share(NamedTuple):
    """This host's part of a bucket."""

    total: int
    start: int
    stop: int
    batches: int
    window: int | None
    """Positions that are shuffled together. None for the whole bucket, across hosts."""
    repeats: bool = False
    """Whether the bucket is too small for a batch on every host, and fills one with repeats."""


class _ShardOrder(NamedTuple):
    epoch: int
    shards: np.ndarray
    """In this epoch's order."""
    firsts: np.ndarray
    """`[bucket, place]`: the position at which the shard at that place starts, and last the end."""


class BucketStream(Stream):
    def __init__(self, files: DatasetFiles, split: Split, salt: object | None) -> None:
        """Without a `salt`, records keep their order."""
        self._salt, self._buckets = salt, _BucketIndex(files)
        shards, window = len(files.shards), _window(files)
        totals = self._buckets.counts.sum(1, np.int64).tolist()
        self._shares = [_share(total, split, window and -(-total * window // shards)) for total in totals]
        in_step = window and -(-shards // (window * split.host_count))
        self._steps = Interleaving([share.batches for share in self._shares], salt, in_step=in_step)
        self._lock = threading.Lock()
        self._shard_order: _ShardOrder | None = None
        self._spool: tuple[object, Database] | None = None
        """Remote records that batches will soon need, after the epoch and the process that they are for."""
        super().__init__(files, split, self._steps.length, is_shuffled=salt is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketStream, (self._files, self._split, self._salt)

    def record_numbers(self, batch: int) -> tuple[Size | None, list[int]]:
        epoch, bucket, taken = self._steps.at(batch)
        order, positions = self._shard_order_of(epoch), self._positions(epoch, bucket, int(taken[bucket]))
        return self._buckets.sizes[bucket], [
            self._files.starts[order.shards[place]] + self._row(order, bucket, place, position)
            for position, place in zip(positions, self._places(order, bucket, positions), strict=True)
        ]

    def read(self, batch: int) -> tuple[Size | None, list[bytes]]:
        with self._lock:
            try:
                return self._read_remote(batch) if self._files.window else super().read(batch)
            except StorageError as error:
                self._spool = None  # It has no journal, so nothing in it can be trusted after a failure.
                raise OSError(str(error)) from None

    def _positions(self, epoch: int, bucket: int, batch: int) -> list[int]:
        share, size = self._shares[bucket], self._split.batch_size
        if share.repeats:  # The hosts' batches, end to end, go round the bucket from a start that moves.
            first = (epoch * self._split.host_count + self._split.host_index) * size
            cycle = [place % share.total for place in range(first, first + size)]
            if self._salt is None:
                return cycle
            return [permuted(place, share.total, self._salt, epoch, bucket) for place in cycle]
        count, taken = share.stop - share.start, share.batches * size
        places: Any = range(batch * size, min((batch + 1) * size, count))
        if (left_out := count - taken) > 0:  # The run that is left out moves, even if nothing is shuffled.
            gap = (taken - epoch * left_out) % (taken + 1)
            places = [place if place < gap else place + left_out for place in places]
        if self._salt is None:
            return [share.start + place for place in places]
        if share.window is None:
            return [permuted(share.start + place, share.total, self._salt, epoch, bucket) for place in places]
        positions = []
        for place in places:
            low = place - place % share.window
            first, width = share.start + low, min(share.window, count - low)
            positions.append(first + permuted(place - low, width, self._salt, epoch, bucket, first))
        return positions

    def _shard_order_of(self, epoch: int) -> _ShardOrder:
        if self._shard_order is None or self._shard_order.epoch != epoch:
            counts, self._shard_order = self._buckets.counts, None
            shards = np.arange(counts.shape[1])
            if self._salt is not None:
                shards = np.argsort(random_keys(len(shards), self._salt, epoch, "shards"))
            firsts = np.zeros((len(counts), len(shards) + 1), np.min_scalar_type(-self._files.count - 1))
            for bucket, in_shards in enumerate(counts):
                firsts[bucket, 1:] = np.cumsum(in_shards[shards])
            self._shard_order = _ShardOrder(epoch, shards, firsts)
        return self._shard_order

    def _places(self, order: _ShardOrder, bucket: int, positions: list[int]) -> list[int]:
        """Where the shard of each position is in the epoch's order."""
        firsts = order.firsts[bucket]
        return list((firsts.searchsorted(np.array(positions, firsts.dtype), "right") - 1).tolist())

    def _row(self, order: _ShardOrder, bucket: int, place: int, position: int) -> int:
        rank = position - order.firsts.item(bucket, place)
        return self._buckets.row(bucket, order.shards.item(place), rank)

    def _read_remote(self, batch: int) -> tuple[Size | None, list[bytes]]:
        """A rare bucket's batch spans more shards than can stay on disk.

        So when a shard is downloaded, its records that any bucket will soon need are put in the spool.
        """
        epoch, bucket, taken = self._steps.at(batch)
        order, positions = self._shard_order_of(epoch), self._positions(epoch, bucket, int(taken[bucket]))
        if self._spool is None or self._spool[0] != (epoch, os.getpid()):
            self._spool = (epoch, os.getpid()), Database(_SPOOL_SCHEMA)
        spool, found = self._spool[1], []
        query = "select data from records where bucket = ? and position = ?"
        for position, place in zip(positions, self._places(order, bucket, positions), strict=True):
            if not (rows := spool.run(query, bucket, position)):
                soon = [self._needed_soon(other, batches) for other, batches in enumerate(taken.tolist())]
                spool.run_many(
                    "delete from records where bucket = ? and (position < ? or position >= ?)",
                    [(other, kept.start, kept.stop) for other, kept in enumerate(soon)],
                )
                spool.run_many(
                    "insert or ignore into records values (?, ?, ?)", self._records_among(order, place, soon)
                )
                rows = spool.run(query, bucket, position)
            found.append(rows[0][0])
        return self._buckets.sizes[bucket], found

    def _needed_soon(self, bucket: int, batches_taken: int) -> range:
        """Buckets may be up to two windows apart by their schedule, and rare ones further by chance."""
        share, size = self._shares[bucket], self._split.batch_size
        if batches_taken == share.batches:
            return range(0)
        assert share.window
        first = share.start + batches_taken * size // share.window * share.window
        spare = _SPARE_SPOOL_BYTES // (len(self._shares) * self._files.record_bytes)
        return range(first, min(first + 4 * share.window + 2 * size + spare, share.stop))

    def _records_among(
        self, order: _ShardOrder, place: int, wanted: list[range]
    ) -> Iterator[tuple[int, int, bytes]]:
        """The bucket, position and bytes of each wanted record of the shard at `place`."""
        for bucket, positions in enumerate(wanted):
            first, stop = order.firsts[bucket, place : place + 2].tolist()
            for position in range(max(first, positions.start), min(stop, positions.stop)):
                row = self._row(order, bucket, place, position)
                yield bucket, position, self._files.read_rows(order.shards.item(place), [row])[0]


def _window(files: DatasetFiles) -> int | None:
    """Shards that are mixed at a time. A local dataset is shuffled outright if its indexes fit in memory."""
    if files.window or files.count <= _REMEMBERED_ROWS or not files.manifest.get("buckets"):
        return files.window
    return max(1, len(files.shards) * _REMEMBERED_ROWS // (4 * files.count))


def _share(total: int, split: Split, window: int | None) -> _Share:
    a_step, run = split.batch_size * split.host_count, split.positions(total)
    if split.drop_remainder and total < a_step:
        return _Share(total, 0, total, 1, window and total, repeats=True)
    batches = total // a_step if split.drop_remainder else -(-total // a_step)
    return _Share(total, run.start, run.stop, batches, window)
