"""Shuffled orders that are computed, not stored, so they cost no memory and resume from one number."""

import bisect
import functools
import hashlib
import itertools

import numpy as np

from jaxenc.dataset.reader import Dataset

_BLOCK = 4096
_ROUNDS = 6
_READ_AHEAD_BYTES = 128 << 20
_RECORDS_AN_OPENING = 32


def random_keys(count: int, *salt: object) -> np.ndarray:
    """`count` uint64 values that depend on the salt alone."""
    return np.frombuffer(hashlib.shake_128(repr(salt).encode()).digest(8 * count), "<u8")


def permuted(position: int, count: int, *salt: object) -> int:
    """A permutation of `range(count)` for each salt. No library's next version can change it."""
    return int(_block(position // _BLOCK, count, salt).item(position % _BLOCK))


def _permuted_run(positions: range, count: int, *salt: object) -> list[int]:
    """`permuted` of consecutive positions."""
    found: list[int] = []
    for first in range(positions.start // _BLOCK * _BLOCK, positions.stop, _BLOCK):
        block = _block(first // _BLOCK, count, salt)
        found += block[max(0, positions.start - first) : positions.stop - first].tolist()
    return found


@functools.lru_cache(256)
def _block(number: int, count: int, salt: tuple[object, ...]) -> np.ndarray:
    keys = random_keys(_ROUNDS, *salt)
    values = np.arange(number * _BLOCK, min((number + 1) * _BLOCK, count), dtype=np.uint64)
    if count <= _BLOCK:
        return np.argsort(_mixed(values + keys[0]))
    # A Feistel network permutes a power of four; a value that lands past the end goes round again.
    half = ((count - 1).bit_length() + 1) // 2
    low, outside = (1 << half) - 1, np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & low
        for key in keys:
            left, right = right, left ^ (_mixed(right + key) & low)
        values[outside] = left << half | right
        outside = outside[values[outside] >= count]
    return values


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


class Shuffle:
    """Which record stands at each position of an epoch. A reader takes the positions `start` to `stop`.

    Local data is shuffled outright. Remote shards come down whole, so there the shards are shuffled,
    and then the records within a window of them.
    """

    def __init__(self, dataset: Dataset, seed: int, start: int, stop: int) -> None:
        self._seed, self._start, self._stop = int(seed), start, stop
        self._window, self._firsts = dataset._window, dataset._starts
        self._layouts: dict[int, tuple[list[int], list[int]]] = {}

    def record(self, epoch: int, position: int) -> int:
        if not self._window:
            return permuted(position, self._firsts[-1], self._seed, epoch)
        order, starts = self._layout(epoch)
        window = (bisect.bisect_right(starts, position) - 1) // self._window * self._window
        low = max(self._start, starts[window])
        high = min(self._stop, starts[min(window + self._window, len(order))])
        position = low + permuted(position - low, high - low, self._seed, epoch, low)
        place = bisect.bisect_right(starts, position) - 1
        return self._firsts[order[place]] + position - starts[place]

    def records(self, epoch: int, positions: range) -> list[int]:
        if self._window:
            return [self.record(epoch, position) for position in positions]
        return _permuted_run(positions, self._firsts[-1], self._seed, epoch)

    def _layout(self, epoch: int) -> tuple[list[int], list[int]]:
        """The epoch's shards, and the position at which each starts."""
        layout = self._layouts.get(epoch)
        if layout is None:
            firsts, count = self._firsts, len(self._firsts) - 1
            order = [permuted(i, count, self._seed, epoch, "shards") for i in range(count)]
            layout = order, [0, *itertools.accumulate(firsts[shard + 1] - firsts[shard] for shard in order)]
            self._layouts = {epoch: layout}
        return layout


def read_ahead(dataset: Dataset) -> int:
    """How many records of a shuffled order to read at once, shard by shard. Usually 0.

    Opening a shard costs as much as reading 20 records, which matters if there are more than may stay open.
    """
    listed = dataset.manifest["shards"]
    if dataset._window or len(listed) <= dataset._most_open:
        return 0
    return min(_RECORDS_AN_OPENING * len(listed), _READ_AHEAD_BYTES // dataset._record_bytes)


class Stream:
    """One reader's records, epoch after epoch: `share` of each, from the position `start` on."""

    def __init__(self, dataset: Dataset, order: Shuffle | None, start: int, share: int, total: int) -> None:
        self._dataset, self._order = dataset, order
        self._start, self._share, self._total = start, share, total
        self._ahead = min(read_ahead(dataset), share) if order else 0
        self._held: tuple[int, list[bytes]] = (0, [])

    def read(self, first: int, count: int) -> list[bytes]:
        """The unparsed records from number `first` of the stream: `count` of them, or as many as are left."""
        stop, (held_from, held) = min(first + count, self._total), self._held
        if not held_from <= first <= stop <= held_from + len(held):
            indices = self._indices(first, min(max(stop, first + self._ahead), self._total))
            held_from, held = self._held = first, self._dataset._read_many(indices)
        return held[first - held_from : stop - held_from]

    def _indices(self, first: int, stop: int) -> list[int]:
        indices: list[int] = []
        while (number := first + len(indices)) < stop:
            epoch, place = divmod(number, self._share)
            positions = range(self._start + place, self._start + min(self._share, place + stop - number))
            indices += self._order.records(epoch, positions) if self._order else positions
        return indices
