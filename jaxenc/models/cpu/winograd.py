"""Winograd's minimal filtering (Lavin and Gray, 2015), as matrices. NumPy only.

Along one axis, a tile of a 3-tap convolution is `after @ ((taps @ kernel) * (before @ window))`.
In two dimensions each matrix is applied along both axes, and with many channels the elementwise
product becomes a matrix product, which is where the time goes.
"""

import dataclasses

import numpy as np

from jaxenc.models.aligned import aligned_empty


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    before: np.ndarray
    """`[products, window]`. The first window starts on the padding, one pixel before the image."""
    taps: np.ndarray
    """`[products, 3]`"""
    after: np.ndarray
    """`[tile, products]`"""
    step: int
    """Input pixels from one window to the next."""

    @property
    def tile(self) -> int:
        return self.after.shape[0]

    @property
    def products(self) -> int:
        return self.before.shape[0]

    @property
    def window(self) -> int:
        return self.before.shape[1]

    def transform(self, kernel: np.ndarray) -> np.ndarray:
        """`[3, 3, in, out]` -> `[products², in, out]`, where the horizontal product is the major one."""
        both_axes = np.einsum("pj,qi->pqij", self.taps, self.taps).reshape(-1, 9).astype(np.float32)
        weights = aligned_empty((len(both_axes), *kernel.shape[2:]), np.float32)
        # In torch's layout, which most files have, the taps lie side by side. So this often copies nothing.
        taps = kernel.transpose(2, 3, 0, 1).reshape(-1, 9)
        np.matmul(both_axes, taps.T, out=weights.reshape(len(weights), -1))
        return weights


def _toom_cook(points: tuple[float, ...], taps: int = 3) -> Algorithm:
    """Evaluates at `points` and infinity, multiplies, and interpolates."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    products = len(points) + 1
    tile = products - taps + 1
    # Rounding makes the zeros exact, and a zero is a term that needn't be computed.
    before = np.linalg.inv(evaluation(products)).T.round(12)
    return Algorithm(before, evaluation(taps), evaluation(tile).T, step=tile)


def _halving(points: tuple[float, ...]) -> Algorithm:
    """Stride 2, padded at the far end: the outer taps filter the even pixels, the middle one the odd."""
    even = _toom_cook(points, taps=2)
    tile, split = even.tile, even.products
    before, taps = np.zeros((split + tile, 2 * tile + 2)), np.zeros((split + tile, 3))
    before[:split, 1::2], taps[:split, ::2] = even.before, even.taps
    before[split:, 2::2], taps[split:, 1] = np.eye(tile), 1
    return Algorithm(before, taps, np.hstack([even.after, np.eye(tile)]), step=2 * tile)


def centred(halving: Algorithm) -> Algorithm:
    """Padded at the near end instead, so that every window is read one pixel earlier."""
    return dataclasses.replace(halving, before=np.roll(halving.before, -1, axis=1))


def _doubling(points: tuple[float, ...]) -> Algorithm:
    """Nearest-neighbour doubling, then the convolution. A doubled signal is 0 at the point -1."""
    plain = _toom_cook(points)
    repeat = np.eye(plain.window // 2 + 1)[(np.arange(plain.window) + 1) // 2]
    before = (plain.before @ repeat).round(10)
    needed = before.any(axis=1)
    return Algorithm(before[needed], plain.taps[needed], plain.after[:, needed], step=plain.tile // 2)


# The numbers are products for each output pixel, where a direct convolution takes 9. Larger tiles
# take fewer, but have larger weights, overhang a small picture more, and round worse.
DIRECT = Algorithm(np.eye(3), np.eye(3), np.ones((1, 3)), step=1)
AVERAGE = Algorithm(np.array([[0, 0.5, 0.5, 0]]), np.ones((1, 3)), np.ones((1, 1)), step=2)
TILE_2 = _toom_cook((0, 1, -1))  # 4
TILE_4 = _toom_cook((0, 2 / 3, -2 / 3, 3 / 2, -3 / 2))  # 2.25; these points round better than ±1, ±2.
TILE_6 = _toom_cook((0, 1, -1, 2, -2, 1 / 2, -1 / 2))  # 1.78
HALVING_2 = _halving((0, 1))  # 6.25
HALVING_3 = _halving((0, 1, -1))  # 5.44; with more than 8 products, XLA doesn't fuse a transform.
DOUBLING = _doubling((0, 1, -1, 2, -1 / 2))  # 1.56

TILE_6_STRIDE = 2
"""The deepest level that has pixels enough for `TILE_6`, in a picture of 256 px."""


def halving(stride: int, bfloat16: bool) -> Algorithm:
    """From the level at `stride`."""
    return HALVING_2 if bfloat16 or stride >= 8 else HALVING_3
