"""Where a convolution's blocks read and write, for a picture whose height and width may be data.

A picture is `[capacity, channels]`: its pixels row by row, then padding. Its tiles are counted row by row
too, and a block is the next so many, whatever rows they lie in. So all blocks have one shape, one compiled
loop serves every size, and only the last block can overhang.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxenc.models.cpu.winograd import Algorithm
from jaxenc.models.flat import Size, by_capacity

NOWHERE = np.int32(-(1 << 30))
"""The place of a pixel outside the picture. It stays negative when a buffer's start is added."""


@dataclasses.dataclass(frozen=True)
class Extent:
    """A picture's size at one level of a network."""

    height: Any
    width: Any
    """Numbers, or int32 arrays."""
    capacity: int
    sizes: Sequence[Size]
    """All that the program is compiled for."""

    @classmethod
    def fixed(cls, height: int, width: int) -> "Extent":
        return cls(height, width, height * width, [(height, width)])

    @classmethod
    def of_flat(cls, pixels: jax.Array, size: jax.Array, sizes: tuple[Size, ...]) -> "Extent":
        """For one flat picture or clip, of a job that has `sizes`."""
        capacity = pixels.shape[-2]
        return cls(size[0, 0], size[0, 1], capacity, by_capacity(sizes)[capacity])

    @property
    def pixels(self) -> Any:
        return self.height * self.width

    def scaled(self, times: int, over: int) -> "Extent":
        if times == over:
            return self
        sizes = [(height * times // over, width * times // over) for height, width in self.sizes]
        height, width = (quotient(side * times, over) for side in (self.height, self.width))
        return Extent(height, width, self.capacity * times**2 // over**2, sizes)

    def places(self, top: Any, left: Any, down: np.ndarray, right: np.ndarray) -> jax.Array:
        """Of the pixels that lie `down` and `right` from some corners."""
        # Or for a picture of one size, the compiler would work out every place, slowly, and keep them all.
        top, left = lax.optimization_barrier((top, left))
        rows, columns = jnp.add(top, down[None].astype(np.int32)), jnp.add(left, right[None].astype(np.int32))
        is_inside = (rows >= 0) & (rows < self.height) & (columns < self.width)
        return jnp.where(is_inside, rows * self.width + columns, NOWHERE)

    def zero_padding(self, x: jax.Array) -> jax.Array:
        """For `[..., capacity, channels]`."""
        return jnp.where(lax.broadcasted_iota(np.int32, x.shape, x.ndim - 2) < self.pixels, x, 0)


class BlockLimits(NamedTuple):
    """How many tiles a block may have."""

    most: int
    group: int
    """The matrix product takes this many at once, so a block has a multiple."""


class Block(NamedTuple):
    read: jax.Array
    """`[window, step * tiles + 2]`: the tiles' places side by side, between those of one more column."""
    is_row_start: Any
    """`[tiles + 1]`, the last for the next block's first tile. The column before such a tile is padding."""
    write: jax.Array
    """The places of the result, ordered by a pixel's column in its tile, its row there, and the tile."""
    pixels_so_far: Any
    """Of the result, with this block's, as a float."""


@dataclasses.dataclass(frozen=True)
class Blocks:
    table: Block
    """Stacked, and long enough for the largest size."""
    count: Any
    """How many of them this picture needs."""
    pixels: Any
    """Of the result."""

    @classmethod
    def of(cls, source: Extent, a: Algorithm, limits: BlockLimits) -> "Blocks":
        result = source.scaled(a.tile, a.step)
        counts = [blocks_in(height, a.tile) * blocks_in(width, a.tile) for height, width in result.sizes]
        tiles, across = _block_size(counts, limits), blocks_in(result.width, a.tile)
        # Each block's tiles, between the one before and the one after. All are `[blocks, 1, tiles + 2]`.
        first = np.arange(0, max(counts), tiles, dtype=np.int32)[:, None, None]
        number = np.maximum(first + np.arange(-1, tiles + 1, dtype=np.int32), 0)
        row = quotient(number, across)
        column = number - row * across

        down, right = np.ogrid[-1 : a.window - 1, : a.step]
        read = source.places(row[..., None] * a.step, column[..., None] * a.step, down[:, None], right[None])
        read = read.reshape(len(first), a.window, -1)[..., a.step - 1 : a.step * (tiles + 1) + 1]
        right, down = np.divmod(np.arange(a.tile**2)[:, None], a.tile)
        write = result.places(row[..., 1:-1] * a.tile, column[..., 1:-1] * a.tile, down, right)

        top, left = row[:, 0, -1] * a.tile, column[:, 0, -1] * a.tile
        so_far = (top * result.width + left * (result.height - top).clip(0, a.tile)).clip(0, result.pixels)
        table = Block(read, column[:, 0, 1:] == 0, write.reshape(len(first), -1), so_far.astype(np.float32))
        return cls(table, blocks_in(blocks_in(result.height, a.tile) * across, tiles), result.pixels)

    def __getitem__(self, number: jax.Array) -> Block:
        pick = lax.dynamic_index_in_dim
        return Block(*(pick(x, number, keepdims=False, allow_negative_indices=False) for x in self.table))


def quotient(number: Any, divisor: Any) -> Any:
    """`//` for what is not negative, in one operation where it is traced."""
    is_traced = isinstance(number, jax.Array) or isinstance(divisor, jax.Array)
    return lax.div(number, jnp.int32(divisor)) if is_traced else number // divisor


def blocks_in(length: Any, block: int) -> Any:
    return quotient(length + (block - 1), block)


def _block_size(counts: Sequence[int], limits: BlockLimits) -> int:
    """A block costs its tiles, and about as much as 10 more. That was measured with AVX-512 and AVX2."""
    choices = range(limits.group, limits.most + 1, limits.group)
    return min(choices, key=lambda tiles: (tiles + 10) * sum(blocks_in(count, tiles) for count in counts))
