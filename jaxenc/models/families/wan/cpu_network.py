"""Wan's encoder with `cpu_layers`, for a flat picture or clip, whose size is data."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenc.models.cpu.blocks import Extent
from jaxenc.models.families.wan.autoencoder import History, each_frame
from jaxenc.models.flat import Size


def encode_flat(
    encoder: Any, x: jax.Array, size: jax.Array, history: History, *, sizes: tuple[Size, ...]
) -> jax.Array:
    """What `encoder(x, history)` gives, for `x[1, frames, capacity, 3]`."""
    extent, x = Extent.of_flat(x, size, sizes), x[:, :, :, None]
    if encoder.patch > 1:
        x, extent = encoder.packed(_boxes(x, extent, encoder.patch)), extent.scaled(1, encoder.patch)

    def resnet(block: Any, x: jax.Array) -> jax.Array:
        h = block.conv1(x, history, block.norm1, extent=extent)
        return block.conv2(
            h, history, block.norm2, x if block.shortcut is None else block.shortcut(x), extent
        )

    x = encoder.conv_in(x, history, extent=extent)
    for level in encoder.down:
        y = x
        for block in level.block:
            y = resnet(block, y)
        if level.resample is not None:
            y = each_frame(functools.partial(level.resample.conv, extent=extent), y)
            y = level.resample.in_time(y, history)
            x, extent = _boxes(x, extent, 2), extent.scaled(1, 2)
        x = level.with_shortcut(y, x, history)
    x = each_frame(functools.partial(encoder.mid.attn_1, extent=extent), resnet(encoder.mid.block_1, x))
    x = encoder.conv_out(resnet(encoder.mid.block_2, x), history, encoder.norm_out, extent=extent)
    return extent.zero_padding(encoder.quant_conv(x)[:, :, :, 0])


def _boxes(x: jax.Array, extent: Extent, side: int) -> jax.Array:
    """The picture's squares of `side` pixels, one below another: `[1, frames, capacity // side, side, c]`."""
    box, down = np.divmod(np.arange(extent.capacity // side, dtype=np.int32), side)
    row, column = jnp.divmod(box, extent.width // side)
    first = (row * side + down) * extent.width + column * side
    return x[:, :, :, 0].take(first[:, None] + np.arange(side, dtype=np.int32)[None], axis=2, mode="clip")
