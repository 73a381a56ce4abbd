"""Holds `rewrite --join`'s rows against the records beforehand. It may list only a few of them."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from jaxenc.errors import RequestError, SampleError, UnitError
from jaxenc.sources.base import Context, Input, Unit
from jaxenc.sources.encoded import Encoded
from jaxenc.sources.joins import keys
from jaxenc.sources.joins.join import Join
from jaxenc.sources.joins.source import joins_of
from jaxenc.sources.sample import Sample
from jaxenc.wording import counted

_SECONDS = 30.0  # A larger dataset is left to the closing summary, which counts the rows that found nothing.
_MOST_ROWS, _SHOWN = 100_000, 20


def check(
    inputs: Sequence[Input], units: Sequence[Unit], context: Context, log: Callable[[str], None]
) -> None:
    """Refuses a join that matches no record, and names the rows of a short one that match none."""
    if not context.joins.join:
        return
    deadline, joins, example = time.monotonic() + _SECONDS, joins_of(context), ""
    for join in joins:
        join.refresh()
    found = [set[int]() for _ in joins]
    enough = [count if (count := join.index.facts["keys"]) <= _MOST_ROWS else 1 for join in joins]
    try:
        for sample, own in _samples(inputs, units, context):
            example = example or sample.key
            for join, numbers in zip(own, found, strict=True):
                with contextlib.suppress(SampleError):
                    if partner := join.find(sample):
                        numbers.add(partner[0].number)
            if time.monotonic() > deadline or all(len(a) >= b for a, b in zip(found, enough, strict=True)):
                return
    except (UnitError, OSError):  # The job reports a damaged shard when it gets there.
        return
    for join, numbers in zip(joins, found, strict=True):
        total = join.index.facts["keys"]
        if numbers and (total == len(numbers) or total > _MOST_ROWS):
            continue
        listed = ", ".join(map(repr, keys.other_than(join.index, numbers, _SHOWN)))
        if not numbers:
            theirs = f"Its keys are like {listed}" if total else "It is empty"
            raise RequestError(
                f"--join: {join.name} matches no record, whose keys are like {example!r}. {theirs}"
            )
        log(
            f"warning: --join: no record matches {total - len(numbers):,} of the {counted(total, 'key')} "
            f"in {join.name}: {listed}."
        )


def _samples(
    inputs: Sequence[Input], units: Sequence[Unit], context: Context
) -> Iterator[tuple[Sample, list[Join]]]:
    for number, input in enumerate(inputs):
        source = Encoded(input, context)
        joins = joins_of(context, source.places())
        for join in joins:
            join.refresh()
        for unit in (unit for unit in units if unit.input == number):
            yield from ((sample, joins) for sample in source.read(unit))
