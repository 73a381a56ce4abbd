"""Every pipeline with a language model, and Chroma, against diffusers and transformers, token by token."""

import numpy as np
import pytest
from embed_captions import embed_captions
from language_models import ANSWERS, CAPTIONS, CASES, summary, write_case

from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.text.settings import TextSettings

ROWS = ["z_image", "klein", "dev", "qwen_image", "krea", "ideogram", "chroma"]


def assert_matches(name, folder, platform="cpu", count=None):
    settings = TextSettings(text_model=str(write_case(name, folder)), **CASES[name].flags)
    encoder = load_text_encoder(settings, precision="exact", store_dtype="float32")
    answers = np.load(ANSWERS)
    shapes = answers[f"{name}/shapes"]
    expected = np.split(answers[f"{name}/tokens"], np.cumsum(shapes[:, 0]))
    for index, record in enumerate(embed_captions(encoder, CAPTIONS[:count], platform)):
        assert record["finite"] and record["caption_embedding"].shape == tuple(shapes[index])
        errors = abs(summary(record["caption_embedding"]) - expected[index]) / expected[index][:, 2:]
        assert errors.max() < 5e-4, f"caption {index}, token {errors.max(axis=1).argmax()}"
        is_cut = index == len(CAPTIONS) - 1 and name != "ideogram"
        assert record["notes"] == ["truncated_captions"] or not is_cut
    if count is None and name != "ideogram":
        assert encoder.description["text_model"]["fields"]["caption_embedding"]["length"] == shapes[-1, 0]


@pytest.mark.parametrize("name", ["z_image", "klein", "dev", "krea", "chroma"])
def test_short_captions_give_what_the_pipeline_gives(name, tmp_path):
    assert_matches(name, tmp_path, count=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_odd_and_overlong_captions_do_too(name, tmp_path):
    assert_matches(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ROWS, "llama"])
def test_an_accelerators_step_agrees(name, tmp_path):
    assert_matches(name, tmp_path, "tpu", count=4)
