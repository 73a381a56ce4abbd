"""Pictures cut into tiles that stand in for a batch, for a TPU.

A TPU lays a convolution's batch along the 8 rows or the 128 lanes of its registers, and few large pictures
fit in its memory. Left to itself, the compiler cuts a small batch up anew around most layers, and those
copies take longer than the convolutions. Here a picture is cut once, and before each convolution a tile
borrows its neighbours' edges, so the result is the whole picture's.

Arrays are `[n, ..., height, width, channels]`. Tiles have the same axes, with `n * rows * columns` first.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Tiling:
    """It serves every level of a network. The last tiles may reach past the picture."""

    rows: int
    columns: int
    height: int
    width: int
    """Of a picture at the smallest level."""

    @classmethod
    def of(cls, height: int, width: int, most: int) -> Self:
        """The smallest tiles of which `most` cover a picture, and of those the squarest."""

        def cost(grid: tuple[int, int]) -> tuple[int, int]:
            tall, wide = -(-height // grid[0]), -(-width // grid[1])
            return tall * wide, tall + wide

        grids = [(rows, min(width, most // rows)) for rows in range(1, min(height, most) + 1)]
        return cls(*min(grids, key=cost), height, width)

    @property
    def _tile(self) -> tuple[int, int]:
        return -(-self.height // self.rows), -(-self.width // self.columns)

    def split(self, x: jax.Array) -> jax.Array:
        n, *frames, height, width, channels = x.shape
        tall, wide = (side * (height // self.height) for side in self._tile)
        beyond = [(0, self.rows * tall - height), (0, self.columns * wide - width), (0, 0)]
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + beyond)
        x = x.reshape(n, *frames, self.rows, tall, self.columns, wide, channels)
        return jnp.moveaxis(x, (-5, -3), (1, 2)).reshape(-1, *frames, tall, wide, channels)

    def join(self, tiles: jax.Array) -> jax.Array:
        _, *frames, tall, wide, channels = tiles.shape
        x = jnp.moveaxis(tiles.reshape(-1, self.rows, self.columns, *tiles.shape[1:]), (1, 2), (-5, -3))
        x = x.reshape(len(x), *frames, self.rows * tall, self.columns * wide, channels)
        scale = tall // self._tile[0]
        return x[..., : self.height * scale, : self.width * scale, :]

    def masked(self, tiles: jax.Array, border: int = 0) -> jax.Array:
        """With zeros wherever a tile, or the `border` that it has, reaches past the picture."""
        axes = (tiles.ndim - 3, tiles.ndim - 2)
        for axis, places, least, whole in zip(
            axes, self._places(len(tiles)), self._tile, (self.height, self.width), strict=True
        ):
            side = tiles.shape[axis] - 2 * border
            positions = places[:, None] * side + np.arange(-border, side + border)
            inside = (positions >= 0) & (positions < whole * side // least)
            if not inside.all():
                tiles = jnp.where(jax.lax.broadcast_in_dim(inside, tiles.shape, (0, axis)), tiles, 0)
        return tiles

    def mean(self, tiles: jax.Array) -> jax.Array:
        """`[tiles, height, width, channels]` -> `[tiles, channels]`: the mean over each tile's picture."""
        count, scale = self.rows * self.columns, tiles.shape[1] // self._tile[0]
        sums = self.masked(tiles).sum(axis=(1, 2)).reshape(-1, count, tiles.shape[-1]).sum(axis=1)
        return jnp.repeat(sums, count, axis=0) / (self.height * self.width * scale**2)

    def with_edges(self, tiles: jax.Array, *, before: bool = True) -> jax.Array:
        """Each tile within a border of one pixel: its neighbours', or zeros where it has none.

        Without `before`, the border is only to the right and below.
        """
        row, column = self._places(len(tiles))

        def borrow(x: jax.Array, step: int, present: np.ndarray) -> jax.Array:
            if not present.any():
                return jnp.zeros_like(x)
            shifted = jax.lax.pad(x, jnp.zeros((), x.dtype), [(-step, step, 0)] + [(0, 0, 0)] * (x.ndim - 1))
            return jnp.where(jax.lax.broadcast_in_dim(present, x.shape, (0,)), shifted, 0)

        def widen(x: jax.Array) -> jax.Array:
            left = [borrow(x[..., -1:, :], -1, column > 0)] if before else []
            return jnp.concatenate([*left, x, borrow(x[..., :1, :], 1, column < self.columns - 1)], axis=-2)

        # The rows are cut before they are widened, so that the widened tiles needn't be written out.
        above = [borrow(widen(tiles[..., -1:, :, :]), -self.columns, row > 0)] if before else []
        below = borrow(widen(tiles[..., :1, :, :]), self.columns, row < self.rows - 1)
        return jnp.concatenate([*above, widen(tiles), below], axis=-3)

    def _places(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Each tile's row and column."""
        return np.divmod(np.arange(count, dtype=np.int32) % (self.rows * self.columns), self.columns)
