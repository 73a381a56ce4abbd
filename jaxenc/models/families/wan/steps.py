"""Wan's networks for a platform: with `cpu_layers` on a CPU, and XLA's own convolution elsewhere."""

import functools
from typing import Any

import jax
from jax.tree_util import Partial

from jaxenc.models.families.protocol import Precision
from jaxenc.models.families.wan import cpu_layers, cpu_network, tiled_network
from jaxenc.models.families.wan.autoencoder import Autoencoder, History
from jaxenc.models.flat import Size
from jaxenc.models.precision import narrowed, uses_bfloat16, with_arithmetic

_KEPT_WIDE = ("conv_out", "quant_conv")
"""These stay float32 in `fast`, so that what is stored isn't rounded to 8 bits."""


def encoder(model: Autoencoder, precision: Precision, platform: str) -> Partial:
    return Partial(_encode_still, _chunks(model, "encoder", precision, platform, clips=False))


def decoder(model: Autoencoder, precision: Precision, platform: str) -> Partial:
    return Partial(_still, _chunks(model, "decoder", precision, platform, clips=False))


def chunk_encoder(model: Autoencoder, precision: Precision, platform: str) -> Partial:
    return _chunks(model, "encoder", precision, platform, clips=True)


def chunk_decoder(model: Autoencoder, precision: Precision, platform: str) -> Partial:
    return _chunks(model, "decoder", precision, platform, clips=True)


def flat_encoder(model: Autoencoder, precision: Precision, platform: str, sizes: tuple[Size, ...]) -> Partial:
    return Partial(_encode_still, _flat_chunks(model, precision, platform, sizes, clips=False))


def flat_chunk_encoder(
    model: Autoencoder, precision: Precision, platform: str, sizes: tuple[Size, ...]
) -> Partial:
    return _flat_chunks(model, precision, platform, sizes, clips=True)


def _flat_chunks(
    model: Autoencoder, precision: Precision, platform: str, sizes: tuple[Size, ...], *, clips: bool
) -> Partial:
    if _is_tuned(model, platform):
        encode = functools.partial(cpu_network.encode_flat, sizes=sizes)
    else:
        encode = functools.partial(tiled_network.encode_flat, sizes=sizes, platform=platform, clips=clips)
    network = Partial(encode, _prepared(model, "encoder", precision, platform, clips=clips))
    return with_arithmetic(Partial(_advance, network), precision, platform)


def _chunks(model: Autoencoder, part: str, precision: Precision, platform: str, *, clips: bool) -> Partial:
    network = _prepared(model, part, precision, platform, clips=clips)
    if (platform, part) == ("tpu", "encoder"):
        network = Partial(tiled_network.encode, network)
    return with_arithmetic(Partial(_advance, network), precision, platform)


def _prepared(model: Autoencoder, part: str, precision: Precision, platform: str, *, clips: bool) -> Any:
    network, is_tuned = getattr(model, part), _is_tuned(model, platform)
    bfloat16 = uses_bfloat16(precision, platform, is_tuned=is_tuned)
    if is_tuned:
        return cpu_layers.tuned(network, model.architecture, clips=clips, bfloat16=bfloat16)
    return narrowed(network, _KEPT_WIDE) if bfloat16 else network


def _is_tuned(model: Autoencoder, platform: str) -> bool:
    return platform == "cpu" and cpu_layers.pays_off(model.architecture)


def _advance(network: Any, *arguments: Any) -> tuple[jax.Array, list[jax.Array]]:
    """`arguments` are a chunk, its size if it is flat, and the history that the chunk before left."""
    history = History(arguments[-1])
    return network(*arguments[:-1], history), history.kept


def _still(advance: Partial, x: jax.Array, *size: jax.Array) -> jax.Array:
    """A clip's first frame. The compiler drops the history, which nothing uses."""
    return advance(x[:, None], *size, None)[0][:, 0]


def _encode_still(advance: Partial, pixels: jax.Array, *size: jax.Array) -> tuple[jax.Array, jax.Array]:
    moments = _still(advance, pixels, *size)
    return moments, moments
