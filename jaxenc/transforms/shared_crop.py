"""One bucket and one random draw, for the pictures, frames and masks that must line up."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxenc.errors import SampleError
from jaxenc.transforms.geometry import Draw, Geometry
from jaxenc.transforms.image import colour
from jaxenc.transforms.image.masks import Mask, cut_mask
from jaxenc.transforms.layout import MediaField
from jaxenc.transforms.media import Decoded

Views = list[list[np.ndarray]]
"""The frames of each view."""


class Cropped(NamedTuple):
    field: MediaField
    views: Views
    is_clip: bool
    alpha: Views | None = None


class SharedCrop:
    """The first picture chooses the bucket for all, so cut one before asking for anything else."""

    def __init__(self, geometry: Geometry, draw: Draw) -> None:
        self._any_bucket, self._geometry, self._draw, self.bucket = geometry, geometry, draw, 0
        self.size = (0, 0)
        """The first picture's own width and height."""
        self._extent: tuple[float, float] | None = None

    def windows(self) -> list[tuple[int, int, bool]]:
        """Where each view lies in the first picture, once that is resized."""
        assert self._extent
        return self._geometry.windows(self._geometry.resized(*self._extent), self._draw)

    def picture(self, decoded: Decoded, *, with_alpha: bool) -> Cropped:
        """A reference gets a bucket and a crop of its own, and the same flip."""
        crop = SharedCrop(self._any_bucket, self._draw) if decoded.field.is_reference else self
        return crop._cropped(decoded, with_alpha)

    def _cropped(self, decoded: Decoded, with_alpha: bool) -> Cropped:
        like, crops, alphas = self._extent, [], []
        for frame in decoded.frames:
            own = frame.shape[1::-1] if isinstance(frame, np.ndarray) else frame.size
            size, extent = decoded.reduced or (own, own)
            if not self._extent:
                self.bucket, self._geometry = self._geometry.for_picture(*size)
                self.size, self._extent = size, extent
            elif like and not have_one_aspect(size, self.size):
                raise SampleError(
                    "it has another aspect ratio than the sample's first picture, so one crop can't line "
                    "them up. If they needn't line up, name one in --reference_fields. The sizes: "
                    f"{self._sizes(size)}"
                )
            frame, alpha = (frame, None) if isinstance(frame, np.ndarray) else colour.flattened(frame)
            crops.append(self._geometry.cut(frame, self._draw, extent=extent, like=like))
            if with_alpha and alpha:
                alphas.append(self._geometry.cut(alpha, self._draw, extent=extent, like=like))
            elif with_alpha:
                alphas.append([np.broadcast_to(np.uint8(255), self._geometry.size)] * len(crops[0]))
        return Cropped(decoded.field, _by_view(crops), decoded.is_clip, _by_view(alphas) or None)

    def mask(self, mask: Mask) -> np.ndarray:
        """`[H, W, ...]`, after an axis of views if there are several."""
        views = cut_mask(mask, self._as_the_picture)
        return np.stack(views) if self._geometry.view_shape else views[0]

    def _as_the_picture(self, mask: Image.Image) -> list[np.ndarray]:
        if not have_one_aspect(mask.size, self.size):
            raise SampleError(f"the mask has another aspect ratio than its picture: {self._sizes(mask.size)}")
        return self._geometry.cut(mask, self._draw, like=self._extent, mask=True)

    def _sizes(self, other: tuple[int, int]) -> str:
        return "'{1}x{0}' for '{3}x{2}'".format(*other, *self.size)


def _by_view(frames: list[list[np.ndarray]]) -> Views:
    return [list(view) for view in zip(*frames, strict=True)]


def have_one_aspect(one: tuple[int, int], other: tuple[int, int]) -> bool:
    """But for the rounding of the smaller size."""
    (width, height), (wide, high) = sorted([one, other])
    return abs(width * high - height * wide) <= max(wide, high)
