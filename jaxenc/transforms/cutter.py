"""A sample's pictures, clips and masks: decoded, and then cut to the job's size with one random draw."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxenc.errors import SampleError
from jaxenc.format.notes import Note
from jaxenc.format.specs import CHANNEL, HEIGHT, OTHER, VIEW, WIDTH, Spec
from jaxenc.sources.sample import File, Sample
from jaxenc.transforms import image, media, video
from jaxenc.transforms.fields import Fields, FieldView
from jaxenc.transforms.geometry import Draw, Geometry
from jaxenc.transforms.image.masks import decode_mask
from jaxenc.transforms.layout import Layout, MediaField, Roles
from jaxenc.transforms.media import Decoded
from jaxenc.transforms.shared_crop import Cropped, SharedCrop
from jaxenc.transforms.user_transform import Transform, transformed

GEOMETRY_FIELDS = ("original_size", "crop_top_left", "flipped")

_NO_DRAW = Draw(0.0, 0.0, False)
_STILLS = Note("untimed_stills", "stills, on which --fps, --clips and --clip_times have no effect", False)

Origin = tuple[int, int]
ChooseOrigin = Callable[[Sample, int, list[Decoded] | None], Origin | None]
"""Given the record's sample, the clip's number and what a transform returned: what seeds the crop."""


class Cut(NamedTuple):
    """All that one record is made from."""

    view: FieldView
    """The other fields, after any transform. Its sample has the record's key, and all of its notes."""
    pictures: list[Cropped]
    """The sample's own come first."""
    masks: list[tuple[MediaField, np.ndarray, Spec]]
    bucket: int
    geometry: dict[str, tuple[Any, Spec | None]]
    """The fields of --record_geometry, which describe the first picture."""
    size: tuple[int, int]
    """The first picture's own width and height."""
    timing: video.Timing | None = None
    """Of the first video, in a job whose clips are timed."""
    notes: Sequence[Note] = ()
    """Those that decoding and cutting added."""


