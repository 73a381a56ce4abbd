"""Arrays that JAX uses in place. It copies one that doesn't start on a round address."""

import math

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 4096


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, on a page boundary."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def aligned(array: np.ndarray) -> np.ndarray:
    """`array`, or a copy of it, that all CPU devices share instead of each taking its own."""
    if array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
