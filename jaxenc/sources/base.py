"""What every input format provides: a split into units, each of which becomes a shard, and their samples."""

import abc
import collections
import contextlib
import dataclasses
import errno
import functools
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec

from jaxenc.errors import RequestError, StorageError, UnitError
from jaxenc.progress import Activity
from jaxenc.sources.join_settings import JoinRules, Joins
from jaxenc.sources.sample import Sample
from jaxenc.storage import locations
from jaxenc.storage.streams import Access


@dataclasses.dataclass(frozen=True)
class SplitChoice:
    """Which of the folders inside an input `--input_split` takes."""

    name: str
    is_exact: bool = False
    """Whether only that very name counts, so that `train` doesn't mean `train2017` too."""
    takes_unsplit: bool = False
    """Whether pictures in no split's folder are taken too."""


@dataclasses.dataclass(frozen=True, slots=True)
class Unit:
    input: int
    start: Any = None
    stop: Any = None
    """Rows or paths, as the source likes; the stop is excluded, and None is the input's own end."""
    size: int | None = None
    """How many samples to expect, where that is known. Only estimates rest on it."""
    limit: int | None = None
    """Set on the unit in which `--limit` runs out."""
    origin: int | None = None
    """Its number before large tars were divided, where that differs. It seeds the random crops."""
    split: SplitChoice | None = None
    class_root: str | None = None
    """Set if class folders or inner tars give labels: the start of every path, which names no class."""
    joins: tuple[JoinRules, ...] = ()
    details: Any = None
    """None, or an instance of its source's `details_type`."""

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.to_builtins(self).items() if value not in (None, ())}

    @staticmethod
    def from_json(stored: dict[str, Any], details_type: type | None) -> "Unit":
        """Raises ValueError if a field is unknown, or has another type than it should."""
        if unknown := stored.keys() - {field.name for field in dataclasses.fields(Unit)}:
            raise ValueError(f"a unit has the unknown fields {sorted(unknown)}")
        details = msgspec.convert(stored["details"], details_type) if "details" in stored else None
        return msgspec.convert(stored | {"details": details}, Unit)


@dataclasses.dataclass(frozen=True, slots=True)
class Input:
    """One file, folder or pipe."""

    url: str
    format: str
    name: str
    """Relative and free of secrets, so it can be stored."""
    only: frozenset[str] | None = None
    """For a folder that stands for loose pictures, their paths within it."""
    split: str | None = None
    """The split that it holds whole: in a saved DatasetDict, or where `--input_split` chose it by name."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What sources need of the job."""

    access: Access = dataclasses.field(default_factory=Access)
    shard_size: int | None = None
    split: str | None = None
    all_splits: bool = False
    """Whether the user asked for every split together."""
    text_encoding: str | None = None
    name_encoding: str | None = None
    fields: frozenset[str] = frozenset()
    """Parts of file names that are known to be picture fields."""
    references: frozenset[str] = frozenset()
    """The names in `--reference_fields`, in lower case."""
    encoded_field: str | None = None
    """The field that holds codes, in a job that reads no pictures."""
    sidecars: frozenset[str] | None = None
    """The other members that samples have, once that is known."""
    classes: tuple[str, ...] = ()
    joins: Joins = dataclasses.field(default_factory=Joins)
    salvage: bool = False
    """Whether the samples before a shard's damage are wanted. If not, it fails as early as it can."""
    labels: str | None = None
    """`folder` or `shard`, where the user said what the label is."""
    listed_classes: tuple[str, ...] = ()
    """The names in `--classes`."""
    stored_fields: frozenset[str] | None = None
    """For `rewrite`: the fields that the records have."""
    is_filtered: Callable[[Sample], bool] | None = None
    """Whether `--where` is sure to leave a sample out, so that its clip needn't be read for a digest."""
    divide: Callable[[Sample], Iterator[Sample]] | None = None
    """Makes a sample of each stretch that a row lists for `--clip_times`, or renames an import's fields."""
    nested: bool = False
    """While planning: whether the tars are tars of tars."""
    few_inputs: bool = True
    """While planning: whether there are so few archives that each may be looked through."""
    progress: Activity = dataclasses.field(default_factory=Activity, compare=False, repr=False)
    ignored: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter, compare=False)
    """While a unit is read: the files that are part of no sample, by extension."""

    @functools.cached_property
    def labels_by_name(self) -> dict[str, list[int]]:
        """By the `comparable` name, which `--classes` may list more than once."""
        labels: dict[str, list[int]] = {}
        for label, name in enumerate(self.classes):
            labels.setdefault(comparable(name), []).append(label)
        return labels

    def label_of(self, name: str | None) -> int | None:
        if not name or not (alike := self.labels_by_name.get(comparable(name))):
            return None
        # Two folders may differ only in a space at the end, or in how an accent is spelled.
        return next((label for label in alike if self.classes[label] == name), alike[-1])


