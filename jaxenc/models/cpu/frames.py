"""`convolution` for a network whose norms need nothing of the whole image: plain arrays in and out."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxenc.models.cpu.convolution import (
    UNPACKED_ROWS,
    Filter,
    block_at,
    block_shape,
    convolve_block,
    with_block,
)


def convolve_frames(
    x: jax.Array,
    f: Filter,
    *,
    before: Callable[[jax.Array], jax.Array] | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """`conv(before(x)) + residual` for each frame of `[frames, height, width, channels]`.

    `before` must treat each pixel alone.
    """
    a, (count, *size, channels) = f.algorithm, x.shape
    height, width = (side * a.tile // a.step for side in size)
    rows, columns = block_shape(height, width, a.tile, UNPACKED_ROWS)
    down, across = -(-height // (rows * a.tile)), -(-width // (columns * a.tile))
    corners = np.mgrid[0:count, 0 : down * rows : rows, 0 : across * columns : columns].reshape(3, -1).T
    window_size = np.array([(rows - 1) * a.step + a.window, (columns - 1) * a.step + a.window])
    # A window that reaches past the image is read from inside it, padded, and moved to its place.
    read_size = np.minimum(window_size, size)
    starts = corners[:, 1:] * a.step - 1
    inside = starts.clip(0, size - read_size)
    shifts = starts - inside + 1
    padding = [*((1, max(0, reach - 1)) for reach in shifts.max(axis=0) + window_size - read_size), (0, 0)]

    def visit(out: jax.Array, place: Any) -> tuple[jax.Array, None]:
        (frame, *corner), start, shift = place
        zero = np.int32(0)
        read = block_at(x, (frame, *start, zero), (1, *read_size, channels))[0]
        read = jnp.pad(read if before is None else before(read), padding)
        window = block_at(lax.optimization_barrier(read), (*shift, zero), (*window_size, channels))
        y = convolve_block(lax.optimization_barrier(window), f, rows, columns)[None]
        at = (frame, corner[0] * a.tile, corner[1] * a.tile, zero)
        return with_block(out, y if residual is None else y + block_at(out, at, y.shape), at), None

    covered = (count, down * rows * a.tile, across * columns * a.tile, len(f.bias))
    if residual is None:
        # Any value would do. With a constant, XLA would fill every layer's array at the start, and hold all.
        out = jnp.full(covered, x[0, 0, 0, 0])
    else:
        out = jnp.pad(
            residual, [(0, room - used) for room, used in zip(covered, residual.shape, strict=True)]
        )
    places = tuple(array.astype(np.int32) for array in (corners, inside, shifts))
    return lax.scan(visit, out, places)[0][:, :height, :width]
