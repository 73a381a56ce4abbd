"""The stretch of a video that a row names."""

import ast
import contextlib
import math
import re
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import SampleError
from jaxenc.sources.join_settings import VARIES
from jaxenc.transforms.fields import Fields, FieldView
from jaxenc.transforms.fields.view import as_json

_LATEST = 1e7  # Seconds. A larger number is a date, or in another unit.
_CLOCK = re.compile(r"(?:0 days )?(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")
_UNIT = r"(time|timestamp|ts|t|s|secs?|seconds?|ms|frame|offset)"
_TIME_NAME = re.compile(
    rf"((clip|segment|scene|video|{_UNIT})[ _-]?)?(start|begin|end|stop)([ _-]?{_UNIT}){{0,2}}", re.IGNORECASE
)
_LIST_NAME = re.compile(r"(time[ _-]?)?(stamp|span|time|clip|segment|scene)s?", re.IGNORECASE)


class Stretch(NamedTuple):
    """In seconds from the file's first frame. The end is excluded."""

    start: float = 0.0
    end: float = math.inf


def stretch_of(view: FieldView, names: tuple[str, ...]) -> Stretch:
    """`names` are those of `--clip_times`. An empty cell stands for the file's own start or end."""
    values = []
    for name in names:
        is_found, value = view.find(name)
        if not is_found:
            raise SampleError(f"the sample has no {name}, which --clip_times names")
        if VARIES + name.lower().partition(".")[0] in view.sample.fetched:
            raise SampleError(
                f"its joined rows disagree in {name!r}, which --clip_times names. For a clip from each row, "
                "give the table as --input"
            )
        values.append(value)
    if len(names) == 1 and (pair := as_list(values[0])) is not None:
        if len(pair) != 2:
            raise SampleError(f"{names[0]} must hold [start, end] or a list of those, and is {pair!r:.60}")
        names, values = (f"the start in {names[0]}", f"the end in {names[0]}"), pair
    bounds = list(Stretch())
    for place, (name, value) in enumerate(zip(names, values, strict=True)):
        if value is not None and str(value).strip():
            bounds[place] = _seconds(name, value)
    start, end = bounds
    if end <= start:
        raise SampleError(f"{names[-1]} isn't after {names[0]}: '{start:g}' to '{end:g}'")
    return Stretch(start, end)


def as_list(value: Any) -> list[Any] | None:
    """A list, or the text that JSON or Python writes for one. None for anything else."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = as_json(value) or ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return None
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else None


def _holds_stretches(value: Any) -> bool:
    """Whether it is `[start, end]`, or a list of those."""
    if not (listed := as_list(value)):
        return False
    pair = as_list(listed[0]) or listed
    return len(pair) == 2 and _seconds("", pair[0]) < _seconds("", pair[1])


def _seconds(name: str, value: Any) -> float:
    written = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    seconds = math.nan
    if clock := _CLOCK.fullmatch(written):
        seconds = 3600 * float(clock[1] or 0) + 60 * float(clock[2]) + float(clock[3].replace(",", "."))
    else:
        with contextlib.suppress(ValueError):
            seconds = float(written)
    if not 0 <= seconds < _LATEST:
        raise SampleError(f"{name} must be seconds into the file, or HH:MM:SS.sss, and is {written!r:.60}")
    return seconds


def unused_times(view: FieldView, fields: Fields) -> str | None:
    """Why a clip can't be read without `--clip_times`, if it has times that no flag names."""
    holders = {name: name for name in view.sources}
    if "metadata" in view.sources:
        with contextlib.suppress(SampleError):
            document = as_json(view.value("metadata"))
            holders = dict.fromkeys(document if isinstance(document, dict) else (), "metadata") | holders
    unused, flag = [], "START,END, in seconds,"
    for name in (name for name in holders if _TIME_NAME.fullmatch(name) or _LIST_NAME.fullmatch(name)):
        holder = holders[name]
        if name in fields.json_keys or fields.is_named(name, holder, view.sources[holder][0]):
            continue
        with contextlib.suppress(SampleError):
            if _TIME_NAME.fullmatch(name):
                unused += [name] if re.search(r"\d", str(view.lookup(name))) else []
            elif _holds_stretches(view.lookup(name)):
                unused, flag = [*unused, name], name
    if not unused:
        return None
    named = ",".join(dict.fromkeys(holders[name] for name in unused))
    return (
        f"it has {' and '.join(unused)}, but its clip would begin where its file does. Give "
        f"--clip_times={flag} to cut it there. If the files are cut already, or these "
        f"aren't times, name {named} in --keep, --drop or --rename"
    )
