"""One sample to its record: filter, fetch, decode, cut, name. Encoders fill in their fields later."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import SampleError
from jaxenc.format import records
from jaxenc.format.notes import Note
from jaxenc.format.specs import Spec
from jaxenc.models.encoder import CutSample, Picture, Task
from jaxenc.sources.sample import CLIPS, MEDIA, File, Sample
from jaxenc.transforms import custom, fetch, fields, image, numbered_frames, slots, where
from jaxenc.transforms.download import Downloads
from jaxenc.transforms.fields import FieldView
from jaxenc.transforms.layout import Layout, Roles
from jaxenc.transforms.pictures import Cut, Cutter, Reels
from jaxenc.transforms.video import Timing


class Record(NamedTuple):
    key: str
    data: bytes
    """Serialized, and whole but for the outputs of `tasks`."""
    signature: records.Signature
    tasks: Sequence[tuple[int, Task]] = ()
    """Each after its encoder's number."""
    specs: Sequence[tuple[str, Spec]] = ()
    notes: Sequence[Note] = ()
    bucket: int = 0
    is_further: bool = False
    """Whether its sample has given a record before, as a file of several clips does."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordMaker:
    """Its methods raise SampleError for a sample that must be skipped."""

    layout: Layout
    condition: where.Condition | None
    measured: tuple[str, ...]
    """The names in the condition that stand for the first picture's own width and height."""
    path_template: str | None
    text_encoding: str | None
    downloads: Downloads
    retries: int
    cutter: Cutter
    fields: fields.Fields
    encoders: Sequence[Callable[[CutSample], Sequence[Task]]]
    """Each encoder's `prepare`. With none, the record is the undecoded sample."""
    transform: custom.Transform | None = None

    def may_be_wanted(self, sample: Sample) -> bool:
        """The filter, as far as it can be applied before anything is fetched."""
        if sample.problem:
            raise SampleError(sample.problem)
        if self.condition is None:
            return True
        return self.condition.may_hold(FieldView(sample, self.text_encoding).lookup, self.measured)

    def references(self, sample: Sample) -> list[fetch.Reference]:
        return slots.references(sample, self.layout, self.path_template)

    def fetch(self, sample: Sample) -> None:
        """Reads what the sample's paths lead to. What is remote has been fetched ahead."""
        if sample.error:
            raise sample.error
        if sample.columns:
            fetch.fetch_all(sample, self.references(sample), self.downloads, self.retries)

    def may_be_clip(self, sample: Sample) -> bool:
        paths = (fetch.reference(sample.columns.get(name)) or "" for name in self.layout.columns)
        extensions = (*(member.rpartition(".")[2] for member in sample.members), *map(fetch.extension, paths))
        return not CLIPS.isdisjoint(extensions)

    def decoding_bytes(self, sample: Sample) -> int:
        """The memory that its largest picture takes while it is decoded."""
        cells = (sample.columns.get(name) for name in self.layout.columns)
        files = [data for name, data in sample.members.items() if name.rpartition(".")[2] in MEDIA]
        files += (*sample.fetched.values(), *map(fetch.embedded, cells))  # type: ignore[arg-type]
        return max((image.decoded_bytes(data) for data in files if isinstance(data, bytes)), default=0)

    def cut(self, sample: Sample) -> Iterator[Callable[[], Record] | None]:
        """Decodes and cuts. Yields a function that finishes each record, or None if it is filtered."""
        roles = self.layout.roles(sample)
        if self.measured and not self._is_wanted(sample, roles):
            yield None
        elif not self.encoders:
            yield functools.partial(_undecoded, sample)
        else:
            with Reels(self.cutter, self.text_encoding) as reels:
                for same in reels.each_record(sample):
                    yield self._cut_one(same, roles, reels)

    def _cut_one(self, sample: Sample, roles: Roles, reels: Reels) -> Callable[[], Record] | None:
        # A path or URL is worth keeping; a cell that holds the picture itself is not.
        taken = [slot.source for slot in (*roles.images, *roles.masks) if slots.is_replaced(sample, slot)]
        masks = [slot for slot in roles.masks if self.fields.is_kept(slot.name)]
        view = FieldView(sample, self.text_encoding, taken)
        decoded = self.cutter.decode(sample, roles.images, masks, reels, as_pictures=bool(self.transform))
        if self.transform:
            changed = custom.transformed(
                self.transform, view, self.fields.drop, decoded, self.cutter.decoding
            )
            if changed is None:
                return None
            view, decoded = changed[0], iter(changed[1])
        return functools.partial(self._record, view, self.cutter.cut(sample, decoded, reels), roles)

    def _is_wanted(self, sample: Sample, roles: Roles) -> bool:
        assert self.condition is not None
        width, height = self.cutter.size(sample, roles.images[0])
        own = {name: width if name.endswith("width") else height for name in self.measured}
        view = FieldView(sample, self.text_encoding)
        return self.condition.holds(lambda name: own[name] if name in own else view.lookup(name))

    def _record(self, view: FieldView, cut: Cut, roles: Roles) -> Record:
        sample, values = view.sample, self.fields.select(view)
        notes, has_views = list(sample.notes), bool(self.cutter.geometry.view_shape)
        pictures = []
        for slot, views, is_clip in cut.pictures:
            is_named = self.layout.several or slot not in roles.images
            name = slot.name if is_named else "video" if is_clip else "image"
            pictures.append(Picture(self.fields.new_names.get(name, name), views, has_views, is_clip))
        shown = CutSample(pictures, functools.partial(self._field, view), notes)
        tasks, specs = [], list[tuple[str, Spec]]()
        for number, prepare in enumerate(self.encoders):
            for task in prepare(shown):
                task = renamed(task, self.fields)
                tasks.append((number, task))
                specs += task.outputs
        for name, spec in specs:
            fields.add(values, name, records.Tensor(spec.dtype, spec.shape))
        arrays: list[tuple[str, np.ndarray, Spec | None]] = [
            (name, *field) for name, field in cut.geometry.items()
        ]
        for slot, mask, spec in cut.masks:
            if slot.is_column:
                values.pop(self.fields.new_names.get(slot.name, slot.name), None)
            arrays.append((slot.name, mask, spec))
        for name, array, described in arrays:
            name = self.fields.new_names.get(name, name)
            fields.add(values, name, array)
            if described:
                specs.append((name, described))
        if self.cutter.clips.is_timed:
            self._add_timing(values, view, cut.timing)
        return Record(sample.key, *records.serialize(values), tasks, specs, notes, cut.bucket)

    def _add_timing(self, values: dict[str, Any], view: FieldView, timing: Timing | None) -> None:
        """Tables often have an `fps` of their own. --rename and --drop then mean that one."""
        for name in Timing._fields:
            if name in values:
                fields.add(values, f"source_{name}", values.pop(name))
            if timing and name in view.sources:
                values[name] = getattr(timing, name)
            elif timing and name not in self.fields.drop:
                fields.add(values, self.fields.new_names.get(name, name), getattr(timing, name))

    def _field(self, view: FieldView, name: str) -> Any:
        return view.lookup(source_name(name, self.fields))


def source_name(name: str, chosen: fields.Fields) -> str:
    """What a field was called before --rename."""
    return next((old for old, new in chosen.new_names.items() if new == name), name)


def renamed(task: Task, chosen: fields.Fields) -> Task:
    if not chosen.rename:
        return task
    return Task(task.items, tuple((chosen.new_names.get(name, name), spec) for name, spec in task.outputs))


def _undecoded(sample: Sample) -> Record:
    for group in (sample.members, sample.fetched):
        group.update({name: numbered_frames.whole(it) for name, it in group.items() if isinstance(it, File)})
    return Record(sample.key, *sample.to_record(), notes=sample.notes)
