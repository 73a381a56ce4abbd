"""A 3x3 convolution of one picture, block by block, with the work on either side of it folded in.

A full-size activation is far larger than a core's cache, and fetching it costs as much as the
arithmetic. So each block is normalised, activated, convolved, added to the residual and measured
for the next norm in one visit.

Arrays are `[buffers * capacity, channels]`: several pictures, or versions of one, end to end.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxenc.models.cpu.blocks import Blocks, Extent
from jaxenc.models.cpu.filters import AnyFilter, Filter, OneOf


class Statistics(NamedTuple):
    """Of each channel, over a picture."""

    mean: jax.Array
    variance: jax.Array


def blank(pixels: int, channels: int, after: jax.Array) -> jax.Array:
    """An array to write into, made once `after` is."""
    # Any value would do. With a constant, XLA would fill every layer's array at the start, and hold all.
    return lax.full((pixels, channels), after[(0,) * after.ndim])


def convolve(
    source: jax.Array | None,
    f: AnyFilter,
    blocks: Blocks,
    into: jax.Array,
    *,
    read_from: Any = 0,
    write_from: Any = 0,
    before: Callable[[jax.Array], jax.Array] | None = None,
    add: Any = False,
) -> tuple[jax.Array, Statistics]:
    """Convolves `before(picture)`, where `before` treats each pixel alone.

    The picture starts at `source[read_from]`, or with None at `into[read_from]`. The result overwrites `into`
    at `write_from`, or with `add` is added to it. The compiler drops the statistics if nothing uses them.
    """

    def visit(number: jax.Array, state: Any) -> Any:
        (out, mean, squares), block = state, blocks[number]
        data, places = out if source is None else source, block.write + write_from

        def read() -> jax.Array:
            window = pixels_at(data, block.read + read_from)
            return jnp.where(block.read[..., None] >= 0, window if before is None else before(window), 0)

        y = f.to_pixels(f.products(_unfused(read, (*block.read.shape, data.shape[1])), block.is_row_start))
        y = y if add is False else y + jnp.where(add, pixels_at(out, places), 0)
        out = out.at[places].set(y, mode="drop", wrap_negative_indices=False)
        # Sums are taken about the mean so far, so that a large mean costs no accuracy.
        pivot = lax.select(number == 0, lax.dynamic_index_in_dim(out, write_from, keepdims=False), mean)
        offsets = jnp.where(places[:, None] >= 0, pixels_at(out, places) - pivot[None], 0)
        total, count = offsets.sum(axis=0), block.pixels_so_far
        return out, pivot + total / count, squares + (offsets * offsets).sum(axis=0) - total * total / count

    zeros = np.zeros(into.shape[1], np.float32)
    out, mean, squares = lax.fori_loop(0, blocks.count, visit, (into, zeros, zeros))
    return out, Statistics(mean, jnp.maximum(squares / jnp.float32(blocks.pixels), 0))


def convolve_frames(
    x: jax.Array,
    filters: Sequence[Filter],
    extent: Extent,
    *,
    before: Callable[[jax.Array], jax.Array] | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """`conv(before(x)) + residual` for `[frames, capacity, channels]`, with one filter or one a frame."""
    first, source = filters[0], x.reshape(-1, x.shape[-1])
    blocks, channels = Blocks.of(extent, first.algorithm, first.block_limits), len(first.bias)
    capacity = extent.capacity * first.algorithm.tile**2 // first.algorithm.step**2

    def frame(number: jax.Array, out: jax.Array) -> jax.Array:
        f = OneOf(filters, number, first.bias)
        starts = {"read_from": number * extent.capacity, "write_from": number * capacity}
        return convolve(source, f, blocks, out, before=before, add=residual is not None, **starts)[0]

    out = blank(len(x) * capacity, channels, x) if residual is None else residual.reshape(-1, channels)
    return lax.fori_loop(0, len(x), frame, out).reshape(len(x), capacity, channels)


def pixels_at(data: jax.Array, places: jax.Array) -> jax.Array:
    """A place outside the array gives the nearest pixel."""
    return data.at[places].get(mode="clip", wrap_negative_indices=False)


def _unfused(compute: Callable[[], jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """`compute()`, stored before it is used. Fused into its users, it would run many times.

    XLA drops a barrier before it fuses loops, but keeps a branch whose condition was behind one.
    """
    return lax.cond(lax.optimization_barrier(True), compute, lambda: lax.full(shape, 0, np.float32))
