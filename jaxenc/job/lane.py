"""A loader's work on a list of units: read, filter, fetch and prepare, and gather the results in chunks."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import SampleError, describe
from jaxenc.job.plan import Plan
from jaxenc.job.settings import Encoding
from jaxenc.pipeline.input_settings import InputSettings
from jaxenc.pipeline.read import Reader, Tally
from jaxenc.sources.base import Context, Input, Unit
from jaxenc.sources.sample import Sample
from jaxenc.storage import locations
from jaxenc.threads import in_groups, ordered_map
from jaxenc.transforms import fetch
from jaxenc.transforms.prepare import Codes, Cut, Prepared, Preparer

_CHUNK_BYTES = 4 << 20
_CHUNK_SAMPLES = 256
_DOWNLOADS_AHEAD = 16  # For each thread, so that one slow server doesn't idle the rest.


class Skip(NamedTuple):
    key: str
    reason: str
    expected: bool = False


class Ending(NamedTuple):
    input: str
    failure: str | None = None
    stamp: str | None = None
    read: int = 0
    digest: int = 0


class Chunk(NamedTuple):
    """Some consecutive samples of one unit."""

    unit: int
    samples: Sequence[Prepared | Skip] = ()
    frames: np.ndarray | None = None
    """uint8 `[n, H, W, 3]`, for all of `samples`, whose own `frames` are then empty."""
    filtered: int = 0
    fraction: float = 0.0
    """An estimate of how much of the unit has been read."""
    ending: Ending | None = None
    """Set on a unit's last chunk."""


Outcome = Sample | Cut | Prepared | Skip | None
"""A sample on its way, or what became of it. None is filtered."""


