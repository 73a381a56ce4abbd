"""Stills: a file's bytes to the picture that a viewer shows. `masks` keeps a file's values instead."""

from jaxenc.transforms.image.decode import (
    Decoding,
    check_pixels,
    decode_picture,
    decoded_bytes,
    is_animated,
    is_plain_srgb,
    picture_size,
    plain_pixels,
    stored_size,
    turn_of,
)

__all__ = [
    "Decoding",
    "check_pixels",
    "decode_picture",
    "decoded_bytes",
    "is_animated",
    "is_plain_srgb",
    "picture_size",
    "plain_pixels",
    "stored_size",
    "turn_of",
]
