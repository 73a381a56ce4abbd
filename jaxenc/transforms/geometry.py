"""Resizing, cropping and flipping. Sizes and centre crops are rounded as torchvision rounds them."""

import dataclasses
import functools
import hashlib
import math
import re
import struct
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from jaxenc.errors import RequestError, SampleError
from jaxenc.options import option
from jaxenc.transforms import buckets

_MAX_WHOLE_RESIZE = 1 << 25  # Pixels. A thin strip scaled up by its short side can be enormous.


def parse_resolution(text: str, flag: str = "resolution") -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d{0,4})(?:\s*[xX\u00d7]\s*([1-9]\d{0,4}))?", text.strip())
    if not found:
        raise RequestError(f"--{flag}={text}: give N or HxW, such as 256 or 256x384")
    return int(found[1]), int(found[2] or found[1])


class Draw(NamedTuple):
    """The random choices for one sample, which all its pictures, frames and masks share."""

    top: float
    left: float
    flip: bool

    @classmethod
    def of(cls, seed: int, origin: tuple[int, int]) -> "Draw":
        """A hash, not a generator, so that no library's next version can change it."""
        digest = hashlib.blake2b(f"{seed}/{origin[0]}/{origin[1]}".encode(), digest_size=12).digest()
        top, left, flip = struct.unpack("<3I", digest)
        return cls(top / 2**32, left / 2**32, flip >= 2**31)


