"""This family's encoder as the layers of `autoencoder` on tiles: for flat pictures, and for a few on a TPU.

A TPU pads a batch to 8, so that 4 large pictures would take as much memory as 8 do.
"""

import math

import jax

from jaxenc.models.families.ldm import autoencoder as ldm
from jaxenc.models.flat import Size
from jaxenc.models.layers import Conv
from jaxenc.models.tiles import FlatTiling, Tiling

_ROWS = 8
"""Of a TPU's register."""


def encode(encoder: ldm.Encoder, pixels: jax.Array) -> jax.Array:
    """What `encoder(pixels)` gives, for a TPU."""
    if len(pixels) >= _ROWS:
        return encoder(pixels)
    height, width = (side >> len(encoder.down) - 1 for side in pixels.shape[1:3])
    tiling = Tiling.of(height, width, _ROWS // math.gcd(len(pixels), _ROWS))
    return tiling.join(_on_tiles(encoder, tiling, tiling.split(pixels)))


def encode_flat(
    encoder: ldm.Encoder, pixels: jax.Array, size: jax.Array, *, sizes: tuple[Size, ...], platform: str
) -> jax.Array:
    """`[n, capacity, 3]` -> `[n, 1, capacity // stride**2, channels]`."""
    stride = 1 << len(encoder.down) - 1
    tiling = FlatTiling.for_batch(size, pixels.shape[-2], sizes, stride, platform, _ROWS)
    return tiling.join(_on_tiles(encoder, tiling, tiling.split(pixels)))[:, None]


def _on_tiles(encoder: ldm.Encoder, tiling: Tiling, x: jax.Array) -> jax.Array:
    x = encoder.conv_in.unpadded(tiling.with_edges(x))
    for layer in encoder.layers():
        if isinstance(layer, ldm.ResnetBlock):
            h = _activate_and_convolve(tiling, layer.norm1, layer.conv1, x)
            x = layer.with_shortcut(_activate_and_convolve(tiling, layer.norm2, layer.conv2, h), x)
        elif isinstance(layer, ldm.Downsample):
            x = layer.conv.unpadded(tiling.with_edges(tiling.masked(x), before=layer.conv.pads_before))
        elif isinstance(layer, ldm.AveragePool):
            x = layer(x)
        else:
            assert isinstance(layer, ldm.AttnBlock)
            x = tiling.attended(layer, x)
    return _activate_and_convolve(tiling, encoder.norm_out, encoder.conv_out, x)


def _activate_and_convolve(tiling: Tiling, norm: ldm.GroupNorm, conv: Conv, x: jax.Array) -> jax.Array:
    """The edges are borrowed before the norm, so that the compiler can fuse it into the convolution."""
    if len(conv.kernel) == 1:
        return conv(jax.nn.silu(norm.apply(x, *norm.statistics(x, tiling.mean))))
    normed = norm.apply(tiling.with_edges(x), *norm.statistics(x, tiling.mean))
    return conv.unpadded(tiling.masked(jax.nn.silu(normed), border=1))
