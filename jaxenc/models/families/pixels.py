"""The model with no weights, whose codes are the picture itself. It needs no JAX."""

import hashlib

import numpy as np

from jaxenc.errors import RequestError

WEIGHTS_HASH = hashlib.sha256(b"pixels").hexdigest()


def decode(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind not in "iu" or pixels.shape[-1] != 3 or ((pixels < 0) | (pixels > 255)).any():
        raise RequestError(
            f"The codes of pixels are integers [..., H, W, 3] from 0 to 255; these {pixels.dtype}"
            f" {list(pixels.shape)} are not."
        )
    return pixels.astype(np.uint8)
