"""Wan's encoder as the layers of `autoencoder` on tiles: for flat pictures, and for any on a TPU.

With 128 tiles along a TPU's lanes, the matrix units waste nothing on 96 or 192 output channels. The history
holds each convolution's input from before its norm, so that the compiler can fuse the norm into the
convolution. That is exact, since the norm and the activation turn padding's zeros into zeros.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxenc.models.families.wan import autoencoder as wan
from jaxenc.models.flat import Size
from jaxenc.models.layers import Conv, convolve
from jaxenc.models.tiles import FlatTiling, Tiling

_LANES = 128
_FEWEST_STILLS = 4
"""In a TPU's usual batch. They fill the lanes together, while a clip may be alone."""


def encode(encoder: wan.Encoder, x: jax.Array, history: wan.History) -> jax.Array:
    """What `encoder(x, history)` gives, for a TPU."""
    x = encoder.packed(x)
    height, width = (side >> len(encoder.down) - 1 for side in x.shape[2:4])
    tiling = Tiling.of(height, width, max(1, _LANES // len(x)))
    tiles = tiling.split(x.astype(encoder.conv_in.kernel.dtype))
    return tiling.join(_on_tiles(encoder, _TiledLayers(tiling, history, "tpu"), tiles))


def encode_flat(
    encoder: wan.Encoder,
    x: jax.Array,
    size: jax.Array,
    history: wan.History,
    *,
    sizes: tuple[Size, ...],
    platform: str,
    clips: bool,
) -> jax.Array:
    """`[n, t, capacity, 3]` -> `[n, 1, capacity // stride**2, 2c]`."""
    stride, multiple = encoder.patch << len(encoder.down) - 1, _LANES if clips else _LANES // _FEWEST_STILLS
    tiling = FlatTiling.for_batch(size, x.shape[-2], sizes, stride, platform, multiple)
    tiles = encoder.packed(tiling.split(x.astype(encoder.conv_in.kernel.dtype)))
    return tiling.join(_on_tiles(encoder, _TiledLayers(tiling, history, platform), tiles))


def _on_tiles(encoder: wan.Encoder, layers: "_TiledLayers", x: jax.Array) -> jax.Array:
    x = layers.causal(encoder.conv_in, x)
    for level in encoder.down:
        y = x
        for block in level.block:
            y = layers.resnet(block, y)
        if level.resample is not None:
            y = layers.downsample(level.resample, y)
        x = level.with_shortcut(y, x, layers.history)
    x = layers.tiling.attended(encoder.mid.attn_1, layers.resnet(encoder.mid.block_1, x))
    x = layers.resnet(encoder.mid.block_2, x)
    return layers.pointwise(encoder.quant_conv, layers.causal(encoder.conv_out, x, encoder.norm_out))


class _TiledLayers:
    def __init__(self, tiling: Tiling, history: wan.History, platform: str) -> None:
        self.tiling, self.history, self._platform = tiling, history, platform

    def resnet(self, block: wan.ResnetBlock, x: jax.Array) -> jax.Array:
        residual = x if block.shortcut is None else self.pointwise(block.shortcut, x)
        return self.causal(block.conv2, self.causal(block.conv1, x, block.norm1), block.norm2) + residual

    def causal(self, conv: wan.CausalConv, x: jax.Array, norm: wan.Norm | None = None) -> jax.Array:
        if norm is None:
            x = self._in_context(x)
        else:
            # The scale is zero past the picture's edge, which makes the activation zero there.
            scale = self._in_context(self.tiling.masked(wan.inverse_length(x)))
            x = jax.nn.silu(wan.scaled(self._in_context(x), scale, norm.gamma[...]))
        kernel = conv.kernel[-1:] if self.history.is_first else conv.kernel[...]
        return self._convolve(x, kernel, conv.bias[...])

    def downsample(self, layer: wan.Downsample, x: jax.Array) -> jax.Array:
        x = self.tiling.with_edges(self.tiling.masked(x), before=False)
        x = self._convolve(x, layer.conv.kernel[...][None], layer.conv.bias, (1, 2, 2))
        if layer.time_conv is None:
            return x
        extended = self.history.extend(x, 1)
        if self.history.is_first:
            return x
        return self._convolve(extended, layer.time_conv.kernel[...], layer.time_conv.bias[...], (2, 1, 1))

    def pointwise(self, conv: Conv, x: jax.Array) -> jax.Array:
        return self._convolve(x, conv.kernel[...][None], conv.bias)

    def _in_context(self, x: jax.Array) -> jax.Array:
        """With its neighbours' edges, and after the two frames before it unless it is the first."""
        extended = self.history.extend(self.tiling.with_edges(x), 2)
        return extended[:, -1:] if self.history.is_first else extended

    def _convolve(
        self, x: jax.Array, kernel: jax.Array, bias: Any, strides: tuple[int, ...] = (1, 1, 1)
    ) -> jax.Array:
        """Only a TPU gives float32 for nothing, and has to keep the frames out of the batch."""
        if self._platform == "tpu":
            y = convolve(x, kernel, strides, "VALID", preferred_element_type=jnp.float32)
        elif len(kernel) == 1:
            y = wan.each_frame(lambda frames: convolve(frames, kernel[0], strides[1:], "VALID"), x)
        else:
            y = convolve(x, kernel, strides, "VALID")
        return (y.astype(jnp.float32) + jax.lax.broadcast_to_rank(bias[...], y.ndim)).astype(kernel.dtype)
