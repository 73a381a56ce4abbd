"""A field that already holds a model's codes or moments: checked, and given the shape that records have."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxenc.errors import SampleError
from jaxenc.format import floats
from jaxenc.format.normalization import LOG_VARIANCE_RANGE
from jaxenc.format.specs import CHANNEL, HEIGHT, TIME, VIEW, WIDTH, Spec
from jaxenc.transforms.fields.view import as_json
from jaxenc.transforms.image import masks
from jaxenc.transforms.image.headers import NPY_START

MomentsLayout = Literal["channels_last", "channels_first", "edm2"]


class _Fit(NamedTuple):
    """One way to read an array."""

    bucket: int
    spec: Spec
    axes: tuple[str, ...]
    """In the array's own order."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.spec.shape[self.spec.axes.index(axis)] for axis in self.axes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Codes:
    """What the field must hold. An array that can be read in two ways is never read in either."""

    field: str
    dtype: str
    codebook_size: int | None
    channels: int
    """Of moments: the mean's and the log-variance's together. 0 for codes."""
    grids: tuple[tuple[int, int], ...]
    """The rows and columns of each bucket, or of the one resolution."""
    views: int
    """0 for no such axis."""
    frames: range | None
    """How many a clip may have stored. None for stills."""
    layout: MomentsLayout | None

    def read(self, value: Any, shape: Any = None) -> tuple[np.ndarray, Spec, int]:
        """The array to store, its spec and its bucket. `shape` is that of a flat `value`, if it is stated."""
        try:
            array = _numbers(value)
            fit = self._fit(array.shape if shape is None else _reshaped(array, shape).shape)
            array = array.reshape(fit.shape).transpose([fit.axes.index(axis) for axis in fit.spec.axes])
            return self._moments(array) if self.channels else self._codes(array), fit.spec, fit.bucket
        except ValueError as error:
            raise SampleError(f"{self.field} {error}") from None

    @functools.lru_cache(256)  # noqa: B019 - A process makes one of these, and it is small.
    def _fit(self, shape: tuple[int, ...]) -> _Fit:
        """An array may have merged neighbouring axes, and may have more of length 1."""
        fits = [fit for fit in self._fits(math.prod(shape)) if _boundaries(shape) <= _boundaries(fit.shape)]
        fits = [fit for fit in fits if fit.shape == shape] or fits
        found = f"has {shape[0]:,} values" if len(shape) == 1 else f"has the shape {list(shape)}"
        if not fits:
            raise ValueError(f"{found}, {self._misfit(math.prod(shape))}")
        if len({fit.bucket for fit in fits}) > 1:
            grids = dict.fromkeys("{}x{}".format(*self.grids[fit.bucket]) for fit in fits)
            raise ValueError(
                f"{found}, which fits several --buckets (grids of {' and '.join(grids)}). Store it as a "
                f"grid, or its shape as {self.field}_shape"
            )
        if (
            len({tuple(it for it in fit.axes if fit.spec.shape[fit.spec.axes.index(it)] > 1) for fit in fits})
            > 1
        ):
            remedy = "store it channels last" if self.layout else "give --moments_layout"
            raise ValueError(f"{found}, which doesn't show where the channels are; {remedy}")
        return fits[0]

    def _fits(self, size: int) -> Iterator[_Fit]:
        """Those that have `size` values."""
        for bucket in range(len(self.grids)):
            frames = size // math.prod(self._spec(bucket, 0).shape) if self.frames else 0
            spec = self._spec(bucket, frames)
            if math.prod(spec.shape) != size or frames not in (self.frames or [0]):
                continue
            if not self.channels or self.layout in (None, "channels_last"):
                yield _Fit(bucket, spec, spec.axes)
            if self.channels and self.layout != "channels_last":
                # In PyTorch a clip's channels come before its frames, or after them.
                for at in {spec.axes.index(axis) for axis in (TIME, HEIGHT) if axis in spec.axes}:
                    yield _Fit(bucket, spec, (*spec.axes[:at], CHANNEL, *spec.axes[at:-1]))

    def _spec(self, bucket: int, frames: int) -> Spec:
        rows, columns = self.grids[bucket]
        sizes = {VIEW: self.views, TIME: frames, HEIGHT: rows, WIDTH: columns, CHANNEL: self.channels}
        present = {axis: length for axis, length in sizes.items() if length}
        return Spec(
            self.dtype, tuple(present.values()), tuple(present), "moments" if self.channels else "codes"
        )

    def _misfit(self, size: int) -> str:
        frames = self.frames[0] if self.frames and len(self.frames) == 1 else 0
        shapes = [self._spec(bucket, frames).shape for bucket in range(len(self.grids))]
        shown = " or ".join(str(list(shape)) for shape in shapes[:4]) + " and so on" * (len(shapes) > 4)
        flag = "--buckets" if len(shapes) > 1 else "--resolution"
        wanted = f"and --model at this {flag} gives {shown}{' a frame' if self.frames and not frames else ''}"
        sizes = [math.prod(shape) for shape in shapes]
        if size - 1 in sizes and not self.channels:
            return f"{wanted}. If the first is a BOS token, remove it"
        if 2 * size in sizes and self.channels:
            return f"{wanted}. Moments are the mean and the log-variance, and latents alone aren't enough"
        if self.frames:
            return f"{wanted}. See also --frames, and --short_clips=keep"
        if any(size > each and not size % each for each in sizes):
            return f"{wanted}. For several views give --views, and for a clip --frames"
        return wanted

    def _codes(self, array: np.ndarray) -> np.ndarray:
        assert self.codebook_size is not None
        if array.dtype.kind == "f" and (broken := array[array != np.floor(array)]).size:
            raise ValueError(f"holds {broken[0]}, and --model's codes are whole numbers")
        for code in (array.min().item(), array.max().item()):
            if not 0 <= code < self.codebook_size:
                raise ValueError(f"holds {code}, outside --model's codebook of {self.codebook_size:,}")
        return array.astype(self.dtype)

    def _moments(self, array: np.ndarray) -> np.ndarray:
        if not np.isfinite(array).all():
            raise ValueError("holds a NaN or an infinity")
        mean, spread = np.split(array, 2, axis=-1)
        if self.layout == "edm2":
            if spread.min() < 0:
                raise ValueError("has a negative deviation, so --moments_layout=edm2 doesn't fit it")
            deviation = np.maximum(spread.astype(np.float64), math.exp(LOG_VARIANCE_RANGE[0] / 2))
            array = np.concatenate([mean, 2 * np.log(deviation)], axis=-1)
        elif self.layout != "channels_last" and spread.min() >= 0 and spread.any():
            raise ValueError(
                "has no negative value in its second half, which may then be a deviation in place of the "
                "log-variance; see --moments_layout"
            )
        if (stored := floats.cast(array, self.dtype)) is None:
            raise ValueError(f"holds a value too large for {self.dtype}; see --store_dtype")
        return np.ascontiguousarray(stored)


def _numbers(value: Any) -> np.ndarray:
    """Of an array, nested lists, the JSON text of those, or a .npy file."""
    try:
        is_file = isinstance(value, bytes) and value.startswith(NPY_START)
        array = floats.widened(np.asarray(masks.load_array(value) if is_file else as_json(value)))
    except ValueError:
        raise ValueError("isn't a regular array: its rows differ in length, or it is damaged") from None
    if array.dtype.kind not in "iuf" or not array.ndim:
        hint = "; --raw_arrays reads bare bytes" if isinstance(value, bytes) else ""
        raise ValueError(f"isn't an array or a JSON list of numbers, but {value!r:.40}{hint}")
    return np.asarray(array)


def _reshaped(array: np.ndarray, shape: Any) -> np.ndarray:
    try:
        return array.reshape(as_json(shape))
    except (ValueError, TypeError):
        raise ValueError(f"has {array.size:,} values, and its row states the shape {shape!s:.40}") from None


def _boundaries(shape: tuple[int, ...]) -> set[int]:
    return {1, *itertools.accumulate(shape, operator.mul)}
