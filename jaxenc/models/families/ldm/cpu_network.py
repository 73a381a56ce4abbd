"""Turns an `Autoencoder` into functions of one image that run about twice as fast on a CPU.

Each result is a `Partial`: it can be called, and it is a pytree whose leaves are the prepared weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxenc.models.aligned import aligned
from jaxenc.models.cpu import winograd
from jaxenc.models.cpu.attention import Affine, dense, fold
from jaxenc.models.cpu.convolution import Filter, Plane
from jaxenc.models.families.ldm import cpu_layers as layers
from jaxenc.models.families.ldm.architecture import Architecture
from jaxenc.models.families.ldm.autoencoder import (
    AttnBlock,
    Autoencoder,
    Downsample,
    GroupNorm,
    Layer,
    ResnetBlock,
)
from jaxenc.models.layers import Conv


def pays_off(architecture: Architecture) -> bool:
    """A narrow model has few products to save, and would spend the gain on compiling."""
    return min(architecture.widths) >= 96


def encoder(model: Autoencoder, *, bfloat16: bool) -> Partial:
    """`model.encode`, for a batch of one."""
    kernel, bias = _weights(model.encoder.conv_in)
    stem = Partial(layers.stem, np.vstack([kernel.reshape(-1, len(bias)), bias]))
    kernel, bias = _weights(model.encoder.conv_out)
    if model.quant_conv is not None:
        matrix, offset = _matrix(model.quant_conv)
        kernel, bias = kernel @ matrix, bias @ matrix + offset
    conv_out = Filter.of(kernel, bias, _algorithm(model.architecture.stride), bfloat16=False)
    head = Partial(layers.head, _norm(model.encoder.norm_out), conv_out)
    return _chain([stem, *_body(model.encoder.layers(), 1, bfloat16), head])


def decoder(model: Autoencoder, *, bfloat16: bool) -> Partial:
    """`model.decode`, for a batch of one."""
    stride = model.architecture.stride
    first = [] if model.post_quant_conv is None else [Partial(dense, _matrix(model.post_quant_conv))]
    conv_in = Filter.of(*_weights(model.decoder.conv_in), _algorithm(stride), bfloat16=False)
    conv_out = Filter.of(*_weights(model.decoder.conv_out), _algorithm(1), bfloat16=False)
    body = _body(model.decoder.layers(), stride, bfloat16)
    head = Partial(layers.head, _norm(model.decoder.norm_out), conv_out)
    return _chain([*first, Partial(Plane.of), Partial(layers.plain, conv_in), *body, head])


def search(directions: jax.Array, offsets: jax.Array) -> Partial:
    """`quantizers.best_match` for this codebook."""
    table = np.vstack([np.asarray(directions), np.asarray(offsets)])
    filler = np.zeros((len(table), -table.shape[1] % layers.SEARCH_GROUP), np.float32)
    filler[-1] = np.finfo(np.float32).min
    return Partial(layers.search, aligned(np.hstack([table, filler])))


def _body(modules: Sequence[Layer], stride: int, bfloat16: bool) -> list[Partial]:
    prepared = []
    for module in modules:
        if isinstance(module, ResnetBlock):
            prepared.append(_resnet(module, _algorithm(stride), bfloat16))
        elif isinstance(module, AttnBlock):
            prepared.append(_attention(module))
        else:
            down = isinstance(module, Downsample)
            stride = stride * 2 if down else stride // 2
            algorithm = winograd.HALVING if down else winograd.DOUBLING
            prepared.append(
                Partial(layers.plain, Filter.of(*_weights(module.conv), algorithm, bfloat16=bfloat16))
            )
    return prepared


def _algorithm(stride: int) -> winograd.Algorithm:
    """At stride 16 an image has so few large tiles that reading their weights would take all the time."""
    return winograd.TILE_2 if stride >= 16 else winograd.TILE_4


def _resnet(block: ResnetBlock, algorithm: winograd.Algorithm, bfloat16: bool) -> Partial:
    kernel, bias = _weights(block.conv2)
    shortcut, shortcut_bias = (None, 0) if block.nin_shortcut is None else _matrix(block.nin_shortcut)
    conv1 = Filter.of(*_weights(block.conv1), algorithm, bfloat16=bfloat16)
    conv2 = Filter.of(kernel, bias + shortcut_bias, algorithm, bfloat16=bfloat16)
    return Partial(layers.resnet, _norm(block.norm1), conv1, _norm(block.norm2), conv2, shortcut)


def _attention(block: AttnBlock) -> Partial:
    query, value = fold(*map(_matrix, (block.q, block.k, block.v, block.proj_out)))
    return Partial(layers.attention, _norm(block.norm), query, value)


def _norm(norm: GroupNorm) -> layers.Norm:
    return layers.Norm(np.asarray(norm.scale[...]), np.asarray(norm.bias[...]), norm.groups)


def _weights(conv: Conv) -> Affine:
    return np.asarray(conv.kernel[...], np.float32), np.asarray(conv.bias[...], np.float32)


def _matrix(conv: Conv) -> Affine:
    kernel, bias = _weights(conv)
    return kernel[0, 0], bias


def _chain(steps: list[Partial]) -> Partial:
    return Partial(_run, jax.tree.map(aligned, steps))


def _run(steps: list[Callable[[Any], Any]], batch: jax.Array) -> jax.Array:
    (x,) = batch
    for step in steps:
        x = step(x)
    return x[None]
