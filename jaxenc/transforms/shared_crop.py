"""One bucket and one random draw, for the pictures, frames and masks that must line up."""

import numpy as np
from PIL import Image

from jaxenc.errors import SampleError
from jaxenc.transforms.geometry import Draw, Geometry
from jaxenc.transforms.image.masks import Mask, cut_mask
from jaxenc.transforms.media import Decoded


class SharedCrop:
    """The first picture chooses the bucket for all, so cut one before asking for anything else."""

    def __init__(self, geometry: Geometry, draw: Draw) -> None:
        self._geometry, self._draw, self.bucket = geometry, draw, 0
        self._extents: dict[tuple[int, int], tuple[float, float]] = {}  # By each picture's own size.

    @property
    def size(self) -> tuple[int, int]:
        """The first picture's own width and height."""
        return next(iter(self._extents))

    def windows(self) -> list[tuple[int, int, bool]]:
        """Where each view lies in the first picture, once that is resized."""
        return self._geometry.windows(self._geometry.resized(*self._extents[self.size]), self._draw)

    def picture(self, decoded: Decoded) -> list[list[np.ndarray]]:
        """The frames of each view."""
        crops = []
        for frame in decoded.frames:
            own = frame.shape[1::-1] if isinstance(frame, np.ndarray) else frame.size
            size, extent = decoded.reduced or (own, own)
            if not self._extents:
                self.bucket, self._geometry = self._geometry.for_picture(*size)
            self._extents.setdefault(size, extent)
            crops.append(self._geometry.cut(frame, self._draw, extent=extent))
        return [list(view) for view in zip(*crops, strict=True)]

    def mask(self, mask: Mask) -> np.ndarray:
        """`[H, W, ...]`, after an axis of views if there are several."""
        views = cut_mask(mask, self._as_its_picture)
        return np.stack(views) if self._geometry.view_shape else views[0]

    def _as_its_picture(self, mask: Image.Image) -> list[np.ndarray]:
        """That is the picture of its size, or else the first that has its aspect ratio."""
        alike = [size for size in self._extents if _have_one_aspect(mask.size, size)]
        if not alike:
            sizes = "'{1}x{0}' for '{3}x{2}'".format(*mask.size, *self.size)
            raise SampleError(f"the mask has another aspect ratio than its picture: {sizes}")
        extent = self._extents[mask.size if mask.size in alike else alike[0]]
        return self._geometry.cut(mask, self._draw, mask_of=extent)


def _have_one_aspect(one: tuple[int, int], other: tuple[int, int]) -> bool:
    """But for the rounding of the smaller size."""
    (width, height), (wide, high) = sorted([one, other])
    return abs(width * high - height * wide) <= max(wide, high)