@dataclasses.dataclass(frozen=True)
class Cutter:
    geometry: Geometry
    decoding: image.Decoding
    clips: video.Clips
    seed: int
    fields: Fields
    text_encoding: str | None
    animations: bool = False
    """Whether an animated GIF or WebP is a clip. If not, it gives its first frame."""

    def __post_init__(self) -> None:
        if self.decoding.to_srgb is None and self.geometry.crop == "adm":  # Its baseline ignores profiles.
            object.__setattr__(self, "decoding", dataclasses.replace(self.decoding, to_srgb=False))

    def cuts(
        self,
        sample: Sample,
        layout: Layout,
        transform: Transform | None = None,
        choose_origin: ChooseOrigin | None = None,
    ) -> Iterator[Cut | None]:
        """One for each record that the sample gives: one for stills, and one for each clip of a video.

        None stands for a record that the transform has filtered. A SampleError skips what is left.
        """
        videos = video.OpenVideos(self.clips, self.decoding, lambda: self._stretch(sample))
        try:
            for clip in itertools.count():
                own = dataclasses.replace(sample, notes=[*sample.notes]) if self.clips.most > 1 else sample
                yield self._next_cut(own, layout, videos, clip, transform, choose_origin)
                if not videos.readers or clip + 1 >= self.clips.most:
                    return
        except video.NoMoreClips:
            return
        finally:
            videos.close()

    def size(self, sample: Sample, field: MediaField) -> tuple[int, int]:
        """The upright width and height. A still isn't decoded for it."""
        data: Any = media.content(sample, field)
        try:
            if media.may_be_clip(data, field):
                with contextlib.suppress(video.IsStill):
                    return video.first_frame(data, self.decoding.max_pixels).size
            return image.picture_size(media.in_memory(data))
        except SampleError as error:
            raise media.blamed(field, error) from None

    def kept(self, roles: Roles) -> Roles:
        """Without the masks that --keep and --drop leave out, which aren't decoded."""
        if not roles.masks:
            return roles
        return roles._replace(masks=tuple(mask for mask in roles.masks if self.fields.is_kept(mask.name)))

    def view(self, sample: Sample, roles: Roles) -> FieldView:
        """The fields beside the pictures. They include a picture's path or URL, but never its bytes."""
        taken = [field.source for field in roles.fields if media.is_replaced(sample, field)]
        return FieldView(sample, self.text_encoding, taken)

    def mask_spec(self, mask: np.ndarray) -> Spec:
        views = [VIEW] * len(self.geometry.view_shape)
        return Spec(mask.dtype.name, mask.shape, (*views, HEIGHT, WIDTH, CHANNEL)[: mask.ndim], "mask")

    def _next_cut(
        self,
        sample: Sample,
        layout: Layout,
        videos: video.OpenVideos,
        clip: int,
        transform: Transform | None,
        choose_origin: ChooseOrigin | None,
    ) -> Cut | None:
        notes: list[Note] = []
        roles = layout.roles(sample)
        view, returned = self.view(sample, roles), None
        decoded = self._decode(sample, self.kept(roles), videos, notes)
        if transform:
            changed = transformed(transform, view, self.fields.drop, decoded, self.decoding, layout)
            if changed is None:
                return None
            view, returned = changed
        origin = choose_origin(sample, clip, returned) if choose_origin else sample.origin
        cut = self._cut(view, returned or decoded, SharedCrop(self.geometry, self._draw(clip, origin)))
        timing = None
        if self.clips.is_timed and not (timing := videos.timing):
            notes.append(_STILLS)
        sample.notes += notes
        return cut._replace(timing=timing, notes=notes) if timing or notes else cut

    def _stretch(self, sample: Sample) -> video.Stretch:
        view = FieldView(sample, self.text_encoding)
        if not self.clips.clip_times and (problem := video.unused_times(view, self.fields)):
            raise SampleError(problem)
        return video.stretch_of(view, self.clips.clip_times)

    def _draw(self, clip: int, origin: Origin | None) -> Draw:
        if self.geometry.crop != "random" and not self.geometry.flip:
            return _NO_DRAW
        return Draw.of(self.seed + (clip << 64), origin or (0, 0))  # Each of a file's clips has its own.

    def _decode(
        self, sample: Sample, roles: Roles, videos: video.OpenVideos, notes: list[Note]
    ) -> Iterator[Decoded]:
        """One at a time, so that only one need be in memory at its full size."""
        for field in roles.fields:
            data: Any = media.content(sample, field)
            try:
                if field in roles.masks:
                    yield self._decode_mask(field, data)
                elif frames := self._next_clip(field, data, videos, notes):
                    yield Decoded(field, frames, is_clip=True)
                else:
                    yield self._decode_still(field, media.in_memory(data))
            except SampleError as error:
                raise media.blamed(field, error) from None

    def _next_clip(
        self, field: MediaField, data: Any, videos: video.OpenVideos, notes: list[Note]
    ) -> Iterator[Image.Image] | None:
        """None for a still."""
        is_video = media.may_be_clip(data, field)
        if is_video or (self.animations and image.is_animated(data)):
            return videos.next_clip(
                field, data, notes, is_animation=not is_video, is_reference=field.is_reference
            )
        return None

    def _decode_still(self, field: MediaField, data: bytes | Image.Image) -> Decoded:
        if not self.geometry.reduced_decode:
            sizes, max_pixels = self.geometry.sizes, self.decoding.max_pixels
            pixels = image.plain_pixels(data, sizes, max_pixels) if isinstance(data, bytes) else None
            return Decoded(
                field, [image.decode_picture(data, self.decoding)[0] if pixels is None else pixels]
            )
        size, scale_needed = image.picture_size(data), None
        with contextlib.suppress(SampleError):  # Whether it is too small is for its crop to say.
            scale_needed = self.geometry.for_picture(*size)[1].scale_needed
        picture, extent = image.decode_picture(data, self.decoding, scale_needed)
        return Decoded(field, [picture], reduced=(size, extent))

    def _decode_mask(self, field: MediaField, data: bytes | File | Image.Image) -> Decoded:
        if isinstance(data, File):
            raise SampleError("a mask can't be a clip")
        return Decoded(field, [decode_mask(data, self.decoding)], is_mask=True)

    def _cut(self, view: FieldView, decoded: Iterable[Decoded], crop: SharedCrop) -> Cut:
        pictures, masks = [], []
        for one in decoded:
            try:
                if one.is_mask:
                    mask = crop.mask(*one.frames)
                    masks.append((one.field, mask, self.mask_spec(mask)))
                else:
                    pictures.append(
                        crop.picture(one, with_alpha=self.decoding.alpha_mask and one.field.is_own)
                    )
            except SampleError as error:
                raise media.blamed(one.field, error) from None
        recorded = self._geometry_fields(crop) if self.geometry.record_geometry else {}
        return Cut(view, pictures, masks, crop.bucket, recorded, crop.size)

    def _geometry_fields(self, crop: SharedCrop) -> dict[str, tuple[Any, Spec | None]]:
        windows = np.array(crop.windows(), "int32")
        corners, flips = windows[:, :2], windows[:, 2].astype(bool)
        views = (corners, flips) if self.geometry.view_shape else (corners[0], bool(flips[0]))
        values = zip(GEOMETRY_FIELDS, (np.array(crop.size[::-1], "int32"), *views), strict=True)
        return {name: geometry_field(name, value) for name, value in values}


def geometry_field(name: str, value: Any) -> tuple[Any, Spec | None]:
    """Without views, `flipped` is a plain bool."""
    if not isinstance(value, np.ndarray):
        return value, None
    axes = (VIEW,) if name == "flipped" else (VIEW, OTHER)[-value.ndim :]
    return value, Spec(value.dtype.name, value.shape, axes, "geometry")
