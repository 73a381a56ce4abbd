"""Stand-ins for Wan's layers that run several times as fast on a CPU, for one still or clip at a time.

They take the arrays that Wan's layers do. Given an `Extent`, they take `[1, frames, capacity, 1, channels]`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxenc.models.aligned import aligned
from jaxenc.models.cpu import winograd
from jaxenc.models.cpu.attention import Affine, attend_to, dense, fold, matrix_of, weights_of
from jaxenc.models.cpu.blocks import Extent
from jaxenc.models.cpu.convolution import convolve_frames
from jaxenc.models.cpu.filters import Filter
from jaxenc.models.families.wan.architecture import Architecture
from jaxenc.models.families.wan.autoencoder import (
    AttnBlock,
    CausalConv,
    DoublingConv,
    History,
    Norm,
    normalize,
)
from jaxenc.models.layers import Conv

_IN_TIME = {2: winograd.TILE_2, 4: winograd.TILE_4}
"""By the frames in a chunk. They take 2 and 1.5 products a frame, where the three taps take 3."""
_LARGEST_FILTER = 128 << 20
"""In bytes. Larger tiles multiply a kernel's size, and Wan 2.2's decoder would take many gigabytes."""


def pays_off(architecture: Architecture) -> bool:
    """A narrow model has few products to save, and would spend the gain on compiling."""
    return min(architecture.widths) >= 64


def tuned(network: Any, architecture: Architecture, *, clips: bool, bfloat16: bool) -> Any:
    """An encoder or a decoder with its layers replaced. Without `clips` it takes only a first frame."""

    def replace(path: tuple[Any, ...], layer: Any) -> Any:
        names = [
            str(getattr(key, "name", None) or getattr(key, "key", None) or getattr(key, "idx", 0))
            for key in path
        ]
        if isinstance(layer, AttnBlock):
            return _attention(layer)
        if not isinstance(layer, CausalConv | Conv):
            return layer
        level = _level(names, len(architecture.widths), is_encoder=hasattr(network, "down"))
        stride = architecture.patch << level
        if isinstance(layer, Conv):
            return _spatial(layer, stride, bfloat16)
        frames = architecture.chunk_frames(level) if clips else 0
        return _causal(layer, stride, frames, bfloat16=bfloat16 and names[0] != "conv_out")

    replaced = jax.tree.map_with_path(
        replace, network, is_leaf=lambda x: isinstance(x, AttnBlock | CausalConv | Conv)
    )
    return jax.tree.map(lambda leaf: aligned(np.asarray(leaf)), replaced)


def _level(names: list[str], levels: int, *, is_encoder: bool) -> int:
    if names[0] in ("down", "up"):
        return int(names[1])
    return 0 if names[0] == ("conv_in" if is_encoder else "conv_out") else levels - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _CausalConv:
    first: Filter
    """The kernel's last tap."""
    later: list[Filter]
    """With `in_time`, one for each of its products. Else one of the three taps, joined by channel."""
    in_time: winograd.Algorithm | None = dataclasses.field(metadata={"static": True})

    def __call__(
        self,
        x: jax.Array,
        history: History,
        norm: Norm | None = None,
        residual: jax.Array | None = None,
        extent: Extent | None = None,
    ) -> jax.Array:
        shape, extent = (*x.shape[:-1], -1), extent or Extent.fixed(*x.shape[2:4])
        activate = None if norm is None else functools.partial(_activate, norm.gamma[...])
        x = x.reshape(1, -1, extent.capacity, x.shape[-1])
        extended = history.extend(x if activate is None else activate(x), 2)[0]
        if history.is_first:  # A still's history is never used, so here the activation joins the blocks.
            y = convolve_frames(x[0], [self.first], extent, before=activate, residual=residual)
        elif self.in_time is None:
            taps = jnp.concatenate([extended[i : len(extended) - 2 + i] for i in range(3)], axis=-1)
            y = convolve_frames(taps, self.later, extent, residual=residual)
        else:
            mixed = jnp.tensordot(self.in_time.before.astype(np.float32), extended, 1)
            y = jnp.tensordot(
                self.in_time.after.astype(np.float32), convolve_frames(mixed, self.later, extent), 1
            )
            y += self.first.bias[None, None]
            y = y if residual is None else y + residual.reshape(y.shape)
        return y.reshape(shape)


def _activate(gamma: jax.Array, x: jax.Array) -> jax.Array:
    """`silu(normalize(x, gamma))`. XLA vectorises `tanh` better than the logistic function."""
    half = normalize(x, gamma / 2)
    return half + half * jnp.tanh(half)


def _causal(conv: CausalConv, stride: int, frames: int, *, bfloat16: bool) -> _CausalConv:
    kernel, bias = weights_of(conv)
    in_time = _IN_TIME.get(frames)
    if in_time and in_time.products * winograd.TILE_4.products**2 * kernel[0, 0, 0].nbytes > _LARGEST_FILTER:
        in_time = None
    first = Filter.of(kernel[-1], bias, _in_space(kernel[-1], stride), bfloat16=bfloat16)
    if not frames:
        return _CausalConv(first, [], None)
    if in_time is None:
        joined = np.concatenate(list(kernel), axis=2)
        return _CausalConv(
            first, [Filter.of(joined, bias, _in_space(joined, stride), bfloat16=bfloat16)], None
        )
    mixed = np.tensordot(in_time.taps.astype(np.float32), kernel, 1)
    algorithm = _in_space(mixed[0], stride, len(mixed))
    return _CausalConv(first, [Filter.of(one, 0 * bias, algorithm, bfloat16=False) for one in mixed], in_time)


def _in_space(kernel: np.ndarray, stride: int, count: int = 1) -> winograd.Algorithm:
    """For `count` such kernels."""
    choices = (winograd.TILE_6, winograd.TILE_4)[stride > winograd.TILE_6_STRIDE :]
    fitting = (a for a in choices if count * a.products**2 * kernel[0, 0].nbytes <= _LARGEST_FILTER)
    return next(fitting, winograd.TILE_2)


def _spatial(conv: Conv, stride: int, bfloat16: bool) -> Partial:
    kernel, bias = weights_of(conv)
    if len(kernel) == 1:
        return Partial(dense, matrix_of(conv))
    algorithm = winograd.DOUBLING if isinstance(conv, DoublingConv) else winograd.halving(stride, bfloat16)
    return Partial(_resample, Filter.of(kernel, bias, algorithm, bfloat16=bfloat16))


def _resample(f: Filter, frames: jax.Array, extent: Extent | None = None) -> jax.Array:
    count, height, width, channels = frames.shape
    y = convolve_frames(frames.reshape(count, -1, channels), [f], extent or Extent.fixed(height, width))
    return y.reshape(count, -1, 1 if extent else width * f.algorithm.tile // f.algorithm.step, len(f.bias))


def _attention(block: AttnBlock) -> Partial:
    matrix, bias = matrix_of(block.to_qkv)
    q, k, v = zip(np.split(matrix, 3, axis=1), np.split(bias, 3), strict=True)
    return Partial(_attend, block.norm.gamma[...], *fold(q, k, v, matrix_of(block.proj)))


def _attend(
    gamma: jax.Array, query: Affine, value: Affine, frame: jax.Array, extent: Extent | None = None
) -> jax.Array:
    extent = extent or Extent.fixed(*frame.shape[1:3])
    normed = extent.zero_padding(normalize(frame, gamma).reshape(-1, len(gamma)))
    return frame + dense(value, attend_to(normed, dense(query, normed), extent.pixels)).reshape(frame.shape)
