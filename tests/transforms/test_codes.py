"""The layouts in which an imported array is read."""

import numpy as np
import pytest

from jaxenc.errors import SampleError
from jaxenc.transforms.codes import Codes


def _moments(grid, layout=None, **more):
    fixed = {
        "field": "m",
        "dtype": "float16",
        "codebook_size": None,
        "channels": 4,
        "views": 0,
        "frames": None,
    }
    return Codes(**fixed | more, grids=(grid,), layout=layout)


def test_moments_are_read_only_in_a_certain_layout():
    values = np.random.default_rng(0).normal(size=(2, 4, 4, 4)).astype(np.float16)
    cube, wide = values[0], values[0, :2, :3]
    for codes, given, wanted in (
        (_moments((2, 3)), wide, wide),
        (_moments((2, 3)), wide.transpose(2, 0, 1), wide),
        (_moments((2, 3), "channels_first"), wide.transpose(2, 0, 1).ravel(), wide),
        (_moments((4, 4), "channels_last"), cube, cube),
        (_moments((4, 4), "channels_first"), cube.transpose(2, 0, 1), cube),
        (_moments((4, 4), "channels_first", frames=range(2, 3)), values.transpose(3, 0, 1, 2), values),
        (_moments((4, 4), "channels_first", frames=range(2, 3)), values.transpose(0, 3, 1, 2), values),
    ):
        np.testing.assert_array_equal(codes.read(given)[0], wanted, strict=True)
    for codes, given, words in (
        (_moments((4, 4)), cube, "give --moments_layout"),
        (_moments((2, 3)), wide.ravel(), "give --moments_layout"),
        (_moments((2, 3)), abs(wide), "may then be a deviation"),
        (_moments((2, 3), "channels_first"), abs(wide).transpose(2, 0, 1), "may then be a deviation"),
        (_moments((2, 3), "edm2"), wide.transpose(2, 0, 1), "negative deviation"),
        (_moments((2, 3)), wide[..., :2], "latents alone"),
        (_moments((2, 3)), wide * np.inf, "an infinity"),
        (_moments((2, 3)), wide.astype(float) * 1e9, "too large for float16"),
    ):
        with pytest.raises(SampleError, match=words):
            codes.read(given)
