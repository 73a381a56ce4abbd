"""The autoencoder's layers for one picture, on the weights that `cpu_network` prepares.

Each takes its weights first and its input last.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenc.models.blockwise import map_blocks
from jaxenc.models.cpu.attention import Affine, attend_to, dense
from jaxenc.models.cpu.blocks import Blocks, Extent, blocks_in
from jaxenc.models.cpu.convolution import Statistics, blank, convolve
from jaxenc.models.cpu.filters import AverageFilter, DirectFilter, Filter, OneOf
from jaxenc.models.families.ldm.autoencoder import EPSILON, AdaptiveNorm

SEARCH_GROUP = 128
_SHORTCUT_PIXELS = 1024


@dataclasses.dataclass(frozen=True)
class Plane:
    """One picture's activations, with what a norm needs to know of them."""

    data: jax.Array
    """`[buffers * capacity, channels]`. Between blocks, the picture is in the first buffer.

    A residual block's two convolutions go back and forth between two buffers, so one loop runs them all.
    """
    statistics: Any
    extent: Extent


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    scale: np.ndarray | jax.Array
    bias: np.ndarray | jax.Array
    groups: int = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Statistics) -> tuple[jax.Array, jax.Array]:
        """The gain and the offset, for each channel, that normalise a picture."""

        def group_mean(values: jax.Array) -> jax.Array:
            return values.reshape(self.groups, -1).mean(axis=1).repeat(len(values) // self.groups)

        mean = group_mean(x.mean)
        gain = jax.lax.rsqrt(group_mean(x.variance + (x.mean - mean) ** 2) + EPSILON) * self.scale
        return gain, self.bias - mean * gain

    def activation(self, x: Statistics) -> Callable[[jax.Array], jax.Array]:
        """The norm and then `silu`, for a window. XLA vectorises `tanh` better than the logistic function."""
        gain, offset = (term[None, None] / 2 for term in self(x))

        def activate(window: jax.Array) -> jax.Array:
            half = window * gain + offset
            return half + half * jnp.tanh(half)

        return activate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plain:
    """A convolution outside the residual blocks. Its result is a new array."""

    conv: Filter | DirectFilter | AverageFilter
    norm: Norm | None = None
    buffers: int = dataclasses.field(default=1, metadata={"static": True})

    def __call__(self, x: Plane) -> Plane:
        f = self.conv
        extent = x.extent.scaled(f.algorithm.tile, f.algorithm.step)
        into = blank(self.buffers * extent.capacity, len(f.bias), x.data)
        before = None if self.norm is None else self.norm.activation(x.statistics)
        blocks = Blocks.of(x.extent, f.algorithm, f.block_limits)
        return Plane(*convolve(x.data, f, blocks, into, before=before), extent)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shuffled:
    """A convolution that gives each pixel's 2x2 successors as channels. The picture's size must be fixed."""

    conv: Filter
    buffers: int = dataclasses.field(default=1, metadata={"static": True})

    def __call__(self, x: Plane) -> Plane:
        y, extent = Plain(self.conv)(x), x.extent.scaled(2, 1)
        data = y.data.reshape(x.extent.height, x.extent.width, 2, 2, -1).swapaxes(1, 2)
        data = jnp.pad(data.reshape(extent.capacity, -1), [(0, (self.buffers - 1) * extent.capacity), (0, 0)])
        means, variances = (each.reshape(4, -1) for each in y.statistics)
        return Plane(data, Statistics(means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)), extent)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adaptive:
    norm: AdaptiveNorm
    buffers: int = dataclasses.field(default=1, metadata={"static": True})

    def __call__(self, x: Plane, latents: jax.Array) -> Plane:
        scale, bias = (each.ravel() for each in self.norm.terms(latents))
        gain, offset = Norm(scale, bias, self.norm.groups)(x.statistics)
        data = x.data[: x.extent.capacity] * gain[None] + offset[None]
        data = jnp.pad(data, [(0, (self.buffers - 1) * x.extent.capacity), (0, 0)])
        mean, variance = x.statistics
        return Plane(data, Statistics(mean * gain + offset, variance * gain**2), x.extent)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attention:
    norm: Norm
    query: Affine
    """Holds the keys' projection too."""
    value: Affine
    """Holds the output's projection too."""

    def __call__(self, x: Plane) -> tuple[jax.Array, Statistics]:
        (gain, offset), extent = self.norm(x.statistics), x.extent
        y = x.data[: extent.capacity]
        normed = extent.zero_padding(y * gain[None] + offset[None])
        y = extent.zero_padding(
            y + dense(self.value, attend_to(normed, dense(self.query, normed), extent.pixels))
        )
        count = jnp.asarray(extent.pixels, np.float32)
        mean = y.sum(axis=0) / count
        variance = (extent.zero_padding(y - mean[None]) ** 2).sum(axis=0) / count
        return jax.lax.dynamic_update_slice(x.data, y, (0, 0)), Statistics(mean, variance)


