"""A 3x3 convolution of one image, block by block, with the work on either side of it folded in.

A full-size activation is far larger than a core's cache, and fetching it costs as much as the
arithmetic. So each block is normalised, activated, convolved, added to the residual and measured
for the next norm in one visit.

How the arithmetic is spelled matters. XLA vectorises a fused loop only while the channels are its
plain last axis, and only a concatenation or a matrix product reliably ends a fusion. After a
change here, run the benchmark on the oldest and the newest JAX.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxenc.models.aligned import aligned
from jaxenc.models.cpu import features
from jaxenc.models.cpu.winograd import Algorithm

UNPACKED_ROWS = 50
"""Up to this many, XLA's matrix product reads the weights where they lie instead of repacking them."""

block_at = functools.partial(lax.dynamic_slice, allow_negative_indices=False)
with_block = functools.partial(lax.dynamic_update_slice, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Plane:
    """One image's activations, with what a norm needs to know of them."""

    data: jax.Array
    """`[rows, columns, channels]`, with the image at `[1, 1]`. The margin around it holds anything."""
    height: int
    width: int
    mean: jax.Array
    variance: jax.Array
    """Of each channel, over the image."""
    spare: jax.Array | None = None
    """A finished array of the same shape as `data`. Overwriting it saves filling a new one."""

    @classmethod
    def of(cls, x: jax.Array) -> "Plane":
        return cls(with_margin(x), x.shape[0], x.shape[1], x.mean(axis=(0, 1)), x.var(axis=(0, 1)))

    @property
    def image(self) -> jax.Array:
        return self.data[1 : 1 + self.height, 1 : 1 + self.width]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Filter:
    weights: np.ndarray
    """`algorithm.transform(kernel)`. Products are taken in its type, and summed in float32."""
    bias: np.ndarray
    algorithm: Algorithm = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, kernel: np.ndarray, bias: np.ndarray, algorithm: Algorithm, *, bfloat16: bool) -> "Filter":
        weights = algorithm.transform(kernel)
        if bfloat16 and algorithm.tile == 2:  # Larger tiles magnify the rounding about tenfold.
            weights = weights.astype(jnp.bfloat16)
        return cls(aligned(weights), bias, algorithm)


def with_margin(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(1, room(size) - size - 1) for size in x.shape[:2]] + [(0, 0)])


