"""Reads the text of a program that the TPU compiler made: its estimated cycles and its collectives."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_ESTIMATE = re.compile(r'"estimated_cycles":"(\d+)"')
_NO_ESTIMATE = 2**62
"""For an operation that it hasn't costed, the compiler may give about the largest int64."""


class Operation(NamedTuple):
    text: str
    cycles: int
    """For all the times that it runs."""


class _UnknownTripCountError(Exception):
    pass


def operations(program: str) -> list[Operation]:
    """Those that have an estimate. None at all if some loop's length can't be told."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))

    def within(name: str, times: int) -> Iterator[Operation]:
        for line in bodies[name].splitlines():
            if loop := re.search(r" while\(.*condition=%([\w.-]+), body=%([\w.-]+)", line):
                yield from within(loop[2], times * _trip_count(bodies[loop[1]]))
            elif call := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
                yield from within(call[1], times)
            elif (estimate := _ESTIMATE.search(line)) and int(estimate[1]) < _NO_ESTIMATE:
                yield Operation(line.strip(), times * int(estimate[1]))

    try:
        return list(within(re.findall(r"^ENTRY %(\S+)", program, re.MULTILINE)[0], 1))
    except _UnknownTripCountError:
        return []


def _trip_count(condition: str) -> int:
    """A scan counts from 0 up to its condition's one constant."""
    limits = re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)
    if len(limits) != 1 or "direction=LT" not in condition:
        raise _UnknownTripCountError
    return int(limits[0])


def estimated_cycles(program: str) -> int:
    """0 if there is no estimate."""
    return sum(operation.cycles for operation in operations(program))


def collectives(program: str) -> list[str]:
    return [name for name in _COLLECTIVES if re.search(rf" {name}(-start)?\(", program)]
