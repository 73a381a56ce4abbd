"""The first samples of an input, which show where its pictures are and what its fields are called."""

import collections
import contextlib
import dataclasses
import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxenc.errors import RequestError, SampleError, StorageError, UnitError
from jaxenc.fetch import cells
from jaxenc.sources.base import Context, Input, Unit
from jaxenc.sources.reader import Reader, Tally, UnfitInput
from jaxenc.sources.sample import CLIPS, MEDIA, Sample, sniff
from jaxenc.sources.tar.samples import INNER_ARCHIVE
from jaxenc.survey import large_tars, planning
from jaxenc.survey.settings import InputSettings
from jaxenc.transforms.fields import FieldView
from jaxenc.transforms.layout import Layout, MediaField, is_mask, media_columns, media_fields, member_fields
from jaxenc.transforms.media import apply_template

_FIRST_SAMPLES = 64
_FIRST_BYTES = 1 << 28
_SAMPLES_TO_FIND_A_NAME = 10_000
_LARGE_FILE = 1 << 20
_FILE_START = 1 << 17
_PICTURE_SIZE = ("image.height", "image.width")
_BARE_SIZE = ("height", "width")


class _HoldsTars(Exception):
    """A tar came before any picture, in a tar."""


class FirstLook(NamedTuple):
    """All that the survey's checks go by."""

    reading: InputSettings
    inputs: list[Input]
    contents: planning.Contents
    samples: list[Sample]
    """A large picture or clip is cut to its first bytes."""
    sample_bytes: int
    """Their mean size in a tar, uncut."""
    measured: tuple[str, ...]
    """The names in `--where` that stand for the picture's own size."""

    @property
    def is_table(self) -> bool:
        return not any(sample.members for sample in self.samples)


def values_of(samples: list[Sample], name: str) -> list[object]:
    values = []
    for sample in samples:
        with contextlib.suppress(SampleError):
            values.append(FieldView(sample, None).lookup(name))
    return [value for value in values if value is not None]


def name_hint(name: str, known: Iterable[str], shown: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, known, 1)
    return f"did you mean {near[0]!r}?" if near else f"they have {', '.join(list(shown)[:50])}"


class _Names:
    """Looks for the fields that flags name."""

    def __init__(self, reading: InputSettings, needed: Mapping[str, str], pictures: Sequence[str]) -> None:
        self._pictures, self._masks = [*pictures], reading.mask_fields
        self._encoding, self._known, self._looked = reading.text_encoding, set[str](), 0
        self._unknown = {**needed, **reading.names_used()}
        self._of_size = [name for name in _PICTURE_SIZE if self._unknown.get(name) == "where"]
        for name in self._of_size:
            del self._unknown[name]

    @property
    def is_done(self) -> bool:
        return not (self._unknown or self._pictures) or self._looked > _SAMPLES_TO_FIND_A_NAME

    def look_in(self, sample: Sample) -> bool:
        """Whether it is the first sample to have one of the pictures."""
        self._looked += 1
        view = FieldView(sample, self._encoding)
        for name in list(self._unknown):
            with contextlib.suppress(SampleError):
                if view.find(name)[0]:
                    del self._unknown[name]
                elif len(self._known) < 1000:
                    self._known.update(view.sources, sample.columns)
                    document = view.lookup("metadata")
                    self._known.update(document if isinstance(document, dict) else ())
        fields = media_fields(tuple(sample.members), sample.columns, self._masks) if self._pictures else []
        found = [name for name in self._pictures if any(field.answers_to([name]) for field in fields)]
        self._pictures = [name for name in self._pictures if name not in found]
        return bool(found)

    def measured(self) -> tuple[str, ...]:
        """Raises RequestError for a name that is neither a field nor the picture's size."""
        for name, flag in self._unknown.items():
            if flag != "where" or name not in _BARE_SIZE:
                hint = name_hint(name, self._known, sorted(self._known))
                raise RequestError(f"--{flag}: the samples have no field {name!r}; {hint}")
        return tuple(sorted([*self._of_size, *self._unknown]))


