"""`jaxenc decode` of what samplers give, and of the exports that hold their channels first."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxenc
from jaxenc.errors import RequestError
from jaxenc.format.normalization import Statistics
from jaxenc.inspect import decode, npy_codes


@pytest.fixture(scope="module")
def vae(moments):
    """Of 6 channels and stride 2."""
    return jaxenc.open_dataset(moments).tokenizer()


@pytest.fixture
def decoded(cli, vae, monkeypatch):
    def run(input, *flags, model=vae, exit=0):
        monkeypatch.setattr(decode, "load_tokenizer", lambda *_, **__: model)
        if isinstance(input, np.ndarray):
            np.save("in.npy", input)
            input = "in.npy"
        output = f"png{len(os.listdir())}"
        said = cli("decode", f"--input={input}", f"--output={output}", "--model=vae", *flags, exit=exit).err
        assert os.path.exists(output) != bool(exit)
        return said if exit else np.array([Image.open(path) for path in sorted(Path(output).iterdir())])

    return run


def test_normalised_latents_with_their_channels_first(decoded, vae, moments):
    raw = jaxenc.open_dataset(moments)[0]["image_moments"][..., :6]
    wanted = vae.decode(raw).astype(int)
    by_place = Statistics(tuple(range(24)), tuple(range(1, 25)), patch=(2, 2))
    for model in (vae, dataclasses.replace(vae, scale=None, shift=None, statistics=by_place)):
        vars(model)["_compiled"] = vae._compiled
        samples = model.normalization.apply(raw).transpose(0, 3, 1, 2)
        assert abs(decoded(samples, "--latents=normalized", model=model) - wanted).max() <= 1
    assert abs(decoded(samples, "--latents=raw") - wanted).max() > 20
    assert "--latents=normalized if" in decoded(samples, exit=2)
    unscaled = dataclasses.replace(vae, scale=None, shift=None)
    assert "give no scale" in decoded(samples, "--latents=normalized", model=unscaled, exit=2)
    assert "are for .npy files" in decoded(moments, "--latents=raw", exit=2)


@pytest.mark.parametrize(
    ("shape", "resolution", "axis", "found"),
    [
        ((2, 6, 5, 7), None, None, (2, 5, 7, 6)),
        ((12, 96, 64), None, None, (1, 96, 64, 12)),  # 64 isn't a flat grid here.
        ((6, 5, 5, 12), None, None, (6, 5, 5, 12)),
        ((2, 6, 3, 5, 7), None, None, (2, 3, 5, 7, 6)),
        ((2, 3, 6, 5, 7), None, None, (2, 3, 5, 7, 6)),
        ((6, 3, 5, 7), None, 0, (1, 3, 5, 7, 6)),
        ((2, 6, 35), "10x14", 1, (2, 5, 7, 6)),
        ((2, 6, 7, 12), "14x24", None, (2, 7, 12, 6)),
        ((2, 6, 6, 12), "12", None, (2, 6, 6, 12)),
        ((2, 6, 6, 6), None, 1, (2, 6, 6, 6)),
        ((2, 6, 6, 6), None, None, "--channel_axis=1 or --channel_axis=3"),
        ((2, 6, 6, 6), "12", None, "--channel_axis=1 or --channel_axis=3"),
        ((2, 6, 6, 12), None, None, "--channel_axis=1 or --channel_axis=3"),
        ((2, 6, 12, 5, 5), None, None, "--channel_axis=1 or --channel_axis=2"),
        ((2, 5, 5, 5), None, None, "takes 6 or 12 channels"),
        ((2, 6, 5, 5), None, 2, "doesn't hold"),
        ((2, 6, 5, 5), None, 4, "doesn't hold"),
        ((2, 6, 5, 7), "14x10", None, "can't tell the grid"),
    ],
)
def test_the_channels_are_found_or_asked_for(vae, shape, resolution, axis, found):
    array = np.random.default_rng(0).random(shape)
    if isinstance(found, str):
        with pytest.raises(RequestError, match=found):
            npy_codes.as_records(array, "a.npy", vae, resolution, axis)
        return
    records, _ = npy_codes.as_records(array, "a.npy", vae, resolution, axis)
    assert records.shape == found
    channels = axis if axis is not None else max(n for n, size in enumerate(shape) if size == found[-1])
    np.testing.assert_array_equal(records[..., 1].ravel(), array.take(1, channels).ravel())


def test_an_edm2_export_decodes_as_its_dataset_does(cli, decoded, vae, moments):
    cli("export", f"--input={moments}", "--output=x", "--format=edm2", "--rows_per_file=4")
    wanted = np.array(
        [vae.decode(view) for it in jaxenc.open_dataset(moments) for view in it["image_moments"]]
    )
    np.testing.assert_array_equal(decoded("x", "--grid=s.png"), wanted)
    file = "x/00000/img-mean-std-00000003.npy"
    np.testing.assert_array_equal(decoded(file), wanted[3:4])
    np.testing.assert_array_equal(decoded(np.load(file)), wanted[3:4])
    assert "other weights" in decoded("x", model=dataclasses.replace(vae, weights_hash="0"), exit=2)


@pytest.mark.slow
def test_an_export_gives_its_own_pixel_range(cli, moments):
    model = f"--model={jaxenc.open_dataset(moments).manifest['model']['name']}"
    cli("export", f"--input={moments}", "--output=x", "--format=edm2")
    marker = Path("x/.jaxenc-export.json")
    marker.write_text(marker.read_text().replace('"signed"', '"unit"'))
    flags = ("--input=x/00000/img-mean-std-00000000.npy", model)
    assert "--pixel_range=unit" in cli("decode", *flags, "--output=a", "--pixel_range=signed", exit=2).err
    cli("decode", *flags, "--output=a")
    unit = jaxenc.load_tokenizer(model.partition("=")[2], "unit")
    wanted = unit.decode(jaxenc.open_dataset(moments)[0]["image_moments"][0])
    np.testing.assert_array_equal(Image.open("a/000000.png"), wanted)
