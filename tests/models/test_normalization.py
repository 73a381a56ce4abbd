"""The KL sampler and the normalisations that a manifest holds, for NumPy and JAX."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxenc.errors import RequestError
from jaxenc.format.normalization import Normalization, Statistics, sample

BY_PLACE = Statistics(tuple(np.arange(12.0)), tuple(1 + np.arange(12.0) / 4), 0.5, (2, 2))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_one_scale_gives_the_values_of_the_plain_formula_to_the_bit():
    moments, noise = 20 * normal(50, 8), normal(50, 4)
    want = (moments[:, :4] + np.exp(0.5 * np.clip(moments[:, 4:], -30, 20)) * noise - 0.1159) * 0.3611
    got = Normalization.of({"scale": 0.3611, "shift": 0.1159}).apply(sample(moments, noise))
    assert got.dtype == np.float32
    np.testing.assert_array_equal(got, want)


def test_float16_moments_are_widened_before_any_arithmetic():
    moments, noise = (10 * normal(50, 8)).astype(np.float16), normal(50, 4)
    np.testing.assert_array_equal(sample(moments, noise), sample(moments.astype(np.float32), noise))


@pytest.mark.parametrize("run", [lambda function: function, jax.jit], ids=["numpy", "jax"])
def test_statistics_by_place_equal_packing_then_normalising(run):
    latents = normal(2, 4, 6, 3)

    def packed(z):
        return np.asarray(z).reshape(2, 2, 2, 3, 2, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 2, 3, 12)

    stored = Normalization.of(json.loads(json.dumps(Normalization(statistics=BY_PLACE).to_entries())))
    assert stored == Normalization(statistics=BY_PLACE)
    with jax.numpy_rank_promotion("raise"):
        got = run(stored.apply)(latents)
        np.testing.assert_allclose(run(stored.undo)(got), latents, atol=1e-5)
    np.testing.assert_allclose(packed(got), (packed(latents) - BY_PLACE.mean) * 0.5 / BY_PLACE.std, atol=1e-6)
    with pytest.raises(RequestError, match="2x2 patch"):
        stored.apply(latents[0, 0])


def test_a_callers_scale_replaces_the_statistics():
    latents, own = normal(5, 2), Normalization(statistics=Statistics((1.0, 2.0), (2.0, 4.0)))
    np.testing.assert_array_equal(
        own.replaced(None, None).apply(latents), (latents - [1, 2]).astype("f4") / [2, 4]
    )
    np.testing.assert_array_equal(own.replaced(1.0, None).apply(latents), latents)
    np.testing.assert_array_equal(own.replaced(None, 0).apply(latents), latents / [2, 4])
    assert own.is_known and not Normalization().is_known and Normalization().replaced(1, None).is_known


def test_a_reader_gets_it_without_jax():
    program = "import sys, jaxenc.format.normalization; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
