"""The example learns, under each kind of condition, and draws a grid."""

import importlib.util
import re
from types import SimpleNamespace

import numpy as np
import pytest
from absl import flags
from absl.testing import flagsaver
from made_up import write_dataset
from making import ROOT
from PIL import Image


@pytest.fixture(scope="module")
def module():
    spec = importlib.util.spec_from_file_location("masked_tokens", ROOT / "examples" / "masked_tokens.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    for name in ("input", "grid", "condition", "steps", "batch_size", "width"):
        delattr(flags.FLAGS, name)


@pytest.fixture
def example(module, capfd, tmp_path):
    def run(*arguments):
        was_parsed = flags.FLAGS.is_parsed()
        with flagsaver.flagsaver():
            flags.FLAGS(["example", f"--grid={tmp_path}/samples.png", "--steps=60", "--width=32", *arguments])
            try:
                module.main([])
            finally:
                if not was_parsed:
                    flags.FLAGS.unparse_flags()
        return capfd.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "arguments", "condition"),
    [
        ("images", [], "label"),
        ("images", ["--condition=caption_feat"], "caption_feat"),
        ("photos", [], "caption"),
    ],
)
@pytest.mark.slow
def test_the_loss_falls_and_a_grid_is_written(example, request, cli, tmp_path, name, arguments, condition):
    if name == "photos":
        cli("encode", f"--input={ROOT}/examples/photos", "--output=photos", "--model=tiny", "--resolution=32")
    said = example(f"--input={name if name == 'photos' else request.getfixturevalue(name)}", *arguments)
    assert f"conditioned on {condition}." in said
    first, _, last = map(float, re.findall(r"loss (\S+)", said))
    assert last < 0.6 * first
    grid = Image.open(tmp_path / "samples.png")
    assert grid.size == (64, 64)
    assert len(grid.getcolors(4096)) > 100


@pytest.mark.slow
def test_it_takes_buckets_and_a_text_models_embeddings(example, tmp_path, monkeypatch):
    sizes = [(1, 3), (2, 2)]
    rows = [
        {
            "key": str(n),
            "image_codes": np.full(sizes[n % 2], n, np.uint16),
            "caption_embedding": np.eye(8, dtype=np.float16)[[n] * (1 + n % 3)],
        }
        for n in range(8)
    ]
    padding = {"length": 4, "pads_with_zeros": True, "needs_mask": True}
    path = write_dataset(
        tmp_path / "codes",
        rows,
        8,
        {"image_codes": ("codes", "height", "width"), "caption_embedding": ("embedding", "token", "channel")},
        buckets=[0, 1] * 4,
        model={"codebook_size": 8, "frame_shape": [None, None]},
        constants={"caption_embedding": np.zeros((1, 8), np.float16)},
        text_model={"fields": {"caption_embedding": padding}},
    )
    grey = SimpleNamespace(decode=lambda codes: np.asarray(codes, np.uint8)[..., None].repeat(3, -1))
    monkeypatch.setattr("jaxenc.dataset.reader.Dataset.tokenizer", lambda _: grey)
    said = example(f"--input={path}")
    assert "conditioned on caption_embedding." in said
    first, _, last = map(float, re.findall(r"loss (\S+)", said))
    assert last < 0.6 * first
    assert Image.open(tmp_path / "samples.png").size in ((6, 2), (4, 4))


def test_it_says_what_it_cannot_use(example, moments, images):
    with pytest.raises(SystemExit, match="needs the codes of a VQ model"):
        example(f"--input={moments}")
    with pytest.raises(SystemExit, match="no field 'embedding'"):
        example(f"--input={images}", "--condition=embedding")
