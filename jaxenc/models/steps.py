"""The pure functions that a job compiles: uint8 pixels to codes, and back.

Each comes with its weights, which it takes as an argument so that they aren't baked into the program.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxenc.models.autoencoder import Autoencoder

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
    image whose latents held a NaN or an infinity.
    """
    graph, state = nnx.split(model)

    def encode(params: Any, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        model = nnx.merge(graph, params)
        with jax.default_matmul_precision("highest"):
            latents = model.encode(scale_pixels(images, pixel_range))
        return model.quantize.encode(latents), jnp.isfinite(latents).all(axis=(1, 2, 3))

    return _one_at_a_time(encode) if platform == "cpu" else encode, state


def decode_step(
    model: Autoencoder, pixel_range: PixelRange, precision: Precision, platform: str
) -> tuple[DecodeFn, Any]:
    """Returns `(fn, params)`: `fn(params, codes[n, h, w] or latents[n, h, w, c]) -> uint8[n, H, W, 3]`."""
    graph, state = nnx.split(model)

    def decode(params: Any, stored: jax.Array) -> jax.Array:
        model = nnx.merge(graph, params)
        with jax.default_matmul_precision("highest"):
            return round_pixels(model.decode(model.quantize.decode(stored)), pixel_range)

    return _one_at_a_time(decode) if platform == "cpu" else decode, state


def _one_at_a_time(fn: Callable[[Any, jax.Array], Any]) -> Callable[[Any, jax.Array], Any]:
    """Every image runs the same program, so its result can't depend on the batch around it."""

    def mapped(params: Any, batch: jax.Array) -> Any:
        return jax.lax.map(lambda one: jax.tree.map(lambda y: y[0], fn(params, one[None])), batch)

    return mapped
