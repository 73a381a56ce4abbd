"""Shuffled orders that are computed, not stored, so they cost no memory and resume from one number."""

import bisect
import functools
import hashlib
import itertools

from grain.experimental import index_shuffle

from jaxenc.dataset.reader import Dataset

_WINDOW_SHARDS = 4


def _permuted(position: int, count: int, *salt: object) -> int:
    return int(index_shuffle(position, count - 1, _seed(*salt), 4))


@functools.lru_cache(64)
def _seed(*salt: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(salt).encode()).digest()[:4])


class Shuffle:
    """Which record stands at each position of an epoch. A reader takes the positions `start` to `stop`.

    Local data is shuffled outright. Remote shards come down whole, so there the shards are shuffled,
    and then the records within a window of a few.
    """

    def __init__(self, dataset: Dataset, seed: int, start: int, stop: int) -> None:
        self._seed, self._start, self._stop, self._count = seed, start, stop, len(dataset)
        self._by_shard = not dataset._store.is_local
        self._sizes = [shard["written"] for shard in dataset.manifest["shards"]]
        self._firsts = [0, *itertools.accumulate(self._sizes)]
        self._layouts: dict[int, tuple[list[int], list[int]]] = {}

    def record(self, epoch: int, position: int) -> int:
        if not self._by_shard:
            return _permuted(position, self._count, self._seed, epoch)
        order, starts = self._layout(epoch)
        window = (bisect.bisect_right(starts, position) - 1) // _WINDOW_SHARDS * _WINDOW_SHARDS
        low = max(self._start, starts[window])
        high = min(self._stop, starts[min(window + _WINDOW_SHARDS, len(order))])
        position = low + _permuted(position - low, high - low, self._seed, epoch, low)
        place = bisect.bisect_right(starts, position) - 1
        return self._firsts[order[place]] + position - starts[place]

    def _layout(self, epoch: int) -> tuple[list[int], list[int]]:
        """The epoch's shards, and the position at which each starts."""
        layout = self._layouts.get(epoch)
        if layout is None:
            count = len(self._sizes)
            order = [_permuted(i, count, self._seed, epoch, "shards") for i in range(count)]
            layout = order, [0, *itertools.accumulate(self._sizes[shard] for shard in order)]
            self._layouts = {epoch: layout}
        return layout
