"""This family's networks for a platform: `cpu_network` on a CPU, XLA's own convolution elsewhere."""

import functools
from typing import Any

import jax
from jax.tree_util import Partial

from jaxenc.models.families.ldm import cpu_network, tiled_network
from jaxenc.models.families.ldm.autoencoder import Autoencoder
from jaxenc.models.families.ldm.quantizers import DiagonalGaussian, LookupFreeQuantizer, best_match
from jaxenc.models.families.protocol import Precision
from jaxenc.models.flat import Size
from jaxenc.models.precision import narrowed, uses_bfloat16, with_arithmetic


def encoder(model: Autoencoder, precision: Precision, platform: str) -> Partial:
    is_tuned = _is_tuned(model, platform)
    bfloat16 = uses_bfloat16(precision, platform, is_tuned=is_tuned)
    if is_tuned:
        network = cpu_network.encoder(model, bfloat16=bfloat16)
    else:
        body = _body(model, bfloat16)
        if platform == "tpu":
            body = Partial(tiled_network.encode, body)
        network = Partial(_in_turn, [body, model.quant_conv])
    return Partial(
        _encode, with_arithmetic(network, precision, platform), _quantizer(model, precision, platform)
    )


def flat_encoder(model: Autoencoder, precision: Precision, platform: str, sizes: tuple[Size, ...]) -> Partial:
    is_tuned = _is_tuned(model, platform)
    bfloat16 = uses_bfloat16(precision, platform, is_tuned=is_tuned)
    if is_tuned:
        network = cpu_network.encoder(model, bfloat16=bfloat16, sizes=sizes)
    else:
        tiled = functools.partial(tiled_network.encode_flat, sizes=sizes, platform=platform)
        network = Partial(_in_turn, [Partial(tiled, _body(model, bfloat16)), model.quant_conv])
    return Partial(
        _encode_flat, with_arithmetic(network, precision, platform), _quantizer(model, precision, platform)
    )


def decoder(model: Autoencoder, precision: Precision, platform: str) -> Partial:
    is_tuned = _is_tuned(model, platform)
    bfloat16 = uses_bfloat16(precision, platform, is_tuned=is_tuned)
    modules: list[Any] = [Partial(type(model.quantize).decode, model.quantize), model.post_quant_conv]
    if is_tuned:
        modules.append(cpu_network.decoder(model, bfloat16=bfloat16))
    else:
        modules.append(narrowed(model.decoder) if bfloat16 else model.decoder)
    return with_arithmetic(Partial(_in_turn, modules), precision, platform)


def _is_tuned(model: Autoencoder, platform: str) -> bool:
    return platform == "cpu" and cpu_network.pays_off(model.architecture)


def _body(model: Autoencoder, bfloat16: bool) -> Any:
    """The last layers stay float32, so that what is searched or stored isn't rounded to 8 bits."""
    return narrowed(model.encoder, keep=("conv_out",)) if bfloat16 else model.encoder


def _encode(network: Partial, quantizer: Partial, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
    latents = network(pixels)
    return quantizer(latents), latents


def _encode_flat(
    network: Partial, quantizer: Partial, pixels: jax.Array, size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The network gives its latents as one row, `[n, 1, positions, c]`."""
    latents = network(pixels, size)
    return quantizer(latents)[:, 0], latents[:, 0]


def _quantizer(model: Autoencoder, precision: Precision, platform: str) -> Partial:
    if isinstance(model.quantize, DiagonalGaussian | LookupFreeQuantizer):
        return Partial(type(model.quantize).encode, model.quantize)
    if platform == "cpu":
        return cpu_network.search(*jax.jit(type(model.quantize).scoring)(model.quantize))
    # A TPU's "high" keeps 16 bits, for half the work of "highest". A GPU's is TF32, which keeps 11.
    products = "high" if platform == "tpu" and precision != "exact" else "highest"
    return Partial(
        lambda table, offsets, z: best_match(table, offsets, z, products), *model.quantize.scoring()
    )


def _in_turn(modules: list[Any], *arguments: jax.Array) -> jax.Array:
    first, *rest = modules
    return functools.reduce(lambda x, module: x if module is None else module(x), rest, first(*arguments))
