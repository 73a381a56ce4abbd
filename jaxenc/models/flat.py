"""Pictures of several sizes as items of one shape, so that one program serves them all. It needs no JAX.

A flat item is uint8 `[1, capacity + 2, 3]`: a picture's pixels row by row, zeros up to the capacity, and then
its height and its width, in three bytes each. An item of zeros alone, which pads a batch, has no picture.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Size = tuple[int, int]
"""Height and width."""

_MOST_CAPACITIES = 3
_LEAST_FILL = 3 / 4
"""Of a capacity, by the smallest picture in it. sd-scripts' buckets for one area fill more."""
_SIZE_PIXELS = 2


@functools.cache
def by_capacity(sizes: tuple[Size, ...]) -> dict[int, tuple[Size, ...]]:
    """The sizes that each capacity takes, the largest last. A capacity is that one's area.

    Each capacity is a program to compile, so there is a further one only while a picture would fill too
    little of its own. Of so many, these leave the least padding, summed over the sizes.
    """
    ordered = sorted(sizes, key=math.prod)
    areas = np.array([math.prod(size) for size in ordered], np.int64)
    starts = np.flatnonzero(np.diff(areas)) + 1

    def spans(cuts: Sequence[int]) -> list[tuple[int, int]]:
        return list(itertools.pairwise([0, *cuts, len(areas)]))

    def room(cuts: Sequence[int]) -> int:
        return sum((end - start) * areas[end - 1] for start, end in spans(cuts))

    for count in range(_MOST_CAPACITIES):
        best = spans(min(itertools.combinations(starts, count), key=room))
        if all(areas[start] >= _LEAST_FILL * areas[end - 1] for start, end in best):
            break
    return {int(areas[end - 1]): tuple(ordered[start:end]) for start, end in best}


def item_shape(capacity: int) -> tuple[int, int, int]:
    return 1, capacity + _SIZE_PIXELS, 3


def capacity_of(shape: Sequence[int]) -> int:
    return shape[-2] - _SIZE_PIXELS


def packed(frames: Sequence[np.ndarray] | np.ndarray, capacity: int) -> np.ndarray:
    """Frames `[H, W, 3]` of one size -> an item for each, stacked."""
    height, width, _ = frames[0].shape
    items = np.empty((len(frames), *item_shape(capacity)), np.uint8)
    for item, frame in zip(items, frames, strict=True):
        item[0, : height * width].reshape(frame.shape)[...] = frame
    items[:, 0, height * width : capacity] = 0
    items[:, 0, capacity:] = [list(side.to_bytes(3, "little")) for side in (height, width)]
    return items


def parts(items: Any) -> tuple[Any, Any]:
    """NumPy's or JAX's items -> their pixels `[..., capacity, 3]` and their sizes, int32 `[..., 2]`."""
    digits = items[..., 0, -_SIZE_PIXELS:, :].astype(np.int32)
    return items[..., 0, :-_SIZE_PIXELS, :], digits[..., 0] | digits[..., 1] << 8 | digits[..., 2] << 16


def unpacked(items: np.ndarray) -> np.ndarray:
    """Items of one size -> `[..., H, W, 3]`."""
    pixels, sizes = parts(items)
    height, width = sizes.reshape(-1, 2)[0]
    return pixels[..., : height * width, :].reshape(*items.shape[:-3], height, width, 3)
