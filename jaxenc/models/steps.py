"""The pure functions that a job compiles: uint8 pixels to codes, and back.

Each comes with its weights, which it takes as an argument so that they aren't baked into the program.
A model's family chooses the network for the platform: its tuned one on a CPU, XLA's own layers elsewhere.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxenc.models import flat
from jaxenc.models.families.protocol import Architecture, Autoencoder, PixelRange, Precision, steps_of
from jaxenc.models.tiles import take_rows

EncodeFn = Callable[[Any, jax.Array], tuple[jax.Array, jax.Array]]
DecodeFn = Callable[[Any, jax.Array], jax.Array]
ChunkFn = Callable[[Any, jax.Array, Any], tuple[jax.Array, Any]]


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

    def encode(encoder: Any, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        stored, latents = encoder(scale_pixels(images, pixel_range))
        return stored, jnp.isfinite(latents).all(axis=(1, 2, 3))

    return for_platform(encode, platform), steps_of(model.architecture).encoder(model, precision, platform)


def decode_step(
    model: Autoencoder, pixel_range: PixelRange, precision: Precision, platform: str
) -> tuple[DecodeFn, Any]:
    """Returns `(fn, params)`: `fn(params, codes[n, h, w] or latents[n, h, w, c]) -> uint8[n, H, W, 3]`."""

    def decode(decoder: Any, stored: jax.Array) -> jax.Array:
        return round_pixels(decoder(stored), pixel_range)

    return for_platform(decode, platform), steps_of(model.architecture).decoder(model, precision, platform)


def encode_chunk_step(
    model: Autoencoder, pixel_range: PixelRange, precision: Precision, platform: str
) -> tuple[ChunkFn, Any]:
    """A causal model's `chunk_encoder` as `fn(params, uint8[n, t, H, W, 3], history)`. On a CPU, `n` is 1."""

    def encode(encoder: Any, frames: jax.Array, history: Any) -> tuple[jax.Array, Any]:
        return encoder(scale_pixels(frames, pixel_range), history)

    return encode, steps_of(model.architecture).chunk_encoder(model, precision, platform)


def decode_chunk_step(
    model: Autoencoder, pixel_range: PixelRange, precision: Precision, platform: str
) -> tuple[ChunkFn, Any]:
    """The inverse of `encode_chunk_step`, from latents `[n, 1, h, w, c]`."""

    def decode(decoder: Any, latents: jax.Array, history: Any) -> tuple[jax.Array, Any]:
        pixels, history = decoder(latents, history)
        return round_pixels(pixels, pixel_range), history

    return decode, steps_of(model.architecture).chunk_decoder(model, precision, platform)


def encode_clip_step(
    model: Autoencoder, pixel_range: PixelRange, precision: Precision, platform: str, frames: int = 1
) -> tuple[EncodeFn, Any]:
    """`encode_step` for a causal model's clips: uint8 `[n, T, H, W, 3]` -> moments `[n, t, h, w, 2c]`.

    It scans the chunks, so only the clip's pixels and moments grow with its length. A clip of one frame
    is continued to `frames` frames with mid-grey, which is 0 in -1..1, and which no uint8 holds.
    """
    params = steps_of(model.architecture).chunk_encoder(model, precision, platform)

    def encode(encoder: Any, clips: jax.Array) -> tuple[jax.Array, jax.Array]:
        moments = _chunk_by_chunk(encoder, clips, pixel_range, model.architecture.time_stride, frames)
        return moments, jnp.isfinite(moments).all(axis=(1, 2, 3, 4))

    return for_platform(encode, platform), params


