"""Language models from the command to the trainer's batch, and the configs that use them."""

import numpy as np
import pytest
from embed_captions import embed_captions
from language_models import ANSWERS, CAPTIONS, summary, write_case
from making import ROOT, noise, saved, tar_bytes

import jaxenc
from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.text.settings import TextSettings

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "config"), [("z_image", "z_image"), ("klein", "flux2_klein"), ("krea", None), ("llama", None)]
)
def test_a_job_stores_what_the_pipeline_gives(cli, tmp_path, name, config):
    """The second caption is empty, for which the bare Llama's tokenizer has no tokens at all."""
    members = {}
    for n, caption in enumerate(CAPTIONS[:2]):
        members |= {f"{n}.png": saved(noise(n, 64, 64)), f"{n}.txt": caption}
    (tmp_path / "in.tar").write_bytes(tar_bytes(members))
    flags = ["--input=in.tar", "--output=out", "--model=pixels", "--resolution=64", "--buckets=64x64"]
    flags += [f"--config={ROOT}/configs/{config}.yaml"] if config else []
    cli("encode", *flags, f"--text_model={write_case(name, tmp_path / name)}")
    cli("verify", "--input=out")
    dataset, answers = jaxenc.open_dataset("out"), np.load(ANSWERS)
    shapes = answers[f"{name}/shapes"]
    expected = np.split(answers[f"{name}/tokens"], np.cumsum(shapes[:, 0]))
    for record, index in zip([*dataset, dataset.constants], [0, 1, 1], strict=True):
        stored = record["caption_embedding"]
        assert stored.shape == tuple(shapes[index])
        assert stored.dtype.name == ("float16" if name == "llama" else "bfloat16")
        assert (abs(summary(stored) - expected[index]) < 0.02 * expected[index][:, 2:]).all()
    for dropout, rows in ((0, shapes[:2, 0]), (1, shapes[[1, 1], 0])):
        batch = next(iter(jaxenc.training_batches("out", 2, shuffle=False, caption_dropout=dropout)))
        assert batch["caption_embedding"].shape == (2, 512, *shapes[0, 1:])
        if name != "klein":
            np.testing.assert_array_equal(batch["caption_embedding_mask"].sum(axis=1), rows)


@pytest.mark.parametrize("name", ["qwen_image", "klein_left", "chroma"])
def test_a_result_has_the_same_bytes_in_any_batch(name, tmp_path):
    settings = TextSettings(text_model=str(write_case(name, tmp_path)))
    encoder = load_text_encoder(settings, precision="exact", store_dtype="float32")
    captions = ["a" + " cat on" * (n % 7) for n in range(16)]
    forwards, backwards = embed_captions(encoder, captions), embed_captions(encoder, captions[::-1])[::-1]
    assert [x["caption_embedding"].tobytes() for x in forwards] == [
        x["caption_embedding"].tobytes() for x in backwards
    ]
