"""A video's frame, and how one of PyAV's becomes the picture that a player shows."""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxenc.errors import SampleError, describe
from jaxenc.transforms.image import Decoding, check_pixels, colour, profiles

_SQUARE_ENOUGH = 0.01


class Frame(NamedTuple):
    time: float
    """In seconds from the first frame. It never decreases."""
    duration: float
    """How long it is shown if no frame follows."""
    picture: Callable[[], Image.Image]
    """Gives it upright and in RGB. Only frames that are taken pay for that."""


class Turn(NamedTuple):
    """What a player does to a frame: it mirrors it, and then turns it anticlockwise."""

    is_mirrored: bool = False
    degrees: int = 0


def turn_of(frame: Any) -> Turn | None:
    """By its display matrix, which takes (x, y) to (a x + c y, b x + d y). None if it has none."""
    import av.sidedata.sidedata

    # In some versions `frame.side_data` makes a cycle, which keeps the pixels until the next collection.
    side_data: Any = av.sidedata.sidedata.SideDataContainer
    matrix = side_data(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    sign = -1 if a * d < b * c else 1
    return Turn(sign < 0, round(-math.degrees(math.atan2(sign * b, sign * a))))


def as_shown(frame: Any, turn: Turn, pixel_aspect: float, decoding: Decoding, is_avi: bool) -> Image.Image:
    check_pixels(frame.width, frame.height, decoding.max_pixels)
    profile = profiles.of_code_points(frame.color_primaries, frame.color_trc)
    picture = _as_picture(frame)
    if is_avi and picture.mode == "RGBA" and not picture.getbbox():
        picture = picture.convert("RGB")  # In 32-bit AVI, the fourth byte is often only padding.
    picture = colour.to_rgb(
        picture, None if decoding.to_srgb is False else profile, keep_alpha=decoding.alpha_mask
    )
    if abs(pixel_aspect - 1) > _SQUARE_ENOUGH:
        width = max(1, round(picture.width * pixel_aspect))
        check_pixels(width, picture.height, decoding.max_pixels)
        picture = picture.resize((width, picture.height), Image.Resampling.LANCZOS)
    if turn.is_mirrored:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if turn.degrees:
        picture = picture.rotate(turn.degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="black")
    return picture


def _as_picture(frame: Any) -> Image.Image:
    """In RGB, or RGBA if the frame may have alpha. Both fields of an interlaced frame stay in it."""
    import av

    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    try:
        if frame.interlaced_frame and frame.height % 8:  # FFmpeg can't convert such fields one by one.
            frame = _as_progressive(frame)
        return Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24"))
    except av.FFmpegError as error:
        if isinstance(error, MemoryError | BlockingIOError):  # No memory, or no thread.
            raise
        raise SampleError(f"this PyAV can't turn the clip's colours into RGB: {describe(error)}") from None


def _as_progressive(frame: Any) -> Any:
    """A copy of the planes, since the mark of an interlaced frame can't be cleared."""
    import av

    copy: Any = av.VideoFrame(frame.width, frame.height, frame.format.name)
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    for old, new in zip(frame.planes, copy.planes, strict=True):
        source, target = (np.frombuffer(it, np.uint8).reshape(it.height, -1) for it in (old, new))
        width = min(source.shape[1], target.shape[1])
        target[:, :width] = source[:, :width]
    return copy
