"""What every input format provides: a split into units, and the samples of each."""

import abc
import dataclasses
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple

from jaxenc.sources.joins import Joins
from jaxenc.sources.sample import Sample
from jaxenc.storage import locations
from jaxenc.storage.streams import Access


@dataclasses.dataclass(frozen=True, slots=True)
class Input:
    """One file, folder or pipe."""

    url: str
    format: str
    name: str
    """Relative and free of secrets, so it can be stored."""
    only: frozenset[str] | None = None
    """For a folder that stands for loose pictures, their paths within it."""


@dataclasses.dataclass(frozen=True, slots=True)
class Unit:
    """A piece of one input, which becomes one shard. It is stored in the plan."""

    input: int
    start: Any = None
    stop: Any = None
    """Rows or paths, as the source likes; the stop is excluded, and None is the input's own end."""
    size: int | None = None
    """How many samples to expect, where that is known. Only estimates rest on it."""
    limit: int | None = None
    """Set on the unit in which `--limit` runs out."""
    notes: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Context:
    """What sources need of the job."""

    access: Access = dataclasses.field(default_factory=Access)
    shard_size: int | None = None
    split: str | None = None
    text_encoding: str | None = None
    fields: frozenset[str] = frozenset()
    """Parts of file names that are known to be picture fields."""
    sidecars: frozenset[str] | None = None
    """The other members that samples have, once that is known."""
    classes: tuple[str, ...] = ()
    joins: Joins = dataclasses.field(default_factory=Joins)
    salvage: bool = False
    """Whether the samples before a shard's damage are wanted. If not, it fails as early as it can."""


class Source(abc.ABC):
    """One input, open. It may keep a position, so reading its units in order is cheapest."""

    def __init__(self, input: Input, context: Context) -> None:
        self.input, self.context = input, context
        self.classes: Sequence[str] = ()
        """The names behind the labels, once `split` has run."""

    def split(self, index: int) -> Iterable[Unit]:
        """At least one unit of input number `index`. They depend on nothing but the input."""
        return [Unit(index)]

    @abc.abstractmethod
    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        """Every sample, in order. Raises if the unit can't be read to its end."""

    def stamp(self, unit: Unit) -> str | None:
        """See `locations.stamps`."""
        return file_stamps([self.input.url], self.context.access)[0]


class Format(NamedTuple):
    source: type[Source]
    extensions: tuple[str, ...] = ()
    """Empty for a format whose input is a folder."""


def file_stamps(urls: Sequence[str], access: Access) -> list[str | None]:
    """A cached shard is known by its URL alone, as it is to the cache."""
    asked = [url for url in urls if not access.cache_for(url)]
    found = dict(zip(asked, locations.stamps(asked), strict=True))
    return [found[url] if url in found else locations.short_hash(url) for url in urls]


def even_pieces(count: int, size: int) -> list[tuple[int, int]]:
    """Ranges of at most `size` that cover `count`, all alike, so that none is too small to judge."""
    pieces = max(1, -(-count // size))
    return [(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]
