"""Each family against what its original implementation computed: see scripts/make_parity_answers.py."""

import numpy as np
import pytest
from model_files import load_case, publish

from jaxenc import load_tokenizer

FAMILIES = ["taming_vq", "taming_gumbel", "ldm_kl", "llamagen", "diffusers_kl", "diffusers_vq", "flux2"]
FAMILIES += ["maskgit", "ibq", "open_magvit2"]
FAMILIES += [pytest.param("qwen_image", marks=pytest.mark.slow)]  # Wan is in test_video_models.py.


@pytest.mark.parametrize("family", FAMILIES)
def test_encodes_and_decodes_as_the_original(family, tmp_path):
    case = load_case(family)
    want = case.answers
    tokenizer = load_tokenizer(publish(case, tmp_path))
    got = tokenizer.encode(want["images"])
    if "codes" in want:
        stored, clear = want["codes"], want["margin"] > 1e-3
        assert (tokenizer.kind, got.dtype) == ("vq", np.int32)
        assert clear.mean() > 0.95 and len(np.unique(stored)) > 20
        np.testing.assert_array_equal(got[clear], stored[clear])
    else:
        stored = want["moments"]
        assert (tokenizer.kind, got.dtype) == ("kl", np.float32)
        np.testing.assert_allclose(got, stored, rtol=0, atol=1e-3 * np.abs(stored).max())
    decoded = tokenizer.decode(stored)
    assert np.abs(decoded.astype(int) - want["decoded"]).max() <= 1
    if tokenizer.kind == "kl":
        np.testing.assert_array_equal(tokenizer.decode(np.split(stored, 2, axis=-1)[0]), decoded)
    if "normalized" in want:
        np.testing.assert_allclose(
            tokenizer.normalization.apply(np.split(stored, 2, axis=-1)[0]), want["normalized"], atol=1e-5
        )