@dataclasses.dataclass(frozen=True)
class Lane:
    inputs: dict[int, Input]
    units: list[tuple[int, Unit]]
    context: Context
    preparer: Preparer
    threads: int = 1

    @classmethod
    def of(
        cls,
        plan: Plan,
        indices: Sequence[int],
        inputs: list[Input],
        reading: InputSettings,
        encoding: Encoding | None,
        codes: Codes | None,
        *,
        salvage: bool = False,
    ) -> "Lane":
        encoding = encoding or Encoding(model="")
        preparer = Preparer(
            layout=plan.layout,
            condition=reading.condition(),
            path_template=reading.path_template,
            text_encoding=reading.text_encoding,
            downloads=reading.downloads,
            retries=reading.access.retries,
            geometry=encoding.geometry,
            clips=encoding.clips,
            fields=encoding.fields,
            seed=encoding.seed,
            decoding=encoding.decoding,
            codes=codes,
        )
        units = [(index, plan.units[index]) for index in indices]
        context = reading.context(plan.layout, plan.classes, salvage=salvage)
        return cls({unit.input: inputs[unit.input] for _, unit in units}, units, context, preparer)

    def part(self, index: int, count: int) -> "Lane":
        units = self.units[index::count]
        return dataclasses.replace(
            self, units=units, inputs={u.input: self.inputs[u.input] for _, u in units}
        )

    def chunks(self) -> Generator[Chunk, None, None]:
        """Every unit gets an ending, whatever befalls it."""
        reader = Reader(self.inputs, self.context)
        for index, unit in self.units:
            input, tally, gathered = self.inputs[unit.input], Tally(), _Gathered(index)
            stamp = failure = None
            size = (
                0 if unit.size or self.context.access.cache_for(input.url) else locations.size_of(input.url)
            )
            try:
                stamp = reader.source(unit).stamp(unit)  # Before reading: a change meanwhile must show.
                samples = gathered.weighed(reader.samples(index, unit, tally))
                with contextlib.closing(self._outcomes(samples)) as outcomes:
                    for outcome in outcomes:
                        if gathered.add(outcome):
                            done = tally.count / unit.size if unit.size else gathered.read / (size or np.inf)
                            yield gathered.take(min(done, 0.99))
            except Exception as error:
                failure = describe(error)
            yield gathered.take(1.0, Ending(input.name, failure, stamp, tally.count, tally.digest))

    def _outcomes(self, samples: Iterator[Sample]) -> Generator[Any, None, None]:
        preparer, first = self.preparer, next(samples, None)
        if first is None:
            return
        samples = itertools.chain([first], samples)
        outcomes: Iterator[Outcome] = (self._attempt(self._filter, sample) for sample in samples)
        steps: list[Callable[[Any], Outcome]] = [preparer.cut, preparer.finish]
        if self._points_elsewhere(first):
            fetching = functools.partial(self._attempt, self._fetch)
            threads = preparer.downloads.download_threads
            outcomes = ordered_map(fetching, outcomes, threads, depth=_DOWNLOADS_AHEAD)
        else:
            steps.insert(0, self._fetch)

        # A decoder leaves the processor's caches cold, so each step takes a whole group before the next.
        def prepare(group: list[Outcome]) -> list[Outcome]:
            for step in steps:
                group = [self._attempt(step, outcome) for outcome in group]
            return group

        groups = ordered_map(prepare, in_groups(outcomes, self._group_size(first)), self.threads, depth=2)
        with contextlib.closing(groups):
            yield from itertools.chain.from_iterable(groups)

    def _group_size(self, sample: Sample) -> int:
        """Handing small samples to threads one by one would cost as much as decoding them."""
        geometry = self.preparer.geometry
        if sample.weight() >= 1 << 18 or self.preparer.may_be_clip(sample):
            return 1
        pixels = math.prod(geometry.size + geometry.view_shape) if self.preparer.codes else 1
        return max(1, min(16, _CHUNK_BYTES // (3 * pixels)))

    def _points_elsewhere(self, sample: Sample) -> bool:
        """Whether the unit's pictures are likely to come over a network, one by one."""
        if sample.members or sample.fetched:
            return False
        cells = [sample.columns.get(name) for name in self.preparer.layout.columns]
        places = [fetch.reference(cell) for cell in cells if fetch.embedded(cell) is None]
        return any(not place or locations.scheme(place) or locations.scheme(sample.base) for place in places)

    def _filter(self, sample: Sample) -> Sample | None:
        return sample if self.preparer.is_wanted(sample) else None

    def _fetch(self, sample: Sample) -> Sample:
        self.preparer.fetch(sample)
        return sample

    def _attempt(self, step: Callable[[Any], Outcome], outcome: Outcome) -> Outcome:
        if not isinstance(outcome, (Sample, Cut)):
            return outcome
        try:
            return step(outcome)
        except SampleError as error:
            return Skip(outcome.key, describe(error), error.expected)
        except Exception as error:
            if not self.context.salvage:
                raise
            # The unit will stand, so it must account for all it read.
            return Skip(outcome.key, describe(error))


class _Gathered:
    def __init__(self, unit: int) -> None:
        self._unit, self.read = unit, 0
        self._reset()

    def _reset(self) -> None:
        self._samples: list[Prepared | Skip] = []
        self._frames: np.ndarray | None = None
        self._filled = self._filtered = self._bytes = 0

    def weighed(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.read += sample.weight_in_tar()
            yield sample

    def add(self, outcome: Prepared | Skip | None) -> bool:
        """True once there is enough for a chunk."""
        if outcome is None:
            self._filtered += 1
        elif isinstance(outcome, Skip):
            self._samples.append(outcome)
        else:
            self._samples.append(Prepared(*outcome[:-1]))
            self._bytes += len(outcome.record)
            for frame in outcome.frames:
                self._add_frame(frame)
        return self._bytes >= _CHUNK_BYTES or len(self._samples) + self._filtered // 16 >= _CHUNK_SAMPLES

    def _add_frame(self, frame: np.ndarray) -> None:
        """Copies it while it is in the cache, and frees its memory for the next."""
        if self._frames is None:
            room = min(_CHUNK_BYTES // frame.nbytes + 1, _CHUNK_SAMPLES)
            self._frames = np.empty((room, *frame.shape), np.uint8)
        elif self._filled == len(self._frames):
            self._frames = np.concatenate([self._frames, np.empty_like(self._frames)])
        self._frames[self._filled] = frame
        self._filled, self._bytes = self._filled + 1, self._bytes + frame.nbytes

    def take(self, fraction: float, ending: Ending | None = None) -> Chunk:
        frames = None if self._frames is None else self._frames[: self._filled]
        chunk = Chunk(self._unit, self._samples, frames, self._filtered, fraction, ending)
        self._reset()
        return chunk
