"""Splits the inputs into units, and looks at the first samples to find the pictures."""

import contextlib
import dataclasses
import difflib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxenc.errors import RequestError, SampleError, UnitError
from jaxenc.job import request_checks
from jaxenc.pipeline.input_settings import InputSettings
from jaxenc.pipeline.read import Reader, Tally
from jaxenc.sources import inputs as input_specs
from jaxenc.sources.base import Input, Unit
from jaxenc.sources.formats import open_source
from jaxenc.sources.sample import CLIPS, MEDIA, Sample
from jaxenc.transforms import fetch, layout, video
from jaxenc.transforms.fields import Fields, FieldView
from jaxenc.transforms.slots import apply_template

_FIRST_SAMPLES = 64
_FIRST_BYTES = 1 << 28
_SAMPLES_TO_FIND_A_NAME = 10_000


class Survey(NamedTuple):
    """What a plan needs to know of the input."""

    units: list[Unit]
    layout: layout.Layout
    classes: list[str]
    sample_bytes: int
    """The mean size of the first samples, from which a job estimates how many a tar holds."""
    kept_bytes: int
    """The part of that which isn't pictures, and so may end up in the records."""


def survey(
    reading: InputSettings,
    inputs: list[Input],
    fields: Fields | None,
    log: Callable[[str], None],
) -> Survey:
    """Raises UnitError if nothing could be read, and RequestError if what was read won't do.

    `fields` is None for a conversion, which decodes nothing.
    """
    input_specs.require_present(inputs)
    units, classes = _split(reading, inputs)
    samples = _first_samples(reading, inputs, units, classes)
    request_checks.require_comparable(reading, samples, classes)
    chosen = reading.image_fields or ((layout.TEMPLATE,) if reading.path_template else ())
    found = layout.settle(samples, chosen, reading.mask_fields)
    if found is None:
        where = inputs[0].url if len(inputs) == 1 and inputs[0].format == "folder" else inputs[0].name
        raise RequestError(
            f"no picture or clip in {where}{' or the inputs after it' * (len(inputs) > 1)}: it holds "
            f"{layout.members_seen(samples) if samples else input_specs.contents(inputs[0])}. "
            "For a table, --image_fields or --path_template says where the pictures are"
        )
    if fields:
        if any(_has_clip(sample, found) for sample in samples):
            video.require_decoder()
        for warning in request_checks.warnings(fields, samples, found, classes):
            log(f"warning: {warning}")
    if classes:
        log(f"Labels: {request_checks.numbered(classes)}.")
    if reading.limit is not None:
        units = _first_inputs(reading, inputs, units, found, classes)
    mean = sum(sample.weight_in_tar() for sample in samples) // len(samples)
    return Survey(units, found, classes, mean, sum(_kept_bytes(s, found) for s in samples) // len(samples))


def _kept_bytes(sample: Sample, found: layout.Layout) -> int:
    members = {name: data for name, data in sample.members.items() if name.rpartition(".")[2] not in MEDIA}
    columns = {name: cell for name, cell in sample.columns.items() if name not in found.columns}
    return Sample(sample.key, members, columns).weight()


def _split(reading: InputSettings, inputs: list[Input]) -> tuple[list[Unit], list[str]]:
    context, units = reading.context(), list[Unit]()
    of_folders: set[str] = set()
    stated: list[str] = []
    for index, input in enumerate(inputs):
        source = open_source(input, context)
        units += source.split(index)
        if input.format == "folder":
            of_folders.update(source.classes)
        stated = stated or list(source.classes)
        if reading.limit is not None and sum(unit.size or 0 for unit in units) >= 2 * reading.limit:
            break  # Plenty: the rest of a huge dataset needn't be opened.
    return units, sorted(of_folders) or stated


def _spread(units: list[tuple[int, Unit]]) -> Iterator[tuple[int, Unit]]:
    """The first few, then ever further on, so that neither a bad start nor an outage holds things up."""
    at = 0
    while at < len(units) - 1:
        yield units[at]
        at = at + 1 if at < 4 else at * 4
    yield from units[-1:]


def _first_samples(
    reading: InputSettings, inputs: list[Input], units: list[Unit], classes: list[str]
) -> list[Sample]:
    """Of each format, the start of the first unit that has pictures."""
    reader = Reader(inputs, reading.context(None, classes, salvage=True))
    unknown, known = reading.names_used(), set[str]()
    samples: list[Sample] = []
    failure, named = None, reading.image_fields or reading.path_template
    for format in dict.fromkeys(input.format for input in inputs):
        kept: list[Sample] = []
        looked = 0
        for index, unit in _spread([(i, u) for i, u in enumerate(units) if inputs[u.input].format == format]):
            if format == "folder":  # What recurs shouldn't depend on where a small unit ends.
                unit = dataclasses.replace(unit, stop=None)
            try:
                with contextlib.closing(reader.samples(index, unit, Tally())) as stream:
                    for count, sample in enumerate(stream):
                        looked += 1
                        _look_for_names(sample, reading, unknown, known)
                        if count < _FIRST_SAMPLES and _weight(kept) < _FIRST_BYTES:
                            kept.append(sample)
                        elif not unknown or looked > _SAMPLES_TO_FIND_A_NAME:
                            break
            except UnitError as error:
                failure = failure or UnitError(f"{inputs[unit.input].name}: {error}")
            if (
                kept
                and (named or layout.settle(kept, (), ()))
                and (not unknown or looked > _SAMPLES_TO_FIND_A_NAME)
            ):
                break
        samples += kept
    if failure and not (samples and (named or layout.settle(samples, (), ()))):
        raise failure
    if samples and unknown:
        name, flag = next(iter(unknown.items()))
        near = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"they have {', '.join(sorted(known)[:50])}"
        raise RequestError(f"--{flag}: the samples have no field {name!r}; {hint}")
    for sample in samples:
        with contextlib.suppress(SampleError):
            apply_template(sample, reading.path_template)
    return samples


def _weight(samples: list[Sample]) -> int:
    return sum(sample.weight() for sample in samples)


def _look_for_names(sample: Sample, reading: InputSettings, unknown: dict[str, str], known: set[str]) -> None:
    view = FieldView(sample, reading.text_encoding)
    for name in list(unknown):
        with contextlib.suppress(SampleError):
            if view.find(name)[0]:
                del unknown[name]
            elif len(known) < 1000:
                known.update(view.sources, sample.columns)
                known.update(document if isinstance(document := view.lookup("metadata"), dict) else ())


def _has_clip(sample: Sample, found: layout.Layout) -> bool:
    with contextlib.suppress(SampleError):
        for slot in found.roles(sample).images:
            path = fetch.reference(sample.columns[slot.source]) if slot.is_column else None
            if slot.extension in CLIPS or fetch.extension(path or "") in CLIPS:
                return True
    return False


def _first_inputs(
    reading: InputSettings, inputs: list[Input], units: list[Unit], found: layout.Layout, classes: list[str]
) -> list[Unit]:
    """The units that `--limit` reaches. A tar doesn't say how many samples it has, so they are counted."""
    reader = Reader(inputs, reading.context(found, classes, salvage=True))
    room, kept = reading.limit or 0, list[Unit]()
    for index, unit in enumerate(units):
        count = unit.size
        if count is None or inputs[unit.input].format == "folder":
            try:
                count = sum(1 for _ in reader.samples(index, dataclasses.replace(unit, limit=room), Tally()))
            except UnitError as error:
                raise UnitError(
                    f"can't count the samples of {inputs[unit.input].name} for --limit: {error}"
                ) from None
        if count >= room:
            return [*kept, dataclasses.replace(unit, limit=room, size=room)]
        kept.append(dataclasses.replace(unit, size=count))
        room -= count
    return kept
