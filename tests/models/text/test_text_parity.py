"""Every row of the pipeline table, and each kind of encoder, against diffusers and transformers."""

import language_models
import numpy as np
import pytest
from embed_captions import embed_captions
from text_models import ANSWERS, CAPTIONS, CASES, sketch, write_case

from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.text.pipelines import PIPELINES, find_pipeline
from jaxenc.models.text.settings import TextSettings

QUICK = ["sd1", "sd2", "sdxl", "sd3", "flux1", "pixart_alpha", "pixart_sigma", "wan"]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in CASES if name not in QUICK]


def assert_matches(name, folder, platform="cpu", precision="exact", tolerance=1e-4):
    settings = TextSettings(text_model=str(write_case(name, folder)), **CASES[name].flags)
    encoder = load_text_encoder(settings, precision=precision, store_dtype="float32")
    stated, answers = encoder.description["text_model"]["fields"], np.load(ANSWERS)
    padding, expected = stated["caption_embedding"], answers[f"{name}/embedding"]
    assert padding["length"] == expected.shape[1]
    assert padding["pads_with_zeros"] == (not expected.any(axis=2).all())
    assert ("caption_pooled" in stated) == (f"{name}/pooled" in answers)
    for index, record in enumerate(embed_captions(encoder, CAPTIONS, platform)):
        assert record["finite"]
        pairs = [(sketch(record["caption_embedding"]), expected[index][expected[index].any(axis=1)])]
        if "caption_pooled" in stated:
            pairs.append((record["caption_pooled"], answers[f"{name}/pooled"][index]))
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours, theirs, atol=tolerance * abs(theirs).max(), strict=True)


@pytest.mark.parametrize("name", QUICK + SLOW)
def test_it_gives_what_the_original_gives(name, tmp_path):
    assert_matches(name, tmp_path)


def test_every_row_of_the_table_has_a_case():
    cases = [*(CASES[name] for name in QUICK), *language_models.CASES.values()]
    assert {find_pipeline(case.pipeline or "") for case in cases} >= set(PIPELINES)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sd3", "wan"])
@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-4), ("fast", 0.1)])
def test_an_accelerators_step_agrees(name, precision, tolerance, tmp_path):
    assert_matches(name, tmp_path, "tpu", precision, tolerance)
