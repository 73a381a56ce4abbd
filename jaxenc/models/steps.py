"""The pure functions that a job compiles: uint8 pixels to codes, and back.

Each comes with its weights, which it takes as an argument so that they aren't baked into the program.
This is also where a platform gets its convolution: `cpu.network` on a CPU, XLA's own elsewhere.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxenc.models.autoencoder import Autoencoder
from jaxenc.models.cpu import features, network
from jaxenc.models.quantizers import DiagonalGaussian, best_match

PixelRange = Literal["unit", "signed"]
Precision = Literal["exact", "fast"]
EncodeFn = Callable[[Any, jax.Array], tuple[jax.Array, jax.Array]]
DecodeFn = Callable[[Any, jax.Array], jax.Array]


def scale_pixels(images: jax.Array, pixel_range: PixelRange) -> jax.Array:
    """uint8 -> float32 in 0..1 (`unit`) or -1..1 (`signed`)."""
    x = images.astype(jnp.float32)
    return x / 255 if pixel_range == "unit" else x / 127.5 - 1


def round_pixels(pixels: jax.Array, pixel_range: PixelRange) -> jax.Array:
    """The inverse of `scale_pixels`, clipped and rounded."""
    x = pixels.astype(jnp.float32)
    x = x * 255 if pixel_range == "unit" else (x + 1) * 127.5
    return jnp.clip(jnp.round(x), 0, 255).astype(jnp.uint8)


def encode_step(
    model: Autoencoder, pixel_range: PixelRange, precision: Precision, platform: str
) -> tuple[EncodeFn, Any]:
    """Returns `(fn, params)`, where `fn(params, uint8[n, H, W, 3]) -> (out, finite)`.

    `out` is int32 codes `[n, h, w]` or float32 moments `[n, h, w, 2c]`. `finite[n]` is False for an
    image whose latents held a NaN or an infinity. On a CPU, an image's result doesn't depend on the
    batch around it.
    """
    bfloat16 = _uses_bfloat16(model, precision, platform)

    def encode(params: Any, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        encoder, quantizer = params
        with _products(bfloat16):
            latents = encoder(scale_pixels(images, pixel_range))
        return quantizer(latents), jnp.isfinite(latents).all(axis=(1, 2, 3))

    if _is_tuned(model, platform):
        encoder = network.encoder(model, bfloat16=bfloat16)
    else:
        # The last layers stay float32, so that what is searched or stored isn't rounded to 8 bits.
        modules = [_narrowed(model.encoder, keep="conv_out") if bfloat16 else model.encoder, model.quant_conv]
        encoder = Partial(_in_turn, modules)
    params = encoder, _quantizer(model, precision, platform)
    return _one_at_a_time(encode) if platform == "cpu" else encode, params


def decode_step(
    model: Autoencoder, pixel_range: PixelRange, precision: Precision, platform: str
) -> tuple[DecodeFn, Any]:
    """Returns `(fn, params)`: `fn(params, codes[n, h, w] or latents[n, h, w, c]) -> uint8[n, H, W, 3]`."""
    bfloat16 = _uses_bfloat16(model, precision, platform)

    def decode(params: Any, stored: jax.Array) -> jax.Array:
        quantize, decoder = params
        with _products(bfloat16):
            return round_pixels(decoder(quantize.decode(stored)), pixel_range)

    if _is_tuned(model, platform):
        decoder = network.decoder(model, bfloat16=bfloat16)
    else:
        modules = [model.post_quant_conv, _narrowed(model.decoder) if bfloat16 else model.decoder]
        decoder = Partial(_in_turn, modules)
    return _one_at_a_time(decode) if platform == "cpu" else decode, (model.quantize, decoder)


def _is_tuned(model: Autoencoder, platform: str) -> bool:
    return platform == "cpu" and network.pays_off(model.architecture)


def _uses_bfloat16(model: Autoencoder, precision: Precision, platform: str) -> bool:
    """XLA's own CPU convolution gains nothing from it, and nor does a CPU without the instructions."""
    return precision == "fast" and (
        platform != "cpu" or (_is_tuned(model, platform) and features.has_bfloat16())
    )


def _products(bfloat16: bool) -> AbstractContextManager[Any]:
    """Left to themselves, accelerators round float32 operands to bfloat16 or TF32."""
    return jax.default_matmul_precision("default" if bfloat16 else "highest")


def _quantizer(model: Autoencoder, precision: Precision, platform: str) -> Partial:
    if isinstance(model.quantize, DiagonalGaussian):
        return Partial(DiagonalGaussian.encode, model.quantize)
    if platform == "cpu":
        return network.search(*model.quantize.scoring())
    # A TPU's "high" keeps 16 bits, for half the work of "highest". A GPU's is TF32, which keeps 11.
    products = "high" if (precision, platform) == ("fast", "tpu") else "highest"
    return Partial(
        lambda table, offsets, z: best_match(table, offsets, z, products), *model.quantize.scoring()
    )


def _narrowed(module: Any, keep: str = "") -> Any:
    """`module` with bfloat16 kernels, but for the convolution named `keep`. Norms and biases stay float32."""

    def narrow(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        kept = keep and keep in jax.tree_util.keystr(path)
        return leaf.astype(jnp.bfloat16) if leaf.ndim == 4 and not kept else leaf

    return jax.tree.map_with_path(narrow, module)


def _in_turn(modules: list[Any], x: jax.Array) -> jax.Array:
    return functools.reduce(lambda x, module: x if module is None else module(x), modules, x)


def _one_at_a_time(fn: Callable[[Any, jax.Array], Any]) -> Callable[[Any, jax.Array], Any]:
    """Every image runs the same program, and only one image's activations are held."""

    def mapped(params: Any, batch: jax.Array) -> Any:
        return jax.lax.map(lambda one: jax.tree.map(lambda y: y[0], fn(params, one[None])), batch)

    return mapped
