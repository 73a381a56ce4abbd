"""Turns an `Autoencoder` into functions of one image that run about twice as fast on a CPU.

Each result is a `Partial`: it can be called, and it is a pytree whose leaves are the prepared weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from jaxenc.models.aligned import aligned, aligned_empty
from jaxenc.models.cpu import winograd
from jaxenc.models.cpu.attention import fold, matrix_of, weights_of
from jaxenc.models.cpu.blocks import Extent
from jaxenc.models.cpu.filters import AverageFilter, DirectFilter, Filter
from jaxenc.models.families.ldm import cpu_layers as layers
from jaxenc.models.families.ldm.architecture import Architecture
from jaxenc.models.families.ldm.autoencoder import (
    AdaptiveNorm,
    AttnBlock,
    Autoencoder,
    AveragePool,
    DepthToSpace,
    Downsample,
    GroupNorm,
    Layer,
    ResnetBlock,
)
from jaxenc.models.flat import Size

_CODES_AT_ONCE = 16384


def pays_off(architecture: Architecture) -> bool:
    """A narrow model has few products to save, and would spend the gain on compiling."""
    return min(architecture.widths) >= 96


def encoder(model: Autoencoder, *, bfloat16: bool, sizes: tuple[Size, ...] = ()) -> Partial:
    """`model.encode`, for a batch of one. With `sizes` it takes a flat picture and its size."""
    kernel, bias = weights_of(model.encoder.conv_out)
    if model.quant_conv is not None:
        matrix, offset = matrix_of(model.quant_conv)
        kernel, bias = np.tensordot(kernel, matrix, 1), bias @ matrix + offset
    if len(kernel) == 1:  # It becomes the middle tap of a 3x3 kernel.
        kernel = np.pad(kernel, [(1, 1), (1, 1), (0, 0), (0, 0)])
    conv_out = Filter.of(kernel, bias, _algorithm(model.architecture.stride), bfloat16=False)
    body = _body(DirectFilter(*weights_of(model.encoder.conv_in)), model.encoder.layers(), 1, bfloat16)
    run = functools.partial(_run_flat, sizes=sizes) if sizes else _run
    return _chain(run, [*body, layers.Plain(conv_out, _norm(model.encoder.norm_out))])


def decoder(model: Autoencoder, *, bfloat16: bool) -> Partial:
    """`model.decoder`, for a batch of one."""
    stride = model.architecture.stride
    conv_in = Filter.of(*weights_of(model.decoder.conv_in), _algorithm(stride), bfloat16=False)
    conv_out = Filter.of(*weights_of(model.decoder.conv_out), winograd.TILE_4, bfloat16=False)
    body = _body(conv_in, model.decoder.layers(), stride, bfloat16)
    return _chain(_run, [*body, layers.Plain(conv_out, _norm(model.decoder.norm_out))])


def search(directions: ArrayLike, offsets: ArrayLike) -> Partial:
    """`quantizers.best_match` for this codebook."""
    directions, offsets = np.asarray(directions), np.asarray(offsets)
    width, count = directions.shape
    size = min(_CODES_AT_ONCE, count + -count % layers.SEARCH_GROUP)
    tables = aligned_empty((-(-count // size), width + 1, size), np.float32)
    tables[-1, :-1], tables[-1, -1] = 0, np.finfo(np.float32).min
    for table, start in zip(tables, range(0, count, size), strict=True):
        part = slice(start, start + size)
        table[:-1, : count - start], table[-1, : count - start] = directions[:, part], offsets[part]
    return Partial(layers.search, tables)


def _body(first: Filter | DirectFilter, modules: Sequence[Layer], stride: int, bfloat16: bool) -> list[Any]:
    prepared: list[Any] = [layers.Plain(first)]
    for head, *rest in _stretches(modules):
        if isinstance(head, ResnetBlock):
            if head.nin_shortcut is None:  # The blocks will work in the array that they are given.
                prepared[-1] = dataclasses.replace(prepared[-1], buffers=2)
            prepared += _residuals([head, *rest], _algorithm(stride), bfloat16)
        elif isinstance(head, AveragePool):
            stride *= 2
            prepared.append(layers.Plain(AverageFilter(np.zeros(head.width, np.float32))))
        elif isinstance(head, AdaptiveNorm):
            prepared.append(layers.Adaptive(jax.tree.map(np.asarray, head)))
        elif isinstance(head, DepthToSpace):
            conv = Filter.of(*weights_of(head.conv), _algorithm(stride), bfloat16=bfloat16)
            prepared.append(layers.Shuffled(conv))
            stride //= 2
        else:
            down = isinstance(head, Downsample)
            algorithm = winograd.halving(stride, bfloat16) if down else winograd.DOUBLING
            algorithm = winograd.centred(algorithm) if down and head.conv.pads_before else algorithm
            stride = stride * 2 if down else stride // 2
            prepared.append(layers.Plain(Filter.of(*weights_of(head.conv), algorithm, bfloat16=bfloat16)))
    return prepared


def _stretches(modules: Sequence[Layer]) -> list[list[Any]]:
    """Each is one resampling or norm, or the residual and attention blocks up to the next, or a new width."""
    stretches: list[list[Any]] = []
    for module in modules:
        keeps_width = isinstance(module, ResnetBlock) and module.nin_shortcut is None
        is_open = bool(stretches) and isinstance(stretches[-1][0], ResnetBlock)
        if is_open and (keeps_width or isinstance(module, AttnBlock)):
            stretches[-1].append(module)
        else:
            stretches.append([module])
    return stretches


def _residuals(
    blocks: list[ResnetBlock | AttnBlock], algorithm: winograd.Algorithm, bfloat16: bool
) -> list[Any]:
    convs: list[Filter] = []
    widening, norms, attentions = [], [], {}
    for block in blocks:
        if isinstance(block, AttnBlock):
            attentions[len(convs) - 1] = _attention(block)
            continue
        conv1 = Filter.of(*weights_of(block.conv1), algorithm, bfloat16=bfloat16)
        kernel, bias = weights_of(block.conv2)
        if block.nin_shortcut is None:
            norms.append(_norm(block.norm1))
            convs.append(conv1)
        else:
            shortcut, shortcut_bias = matrix_of(block.nin_shortcut)
            if block.projects_output:  # That is linear, so it joins the last convolution.
                kernel = kernel + kernel @ shortcut
                shortcut = np.zeros((len(block.norm1.scale), len(bias)), np.float32)
            widening.append(Partial(layers.widen, _norm(block.norm1), conv1, shortcut))
            bias = bias + shortcut_bias
        norms.append(_norm(block.norm2))
        convs.append(Filter.of(kernel, bias, algorithm, bfloat16=bfloat16))
    stacked = _stacked(list(attentions.values())) if attentions else None
    return [*widening, layers.Residuals(_stacked(norms), convs, stacked, tuple(attentions))]


def _stacked(alike: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *alike)


def _algorithm(stride: int) -> winograd.Algorithm:
    """At stride 16 an image has so few large tiles that reading their weights would take all the time."""
    if stride <= winograd.TILE_6_STRIDE:
        return winograd.TILE_6
    return winograd.TILE_2 if stride >= 16 else winograd.TILE_4


def _attention(block: AttnBlock) -> layers.Attention:
    return layers.Attention(
        _norm(block.norm), *fold(*map(matrix_of, (block.q, block.k, block.v, block.proj_out)))
    )


def _norm(norm: GroupNorm) -> layers.Norm:
    return layers.Norm(np.asarray(norm.scale[...]), np.asarray(norm.bias[...]), norm.groups)


def _chain(run: Callable[..., jax.Array], steps: list[Any]) -> Partial:
    return Partial(run, jax.tree.map(aligned, steps))


def _run(steps: list[Any], batch: jax.Array) -> jax.Array:
    _, height, width, channels = batch.shape
    x = _in_turn(steps, batch.reshape(height * width, channels), Extent.fixed(height, width))
    return x.data.reshape(1, x.extent.height, x.extent.width, -1)


def _run_flat(steps: list[Any], pixels: jax.Array, size: jax.Array, *, sizes: tuple[Size, ...]) -> jax.Array:
    x = _in_turn(steps, pixels[0], Extent.of_flat(pixels, size, sizes))
    return x.extent.zero_padding(x.data)[None, None]


def _in_turn(steps: list[Any], given: jax.Array, extent: Extent) -> layers.Plane:
    x = layers.Plane(given, None, extent)
    for step in steps:
        x = step(x, given[None, None]) if isinstance(step, layers.Adaptive) else step(x)
    return x
