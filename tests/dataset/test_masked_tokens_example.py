"""The example learns, under each kind of condition, and draws a grid."""

import importlib.util
import re

import pytest
from absl import flags
from absl.testing import flagsaver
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


def test_it_says_what_it_cannot_use(example, moments, images):
    with pytest.raises(SystemExit, match="needs the codes of a VQ model"):
        example(f"--input={moments}")
    with pytest.raises(SystemExit, match="no field 'embedding'"):
        example(f"--input={images}", "--condition=embedding")
