"""A source whose samples take fields from joined tables and folders."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence

from jaxenc.errors import RequestError, SampleError
from jaxenc.sources.base import Context, Source, Unit
from jaxenc.sources.joins.folder import FolderJoin
from jaxenc.sources.joins.join import Join
from jaxenc.sources.joins.table import TableJoin
from jaxenc.sources.sample import Sample
from jaxenc.sources.tables.table import is_damage
from jaxenc.sources.tar_samples import INNER_ARCHIVE
from jaxenc.storage import locations
from jaxenc.threads import ordered_map
from jaxenc.wording import counted

_FIRST_SAMPLES = 1000
_REMOTE_READERS = 16


class Joined(Source):
    """What is joined becomes part of each sample, and so of its unit's digest."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.input, source.context)
        self._source, self._joins = source, joins_of(source.context, source.places())

    def split(self, index: int) -> Iterable[Unit]:
        for join in self._joins:
            self.context.progress.start(f"indexing {join.name}", "row")
            join.refresh()
        self.context.progress.start(f"looking through {self.input.name}")
        units = list(self._source.split(index))
        stated = (join.index.facts.get("classes") for join in self._joins)
        self.classes = self._source.classes or next(filter(None, stated), ())
        if index == 0:
            self._require_partners(units)
        return units

    def stamp(self, unit: Unit) -> str | None:
        own = self._source.stamp(unit)
        return own and locations.short_hash(own, [join.stamp() for join in self._joins])

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        for join in self._joins:
            join.refresh()
        is_remote = any(join.spec.field and locations.scheme(join.spec.url) for join in self._joins)
        with contextlib.closing(self._source.read(unit)) as samples:
            yield from ordered_map(self._with_fields, samples, _REMOTE_READERS if is_remote else 1)

    def _with_fields(self, sample: Sample) -> Sample:
        for join in self._joins:
            if not sample.problem:
                join.add_to(sample)
        return sample

    def _require_partners(self, units: list[Unit]) -> None:
        unmatched: dict[Join, list[str]] = {join: [] for join in self._joins}
        with contextlib.closing(self._first_samples(units)) as samples:
            for sample in itertools.islice(samples, _FIRST_SAMPLES):
                if sample.problem == INNER_ARCHIVE:  # A tar of tars, which will be split again as one.
                    return
                if sample.problem:
                    continue
                for join, tried in list(unmatched.items()):
                    try:
                        if join.find(sample):
                            del unmatched[join]
                        else:
                            tried.append(str(join.keys_of(sample)[-1])[:100])
                    except SampleError as error:
                        tried.append(f"{sample.key} ({error})")
                if not unmatched:
                    return
        for join, tried in unmatched.items():
            if tried:
                facts = join.index.facts
                where = f", in the column {facts['key_column']!r}," if facts.get("key_column") else ""
                theirs = f"Its keys{where} are like {_listed(facts['examples'])}"
                if not facts["entries"]:
                    theirs = "It is empty"
                raise RequestError(
                    f"--join: {join.name} has no partner for the first {counted(len(tried), 'sample')}, "
                    f"whose keys are like {_listed(tried)}. {theirs}"
                )

    def _first_samples(self, units: list[Unit]) -> Generator[Sample, None, None]:
        try:
            for unit in units:
                with contextlib.closing(self._source.read(unit)) as samples:
                    yield from samples
        except Exception as error:
            if not is_damage(error):  # The job reports a damaged input when it gets there.
                raise


def leftovers(context: Context, counts: Mapping[str, int]) -> Iterator[str]:
    """For a finished job's summary, from its count of each note: the rows and files that no record took.

    Records with one key count twice, so this is a lower bound.
    """
    for join in joins_of(context):
        join.refresh()
        total = join.index.facts["keys"]
        if (left := total - counts.get(join.found.name, 0)) > 0:
            some = f"At least {left:,} of the {total:,} keys" if left < total else "warning: every key"
            yield f"{some} in {join.name} went into no record."


def joined_classes(context: Context) -> list[str] | None:
    """None if no join gives `label`. Otherwise the class names that its table states, which may be none."""
    for join in reversed(joins_of(context)):
        join.refresh()
        if join.gives_label():
            return list(join.index.facts.get("classes", ()))
    return None


def joined_fields(context: Context) -> list[str]:
    names = []
    for join in joins_of(context):
        join.refresh()
        names += join.field_names()
    return names


def joins_of(context: Context, places: Sequence[str] = ()) -> list[Join]:
    specs = enumerate(context.joins.specs())
    return [
        (FolderJoin if spec.field else TableJoin)(spec, number, context, places) for number, spec in specs
    ]


def _listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:3]))