def comparable(name: str) -> str:
    """macOS spells an accent in a file's name otherwise than an editor does."""
    return unicodedata.normalize("NFC", name.strip())


class Source(abc.ABC):
    """One input, open. It may keep a position, so reading its units in order is cheapest."""

    details_type: ClassVar[type | None] = None
    """The type of what `split` tells `read`, as each unit's `details`. It is stored as JSON."""

    def __init__(self, input: Input, context: Context) -> None:
        self.input, self.context = input, context
        self.classes: Sequence[str] = ()
        """The names that the input itself states for its labels, once `split` has run."""

    def split(self, index: int) -> Iterable[Unit]:
        """At least one unit of input number `index`. They depend on nothing but the input."""
        return [Unit(index)]

    @abc.abstractmethod
    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        """Every sample, in order. Raises if the unit can't be read to its end."""

    def stamp(self, unit: Unit) -> str | None:
        """See `locations.stamps`."""
        return locations.stamps([self.input.url], self.context.access.retries)[0]

    def outlines(self, unit: Unit) -> Generator[Sample, None, None]:
        """What `read` gives, but the members may be empty."""
        return self.read(unit)

    def folders(self) -> Iterable[str]:
        """The folders in which its pictures lie, over all splits. Finding them may take a whole pass."""
        samples = (sample for unit in self.split(0) for sample in self.read(unit))
        return {sample.folder() for sample in samples if not sample.problem}

    def folders_if_cheap(self) -> Iterable[str] | None:
        """None unless a listing gives them."""
        return None

    def archive_names(self) -> Iterable[str]:
        """What the `shard` of its samples will be."""
        return [self.input.name]

    def damage(self) -> str | None:
        """What keeps planning from seeing inside the input, whose classes are then unknown."""
        return None


class FileSource(Source):
    """A source whose samples are files in folders, so that it may hold several splits."""

    @abc.abstractmethod
    def split(self, index: int, chosen: SplitChoice | None = None) -> list[Unit]:
        """Units of only what lies in the `chosen` split."""


class Format(NamedTuple):
    source: type[Source]
    extensions: tuple[str, ...] = ()
    """Empty for a format whose input is a folder."""


def is_damage(error: Exception) -> bool:
    """Whether a file's own bytes are at fault, rather than the request or what holds the file."""
    is_from_system = isinstance(error, OSError) and error.errno not in (None, errno.ENOENT)
    return not is_from_system and not isinstance(error, RequestError | StorageError | MemoryError)


@contextlib.contextmanager
def damage_as(make_error: Callable[[str], Exception]) -> Iterator[None]:
    """Raises another error for a damaged file, given its message. A failure of storage passes."""
    try:
        yield
    except StorageError:
        raise
    except UnitError as error:
        raise make_error(str(error)) from None


def damage_in(look: Callable[[], object]) -> str | None:
    """The damage that `look` runs into, if any. A failure of storage is raised."""
    try:
        look()
    except StorageError:
        raise
    except UnitError as error:
        return str(error)
    return None


def even_pieces(count: int, size: int) -> list[tuple[int, int]]:
    """Ranges of at most `size` that cover `count`, all alike, so that none is too small to judge."""
    pieces = max(1, -(-count // size))
    return [(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]
