"""One sample to its records: decode, cut, name, serialize. Encoders fill in their fields later."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import SampleError, StorageError
from jaxenc.fetch import cells
from jaxenc.format import digests
from jaxenc.models.encoders.protocol import CutSample, Picture, Task
from jaxenc.pipeline import content
from jaxenc.pipeline.content import Content, Signatures
from jaxenc.pipeline.item import Item, each
from jaxenc.pipeline.picture_fields import picture_fields
from jaxenc.pipeline.prepare import Cost, Draft, Maker
from jaxenc.pipeline.record import Outputs, Record, renamed, source_name
from jaxenc.pipeline.selection import Selection
from jaxenc.sources.sample import CLIPS, MEDIA, Sample
from jaxenc.transforms import fields, image
from jaxenc.transforms.captions import Captions
from jaxenc.transforms.cutter import Cut, Cutter
from jaxenc.transforms.fields import FieldView
from jaxenc.transforms.layout import Roles
from jaxenc.transforms.media import Decoded
from jaxenc.transforms.user_transform import Transform
from jaxenc.transforms.video import Timing, clip_times


class Given(NamedTuple):
    """What is settled for a record before it is made."""

    origin: tuple[int, int] | None
    """Seeds its crop."""
    outputs: Callable[[int, bytes], list[np.ndarray]] = lambda encoder, text: []
    """For an encoder's number and the digest of the text, the arrays that needn't be computed."""


class CutRecord(NamedTuple):
    """All that one record is made from."""

    sample: Sample
    """Before any transform."""
    cut: Cut
    content: Content
    address: bytes
    given: Given


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordMaker(Maker):
    selection: Selection
    cutter: Cutter
    encoders: Sequence[Callable[[CutSample], Sequence[Task]]]
    """Each encoder's `prepare`."""
    captions: Captions | None
    transform: Transform | None
    signatures: Signatures

    def identify(self, items: Iterable[Item]) -> Iterator[Item]:
        """A stage that notes what each sample points to, for the digests and the receipt."""

        def identified(item: Item, sample: Sample) -> Item:
            if item.locations and (urls := cells.public_urls(item.locations)):
                item.address = content.address_of(sample, self._kept(sample), urls, self._stretch(sample))
            elif item.locations:
                item.files_stamp = content.files_stamp(item.locations.values())
            return item

        return each(identified, items)

    def cost(self, sample: Sample, *, with_decoding: bool) -> Cost:
        held = [sample.columns.get(name) for name in self.selection.layout.columns]
        extensions = [member.rpartition(".")[2] for member in sample.members]
        extensions += (cells.extension(cells.reference(cell) or "") for cell in held)
        is_clip = not (CLIPS | {"gif", "webp"} if self.cutter.animations else CLIPS).isdisjoint(extensions)
        decoding = 0
        if with_decoding:
            files: list[Any] = [it for name, it in sample.members.items() if name.rpartition(".")[2] in MEDIA]
            files += (*sample.fetched.values(), *map(cells.embedded, held))
            decoding = max(
                (image.decoded_bytes(data) for data in files if isinstance(data, bytes)), default=0
            )
        return Cost(self._frame_bytes * (self.cutter.clips.frame_count if is_clip else 1), decoding, is_clip)

    @functools.cached_property
    def _frame_bytes(self) -> int:
        geometry = self.cutter.geometry
        return 3 * max(map(math.prod, geometry.sizes)) * math.prod(geometry.view_shape)

    def drafts(self, item: Item, sample: Sample) -> Iterator[Draft]:
        selection = self.selection
        if selection.layout.measured:
            size = self.cutter.size(sample, selection.layout.roles(sample).images[0])
            if not selection.holds_at(sample, size):
                yield lambda: None
                return
        stamps = content.clip_stamps(sample)
        for cut in self.cuts(item, sample, None if self.transform else self.content_of(sample)):
            if stamps and stamps != content.clip_stamps(sample):
                raise StorageError("its clip changed while it was being read")
            yield functools.partial(self.record, cut) if cut else lambda: None

    def cuts(self, item: Item, sample: Sample, known: Content | None) -> Iterator[CutRecord | None]:
        """One for each clip, or for a still. None is one that the transform filtered."""
        chosen: list[tuple[Content, bytes, Given]] = []

        def origin_of(same: Sample, clip: int, transformed: list[Decoded] | None) -> tuple[int, int] | None:
            own = known or content.of_transformed(transformed or ())
            own = own._replace(pictures=content.numbered(own.pictures, clip))
            address = content.numbered(item.address, clip) if known else b""
            chosen.append((own, address, given := self.given(same, own)))
            return given.origin

        for cut in self.cutter.cuts(sample, self.selection.layout, self.transform, origin_of):
            yield cut and CutRecord(sample, cut, *chosen.pop())

    def given(self, sample: Sample, known: Content) -> Given:
        return Given(sample.origin)

    def content_of(self, sample: Sample) -> Content:
        """Of a sample that has been fetched."""
        return content.of_sample(sample, self._kept(sample), self._stretch(sample))

    def _kept(self, sample: Sample) -> Roles:
        return self.cutter.kept(self.selection.layout.roles(sample))

    def _stretch(self, sample: Sample) -> str:
        if not (names := self.cutter.clips.clip_times):
            return ""
        try:
            return repr(tuple(clip_times.stretch_of(FieldView(sample, self.selection.text_encoding), names)))
        except SampleError:  # That matters only to a clip, which is skipped when it is opened.
            return "none"

    def record(self, made: CutRecord) -> Record:
        if self.captions:
            made = made._replace(cut=made.cut._replace(view=self.captions.rewritten(made.cut.view)))
        view, cut, new_names = made.cut.view, made.cut, self.cutter.fields.new_names
        values = self.cutter.fields.select(view)
        layout, has_views = self.selection.layout, bool(self.cutter.geometry.view_shape)
        read = layout.roles(made.sample).images
        pictures, unencoded = picture_fields(cut.pictures, read, layout, new_names, has_view_axis=has_views)
        outputs, names, text = self._outputs(made, pictures)
        outputs.reserve(values)
        arrays: list[tuple[str, np.ndarray, Any]] = [(name, *field) for name, field in cut.geometry.items()]
        for field, mask, spec in cut.masks:
            if field.is_column:
                values.pop(new_names.get(field.name, field.name), None)
            arrays.append((field.name, mask, spec))
        for name, array, described in (*arrays, *unencoded):
            fields.add(values, new_names.get(name, name), array)
            if described:
                outputs.specs.append((new_names.get(name, name), described))
        if self.cutter.clips.is_timed:
            self._add_timing(values, view, cut.timing)
        form = digests.Form(
            self.signatures.cut,
            cut.pictures[0].views[0][0].shape[:2],
            tuple([len(picture.views[0]) if picture.is_clip else 0 for picture in pictures]),
            tuple(zip(self.signatures.encoders, names, strict=True)),
            tuple([new_names.get(field.name, field.name) for field, _, _ in cut.masks]),
            tuple([new_names.get(name, name) for name in cut.geometry]),
            tuple(cut.notes),
            files=tuple(made.sample.picture_files()),
        )
        return outputs.record(values, view.sample.notes, cut.bucket, self._digest(made, text), form)

    def _outputs(
        self, made: CutRecord, pictures: list[Picture]
    ) -> tuple[Outputs, list[tuple[str, ...]], bytes]:
        """Also each encoder's fields, and the digest of the text."""
        view = made.cut.view
        shown = CutSample(
            pictures, lambda name: view.lookup(source_name(name, self.cutter.fields)), view.sample.notes
        )
        outputs, names, text = Outputs(), [], digests.NONE
        for number, prepare in enumerate(self.encoders):
            tasks = renamed(prepare(shown), self.cutter.fields)
            if number not in self.signatures.of_pictures:
                text = content.of_tasks(tasks)
            names.append(outputs.add(number, tasks, made.given.outputs(number, text)))
        return outputs, names, text

    def _digest(self, made: CutRecord, text: bytes) -> digests.Digest:
        cut, origin = made.cut, made.given.origin
        return digests.Digest(
            made.content.pictures,
            made.address or digests.NONE,
            text,
            made.content.masks,
            origin if self.signatures.is_random and origin else (0, 0),
            cut.size if made.address and not cut.pictures[0].is_clip else (0, 0),
            (cut.timing.fps or -1.0, cut.timing.start_seconds) if cut.timing else (0.0, 0.0),
        )

    def _add_timing(self, values: dict[str, Any], view: FieldView, timing: Timing | None) -> None:
        """Tables often have an `fps` of their own. --rename and --drop then mean that one."""
        for name in Timing._fields:
            if name in values:
                fields.add(values, f"source_{name}", values.pop(name))
            if timing and name in view.sources:
                values[name] = getattr(timing, name)
            elif timing and name not in self.cutter.fields.drop:
                fields.add(values, self.cutter.fields.new_names.get(name, name), getattr(timing, name))