def widen(norm: Norm, conv: Filter, shortcut: np.ndarray, x: Plane) -> Plane:
    """The first half of a residual block that changes the width. It leaves the shortcut in buffer 0."""
    capacity = x.extent.capacity
    size = min(capacity, _SHORTCUT_PIXELS)

    def project(number: jax.Array, data: jax.Array) -> jax.Array:
        start = jnp.minimum(number * size, capacity - size)
        pixels = jax.lax.dynamic_slice_in_dim(x.data, start, size, allow_negative_indices=False)
        return jax.lax.dynamic_update_slice_in_dim(
            data, pixels @ shortcut, start, 0, allow_negative_indices=False
        )

    data = blank(2 * capacity, len(conv.bias), x.data)
    data = jax.lax.fori_loop(0, blocks_in(x.extent.pixels, size), project, data)
    blocks, before = Blocks.of(x.extent, conv.algorithm, conv.block_limits), norm.activation(x.statistics)
    return Plane(*convolve(x.data, conv, blocks, data, write_from=capacity, before=before), x.extent)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    """Consecutive residual blocks of one width, and the attention between them, as one loop.

    So they are compiled once. A block's first convolution goes from buffer 0 to buffer 1, and its second
    adds to buffer 0. After `widen`, the loop starts with a second one.
    """

    norms: Norm
    """Stacked, one for each convolution."""
    convs: list[Filter]
    attentions: Attention | None
    """Stacked."""
    attention_after: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """The convolutions that they follow."""

    def __call__(self, x: Plane) -> Plane:
        count, capacity, first = len(self.convs), x.extent.capacity, self.convs[0]
        blocks = Blocks.of(x.extent, first.algorithm, first.block_limits)

        def attend(state: Any, index: jax.Array) -> Any:
            return jax.tree.map(lambda stack: stack[index], self.attentions)(
                Plane(state[0], state[1], x.extent)
            )

        def advance(state: Any, layer: Any) -> tuple[Any, None]:
            (data, statistics), (index, start, norm, bias, attention) = state, layer
            state = convolve(
                None,
                OneOf(self.convs, index, bias),
                blocks,
                data,
                read_from=start,
                write_from=capacity - start,
                before=norm.activation(statistics),
                add=start > 0,
            )
            if self.attention_after:
                state = jax.lax.cond(attention >= 0, attend, lambda state, _: state, state, attention)
            return state, None

        indices, attentions = np.arange(count, dtype=np.int32), np.full(count, -1, np.int32)
        attentions[list(self.attention_after)] = range(len(self.attention_after))
        biases = jnp.stack([conv.bias for conv in self.convs])
        layers = (indices, (count - indices) % 2 * capacity, self.norms, biases, attentions)
        return Plane(*jax.lax.scan(advance, (x.data, x.statistics), layers)[0], x.extent)


def search(tables: np.ndarray, latents: jax.Array) -> jax.Array:
    """`quantizers.best_match`, for a codebook in parts `[parts, c + 1, codes]`, with the offsets last.

    XLA vectorises a maximum but not an argmax, so this finds the best group and looks only there.
    """
    c = latents.shape[-1]
    rows = jnp.pad(latents.reshape(1, -1, c), [(0, 0), (0, 0), (0, 1)], constant_values=1)

    def best_in(table: jax.Array) -> jax.Array:
        """`[rows, 2]`: the best score, and its place, which float32 holds exactly."""

        def block(rows: jax.Array) -> jax.Array:
            scores = (rows[0] @ table).reshape(rows.shape[1], -1, SEARCH_GROUP)
            group = jax.lax.argmax(scores.max(axis=-1), 1, jnp.int32)
            members = jnp.take_along_axis(scores, group[:, None, None], axis=1)[:, 0]
            place = group * SEARCH_GROUP + jax.lax.argmax(members, 1, jnp.int32)
            return jnp.stack([members.max(axis=1), place.astype(np.float32)], axis=1)[None]

        # Few rows keep the scores in cache; a deep table is worth reading less often.
        return map_blocks(block, rows, min(max(16, c // 2), 128))[0]

    found = jax.lax.map(best_in, tables)
    part = jax.lax.argmax(found[..., 0], 0, jnp.int32)
    place = jnp.take_along_axis(found[..., 1], part[None], axis=0)[0].astype(jnp.int32)
    return (part * tables.shape[2] + place).reshape(latents.shape[:-1])