def encode_flat_step(
    model: Autoencoder,
    pixel_range: PixelRange,
    precision: Precision,
    platform: str,
    sizes: tuple[flat.Size, ...],
) -> tuple[EncodeFn, Any]:
    """`encode_step` for flat items. `out` is `[n, capacity // stride**2, ...]`: row by row, then padding."""

    def encode(encoder: Any, pixels: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        stored, latents = encoder(scale_pixels(pixels, pixel_range), size)
        return stored, jnp.isfinite(latents).reshape(len(latents), -1).all(axis=1)

    params = steps_of(model.architecture).flat_encoder(model, precision, platform, sizes)
    return _for_flat_items(encode, model.architecture, platform), params


def encode_flat_clip_step(
    model: Autoencoder,
    pixel_range: PixelRange,
    precision: Precision,
    platform: str,
    sizes: tuple[flat.Size, ...],
    frames: int = 1,
) -> tuple[EncodeFn, Any]:
    """`encode_clip_step` for clips of flat items. The latent frames lie end to end, before all padding."""
    shape = model.architecture

    def encode(encoder: Any, clips: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        moments = _chunk_by_chunk(
            lambda chunk, history: encoder(chunk, size, history),
            clips,
            pixel_range,
            shape.time_stride,
            frames,
        )
        n, length, room, channels = moments.shape
        area = (size // shape.stride).prod(axis=1, keepdims=True)
        frame, position = jnp.divmod(jnp.arange(length * room, dtype=jnp.int32)[None], area)
        moments = take_rows(moments.reshape(n, -1, channels), frame * room + position)
        return moments, jnp.isfinite(moments).all(axis=(1, 2))

    params = steps_of(shape).flat_chunk_encoder(model, precision, platform, sizes)
    return _for_flat_items(encode, shape, platform, frames), params


def _chunk_by_chunk(
    encode_chunk: Callable[[jax.Array, Any], Any],
    clips: jax.Array,
    pixel_range: PixelRange,
    stride: int,
    frames: int,
) -> jax.Array:
    n, given, *frame = clips.shape

    def advance(history: Any, start: jax.Array) -> tuple[Any, jax.Array]:
        if given == 1:
            chunk = jnp.full((n, stride, *frame), 0.5 if pixel_range == "unit" else 0.0, jnp.float32)
        else:
            chunk = jax.lax.dynamic_slice_in_dim(clips, start, stride, axis=1, allow_negative_indices=False)
            chunk = scale_pixels(chunk, pixel_range)
        moments, history = encode_chunk(chunk, history)
        return history, moments[:, 0]

    moments, history = encode_chunk(scale_pixels(clips[:, :1], pixel_range), None)
    if (length := frames if given == 1 else given) > 1:
        _, later = jax.lax.scan(advance, history, jnp.arange(1, length, stride))
        moments = jnp.concatenate([moments, later.swapaxes(0, 1)], axis=1)
    return moments


def _for_flat_items(fn: Callable[..., Any], shape: Architecture, platform: str, frames: int = 1) -> EncodeFn:
    """`fn` takes the weights, pixels and sizes. A CPU skips the blank items that pad a batch."""

    def encode(params: Any, items: jax.Array) -> tuple[jax.Array, jax.Array]:
        pixels, sizes = flat.parts(items)
        size = sizes.reshape(len(items), -1, 2)[:, 0]  # A clip's first frame's.
        if platform != "cpu":  # A blank item is taken for the smallest picture.
            return fn(params, pixels, jnp.maximum(size, shape.stride))

        def blank() -> tuple[jax.Array, jax.Array]:
            given = sizes.size // 2
            latent_frames = 1 + ((frames if given == 1 else given) - 1) // shape.time_stride
            length = latent_frames * pixels.shape[-2] // shape.stride**2
            if shape.codebook_size:
                return jnp.zeros((1, length), jnp.int32), jnp.ones(1, bool)
            return jnp.zeros((1, length, 2 * shape.embed_dim), jnp.float32), jnp.ones(1, bool)

        return jax.lax.cond(size[0, 0] > 0, lambda: fn(params, pixels, size), blank)

    return for_platform(encode, platform)


def fits_in(dtype: str, values: jax.Array) -> jax.Array:
    """`[n]`: whether an item's values are finite in `dtype`.

    It takes them before their cast, which a compiler may skip if the result is widened again.
    """
    return (abs(values) <= jnp.finfo(dtype).max).reshape(len(values), -1).all(axis=1)


def for_platform(fn: Callable[[Any, jax.Array], Any], platform: str) -> Callable[[Any, jax.Array], Any]:
    """A CPU takes one item at a time: each runs the same program, and only its activations are held."""

    def mapped(params: Any, batch: jax.Array) -> Any:
        return jax.lax.map(lambda one: jax.tree.map(lambda y: y[0], fn(params, one[None])), batch)

    return mapped if platform == "cpu" else fn
