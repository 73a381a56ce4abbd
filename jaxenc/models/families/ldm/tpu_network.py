"""This family's encoder for a batch of under 8 on a TPU: the layers of `autoencoder`, on tiles.

A TPU pads a batch to 8, so that 4 large pictures would take as much memory as 8 do.
"""

import math

import jax

from jaxenc.models.families.ldm import autoencoder as ldm
from jaxenc.models.layers import Conv
from jaxenc.models.tiles import Tiling

_ROWS = 8
"""Of a register."""


def encode(encoder: ldm.Encoder, pixels: jax.Array) -> jax.Array:
    """What `encoder(pixels)` gives."""
    if len(pixels) >= _ROWS:
        return encoder(pixels)
    height, width = (side >> len(encoder.down) - 1 for side in pixels.shape[1:3])
    tiling = Tiling.of(height, width, _ROWS // math.gcd(len(pixels), _ROWS))
    x = encoder.conv_in.unpadded(tiling.with_edges(tiling.split(pixels)))
    for layer in encoder.layers():
        if isinstance(layer, ldm.ResnetBlock):
            h = _activate_and_convolve(tiling, layer.norm1, layer.conv1, x)
            h = _activate_and_convolve(tiling, layer.norm2, layer.conv2, h)
            x = h + (x if layer.nin_shortcut is None else layer.nin_shortcut(x))
        elif isinstance(layer, ldm.Downsample):
            x = layer.conv.unpadded(tiling.with_edges(tiling.masked(x), before=False))
        else:
            x = tiling.split(layer(tiling.join(x)))
    return tiling.join(_activate_and_convolve(tiling, encoder.norm_out, encoder.conv_out, x))


def _activate_and_convolve(tiling: Tiling, norm: ldm.GroupNorm, conv: Conv, x: jax.Array) -> jax.Array:
    """The edges are borrowed before the norm, so that the compiler can fuse it into the convolution."""
    normed = norm.apply(tiling.with_edges(x), *norm.statistics(x, tiling.mean))
    return conv.unpadded(tiling.masked(jax.nn.silu(normed), border=1))
