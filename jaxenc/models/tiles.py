"""Pictures cut into tiles that stand in for a batch.

A picture is cut once, and before each convolution a tile borrows its neighbours' edges, so the result is the
whole picture's. That has two uses.

A TPU lays a convolution's batch along the 8 rows or the 128 lanes of its registers, and few large pictures
fit in its memory. Left to itself, the compiler cuts a small batch up anew around most layers, and those
copies take longer than the convolutions.

And pictures of any sizes can be so many tiles each, on any platform. Only their grids differ, which are data.

Arrays are `[n, ..., height, width, channels]`. Tiles have the same axes, with `n * count` first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenc.models import flat

Attention = Callable[[jax.Array, jax.Array | None], jax.Array]
"""Takes `[n, height, width, channels]`, and `[n, height, width]` for which positions count, if not all do."""

_LONGEST_SIDE = 64
"""Of the tiles of flat pictures, at the smallest level. Larger ones would save nothing on their edges."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    """For every level of a network. Lengths are the smallest level's. Tiles may reach past a picture."""

    tall: int
    wide: int
    """Of a tile."""
    count: int
    """The tiles for each picture, row by row."""
    rows: Any
    columns: Any
    height: Any
    width: Any
    """Of the pictures. These four are integers, or in a `FlatTiling` `[tiles, 1]`."""

    @staticmethod
    def of(height: int, width: int, most: int) -> "Tiling":
        """The smallest tiles of which `most` cover a picture, and of those the squarest."""

        def tile(grid: tuple[int, int]) -> tuple[int, int]:
            return -(-height // grid[0]), -(-width // grid[1])

        grids = [(rows, min(width, most // rows)) for rows in range(1, min(height, most) + 1)]
        grid = min(grids, key=lambda grid: (math.prod(tile(grid)), sum(tile(grid))))
        return Tiling(*tile(grid), math.prod(grid), *grid, height, width)

    def split(self, x: jax.Array) -> jax.Array:
        """With zeros past the pictures."""
        n, *frames, height, width, channels = x.shape
        tall, wide = (side * (height // self.height) for side in (self.tall, self.wide))
        beyond = [(0, self.rows * tall - height), (0, self.columns * wide - width), (0, 0)]
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 3) + beyond)
        x = x.reshape(n, *frames, self.rows, tall, self.columns, wide, channels)
        return jnp.moveaxis(x, (-5, -3), (1, 2)).reshape(-1, *frames, tall, wide, channels)

    def join(self, tiles: jax.Array) -> jax.Array:
        _, *frames, tall, wide, channels = tiles.shape
        x = jnp.moveaxis(tiles.reshape(-1, self.rows, self.columns, *tiles.shape[1:]), (1, 2), (-5, -3))
        x = x.reshape(len(x), *frames, self.rows * tall, self.columns * wide, channels)
        scale = tall // self.tall
        return x[..., : self.height * scale, : self.width * scale, :]

    def attended(self, attention: Attention, tiles: jax.Array) -> jax.Array:
        """`attention` over each whole picture. The tiles have one frame, if they have that axis."""
        x = self.join(tiles)
        return self.split(attention(x.reshape(-1, *x.shape[-3:]), None).reshape(x.shape))

    def masked(self, tiles: jax.Array, border: int = 0) -> jax.Array:
        """With zeros wherever a tile, or the `border` that it has, reaches past the picture."""
        for axis, inside in enumerate(self._inside(tiles.shape, border), tiles.ndim - 3):
            if not (isinstance(inside, np.ndarray) and inside.all()):
                tiles = jnp.where(jax.lax.broadcast_in_dim(inside, tiles.shape, (0, axis)), tiles, 0)
        return tiles

    def mean(self, tiles: jax.Array) -> jax.Array:
        """`[tiles, height, width, channels]` -> `[tiles, channels]`: the mean over each tile's picture."""
        area = self.height * self.width * (tiles.shape[1] // self.tall) ** 2
        sums = self.masked(tiles).sum(axis=(1, 2)).reshape(-1, self.count, tiles.shape[-1]).sum(axis=1)
        return jnp.repeat(sums, self.count, axis=0) / jnp.asarray(area, sums.dtype)

    def with_edges(self, tiles: jax.Array, *, before: bool = True) -> jax.Array:
        """Each tile within a border of one pixel: its neighbours', or zeros where it has none.

        Without `before`, the border is only to the right and below.
        """
        row, column = self._places(len(tiles))
        has_right = (column < self.columns - 1) & (row < self.rows)

        def widen(x: jax.Array) -> jax.Array:
            left = [_borrow(x[..., -1:, :], -1, column > 0)] if before else []
            return jnp.concatenate([*left, x, _borrow(x[..., :1, :], 1, has_right)], axis=-2)

        # The rows are cut before they are widened, so that the widened tiles needn't be written out.
        above = [_borrow(widen(tiles[..., -1:, :, :]), -self.columns, row > 0)] if before else []
        below = _borrow(widen(tiles[..., :1, :, :]), self.columns, row < self.rows - 1)
        return jnp.concatenate([*above, widen(tiles), below], axis=-3)

    def _places(self, tiles: int) -> tuple[Any, Any]:
        """Each tile's row and column, `[tiles, 1]`."""
        number = np.arange(tiles, dtype=np.int32)[:, None] % self.count
        return number // self.columns, number % self.columns

    def _inside(self, shape: tuple[int, ...], border: int) -> list[Any]:
        """Which rows, `[tiles, height]`, and which columns of tiles of this shape are in their picture."""
        found = []
        for length, places, least, whole in zip(
            shape[-3:-1],
            self._places(shape[0]),
            (self.tall, self.wide),
            (self.height, self.width),
            strict=True,
        ):
            side = length - 2 * border
            positions = places * side + np.arange(-border, side + border, dtype=np.int32)[None]
            found.append((positions >= 0) & (positions < whole * (side // least)))
        return found


@dataclasses.dataclass(frozen=True)
class FlatTiling(Tiling):
    """For pictures `[n, ..., capacity, channels]`, each row by row and of its own size.

    A picture's tiles come first among its `count`. The rest are in rows past its last, and so are masked.
    """

    stride: int
    capacity: int
    run: int
    """It divides a tile's width and every picture's, so that this many positions are moved as one."""
    platform: str

    @staticmethod
    def for_batch(
        size: jax.Array,
        capacity: int,
        sizes: tuple[flat.Size, ...],
        stride: int,
        platform: str,
        multiple: int,
    ) -> "FlatTiling":
        """`size[n, 2]` and the job's `sizes` are in pixels. A TPU pads tiles to a `multiple`."""
        smallest = tuple(
            (height // stride, width // stride) for height, width in flat.by_capacity(sizes)[capacity]
        )
        tall, wide, count = cover(smallest, multiple if platform == "tpu" else 1)
        height, width = jnp.split(jnp.repeat(size // stride, count, axis=0), 2, axis=1)
        grid = (height + tall - 1) // tall, (width + wide - 1) // wide
        run = math.gcd(wide, *(width for _, width in smallest))
        return FlatTiling(tall, wide, count, *grid, height, width, stride, capacity, run, platform)

    def split(self, x: jax.Array) -> jax.Array:
        """Only for pixels."""
        n, *frames, _, channels = x.shape
        (row, column), tall, across = (
            self._places(n * self.count),
            self.tall * self.stride,
            self.wide // self.run,
        )
        down, along = np.divmod(np.arange(tall * across, dtype=np.int32)[None], across)
        wanted = (row * tall + down) * (self.width // self.run) + column * across + along
        runs = take_rows(x.reshape(n, *frames, -1, self.run * self.stride * channels), wanted.reshape(n, -1))
        tiles = runs.reshape(n, *frames, self.count, tall, -1, channels)
        return self.masked(jnp.moveaxis(tiles, -4, 1).reshape(-1, *frames, *tiles.shape[-3:]))

    def join(self, tiles: jax.Array) -> jax.Array:
        """Only for the smallest level. Zeros follow each picture."""
        _, *frames, _, _, channels = tiles.shape
        columns, height, width = (each[:: self.count] for each in (self.columns, self.height, self.width))
        number = np.arange(self.capacity // self.stride**2 // self.run, dtype=np.int32)[None]
        (down, along), across = jnp.divmod(number, width // self.run), self.wide // self.run
        tile = down // self.tall * columns + along // across
        x = jnp.moveaxis(tiles.reshape(-1, self.count, *tiles.shape[1:]), 1, -4)
        runs = take_rows(
            x.reshape(len(x), *frames, -1, self.run * channels),
            (tile * self.tall + down % self.tall) * across + along % across,
        )
        inside = jax.lax.broadcast_in_dim(down < height, runs.shape, (0, runs.ndim - 2))
        return jnp.where(inside, runs, 0).reshape(len(x), *frames, -1, channels)

    def attended(self, attention: Attention, tiles: jax.Array) -> jax.Array:
        """Attention doesn't know where a position is, so a picture's tiles are only stacked."""
        rows, columns = self._inside(tiles.shape, 0)
        stacked = tiles.reshape(len(tiles) // self.count, -1, *tiles.shape[-2:])
        inside = (rows[:, :, None] & columns[:, None]).reshape(stacked.shape[:-1])
        return attention(stacked, inside).reshape(tiles.shape)

    def with_edges(self, tiles: jax.Array, *, before: bool = True) -> jax.Array:
        """A CPU looks up each pixel. Joining tiles to their edges would take it as long as all the rest."""
        if self.platform != "cpu":
            return super().with_edges(tiles, before=before)
        *leading, tall, wide, channels = tiles.shape
        frames = np.arange(math.prod(leading), dtype=np.int32).reshape(len(tiles), -1, 1, 1)
        (down, y), (along, x) = (
            np.divmod(np.arange(-before, side + 1, dtype=np.int32)[None], side) for side in (tall, wide)
        )
        row, column = self._places(len(tiles))
        has_row = (row + down >= 0) & (row + down < self.rows)
        has_column = (column + along >= 0) & (column + along < self.columns)
        step = (down * self.columns)[:, None, :, None] + along[:, None, None]
        wanted = (frames + step * frames.shape[1]) * (tall * wide) + (y.T * wide + x)[None, None]
        pixels = jnp.take(tiles.reshape(-1, channels), wanted, axis=0, mode="clip")
        present = has_row[:, None, :, None, None] & has_column[:, None, None, :, None]
        return jnp.where(present, pixels, 0).reshape(*leading, *pixels.shape[-3:])


@functools.cache
def cover(sizes: tuple[flat.Size, ...], multiple: int) -> tuple[int, int, int]:
    """The height and width of the tile that serves these sizes at least cost, and how many one may need.

    Edges are copied and normalised, but add no products. Each is taken to cost an eighth of a row.
    """
    sides = np.arange(1, _LONGEST_SIDE + 1)
    rows, columns = -(-np.array(sizes).T[:, :, None] // sides)
    counts = (rows[:, :, None] * columns[:, None]).max(axis=0)
    costs = -(-counts // multiple) * np.outer(4 * sides + 1, 4 * sides + 1)
    best = np.unravel_index(costs.argmin(), costs.shape)
    return int(sides[best[0]]), int(sides[best[1]]), int(counts[best])


def take_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x[n, ..., length, channels]` at each item's own `rows[n, count]`. Those past the end give the last."""
    return jax.vmap(lambda one, wanted: jnp.take(one, wanted, axis=-2, mode="clip"))(x, rows)


def _borrow(edges: jax.Array, step: Any, present: Any) -> jax.Array:
    """For each tile, the edge of the one `step` tiles later if that is `present`, and otherwise zeros."""
    if isinstance(present, np.ndarray) and not present.any():
        return jnp.zeros_like(edges)
    if isinstance(step, int):
        shift = [(-step, step, 0)] + [(0, 0, 0)] * (edges.ndim - 1)
        shifted = jax.lax.pad(edges, jnp.zeros((), edges.dtype), shift)
    else:
        shifted = jnp.take(edges, np.arange(len(edges), dtype=np.int32) + step[:, 0], axis=0, mode="clip")
    return jnp.where(jax.lax.broadcast_in_dim(present[:, 0], edges.shape, (0,)), shifted, 0)
