"""Weights that are made from their names, so that stored answers need no stored checkpoints.

`scripts/make_parity_answers.py` gives the same ones to the original implementations.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np


def seeded_weights(
    shapes: Mapping[str, Sequence[int]], offsets: Mapping[str, float]
) -> dict[str, np.ndarray]:
    """`offsets` are added to the weights they name. NumPy keeps `RandomState`'s stream fixed for good."""
    weights = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        if "embed" in name:
            weight = 0.5 * noise
        elif name.endswith(("gamma", "running_var")):
            weight = np.exp(0.2 * noise)
        elif len(shape) > 1:
            weight = noise / np.sqrt(np.prod(shape[1:]))
        else:
            weight = 0.1 * noise + name.endswith("weight")
        weights[name] = np.asarray(weight + offsets.get(name, 0), np.float32)
    return weights
