"""A 3x3 convolution's weights in the forms that a CPU multiplies fastest, and their work on one block.

How the arithmetic is spelled matters. XLA vectorises a fused loop only while the channels are its
plain last axis, and only a concatenation, a matrix product or a branch reliably ends a fusion. After a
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
from jaxenc.models.cpu.blocks import BlockLimits
from jaxenc.models.cpu.winograd import AVERAGE, DIRECT, Algorithm

UNPACKED_ROWS = 50
"""Up to this many, XLA's matrix product reads its right operand where it lies instead of repacking it."""
_WIDE = 256 * 256
"""Inputs times outputs. Repacking weights this wide takes a good part of the time of multiplying by them."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Filter:
    weights: np.ndarray
    """`algorithm.transform(kernel)`. Products are taken in its type, and summed in float32."""
    bias: np.ndarray
    algorithm: Algorithm = dataclasses.field(metadata={"static": True})
    on_left: bool = dataclasses.field(metadata={"static": True})
    """Whether the weights are `[products², out, in]`, as the left operand, which XLA never repacks."""

    @classmethod
    def of(cls, kernel: np.ndarray, bias: np.ndarray, algorithm: Algorithm, *, bfloat16: bool) -> "Filter":
        on_left = kernel.shape[2] * kernel.shape[3] >= _WIDE
        weights = algorithm.transform(kernel.swapaxes(2, 3) if on_left else kernel)
        if bfloat16 and algorithm.tile == 2:  # Larger tiles magnify the rounding about tenfold.
            weights = weights.astype(jnp.bfloat16)
        return cls(aligned(weights), bias, algorithm, on_left)

    @property
    def block_limits(self) -> BlockLimits:
        """Wide weights don't stay in cache, so there it pays to use each for more tiles."""
        if self.on_left:
            return BlockLimits(128 if self.algorithm.products < 7 else 96, features.columns_at_once())
        return BlockLimits(UNPACKED_ROWS, features.rows_at_once())

    def products(self, window: jax.Array, is_row_start: jax.Array) -> jax.Array:
        """Takes the pixels that a `Block` reads, and gives what `to_pixels` takes."""
        return self.multiply(_transformed(self.algorithm, window, is_row_start))

    def multiply(self, x: jax.Array) -> jax.Array:
        """`[products², tiles, in]` -> `[products², tiles, out]`. `on_left` swaps the last two axes."""
        x = x.astype(self.weights.dtype)
        if self.on_left:
            return jnp.einsum("poi,pti->pot", self.weights, x, preferred_element_type=jnp.float32)
        return jnp.matmul(x, self.weights, preferred_element_type=jnp.float32)

    def to_pixels(self, y: jax.Array) -> jax.Array:
        """`[pixels, out]`, in the order that a `Block` writes."""
        a, after, sides = self.algorithm, self.algorithm.after.astype(np.float32), y.shape[1:]
        y = jnp.tensordot(after, y.reshape(a.products, a.products, -1), 1)
        y = jnp.matmul(np.tile(after, (a.tile, 1, 1)), y).reshape(-1, *sides)
        return (y.swapaxes(1, 2) if self.on_left else y).reshape(-1, len(self.bias)) + self.bias[None]


class OneOf:
    """One of several filters of one shape, chosen as the program runs. All share its compiled transforms."""

    def __init__(self, filters: Sequence[Filter], index: jax.Array, bias: Any) -> None:
        """`bias` is the chosen one's."""
        self._filters, self._index = filters, index
        self.to_pixels = dataclasses.replace(filters[0], bias=bias).to_pixels

    def products(self, window: jax.Array, is_row_start: jax.Array) -> jax.Array:
        x = _transformed(self._filters[0].algorithm, window, is_row_start)
        # Indexing a stack of the weights would copy them.
        return lax.switch(self._index, [f.multiply for f in self._filters], x)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DirectFilter:
    """For an image's three channels, which are too few to pay for any transform."""

    kernel: np.ndarray
    bias: np.ndarray

    algorithm = DIRECT
    block_limits = BlockLimits(1024, 1)

    def products(self, window: jax.Array, is_row_start: jax.Array) -> jax.Array:
        taps = _transformed(DIRECT, window, is_row_start).swapaxes(0, 1)
        return taps.reshape(len(taps), -1) @ self.kernel.swapaxes(0, 1).reshape(-1, len(self.bias))

    def to_pixels(self, y: jax.Array) -> jax.Array:
        return y + self.bias[None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AverageFilter:
    """The mean of each 2x2 pixels."""

    bias: np.ndarray

    algorithm = AVERAGE
    block_limits = BlockLimits(256, 1)

    def products(self, window: jax.Array, is_row_start: jax.Array) -> jax.Array:
        return _transformed(AVERAGE, window, is_row_start)[0]

    def to_pixels(self, y: jax.Array) -> jax.Array:
        return y + self.bias[None]


AnyFilter = Filter | OneOf | DirectFilter | AverageFilter


def _transformed(a: Algorithm, window: jax.Array, is_row_start: jax.Array) -> jax.Array:
    """`[products², tiles, in]`"""
    tiles, x = len(is_row_start) - 1, _combine(a.before, list(window))
    columns = [lax.slice_in_dim(x, i, i + (tiles - 1) * a.step + 1, a.step, axis=1) for i in range(a.window)]
    columns[0] = jnp.where(is_row_start[None, :-1, None], 0, columns[0])
    columns[-1] = jnp.where(is_row_start[None, 1:, None], 0, columns[-1])
    return _combine(a.before, columns).reshape(a.products**2, tiles, -1)


def _combine(matrix: np.ndarray, parts: Sequence[jax.Array]) -> jax.Array:
    """`matrix @ parts` along a new first axis, skipping the zeros."""
    return jnp.stack([_total(float(w) * x for w, x in zip(row, parts, strict=True) if w) for row in matrix])


def _total(terms: Iterable[Any]) -> jax.Array:
    return functools.reduce(operator.add, terms)