def first_look(
    reading: InputSettings,
    inputs: list[Input],
    context: Context,
    needed: Mapping[str, str],
    pictures: Sequence[str],
) -> FirstLook:
    """Splits the inputs into units. Then reads, of each format, the start of the first unit with pictures.

    `pictures` are fields that flags name and that few samples may have, so it reads on to find one of each.
    """
    contents = planning.split_inputs(inputs, context, reading.limit, lambda: reading.other_splits(inputs))
    context.progress.start("reading the first samples")
    reader = Reader(inputs, dataclasses.replace(context, classes=tuple(contents.classes), salvage=True))
    names = _Names(reading, needed, pictures)
    try:
        samples, bytes_cut = _first_samples(reading, inputs, contents.units, reader, names)
    except _HoldsTars:
        return first_look(reading, inputs, dataclasses.replace(context, nested=True), needed, pictures)
    for sample in samples:
        with contextlib.suppress(SampleError):
            apply_template(sample, reading.path_template)
    measured = names.measured() if samples else ()
    contents.folders |= large_tars.list_some(inputs, samples, context)
    mean = (sum(sample.weight_in_tar() for sample in samples) + bytes_cut) // max(1, len(samples))
    return FirstLook(reading, inputs, contents, samples, mean, measured)


def _first_samples(
    reading: InputSettings, inputs: list[Input], units: list[Unit], reader: Reader, names: _Names
) -> tuple[list[Sample], int]:
    """Also returns how many bytes were cut from them."""
    samples: list[Sample] = []
    failure: UnitError | None = None
    bytes_cut = 0

    def have_pictures(some: list[Sample]) -> bool:
        is_named = reading.image_fields or reading.path_template or reading.encoded_field
        return bool(some and (is_named or settle(some, (), ())))

    for format in dict.fromkeys(input.format for input in inputs):
        kept: list[Sample] = []
        weight = 0
        for index, unit in _spread([(i, u) for i, u in enumerate(units) if inputs[u.input].format == format]):
            if format in ("folder", "zip"):  # What recurs shouldn't depend on where a small unit ends.
                unit = dataclasses.replace(unit, stop=None)
            try:
                with contextlib.closing(reader.samples(index, unit, Tally())) as stream:
                    for count, sample in enumerate(stream, 1):
                        if not reader.context.nested and _is_tar(sample) and not settle(kept, (), ()):
                            raise _HoldsTars
                        if names.look_in(sample) or (count <= _FIRST_SAMPLES and weight < _FIRST_BYTES):
                            weight += sample.weight()
                            kept.append(sample)
                        cut = _cut_large_files(sample)
                        bytes_cut += cut if kept and kept[-1] is sample else 0
                        if names.is_done and (count >= _FIRST_SAMPLES or weight >= _FIRST_BYTES):
                            break
            except UnfitInput as error:
                raise RequestError(f"{inputs[unit.input].name}: {error}") from None
            except UnitError as error:
                kind = type(error) if isinstance(error, StorageError) else UnitError
                failure = failure or kind(f"{inputs[unit.input].name}: {error}")
            if have_pictures(kept) and names.is_done:
                break
        samples += kept
    if failure and not have_pictures(samples):
        raise failure
    return samples, bytes_cut


def _spread(units: list[tuple[int, Unit]]) -> Iterator[tuple[int, Unit]]:
    """The first few, then ever further on, so that neither a bad start nor an outage holds things up."""
    at = 0
    while at < len(units) - 1:
        yield units[at]
        at = at + 1 if at < 4 else at * 4
    yield from units[-1:]


def _is_tar(sample: Sample) -> bool:
    return sample.problem == INNER_ARCHIVE and any(not name.endswith("zip") for name in sample.members)


def _cut_large_files(sample: Sample) -> int:
    """Planning needs only a picture's kind and size, which its start tells. Returns the bytes that went."""
    before = sample.weight()
    if before > _LARGE_FILE:
        for name, data in sample.members.items():
            if isinstance(data, bytes) and name.rpartition(".")[2] in MEDIA:
                sample.members[name] = data[:_FILE_START]
        sample.fetched = {name: _start(data) for name, data in sample.fetched.items()}
        sample.columns = {name: _start(cell) for name, cell in sample.columns.items()}
    return before - sample.weight()


