"""One sample, from its source to what the devices and the writer need: filter, fetch, decode, cut."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import SampleError
from jaxenc.format import records
from jaxenc.sources.sample import CLIPS, File, Sample, read_file
from jaxenc.transforms import fetch, fields, image, video, where
from jaxenc.transforms.download import Downloads
from jaxenc.transforms.geometry import Draw, Geometry
from jaxenc.transforms.layout import Layout, Slot
from jaxenc.transforms.slots import content, is_clip, is_replaced, references


class Codes(NamedTuple):
    """What the model makes of one frame, as it is stored."""

    suffix: str
    dtype: str
    shape: tuple[int, ...]


class Cut(NamedTuple):
    """A sample whose pictures are decoded and cropped."""

    sample: Sample
    images: list[tuple[list[np.ndarray], tuple[int, ...]]]
    """The frames of each, and the leading axes they fill."""
    masks: list[tuple[Slot, np.ndarray]]

    @property
    def key(self) -> str:
        return self.sample.key


class Prepared(NamedTuple):
    key: str
    record: bytes
    """Whole but for the codes."""
    signature: records.Signature
    slots: tuple[tuple[str, int], ...] = ()
    """The name of each field of codes, and how many of `frames` it takes."""
    masks: tuple[str, ...] = ()
    frames: tuple[np.ndarray, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preparer:
    """Its methods raise SampleError for a sample that must be skipped."""

    layout: Layout
    condition: where.Condition | None
    path_template: str | None
    text_encoding: str | None
    downloads: Downloads
    retries: int
    geometry: Geometry
    clips: video.Clips
    fields: fields.Fields
    seed: int
    decoding: image.Decoding
    codes: Codes | None
    """None when converting, which decodes nothing."""

    def is_wanted(self, sample: Sample) -> bool:
        if sample.problem:
            raise SampleError(sample.problem)
        return not self.condition or self.condition.holds(fields.FieldView(sample, self.text_encoding).lookup)

    def may_be_clip(self, sample: Sample) -> bool:
        paths = (fetch.reference(sample.columns.get(name)) or "" for name in self.layout.columns)
        extensions = (*(member.rpartition(".")[2] for member in sample.members), *map(fetch.extension, paths))
        return not CLIPS.isdisjoint(extensions)

    def fetch(self, sample: Sample) -> None:
        """Reads what the sample's paths and URLs lead to."""
        fetch.fetch_all(
            sample, references(sample, self.layout, self.path_template), self.downloads, self.retries
        )

    def cut(self, sample: Sample) -> Cut:
        roles = self.layout.roles(sample)
        if self.codes is None:
            for group in (sample.members, sample.fetched):
                group.update({name: read_file(it.url) for name, it in group.items() if isinstance(it, File)})
            return Cut(sample, [], [])
        draw = Draw.of(self.seed, sample.origin or (0, 0))
        images = [_naming(self._frames, sample, slot, draw) for slot in roles.images]
        kept = (slot for slot in roles.masks if self.fields.is_kept(slot.name))
        return Cut(sample, images, [(slot, _naming(self._mask, sample, slot, draw)) for slot in kept])

    def finish(self, cut: Cut) -> Prepared:
        sample = cut.sample
        if self.codes is None:
            return Prepared(sample.key, *sample.to_record())
        roles = self.layout.roles(sample)
        # A path or URL is worth keeping; a cell that holds the picture itself is not.
        taken = [slot.source for slot in (*roles.images, *roles.masks) if is_replaced(sample, slot)]
        values = self.fields.select(fields.FieldView(sample, self.text_encoding, taken))
        slots, masks, frames = [], [], []
        for slot, (own, shape) in zip(roles.images, cut.images, strict=True):
            kind = "video" if len(shape) > len(self.geometry.view_shape) else "image"
            name = self.fields.encoded_name(slot.name if self.layout.several else kind, self.codes.suffix)
            fields.add(values, name, records.Tensor(self.codes.dtype, shape + self.codes.shape))
            slots.append((name, len(own)))
            frames += own
        for slot, mask in cut.masks:
            name = self.fields.new_names.get(slot.name, slot.name)
            masks.append(name)
            if slot.is_column:
                values.pop(name, None)
            fields.add(values, name, mask)
        return Prepared(sample.key, *records.serialize(values), tuple(slots), tuple(masks), tuple(frames))

    def _frames(self, sample: Sample, slot: Slot, draw: Draw) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """The frames to encode, and the leading axes they fill: `[views]`, `[frames]`, both or none."""
        data, geometry = content(sample, slot), self.geometry
        if isinstance(data, bytes) and not is_clip(data, slot):
            scale = geometry.scale_needed if geometry.reduced_decode else None
            picture, extent = image.decode_picture(data, self.decoding, sample.notes, scale)
            return geometry.cut(picture, draw, extent=extent), geometry.view_shape
        moments = [
            geometry.cut(frame, draw)
            for frame in video.decode_frames(data, self.clips, self.decoding.max_pixels)
        ]
        moments += moments[-1:] * self.clips.padding(len(moments))
        frames = [frame for view in zip(*moments, strict=True) for frame in view]
        return frames, (*geometry.view_shape, len(moments))

    def _mask(self, sample: Sample, slot: Slot, draw: Draw) -> np.ndarray:
        data = content(sample, slot)
        if isinstance(data, File):
            raise SampleError("a mask can't be a clip")
        views = self.geometry.cut(image.decode_mask(data, self.decoding), draw, mask=True)
        return np.stack(views) if self.geometry.view_shape else views[0]


def _naming(work: Callable[[Sample, Slot, Draw], Any], sample: Sample, slot: Slot, draw: Draw) -> Any:
    try:
        return work(sample, slot, draw)
    except SampleError as error:
        raise SampleError(f"{slot.source}: {error}") from None
