"""How a worker is getting on: its rate, where its time goes, and the sign of life that `status` reads."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from jaxenc.errors import UnitError
from jaxenc.format.manifest import PROGRESS
from jaxenc.job.lane import Chunk, Skip
from jaxenc.job.writer import Failure
from jaxenc.storage import locations
from jaxenc.storage.store import Store

T = TypeVar("T")

WORKERS = f"{PROGRESS}/workers"
BEAT_SECONDS = 15
_FAILURES_KEPT = 100


@dataclasses.dataclass
class Meter:
    """One thread counts; any may look."""

    units: int
    """The units that this run set out to do."""
    images: int = 0
    ended: int = 0
    failures: list[Failure] = dataclasses.field(default_factory=list)
    seconds: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    started: float = dataclasses.field(default_factory=time.monotonic)
    stopped: float | None = None
    _fractions: dict[int, float] = dataclasses.field(default_factory=dict)

    def count(self, chunk: Chunk) -> None:
        kept = sum(not isinstance(sample, Skip) for sample in chunk.samples)
        self.images += kept if chunk.frames is None else len(chunk.frames)
        self._fractions[chunk.unit] = chunk.fraction
        if chunk.ending:
            del self._fractions[chunk.unit]
            self.ended += 1

    def timed(self, items: Iterable[T], name: str) -> Iterator[T]:
        """Adds the time spent waiting for each item to `seconds[name]`."""
        since = time.monotonic()
        for item in items:
            self.seconds[name] += time.monotonic() - since  # type: ignore[assignment]
            yield item
            since = time.monotonic()

    @property
    def elapsed(self) -> float:
        return (self.stopped or time.monotonic()) - self.started

    @property
    def done(self) -> float:
        """In units, with an estimate for those under way."""
        return self.ended + sum(list(self._fractions.values()))

    @property
    def rate(self) -> float:
        return self.images / max(self.elapsed, 1e-9)

    @property
    def seconds_left(self) -> float | None:
        return (self.units - self.done) * self.elapsed / self.done if self.done else None


def beat(store: Store, worker: tuple[int, int], state: str, meter: Meter) -> None:
    """A sign of life is never worth failing for."""
    failures = [
        dataclasses.asdict(failure) | {"reason": locations.redact(failure.reason)}
        for failure in meter.failures[:_FAILURES_KEPT]
    ]
    document: dict[str, Any] = {"index": worker[0], "count": worker[1], "state": state, "time": time.time()}
    document |= {"images_per_second": meter.rate, "seconds_left": meter.seconds_left, "failures": failures}
    document |= {"units_per_second": meter.done / max(meter.elapsed, 1e-9)}
    with contextlib.suppress(OSError, UnitError):
        store.write_json(f"{WORKERS}/{worker[0]:05d}.json", document)