def _start(cell: Any) -> Any:
    if isinstance(cell, dict) and "bytes" in cell:
        return cell | {"bytes": _start(cell["bytes"])}
    return cell[:_FILE_START] if isinstance(cell, bytes) and sniff(cell[:16]) else cell


def settle(
    samples: Sequence[Sample],
    images: tuple[str, ...],
    masks: tuple[str, ...],
    references: tuple[str, ...] = (),
    pixels: tuple[str, ...] = (),
    *,
    has_transform: bool = False,
) -> Layout | None:
    """The names are the user's choice, if any. None if no sample has a picture."""
    rows = [sample for sample in samples if not member_fields(tuple(sample.members), ())]
    present = dict.fromkeys(name for sample in rows for name in sample.columns)
    chosen = images + references + pixels
    named = [name for name in present if MediaField(name, name).answers_to(chosen + masks)]
    columns = named if images else list(dict.fromkeys(media_columns(rows) + named))
    seen, controls = collections.Counter[str](), collections.Counter[str]()
    each = [
        media_fields(tuple(s.members), [name for name in columns if name in s.columns and s in rows], masks)
        for s in samples
    ]
    every = [field for fields in each for field in fields]
    known_masks = [*masks, *{field.name for fields in each for field in fields if is_mask(field, fields)}]
    each = [
        [it for it in fields if it.answers_to(chosen) or not it.answers_to(known_masks)] for fields in each
    ]
    unencoded = pixels if images or any(len(fields) > 1 for fields in each) else ()
    several, usable = len(images) > 1, 0
    for pictures in each:
        fields = [field for field in pictures if field.answers_to(images) or not field.answers_to(unencoded)]
        clips = sum(field.extension in CLIPS for field in fields)
        several = several or clips > 1 or len(fields) - clips > 1
        seen.update(field.name for field in fields)
        controls.update(field.name for field in pictures if field not in fields)
        usable += bool(fields)
    own_references = [it.name for it in every if it.name in seen and it.answers_to(references)]
    several = several or bool(own_references)
    flags = {"image_fields": images, "mask_fields": masks}
    if not has_transform:  # It may add pictures. `image` and `video` also stand for a sample's only one.
        flags["reference_fields"] = references
        flags["pixel_fields"] = tuple(it for it in pixels if several or it.lower() not in ("image", "video"))
    for flag, names in flags.items():
        for name in names:
            if samples and not any(field.answers_to([name]) for field in every):
                raise RequestError(
                    f"--{flag}: the first samples have no {name!r}, only {members_seen(samples)}"
                )
    if not seen and not controls:
        return None
    if seen.keys() <= {*own_references}:
        raise RequestError(
            "--reference_fields and --pixel_fields leave the samples no picture of their own. One must be no "
            "reference; and if --pixel_fields names it, --image_fields must too"
        )
    filled = collections.Counter(
        field.name
        for sample, fields in zip(samples, each, strict=True)
        for field in fields
        if not field.is_column or not cells.is_empty(sample.columns[field.source])
    )
    usual = [name for name in seen + controls if 2 * filled[name] > usable]
    required = [*images, *(name for name in usual if name in controls or name in own_references)]
    if several and not images:
        required = usual
    if images:
        images += tuple(dict.fromkeys(name for name in own_references if name not in images))
    found = [
        it.name
        for it in every
        if it.name not in seen and it.name not in controls and not it.answers_to(masks)
    ]
    sidecars = {
        member
        for s in samples
        if s not in rows
        for member in s.members
        if member.rpartition(".")[2] not in MEDIA
    }
    return Layout(
        images=images or tuple(seen),
        required=tuple(required),
        masks=(*masks, *dict.fromkeys(found)),
        columns=tuple(columns),
        several=several,
        sidecars=tuple(sorted(sidecars)),
        references=references,
        pixels=pixels,
    )


def members_seen(samples: Sequence[Sample]) -> str:
    names = dict.fromkeys(name for sample in samples for name in (*sample.members, *sample.columns))
    problems = (f"unusable samples ({sample.problem})" for sample in samples if sample.problem)
    return ", ".join(list(names)[:50]) or next(problems, "no members at all")
