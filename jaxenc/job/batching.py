"""Packs frames into fixed batches across samples and units, and gives each chunk its codes back."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxenc.job.cluster import Cluster
from jaxenc.job.lane import Chunk

_IN_FLIGHT = 2  # One batch runs and one waits, while a third is packed.
_ALIGNMENT = 4096
_MAX_FRAMELESS = 64  # Chunks of nothing but skips that may queue behind an unfilled batch.


class Result(NamedTuple):
    codes: np.ndarray
    finite: np.ndarray


class Step(Protocol):
    shape: tuple[int, int, int, int]
    """Of this host's batch."""

    def submit(self, batch: np.ndarray) -> Any:
        """Starts on a batch and returns at once."""

    def collect(self, submitted: Any) -> Result: ...


class Encoded(NamedTuple):
    chunk: Chunk
    codes: np.ndarray | None
    finite: np.ndarray | None = None


def unchanged(chunks: Iterable[Chunk | None]) -> Iterator[Encoded]:
    """For `pixels`, whose codes are the frames, and for `convert`, which has none."""
    return (Encoded(chunk, chunk.frames) for chunk in chunks if chunk)


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """JAX copies a batch before it takes it over, unless that starts on a round address."""
    spare = np.zeros(math.prod(shape) + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][: math.prod(shape)].reshape(shape)


class Batcher:
    def __init__(self, step: Step, pod: Cluster | None = None) -> None:
        """The hosts of a `pod` all submit the same number of batches: those that run dry pad."""
        self._step, self._pod, self._steps = step, pod or Cluster(), 0
        # A device may read a batch in place, so a buffer is reused only once its result is back.
        self._buffers = collections.deque(_aligned(step.shape) for _ in range(_IN_FLIGHT + 1))
        self._filled = 0
        self._in_flight: collections.deque[tuple[Any, int]] = collections.deque()
        self._waiting: collections.deque[Chunk] = collections.deque()
        self._results: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque()
        self._available = 0

    def encode(self, chunks: Iterable[Chunk | None]) -> Iterator[Encoded]:
        """Chunks come out in the order they went in. None means that the input has stalled."""
        frameless = 0
        for chunk in chunks:
            if chunk:
                self._waiting.append(chunk)
                frameless = frameless + 1 if chunk.frames is None else 0
                yield from self._pack(chunk.frames)
            # A unit that is all read mustn't wait for a stalled one to fill its last batch.
            if frameless > _MAX_FRAMELESS or (not chunk and any(one.ending for one in self._waiting)):
                self._flush()
            yield from self._finished()
        self._flush()
        yield from self._finished()
        while self._pod.is_behind(self._steps):
            self._submit()
        while self._in_flight:
            self._collect()

    def _pack(self, frames: np.ndarray | None) -> Iterator[Encoded]:
        while frames is not None and len(frames):
            room = self._buffers[0][self._filled : self._filled + len(frames)]
            room[...] = frames[: len(room)]
            frames, self._filled = frames[len(room) :], self._filled + len(room)
            if self._filled == self._step.shape[0]:
                self._submit()
                yield from self._finished()

    def _submit(self) -> None:
        self._steps += 1
        if self._filled:
            self._pod.announce_step(self._steps)
        self._buffers[0][self._filled :] = 0
        self._in_flight.append((self._step.submit(self._buffers[0]), self._filled))
        self._buffers.rotate(-1)
        self._filled = 0
        if len(self._in_flight) > _IN_FLIGHT:
            self._collect()

    def _collect(self) -> None:
        submitted, count = self._in_flight.popleft()
        codes, finite = self._step.collect(submitted)
        if count:
            self._results.append((codes[:count], finite[:count]))
            self._available += count

    def _flush(self) -> None:
        if self._filled:
            self._submit()
        while self._in_flight:
            self._collect()

    def _finished(self) -> Iterator[Encoded]:
        while self._waiting:
            frames = self._waiting[0].frames
            if frames is None:
                yield Encoded(self._waiting.popleft(), None)
            elif len(frames) <= self._available:
                yield Encoded(self._waiting.popleft(), *self._take(len(frames)))
            else:
                return

    def _take(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._available -= count
        pieces = []
        while count:
            codes, finite = self._results.popleft()
            if len(codes) > count:
                self._results.appendleft((codes[count:], finite[count:]))
            pieces.append((codes[:count], finite[:count]))
            count -= len(pieces[-1][0])
        codes, finite = map(np.concatenate, zip(*pieces, strict=True))
        return codes, finite
