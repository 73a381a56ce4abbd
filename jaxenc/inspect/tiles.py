"""A record's pictures, masks and maps as labelled RGB tiles, for a sheet or a report."""

import colorsys
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxenc.errors import RequestError, SampleError
from jaxenc.format.specs import HEIGHT, PICTURE_ROLES, TIME, UNENCODED_ROLES, Spec, specs_of
from jaxenc.inspect.record_text import value_range
from jaxenc.models.tokenizer import Tokenizer
from jaxenc.sources.sample import sniff
from jaxenc.transforms import image, video

_MOST_CLASSES = 64  # Integers with more values than this are drawn as a map.
_THUMBNAIL = (256, 256)


class Tile(NamedTuple):
    picture: np.ndarray
    """uint8 `[H, W, 3]`"""
    label: str


class View(NamedTuple):
    """One view of a still or a clip, as it is stored."""

    field: str
    """The picture's name. It is empty for codes that have none."""
    place: tuple[tuple[str, int], ...]
    """Its position on each axis before the frames."""
    codes: np.ndarray
    is_clip: bool

    def decoded(self, tokenizer: Tokenizer, **masking: Any) -> np.ndarray:
        """`[frames, H, W, 3]`"""
        if self.is_clip:
            return tokenizer.decode_video(self.codes, **masking)
        return tokenizer.decode(self.codes, **masking)[None]


def picture_name(field: str) -> str:
    return re.sub("_(codes|moments)$", "", field)


def views_of(field: str, codes: np.ndarray, axes: tuple[str, ...]) -> Iterator[View]:
    outer = [axis or "axis" for axis in axes[: axes.index(TIME if TIME in axes else HEIGHT)]]
    for place in np.ndindex(codes.shape[: len(outer)]):
        yield View(field, tuple(zip(outer, place, strict=True)), codes[place], TIME in axes)


def specs_in(record: Mapping[str, Any], manifest: dict[str, Any]) -> dict[str, Spec]:
    """Of the arrays that this record has, those whose type varies from record to record included."""
    fields = {
        name: field | {"type": "tensor", "dtype": record[name].dtype.name, "shape": record[name].shape}
        for name, field in manifest["fields"].items()
        if isinstance(record.get(name), np.ndarray)
    }
    return specs_of({"fields": fields, "model": manifest["model"]})


def encoded_views(record: Mapping[str, Any], specs: Mapping[str, Spec]) -> Iterator[View]:
    for name, spec in specs.items():
        if spec.role in PICTURE_ROLES:
            yield from views_of(name, record[name], spec.axes)


def spaced(count: int, most: int) -> list[int]:
    """At most `most` of `range(count)`, evenly spaced from the first to the last."""
    return [round(at) for at in np.linspace(0, count - 1, min(most, count))]


def frame_tiles(view: View, frames: np.ndarray, most: int) -> list[Tile]:
    """`most` is this view's share of the frames that are shown. A clip shows at least its two ends."""
    names = [*filter(None, [picture_name(view.field)]), *(f"{axis} {at}" for axis, at in view.place)]
    if not view.is_clip:
        return [Tile(frames[0], ", ".join(names))]
    shown = spaced(len(frames), max(2, most))
    return [Tile(frames[n].copy(), ", ".join([*names, f"frame {n}"])) for n in shown]


def unencoded_tiles(record: Mapping[str, Any], specs: Mapping[str, Spec]) -> Iterator[Tile]:
    """Masks, maps, pixels and alpha, and any picture or clip that is stored as a file. They need no model."""
    for name, spec in specs.items():
        for view in views_of(name, record[name], spec.axes) if spec.role in UNENCODED_ROLES else ():
            label = ", ".join([name, *(f"{axis} {at}" for axis, at in view.place)])
            if spec.role == "mask":
                yield _map_tile(view.codes, label)
            else:
                frames = view.codes if view.is_clip else view.codes[None]
                frames = frames[..., None].repeat(3, axis=-1) if spec.role == "alpha" else frames
                yield from frame_tiles(view, frames, 2)
    for name, value in record.items():
        if isinstance(value, bytes) and (picture := _stored_picture(value)):
            width, height = picture.size
            picture.thumbnail(_THUMBNAIL)
            yield Tile(np.asarray(picture), f"{name}, stored as a file, {height}x{width}")


def _stored_picture(data: bytes) -> Image.Image | None:
    """A picture, or a clip's first frame. None for other bytes, and for a file that can't be decoded."""
    kind, decoding = sniff(data[:16]), image.Decoding()
    try:
        if kind == "mp4":
            return video.first_frame(data, decoding.max_pixels)
        return image.decode_picture(data, decoding)[0] if kind else None
    except (SampleError, RequestError):
        return None


def _map_tile(values: np.ndarray, name: str) -> Tile:
    """Class ids get colours. A map is drawn from black at its least value to white at its greatest."""
    label = f"{name}, {value_range(values)}"
    if values.dtype == np.uint8 and values.shape[2:] == (3,):
        return Tile(values, name)
    if values.ndim == 2 and values.dtype.kind in "biu":
        ids, places = np.unique(values, return_inverse=True)
        if len(ids) <= _MOST_CLASSES:
            colours = np.array([_colour_of(int(number)) for number in ids], np.uint8)
            return Tile(colours[places.reshape(values.shape)], label)
    planes = np.atleast_3d(values)
    if planes.shape[2] > 3:
        label += f", 3 of {planes.shape[2]} channels"
    planes = planes[..., :3].astype(np.float64)
    levels = np.rint((planes - planes.min()) * (255 / (np.ptp(planes) or 1))).astype(np.uint8)
    if levels.shape[2] == 1:
        return Tile(levels.repeat(3, axis=2), label)
    return Tile(np.pad(levels, ((0, 0), (0, 0), (0, 3 - levels.shape[2]))), label)


def _colour_of(class_id: int) -> Sequence[int]:
    """The same in every record. 0 is black, and the golden ratio sets neighbouring ids far apart in hue."""
    if class_id == 0:
        return (0, 0, 0)
    hue = class_id * (math.sqrt(5) - 1) / 2 % 1
    return [round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1 - class_id % 3 * 0.15)]


def side_by_side(clips: Iterable[np.ndarray]) -> np.ndarray:
    """Clips `[T, H, W, 3]` of one height as one. A shorter one holds its last frame."""
    listed = list(clips)
    times = np.arange(max(map(len, listed)))
    return np.concatenate([clip[np.minimum(times, len(clip) - 1)] for clip in listed], axis=2)
