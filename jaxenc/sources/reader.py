"""The samples of a unit, read through passing failures, each from one state of its input."""

import collections
import contextlib
import dataclasses
import errno
import functools
import itertools
import lzma
import zlib
from collections.abc import Generator, Mapping, Sequence

from jaxenc.errors import CallerError, RequestError, StorageError, UnitError, describe
from jaxenc.sources import labels
from jaxenc.sources.base import Context, Input, Source, Unit
from jaxenc.sources.formats import FORMATS, open_source
from jaxenc.sources.sample import File, Sample
from jaxenc.storage import failures, locations

_PARSER_ERRORS = (UnitError, ValueError, EOFError, zlib.error, lzma.LZMAError)


class DamagedInput(UnitError):
    """The input's own bytes are at fault, every time they are read. Only this loss can be accepted."""


class UnfitInput(UnitError):
    """It doesn't fit the plan or the flags, which no flag accepts as damage."""


class InputChanged(StorageError):
    """What was read may be part old and part new."""


@dataclasses.dataclass
class Tally:
    """What has been read of a unit."""

    count: int = 0
    digest: int = 0


class Reader:
    """Reads units one after another, keeping the last source open."""

    def __init__(self, inputs: Sequence[Input] | Mapping[int, Input], context: Context) -> None:
        self.inputs, self.context = inputs, dataclasses.replace(context, ignored=collections.Counter())
        self._open: tuple[int, Source] | None = None
        self._stamp: str | None = None

    def source(self, unit: Unit) -> Source:
        if self._open is None or self._open[0] != unit.input:
            self._open, self._stamp = (unit.input, open_source(self.inputs[unit.input], self.context)), None
        return self._open[1]

    def stamp(self, unit: Unit) -> str | None:
        """A source may keep its file open from one unit to the next, so a changed file is opened anew."""
        stamp = self.source(unit).stamp(unit)
        if FORMATS[self.inputs[unit.input].format].extensions and self._stamp not in (None, stamp):
            self._open = None
            self.source(unit)
        self._stamp = stamp
        return stamp

    def stamps(self, units: Sequence[Unit]) -> list[str | None]:
        """Those of plain files are asked for all at once, which may take just a listing."""
        inputs = [self.inputs[unit.input] for unit in units]
        is_joined = bool(self.context.joins.identity())
        plain = {
            one.url for one in inputs if FORMATS[one.format].source.stamp is Source.stamp and not is_joined
        }
        found = dict(zip(plain, locations.stamps(list(plain), self.context.access.retries), strict=True))
        return [
            found[one.url] if one.url in found else self.stamp(unit)
            for one, unit in zip(inputs, units, strict=True)
        ]

    def changes(self, index: int, unit: Unit, then: Tally, *, is_partial: bool) -> str | None:
        """Reads the unit again, and says how it differs. `is_partial` means that it was damaged then."""
        now = Tally()
        try:
            for _ in self.samples(index, unit, now, hashes_clips=True):
                pass
        except (DamagedInput, UnfitInput) as error:
            if not is_partial:
                return f"it can't be read ({error})"
        if now.count != then.count:
            return f"it held {then.count:,} samples, and now {now.count:,}"
        return None if now == then else "its samples differ"

    def samples(
        self, index: int, unit: Unit, tally: Tally, *, hashes_clips: bool = False
    ) -> Generator[Sample, None, None]:
        """Each sample once. After a failure it starts again, and passes over those it has given.

        When the retries run out it raises DamagedInput, UnfitInput or StorageError.
        A digest that is stored or compared with a stored one needs `hashes_clips`.
        """
        attempt = functools.partial(self._attempt, index, unit, tally, hashes_clips)
        try:
            yield from failures.retried_stream(attempt, self.context.access.retries, when=_may_pass)
        except (CallerError, StorageError):
            raise
        except RequestError as error:
            raise UnfitInput(describe(error)) from error
        except Exception as error:
            raise (DamagedInput if _is_damage(error) else StorageError)(describe(error)) from error

    def _attempt(
        self, index: int, unit: Unit, tally: Tally, hashes_clips: bool
    ) -> Generator[Sample, None, None]:
        source, seen = self.source(unit), Tally()
        self.context.ignored.clear()
        digester = Digester(self.context, hashes_clips=hashes_clips)
        index = index if unit.origin is None else unit.origin
        with contextlib.closing(source.read(unit)) as samples:
            rows, divide = itertools.islice(samples, unit.limit), self.context.divide
            for sample in itertools.chain.from_iterable(map(divide, rows)) if divide else rows:
                labels.apply(sample, source.input, self.context)  # After --join, which may bring a label.
                seen.count, seen.digest = seen.count + 1, digester.digest(sample, seen.digest)
                if seen.count == tally.count and seen != tally:
                    break
                if seen.count > tally.count:
                    sample.origin = sample.origin or (index, tally.count)
                    sample.shard = sample.shard or source.input.name
                    tally.count, tally.digest = seen.count, seen.digest
                    yield sample
                del sample
        if seen != tally:
            raise InputChanged("it gave other samples when it was read again after a failure")


def _may_pass(error: Exception) -> bool:
    return not isinstance(error, CallerError | RequestError | InputChanged)


def _is_damage(error: Exception) -> bool:
    """Stricter than planning's test, since --skip_bad_shards must not accept a fault of our own."""
    if isinstance(error, PermissionError | ConnectionError | TimeoutError):
        return False
    if isinstance(error, OSError):  # Decompressors and parquet raise it without a number.
        return error.errno in (None, errno.ENOENT)
    return isinstance(error, _PARSER_ERRORS)


class Digester:
    """For one pass over a unit. Without `hashes_clips`, as for planning, no clip is read."""

    def __init__(self, context: Context, *, hashes_clips: bool) -> None:
        self._is_filtered, self._hashes_clips = context.is_filtered, hashes_clips
        self._last: dict[File, bytes] = {}

    def digest(self, sample: Sample, running: int) -> int:
        files = {name: data for name, data in sample.members.items() if isinstance(data, File)}
        if not files:
            return sample.digest(running)
        hashes = dict.fromkeys(files, b"")
        if self._hashes_clips and not (self._is_filtered and self._is_filtered(sample)):
            # Consecutive rows often name stretches of one file.
            self._last = {file: self._last.get(file) or _hash(file) for file in files.values()}
            hashes = {name: self._last[file] for name, file in files.items()}
        return dataclasses.replace(sample, members=sample.members | hashes).digest(running)


def _hash(file: File) -> bytes:
    return Sample("", {"": file}).digest(0).to_bytes(8, "little")
