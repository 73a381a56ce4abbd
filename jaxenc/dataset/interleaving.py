"""Merges several sequences of batches into one. Any step can be looked up, in constant memory."""

import bisect
from collections.abc import Sequence

import numpy as np

from jaxenc.dataset.order import random_keys

_STEPS_A_ROUND = 256


class Interleaving:
    """In each cycle, source `i` gives its batches 0 to `counts[i] - 1`, in that order.

    A cycle is cut into rounds. Each round takes its even share of every source, in a shuffled order.
    """

    def __init__(self, counts: Sequence[int], salt: object | None, *, in_step: int | None = None) -> None:
        """Without a `salt`, nothing is random.

        With `in_step`, a cycle has at least that many rounds, and no source runs ahead of its share. That
        keeps sources that read the same shards close together.
        """
        self._counts, self._salt, self._in_step = np.array(counts, np.int64), salt, in_step
        self.length = int(self._counts.sum())
        """The steps in a cycle."""
        self._rounds = max(1, self.length // _STEPS_A_ROUND, in_step or 1)
        self._last: tuple[int, int, np.ndarray, np.ndarray] = (-1, 0, self._counts, self._counts)

    def at(self, step: int) -> tuple[int, int, np.ndarray]:
        """The step's cycle, its source, and each source's count of earlier batches in that cycle."""
        cycle, place = divmod(step, self.length)
        held_cycle, first, before, sources = self._last
        if held_cycle != cycle or not first <= place < first + len(sources):
            before, sources = self._round_at(cycle, place)
            first = int(before.sum())
            self._last = cycle, first, before, sources
        earlier = np.bincount(sources[: place - first], minlength=len(before))
        return cycle, int(sources[place - first]), before + earlier

    def _round_at(self, cycle: int, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Each source's batches before the round that holds `place`, and the source of each of its steps."""
        # Without an offset of its own, a source with one batch would always come in the last round.
        offsets = np.zeros_like(self._counts)
        if self._salt is not None and not self._in_step:
            offsets += (random_keys(len(offsets), self._salt, cycle) % self._rounds).astype(np.int64)

        def before(round: int) -> np.ndarray:
            return (self._counts * round + offsets) // self._rounds

        round = bisect.bisect_right(range(self._rounds), place, key=lambda round: before(round).sum()) - 1
        shares = before(round + 1) - before(round)
        sources = np.repeat(np.arange(len(shares)), shares)
        if self._salt is None:
            order = np.argsort(np.concatenate([np.arange(1, n + 1) / n for n in shares if n]), kind="stable")
        else:
            order = np.argsort(random_keys(len(sources), self._salt, cycle, round))
        return before(round), sources[order]
