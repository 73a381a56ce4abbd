"""Splits the inputs into units, and looks at the first samples to find the pictures."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxenc import progress
from jaxenc.errors import RequestError, SampleError, StorageError, UnitError
from jaxenc.fetch import cells
from jaxenc.sources.base import Context, Input, Unit
from jaxenc.sources.reader import Reader, Tally
from jaxenc.sources.sample import CLIPS, FRAME_FOLDER, MEDIA, Sample
from jaxenc.sources.tar.samples import INNER_ARCHIVE
from jaxenc.survey import inputs as input_specs
from jaxenc.survey import large_tars, request_checks, split_checks
from jaxenc.survey.first_samples import FirstLook, first_look, members_seen, settle
from jaxenc.survey.settings import InputSettings
from jaxenc.survey.split_checks import OneSplit
from jaxenc.transforms import layout, media, video
from jaxenc.transforms.fields import Fields

_COUNTED_BY_READING = ("folder", "zip", "zips_with_metadata")  # Their units' sizes count stems, not samples.


class Survey(NamedTuple):
    """What a plan needs to know of the input."""

    units: list[Unit]
    layout: layout.Layout
    classes: list[str]
    sample_bytes: int
    """The mean size of the first samples, from which a job estimates how many a tar holds."""
    kept_bytes: int
    """The part of that which isn't pictures, and so may end up in the records."""
    one_split: OneSplit
    samples: list[Sample]
    """The first, with their large pictures cut short."""


def survey(
    reading: InputSettings,
    inputs: list[Input],
    fields: Fields | None,
    log: Callable[[str], None],
    needed: Mapping[str, str] | None = None,
    *,
    has_transform: bool = False,
) -> Survey:
    """Raises UnitError if nothing could be read, and RequestError if what was read won't do.

    `fields` is None for a conversion, which decodes nothing. `needed` are the names of fields that
    other flags than `reading`'s depend on, each with its flag.
    """
    with progress.reported(log, "checking the input's files") as report:
        input_specs.require_present(inputs)
        few_inputs = sum(input.format == "webdataset" for input in inputs) <= large_tars.FEW_TARS
        context = dataclasses.replace(reading.context(), few_inputs=few_inputs, progress=report)
        named = () if has_transform else reading.reference_fields + reading.pixel_fields  # It may add them.
        pictures = [it for it in reading.mask_fields + named if it.lower() not in ("image", "video")]
        look = first_look(reading, inputs, context, needed or {}, pictures)
        samples, classes, units = look.samples, look.contents.classes, look.contents.units
        split_checks.require_chosen_split(look)
        request_checks.require_listed_labels(look)
        request_checks.require_no_stray_mask(look, decodes=fields is not None)
        request_checks.require_comparable(reading, samples, classes)
        found = _settle_layout(look, has_transform)
        one_split = split_checks.require_one_split(look)
        request_checks.require_no_mask_folder(look)
        warnings = [*split_checks.warnings(look), *request_checks.label_warnings(look)]
        if fields:
            clips = [sample for sample in samples if any(which_are_clips(sample, found))]
            if any(FRAME_FOLDER not in sample.members for sample in clips):
                video.require_decoder()
            if "clip_times" not in (needed or {}).values():
                request_checks.require_no_times(reading, fields, clips)
            if not has_transform:  # It may drop or change any field.
                request_checks.require_no_stray_maps(reading, fields, samples, found)
            warnings += request_checks.field_warnings(fields, samples, found)
        for warning in warnings:
            log(f"warning: {warning}")
        if classes:
            log(f"Labels: {request_checks.numbered(classes)}.")
        context = dataclasses.replace(reading.context(found, classes), few_inputs=few_inputs, progress=report)
        if reading.limit is not None:
            units = _first_inputs(reading.limit, inputs, units, context)
        units = [
            large_tars.with_size(it, look.sample_bytes) for it in large_tars.divide(inputs, units, context)
        ]
    kept = sum(_kept_bytes(sample, found) for sample in samples) // len(samples)
    return Survey(units, found, classes, look.sample_bytes, kept, one_split, samples)


def _settle_layout(look: FirstLook, has_transform: bool) -> layout.Layout:
    reading, inputs, samples = look.reading, look.inputs, look.samples
    if reading.encoded_field:
        if not samples:
            raise RequestError(f"--encoded_field: {inputs[0].name} holds no rows and no .npy files")
        members = {name for sample in samples for name in sample.members}
        members |= {reading.encoded_field, f"{reading.encoded_field}.npy"}
        return layout.Layout(sidecars=tuple(sorted(members)), measured=look.measured)
    chosen = reading.image_fields or ((layout.TEMPLATE,) if reading.path_template else ())
    names = (chosen, reading.mask_fields, reading.reference_fields, reading.pixel_fields)
    if found := settle(samples, *names, has_transform=has_transform):
        return dataclasses.replace(found, measured=look.measured)
    where = inputs[0].url if len(inputs) == 1 and inputs[0].format == "folder" else inputs[0].name
    if len(inputs) > 1:
        where += " or the inputs after it"
    holds = members_seen(samples) if samples else input_specs.contents(inputs[0], reading.context())
    advice = "For a table, --image_fields or --path_template says where the pictures are"
    advice += ". For codes that were made elsewhere, give `encode` their field as --encoded_field"
    if any(sample.problem == INNER_ARCHIVE for sample in samples):
        advice = "Only tars are opened inside a tar, and only one level deep, so unpack it first"
    raise RequestError(f"no picture or clip in {where}: it holds {holds}. {advice}")


def _kept_bytes(sample: Sample, found: layout.Layout) -> int:
    members = {name: data for name, data in sample.members.items() if name.rpartition(".")[2] not in MEDIA}
    columns = {name: cell for name, cell in sample.columns.items() if name not in found.columns}
    return Sample(sample.key, members, columns).weight()


def which_are_clips(sample: Sample, found: layout.Layout) -> tuple[bool, ...]:
    """For each picture that is encoded. Empty for a sample that lacks one."""

    def is_clip(field: layout.MediaField) -> bool:
        path = cells.reference(sample.columns[field.source]) if field.is_column else None
        return media.is_clip(media.content(sample, field), field) or cells.extension(path or "") in CLIPS

    with contextlib.suppress(SampleError):
        return tuple(map(is_clip, found.roles(sample).images))
    return ()


def _first_inputs(limit: int, inputs: list[Input], units: list[Unit], context: Context) -> list[Unit]:
    """The units that `--limit` reaches. A tar doesn't say how many samples it has, so they are counted."""
    reader = Reader(inputs, dataclasses.replace(context, salvage=True, divide=None))
    room, kept = limit, list[Unit]()
    for index, unit in enumerate(units):
        count, input = unit.size, inputs[unit.input]
        if count is None or input.format in _COUNTED_BY_READING:
            context.progress.start(f"counting the samples of {input.name} for --limit")
            try:
                count = sum(1 for _ in reader.samples(index, dataclasses.replace(unit, limit=room), Tally()))
            except UnitError as error:
                kind = type(error) if isinstance(error, StorageError) else UnitError
                raise kind(f"can't count the samples of {input.name} for --limit: {error}") from None
        if count >= room:
            return [*kept, dataclasses.replace(unit, limit=room, size=room)]
        kept.append(dataclasses.replace(unit, size=count))
        room -= count
    return kept