def convolve(
    x: Plane,
    f: Filter,
    *,
    norm: tuple[jax.Array, jax.Array] | None = None,
    into: jax.Array | None = None,
    add: bool = False,
) -> Plane:
    """Convolves `x`, or `silu(x * gain + offset)` if `norm` is `(gain, offset)`.

    The result overwrites the array `into`, or with `add` is added to it.
    """
    a, channels = f.algorithm, len(f.bias)
    height, width = x.height * a.tile // a.step, x.width * a.tile // a.step
    rows, columns = block_shape(height, width, f.algorithm.tile, tile_limit(f))
    corners = np.mgrid[0 : -(-height // a.tile) : rows, 0 : -(-width // a.tile) : columns].reshape(2, -1).T
    window_shape = ((rows - 1) * a.step + a.window, (columns - 1) * a.step + a.window, x.data.shape[-1])

    def visit(out: jax.Array, corner: Any) -> tuple[jax.Array, Any]:
        at = (corner[0] * a.step, corner[1] * a.step, np.int32(0))
        window = block_at(x.data, at, window_shape)
        if norm is not None:
            half = window * (norm[0] / 2)[None, None] + (norm[1] / 2)[None, None]
            window = half + half * jnp.tanh(half)
        window = zero_margin(window, at, x.height, x.width)
        y = convolve_block(lax.optimization_barrier(window), f, rows, columns)

        at = (corner[0] * a.tile + 1, corner[1] * a.tile + 1, np.int32(0))
        out = with_block(out, y + block_at(out, at, y.shape) if add else y, at)
        # Sums are taken about the block's first pixel, so that a large mean costs no accuracy.
        pivot = block_at(out, at, (1, 1, channels))
        offsets = zero_margin(block_at(out, at, y.shape) - pivot, at, height, width)
        return out, (pivot[0, 0], offsets.sum(axis=(0, 1)), (offsets * offsets).sum(axis=(0, 1)))

    if into is None:
        # Any value would do. With a constant, XLA would fill every layer's array at the start, and hold all.
        into = jnp.full((room(height), room(width), channels), x.mean[0])
    out, measured = lax.scan(visit, into, corners.astype(np.int32))
    pivots, sums, squares = measured

    extents = np.minimum([height, width] - corners * a.tile, [rows * a.tile, columns * a.tile])
    counts = extents.prod(axis=1, keepdims=True).astype(np.float32)
    mean = (counts * pivots + sums).sum(axis=0) / (height * width)
    gaps = pivots - mean[None]
    variance = (squares + gaps * (2 * sums + counts * gaps)).sum(axis=0) / (height * width)
    return Plane(out, height, width, mean, jnp.maximum(variance, 0))


def convolve_block(
    window: jax.Array, f: Filter, rows: int, columns: int, corner: tuple[int, int] = (0, 0)
) -> jax.Array:
    """The pixels under `rows` by `columns` tiles from `corner` -> `[rows * tile, columns * tile, out]`."""
    a = f.algorithm
    tops, lefts = (range(start, start + a.window) for start in corner)
    x = combine(a.before, [window[i : i + (rows - 1) * a.step + 1 : a.step] for i in tops])
    x = combine(a.before, [x[:, :, i : i + (columns - 1) * a.step + 1 : a.step] for i in lefts])
    x = x.reshape(a.products**2, rows * columns, -1).astype(f.weights.dtype)
    y = jnp.matmul(x, f.weights, preferred_element_type=jnp.float32)
    after = a.after.astype(np.float32)
    y = jnp.tensordot(after, y.reshape(a.products, a.products, rows, columns, -1), 1)
    y = y.transpose(1, 2, 3, 0, 4)  # [vertical product, rows, columns, pixel across, out]
    y = total(after[None, :, i, None, None, None] * y[i, :, None] for i in range(a.products))
    return y.reshape(rows * a.tile, columns * a.tile, -1) + f.bias[None, None]


def combine(matrix: np.ndarray, parts: Sequence[jax.Array]) -> jax.Array:
    """`matrix @ parts` along a new first axis, skipping the zeros."""
    return jnp.stack([total(float(w) * x for w, x in zip(row, parts, strict=True) if w) for row in matrix])


def total(terms: Iterable[Any]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def zero_margin(block: jax.Array, at: tuple, height: int, width: int) -> jax.Array:
    rows = at[0] + jnp.arange(block.shape[0], dtype=jnp.int32)[:, None, None]
    columns = at[1] + jnp.arange(block.shape[1], dtype=jnp.int32)[None, :, None]
    return jnp.where((rows >= 1) & (rows <= height) & (columns >= 1) & (columns <= width), block, 0)


def room(size: int) -> int:
    """A side with its margin: the padding, and the overhang of this plane's blocks or a halved one's."""
    return size + 2 + min(max(6, size // 16), 32)


def tile_limit(f: Filter) -> int:
    """Wide weights don't stay in cache, so there it pays to use each for more tiles."""
    return UNPACKED_ROWS if f.weights.shape[1] * f.weights.shape[2] <= 128 * 128 else 128


def block_shape(height: int, width: int, tile: int, limit: int) -> tuple[int, int]:
    """Tiles down and across a block, `limit` at most. The constants were measured with AVX-512 and AVX2."""
    group = features.rows_at_once()

    def splits(size: int) -> list[tuple[int, int]]:
        overhang = min(max(3, size // 16), 16)
        return [(n, -(-size // (n * tile))) for n in range(1, limit + 1) if -size % (n * tile) <= overhang]

    # A block costs its tiles (which the product takes in groups), its edges and a fixed overhead.
    _, rows, columns = min(
        (down * across * (-(-rows * columns // group) * group + 0.3 * (rows + columns) + 10), rows, columns)
        for rows, down in splits(height)
        for columns, across in splits(width)
        if rows * columns <= limit
    )
    return rows, columns