@dataclasses.dataclass(frozen=True)
class Geometry:
    resolution: str | None = option(None, "N or HxW, in pixels. By default the model's.")
    resize: str | None = option(
        None, "The short side before cropping, or `none`. By default, just enough to cover the crop."
    )
    resize_filter: Literal["lanczos", "bicubic", "bilinear", "box", "nearest"] = option(
        "lanczos", "The filter that resizes pictures. Masks always use nearest."
    )
    crop: Literal["center", "random", "squash", "adm"] = option(
        "center", "`squash` keeps all and distorts it. `adm` is the centre crop of ADM, DiT and REPA."
    )
    flip: bool = option(False, "Mirror half of the samples, at random.")
    views: Literal["one", "mirror", "ten_crop"] = option(
        "one", "Encode several views: the crop and its mirror, or four corners and the centre of both."
    )
    reduced_decode: bool = option(
        False, "Decode large JPEGs at a reduced size. Faster, and the pixels differ a little."
    )
    buckets: tuple[str, ...] = option(
        (),
        "HxW,HxW,...: each sample gets the size nearest its aspect ratio. `auto` fits --resolution's area.",
    )
    no_upscale: bool = option(False, "Never enlarge a picture: give it a smaller bucket, or else skip it.")
    record_geometry: bool = option(False, "Add original_size, crop_top_left and flipped. Buckets imply it.")

    def __post_init__(self) -> None:
        if self.resize is not None and not re.fullmatch(r"none|[1-9]\d{0,4}", self.resize):
            raise RequestError(f"--resize={self.resize}: give the short side in pixels, or none")
        if self.crop == "squash" and self.resize is not None:
            raise RequestError("--crop=squash resizes straight to --resolution, so it takes no --resize")
        if self.views == "ten_crop" and self.crop != "center":
            raise RequestError(
                f"--views=ten_crop places its own crops, so it can't go with --crop={self.crop}"
            )
        size = self.resolution and parse_resolution(self.resolution)
        if size and self.resize not in (None, "none") and int(self.resize) < min(size):
            raise RequestError(f"--resize={self.resize} is smaller than the crop, {self.resolution}")
        if self.buckets and (self.resize is not None or self.crop == "adm"):
            raise RequestError(
                "--buckets resizes each picture to cover its bucket: no --resize or --crop=adm"
            )
        if self.crop == "adm" and (
            self.resize
            or self.reduced_decode
            or self.resize_filter != "lanczos"
            or (size and size[0] != size[1])
        ):
            raise RequestError(
                "--crop=adm makes squares by its own steps, so it takes a square --resolution, and no "
                "--resize, --resize_filter or --reduced_decode"
            )
        if self.buckets != ("auto",):
            for bucket in self.buckets:
                parse_resolution(bucket, "buckets")
        elif size and not self._tiers[0]:
            raise RequestError(f"--buckets=auto needs a --resolution of at least 16, not {self.resolution}")

    def resolved(self, default_side: int) -> "Geometry":
        """With the resolution as HxW, so that equal requests compare equal."""
        if self.buckets not in ((), ("auto",)):
            sizes = dict.fromkeys("{}x{}".format(*parse_resolution(bucket)) for bucket in self.buckets)
            return dataclasses.replace(self, resolution=None, buckets=tuple(sizes), record_geometry=True)
        height, width = parse_resolution(self.resolution or str(default_side))
        resize = None if height == width and self.resize == str(height) else self.resize
        return dataclasses.replace(
            self,
            resolution=f"{height}x{width}",
            resize=resize,
            record_geometry=self.record_geometry or bool(self.buckets),
        )

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return parse_resolution(str(self.resolution))

    @functools.cached_property
    def _tiers(self) -> tuple[tuple[tuple[int, int], ...], ...]:
        if self.buckets == ("auto",):
            return buckets.automatic(math.prod(self.size), with_smaller=self.no_upscale)
        return (tuple(map(parse_resolution, self.buckets)) or (self.size,),)

    @functools.cached_property
    def sizes(self) -> list[tuple[int, int]]:
        """Every height and width that a picture may be cut to: the buckets, or the one resolution."""
        return list(dict.fromkeys(size for tier in self._tiers for size in tier))

    @functools.cached_property
    def _by_bucket(self) -> dict[tuple[int, int], tuple[int, "Geometry"]]:
        return {
            size: (number, dataclasses.replace(self, resolution="{}x{}".format(*size), buckets=()))
            for number, size in enumerate(self.sizes)
        }

    def for_picture(self, width: int, height: int) -> tuple[int, "Geometry"]:
        """The number of the picture's bucket in `sizes`, and the geometry that cuts to that one size."""
        if self.buckets:
            if size := buckets.choose(self._tiers, width, height, upscale=not self.no_upscale):
                return self._by_bucket[size]
        elif not self.no_upscale or self.scale_needed(width, height) <= 1:
            return 0, self
        raise SampleError(f"{height}x{width} pixels would have to be enlarged (--no_upscale)", expected=True)

    @property
    def view_shape(self) -> tuple[int, ...]:
        return {"one": (), "mirror": (2,), "ten_crop": (10,)}[self.views]

    def resized(self, width: float, height: float) -> tuple[int, int]:
        """The width and height from which the crops are cut."""
        rows, columns = self.size
        if self.crop == "squash":
            return columns, rows
        if self.crop == "adm":
            width, height = [(width, height), *_halvings(int(width), int(height), rows)][-1]
            scale = rows / min(width, height)
            return round(width * scale), round(height * scale)
        if self.resize == "none":
            return int(width), int(height)
        by_width = width <= height if self.resize else width * rows <= height * columns
        if by_width:
            side = int(self.resize or columns)
            return side, int(side * height / width)
        side = int(self.resize or rows)
        return int(side * width / height), side

    def scale_needed(self, width: int, height: int) -> float:
        wide, high = self.resized(width, height)
        return max(wide / width, high / height)

    @functools.cached_property
    def _keeps_its_own_size(self) -> bool:
        """Whether a picture of just the crop's size is left as it is, as in shards of small pictures."""
        return self.views == "one" and not self.flip and self.resized(*self.size[::-1]) == self.size[::-1]

    def cut(
        self,
        image: Image.Image | np.ndarray,
        draw: Draw,
        *,
        extent: tuple[float, float] | None = None,
        like: tuple[float, float] | None = None,
        mask: bool = False,
    ) -> list[np.ndarray]:
        """One `[H, W, ...]` array for each view. `extent` is the image's size, if that has a fraction.

        To line up with another picture, it is resized to what that one is. `like` is that picture's extent.
        """
        rows, columns = self.size
        if isinstance(image, np.ndarray):
            if self._keeps_its_own_size and image.shape[:2] == self.size and like in (None, (columns, rows)):
                return [image]
            image = Image.fromarray(image)
        extent = extent or image.size
        if self._keeps_its_own_size and (like or extent) == image.size == (columns, rows):
            return [np.asarray(image)]
        width, height = self.resized(*(like or extent))
        if width < columns or height < rows:
            raise SampleError(f"{height}x{width} pixels are too few for a crop of {rows}x{columns}")
        resample = Image.Resampling["NEAREST" if mask else self.resize_filter.upper()]
        whole = (width, height)
        if self.crop == "adm" and not mask:
            for half in _halvings(*image.size, rows):
                image = image.resize(half, Image.Resampling.BOX)
            resample, extent = Image.Resampling.BICUBIC, image.size
        if width * height < _MAX_WHOLE_RESIZE and (
            self.crop == "adm" or _needs_whole(image.size, whole, (columns, rows), resample)
        ):
            image, extent = image.resize(whole, resample, (0, 0, extent[0], extent[1])), whole
        views = []
        for top, left, mirrored in self.windows(whole, draw):
            if whole == image.size == (columns, rows):
                view = image
            elif whole == image.size:
                view = image.crop((left, top, left + columns, top + rows))
            else:  # Only the part that the crop keeps is resized.
                corners = (left / width, top / height, (left + columns) / width, (top + rows) / height)
                x0, y0, x1, y1 = (at * side for at, side in zip(corners, extent * 2, strict=True))
                view = image.resize((columns, rows), resample, (x0, y0, x1, y1))
            views.append(np.asarray(view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else view))
        return views

    def windows(self, resized: tuple[int, int], draw: Draw) -> list[tuple[int, int, bool]]:
        """Each view's top and left in a picture of the `resized` width and height, and if it is mirrored."""
        down, across = resized[1] - self.size[0], resized[0] - self.size[1]
        top, left = round(down / 2), round(across / 2)
        if self.crop == "random":
            top, left = int(draw.top * (down + 1)), int(draw.left * (across + 1))
        elif self.crop == "adm":
            top, left = down // 2, across // 2
        flip = self.flip and draw.flip
        if self.views != "ten_crop":
            return [(top, left, flip), (top, left, not flip)][: 2 if self.views == "mirror" else 1]
        five = [(0, 0), (0, across), (down, 0), (down, across), (top, left)]
        return [(y, across - x if mirror else x, mirror) for mirror in (flip, not flip) for y, x in five]


def _halvings(width: int, height: int, side: int) -> list[tuple[int, int]]:
    """The sizes through which ADM halves a picture, while its short side is at least twice `side`."""
    sizes = []
    while min(width, height) >= 2 * side:
        width, height = width // 2, height // 2
        sizes.append((width, height))
    return sizes


def _needs_whole(
    source: tuple[int, int], resized: tuple[int, int], crop: tuple[int, int], resample: Image.Resampling
) -> bool:
    """Whether resizing just the crop's part could differ visibly from resizing all and then cropping."""
    if source == resized:
        return False
    # These filters jump from one pixel to the next, so a rounding in the box would show.
    if resample in (Image.Resampling.NEAREST, Image.Resampling.BOX):
        return True
    # Pillow clips between its two passes, and newer versions run the vertical one first where the height
    # shrinks twice as much as the width. The two ways could then take the passes in different orders.
    part = (source[0] * crop[0] / resized[0], source[1] * crop[1] / resized[1])
    steps = ((source, resized), (source, crop), (part, crop))
    return any(old[1] - new[1] > max(0, 2 * (old[0] - new[0])) for old, new in steps)
