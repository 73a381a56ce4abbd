"""How a worker is getting on: its rate, and where its time goes."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from jaxenc.pipeline.chunks import Chunk

T = TypeVar("T")


class Failure(NamedTuple):
    unit: int
    input: str
    reason: str


@dataclasses.dataclass
class Meter:
    """One thread counts; any may look."""

    units: int
    """The units that this run set out to do."""
    images: int = 0
    """Each frame of a clip, and each view, counts as one."""
    ended: int = 0
    failures: list[Failure] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    started: float = dataclasses.field(default_factory=time.monotonic)
    stopped: float | None = None
    compiling_since: float | None = None
    _fractions: dict[int, float] = dataclasses.field(default_factory=dict)

    def count(self, chunk: Chunk) -> None:
        self.images += chunk.images
        self._fractions[chunk.unit] = chunk.fraction
        if chunk.end:
            del self._fractions[chunk.unit]
            self.ended += 1

    def timed(self, items: Iterable[T], name: str) -> Iterator[T]:
        """Adds the time spent waiting for each item to `seconds[name]`."""
        since = self.elapsed
        for item in items:
            self.seconds[name] += self.elapsed - since
            held = [item]
            del item  # Only the caller may keep it in memory.
            yield held.pop()
            since = self.elapsed

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """The clock stands still meanwhile, so that rates are those of the compiled job."""
        since = self.compiling_since = time.monotonic()
        try:
            yield
        finally:
            self.seconds["compiling"] += time.monotonic() - since
            self.compiling_since = None

    @property
    def elapsed(self) -> float:
        now = self.stopped or self.compiling_since or time.monotonic()
        return max(now - self.started - self.seconds["compiling"], 1e-9)

    @property
    def done(self) -> float:
        """In units, with an estimate for those under way."""
        return self.ended + sum(list(self._fractions.values()))

    @property
    def rate(self) -> float:
        return self.images / self.elapsed

    @property
    def seconds_left(self) -> float | None:
        return (self.units - self.done) * self.elapsed / self.done if self.done else None
