"""The autoencoder's layers for one image, on the weights that `cpu_network` prepares.

Each takes its weights first and its input last.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxenc.models.blockwise import map_blocks
from jaxenc.models.cpu.attention import Affine, attend_to, dense
from jaxenc.models.cpu.convolution import Filter, Plane, convolve, with_margin
from jaxenc.models.families.ldm.autoencoder import EPSILON

SEARCH_GROUP = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    scale: np.ndarray
    bias: np.ndarray
    groups: int = dataclasses.field(metadata={"static": True})

    def __call__(self, x: Plane) -> tuple[jax.Array, jax.Array]:
        """The gain and the offset, for each channel, that normalise `x`."""

        def group_mean(values: jax.Array) -> jax.Array:
            return values.reshape(self.groups, -1).mean(axis=1).repeat(len(values) // self.groups)

        mean = group_mean(x.mean)
        gain = jax.lax.rsqrt(group_mean(x.variance + (x.mean - mean) ** 2) + EPSILON) * self.scale
        return gain, self.bias - mean * gain


def stem(weights: np.ndarray, pixels: jax.Array) -> Plane:
    """The first convolution, as patches times `weights[27 + 1, out]`, whose last row is the bias."""
    height, width, _ = pixels.shape
    padded = jnp.pad(pixels, [(1, 1), (1, 1), (0, 0)])
    taps = [padded[i : i + height, j : j + width] for i in range(3) for j in range(3)]
    patches = jnp.concatenate([*taps, jnp.ones((height, width, 1), pixels.dtype)], axis=-1)
    centre = patches.mean(axis=(0, 1))
    # With the mean patch in the margin, the margin adds nothing to the variance and needn't be cut off.
    data = (with_margin(patches - centre[None, None]) + centre[None, None]) @ weights
    mean = centre @ weights
    variance = ((data - mean[None, None]) ** 2).sum(axis=(0, 1)) / (height * width)
    return Plane(data, height, width, mean, variance)


def resnet(
    norm1: Norm, conv1: Filter, norm2: Norm, conv2: Filter, shortcut: np.ndarray | None, x: Plane
) -> Plane:
    h = convolve(x, conv1, norm=norm1(x), into=x.spare if shortcut is None else None)
    residual = x.data if shortcut is None else x.data @ shortcut
    return dataclasses.replace(convolve(h, conv2, norm=norm2(h), into=residual, add=True), spare=h.data)


def attention(norm: Norm, query: Affine, value: Affine, x: Plane) -> Plane:
    """`query` holds the keys' projection too, and `value` the output's."""
    gain, offset = norm(x)
    normed = (x.image * gain[None, None] + offset[None, None]).reshape(1, x.height * x.width, -1)
    mixed = dense(value, attend_to(normed, dense(query, normed)))
    return dataclasses.replace(Plane.of(x.image + mixed.reshape(x.image.shape)), spare=x.spare)


def plain(conv: Filter, x: Plane) -> Plane:
    return convolve(x, conv)


def head(norm: Norm, conv: Filter, x: Plane) -> jax.Array:
    return convolve(x, conv, norm=norm(x)).image


def search(table: np.ndarray, latents: jax.Array) -> jax.Array:
    """`quantizers.best_match`, with the offsets as the last row of `table[c + 1, codes]`.

    XLA vectorises a maximum but not an argmax, so this finds the best group and looks only there.
    """

    def block(rows: jax.Array) -> jax.Array:
        scores = (rows[0] @ table).reshape(rows.shape[1], -1, SEARCH_GROUP)
        group = jax.lax.argmax(scores.max(axis=-1), 1, jnp.int32)
        members = jnp.take_along_axis(scores, group[:, None, None], axis=1)[:, 0]
        return (group * SEARCH_GROUP + jax.lax.argmax(members, 1, jnp.int32))[None]

    n, h, w, c = latents.shape
    rows = jnp.pad(latents.reshape(1, n * h * w, c), [(0, 0), (0, 0), (0, 1)], constant_values=1)
    # Few rows keep the scores in cache; a deep table is worth reading less often.
    return map_blocks(block, rows, min(max(16, c // 2), 128)).reshape(n, h, w)
