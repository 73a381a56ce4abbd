"""The samples of a unit, read through passing failures."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Generator, Mapping, Sequence

from jaxenc.errors import RequestError, UnitError, describe
from jaxenc.sources.base import Context, Input, Source, Unit
from jaxenc.sources.formats import open_source
from jaxenc.sources.sample import Sample


@dataclasses.dataclass
class Tally:
    """What has been read of a unit."""

    count: int = 0
    digest: int = 0


class Reader:
    """Reads units one after another, keeping the last source open."""

    def __init__(self, inputs: Sequence[Input] | Mapping[int, Input], context: Context) -> None:
        self._inputs, self._context = inputs, context
        self._open: tuple[int, Source] | None = None

    def source(self, unit: Unit) -> Source:
        if self._open is None or self._open[0] != unit.input:
            self._open = (unit.input, open_source(self._inputs[unit.input], self._context))
        return self._open[1]

    def samples(self, index: int, unit: Unit, tally: Tally) -> Generator[Sample, None, None]:
        """Each sample once. After a failure it starts again, and passes over those it has given.

        Raises UnitError when the retries run out.
        """
        for attempt in itertools.count():
            try:
                yield from self._attempt(index, unit, tally)
                return
            except Exception as error:
                if attempt >= self._context.access.retries or isinstance(error, RequestError):
                    raise UnitError(describe(error)) from error
            time.sleep(min(0.25 * 4**attempt, 30))

    def _attempt(self, index: int, unit: Unit, tally: Tally) -> Generator[Sample, None, None]:
        source, seen = self.source(unit), Tally()
        with contextlib.closing(source.read(unit)) as samples:
            for sample in itertools.islice(samples, unit.limit):
                seen.count, seen.digest = seen.count + 1, sample.digest(seen.digest)
                if seen.count == tally.count and seen != tally:
                    break
                if seen.count > tally.count:
                    sample.origin = sample.origin or (index, tally.count)
                    sample.shard = sample.shard or source.input.name
                    tally.count, tally.digest = seen.count, seen.digest
                    yield sample
        if seen != tally:
            raise UnitError("it gave other samples when it was read again after a failure")
