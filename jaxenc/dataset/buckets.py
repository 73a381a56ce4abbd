"""Which records of a dataset are in which bucket."""

import collections
import itertools

import numpy as np

from jaxenc.dataset.reader import Dataset
from jaxenc.threads import ordered_map

REMEMBERED_ROWS = 16_000_000
"""Of the shards' indexes, at up to 4 bytes each."""
_SEARCHED_RECORDS = 1000

Size = tuple[int, int]
"""Height and width, in pixels."""


class Buckets:
    """Only buckets that hold records are numbered. A dataset without buckets counts as one."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._listed = dataset, dataset.manifest.get("buckets") or []
        self._used = [number for number, bucket in enumerate(self._listed) if bucket["count"]]
        self.sizes: list[Size | None] = [tuple(self._listed[n]["size"]) for n in self._used] or [None]
        shards = dataset.manifest["shards"]
        self.counts = np.zeros((len(self.sizes), len(shards)), np.uint32)
        """`[bucket, shard]`"""
        if len(self.sizes) == 1:
            self.counts[0] = [shard["written"] for shard in shards]
        else:
            threads = 1 if "buckets" in shards[0] else 8
            for number, counts in enumerate(ordered_map(self._count, range(len(shards)), threads)):
                self.counts[:, number] = counts
        self._sorted: collections.OrderedDict[int, np.ndarray] = collections.OrderedDict()
        self._held = 0

    def _count(self, shard: int) -> np.ndarray:
        counts = self._dataset.manifest["shards"][shard].get("buckets")
        if counts is None:
            counts = np.bincount(self._dataset._index(shard)["bucket"], minlength=len(self._listed))
        return np.asarray(counts)[self._used]

    def row(self, bucket: int, shard: int, rank: int) -> int:
        """The place in a shard of that shard's record number `rank` in this bucket. Not thread-safe."""
        if len(self.sizes) == 1:
            return rank
        if shard not in self._sorted:
            self._sorted[shard] = self._sort(shard)
            self._held += len(self._sorted[shard])
            while self._held > REMEMBERED_ROWS and len(self._sorted) > 1:
                self._held -= len(self._sorted.popitem(last=False)[1])
        self._sorted.move_to_end(shard)
        return int(self._sorted[shard][sum(self.counts[:bucket, shard].tolist()) + rank])

    def _sort(self, shard: int) -> np.ndarray:
        """The shard's rows, bucket by bucket."""
        buckets = self._dataset._index(shard)["bucket"]
        counts = np.bincount(buckets, minlength=len(self._listed))[self._used]
        if counts.sum() != len(buckets) or (counts != self.counts[:, shard]).any():
            raise self._dataset._unreadable(shard, ValueError("its index and the manifest differ in buckets"))
        return np.argsort(buckets, kind="stable").astype(np.min_scalar_type(len(buckets)))


def shape_in_bucket(dataset: Dataset, name: str, size: Size) -> tuple[int, ...] | None:
    """A field's shape in the bucket's first record that has it. None if its first thousand all lack it."""
    bucket = [tuple(listed["size"]) for listed in dataset.manifest["buckets"]].index(size)
    numbers = (
        dataset._starts[number] + row
        for number, shard in enumerate(dataset.manifest["shards"])
        if "buckets" not in shard or shard["buckets"][bucket]
        for row in np.flatnonzero(dataset._index(number)["bucket"] == bucket).tolist()
    )
    values = (dataset[number][name] for number in itertools.islice(numbers, _SEARCHED_RECORDS))
    return next((value.shape for value in values if value is not None), None)
