"""Wan and Qwen-Image against diffusers' stored answers, on each path, and as an `Encoder`."""

import dataclasses
import re

import av
import jax
import numpy as np
import pytest
from model_files import load_case, publish, relative_error
from PIL import Image

from jaxenc import load_tokenizer, open_dataset
from jaxenc.errors import RequestError
from jaxenc.models import steps
from jaxenc.models.cpu import features
from jaxenc.models.encoders.pictures import PictureEncoder, default_batch_size
from jaxenc.models.encoders.protocol import CutSample, ItemType, Picture
from jaxenc.models.families.wan import cpu_layers
from jaxenc.models.families.wan.architecture import Architecture

slow = pytest.mark.slow


def loaded(family, folder):
    case = load_case(family)
    return load_tokenizer(publish(case, folder)), case.answers


@pytest.fixture(scope="module")
def wan21(tmp_path_factory):
    return loaded("wan21", tmp_path_factory.mktemp("wan21"))


@pytest.fixture(scope="module")
def wan22(tmp_path_factory):
    return loaded("wan22", tmp_path_factory.mktemp("wan22"))


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())
    assert np.shape(got) == want.shape


def assert_same_pixels(got, want):
    assert (got.dtype, got.shape) == (np.uint8, want.shape) and np.abs(got.astype(int) - want).max() <= 1


@pytest.mark.parametrize("family", ["wan22", pytest.param("wan21", marks=slow)])
def test_clips_of_any_length_equal_diffusers_with_two_programs(family, request, caplog):
    tokenizer, want = request.getfixturevalue(family)
    assert_close(tokenizer.encode_video(want["clips"]), want["clip_moments"])
    assert_same_pixels(tokenizer.decode_video(want["clip_moments"]), want["clips_decoded"])
    with jax.log_compiles():
        for latent_frames, frames in ((1, 1), (2, 5)):
            moments = want["clip_moments"][0, :latent_frames]
            assert_close(tokenizer.encode_video(want["clips"][0, :frames]), moments)
            assert_same_pixels(tokenizer.decode_video(moments), want["clips_decoded"][0, :frames])
        assert tokenizer.encode_video(want["clips"][:0]).shape == (0, *want["clip_moments"].shape[1:])
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("family", ["wan21", "wan22"])
def test_sampling_normalises_by_channel(family, request):
    tokenizer, want = request.getfixturevalue(family)
    mean = np.split(want["clip_moments"], 2, axis=-1)[0]
    noiseless = np.concatenate([mean, np.full_like(mean, -30)], axis=-1)
    assert_close(jax.jit(tokenizer.sample)(noiseless, jax.random.key(0)), want["clips_normalized"])


def test_a_count_that_the_model_cannot_take_names_the_nearest(wan21):
    tokenizer, want = wan21
    with pytest.raises(RequestError, match=r"have 12 frames.*4k\+1 frames; the nearest are 9 and 13"):
        tokenizer.encode_video(want["clips"][:, :12])
    with pytest.raises(RequestError, match="at least 1 frame"):
        tokenizer.encode_video(want["clips"][:, :0])
    with pytest.raises(RequestError, match="no frames"):
        tokenizer.decode_video(want["moments"][0])
    encoder = PictureEncoder(tokenizer, [(16, 16)])
    assert [encoder.frame_count(asked) for asked in (None, 1, 81)] == [17, 1, 81]
    with pytest.raises(RequestError, match=r"--frames=16: .* nearest are 13 and 17"):
        encoder.frame_count(16)


def test_a_2d_model_takes_any_count_frame_by_frame():
    tokenizer, clips = load_tokenizer("pixels"), np.arange(216, dtype=np.uint8).reshape(2, 6, 2, 3, 3)
    np.testing.assert_array_equal(tokenizer.decode_video(tokenizer.encode_video(clips)), clips)
    encoder = PictureEncoder(tokenizer, [(2, 3)])
    assert (encoder.frame_count(None), encoder.frame_count(6)) == (16, 6)
    assert "time_stride" not in encoder.description["model"]


def test_clips_are_cut_to_a_valid_count_and_padded_to_few_lengths(wan21):
    encoder = PictureEncoder(wan21[0], [(16, 24)], frames=81)
    frames, shapes = [np.full((16, 24, 3), i, np.uint8) for i in range(81)], set()
    for count in range(1, 82):
        sample = CutSample([Picture("video", [frames[:count]] * 2, True, True)], {}.get, [])
        ((items, ((name, spec),), images),) = encoder.prepare(sample)
        kept = count - (count - 1) % 4
        assert images == 2 * kept
        assert (name, spec.shape, len(items)) == ("video_moments", (2, 1 + kept // 4, 4, 6, 32), 2)
        assert spec.axes == ("view", "time", "height", "width", "channel")
        assert [note.name for note in sample.notes] == ([] if kept == count else ["cut_clips"])
        np.testing.assert_array_equal(items[1].reshape(-1, 16, 24, 3)[:kept], frames[:kept])
        shapes.add(items[0].shape[:-3])
    assert shapes == {(), (5,), (9,), (17,), (33,), (65,), (81,)}
    model = encoder.description["model"]
    assert (model["time_stride"], model["causal"]) == (4, True)


def lowered(encoder, shape, platform):
    function, params = encoder.step(ItemType(shape, "uint8"), platform)
    return jax.jit(function).lower(params, jax.ShapeDtypeStruct((2, *shape), np.uint8)).as_text()


def test_a_still_is_a_2d_network_and_a_longer_clip_is_the_same_program(wan21):
    encoder = PictureEncoder(wan21[0], [(16, 24)])
    still, short, long = (lowered(encoder, (*frames, 16, 24, 3), "gpu") for frames in ((), (9,), (161,)))
    assert "[b, 0, 1, 2, f]" in short and "[b, 0, 1, 2, f]" not in still
    assert short.count("\n") == long.count("\n")
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", short)
    assert len(products) > 20 and all(line.count("HIGHEST") == 2 for line in products)


@slow
def test_stills_and_clips_share_a_job(wan22, cli, tmp_path):
    tokenizer, want = wan22
    (tmp_path / "in").mkdir()
    Image.fromarray(want["clips"][0, 0]).save(tmp_path / "in" / "a.png")
    for name, frames in (("b", want["clips"][0]), ("c", want["clips"][1, :11])):
        write_lossless(tmp_path / "in" / f"{name}.mkv", frames)
    flags = ("--input=in", "--output=out", f"--model={tokenizer.name}", "--resolution=16x24")
    assert "the nearest are 9 and 13" in cli("encode", *flags, "--frames=12", exit=2).err
    assert "last frames were dropped" in cli("encode", *flags, "--frames=13", "--short_clips=keep").err
    dataset = open_dataset("out")
    assert_close(dataset[0]["image_moments"], want["clip_moments"][0, 0])
    assert_close(dataset[1]["video_moments"], want["clip_moments"][0])
    assert_close(dataset[2]["video_moments"], want["clip_moments"][1, :3])
    assert dataset.tokenizer().statistics == tokenizer.statistics


def write_lossless(path, frames):
    with av.open(path, "w") as file:
        stream = file.add_stream(
            "ffv1", rate=16, height=frames.shape[1], width=frames.shape[2], pix_fmt="bgr0"
        )
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())


@slow
def test_a_jobs_step_is_close_in_fast_and_not_rounded_to_bfloat16(wan22):
    tokenizer, want = wan22
    step, params = steps.encode_clip_step(tokenizer.autoencoder, "signed", "fast", "tpu")
    moments, finite = jax.device_get(jax.jit(step)(params, want["clips"]))
    assert finite.all() and 1e-4 < relative_error(moments, want["clip_moments"]) < 0.03
    assert (moments != moments.astype(jax.numpy.bfloat16)).mean() > 0.99


@slow
def test_the_tuned_cpu_path_equals_diffusers(wan22, monkeypatch):
    """The model has chunks of 4, 2 and 1 frames, so it takes each algorithm in time."""
    monkeypatch.setattr(cpu_layers, "pays_off", lambda architecture: True)
    tokenizer, want = dataclasses.replace(wan22[0]), wan22[1]
    step, params = steps.encode_clip_step(tokenizer.autoencoder, "signed", "exact", "cpu")
    assert_close(jax.jit(step)(params, want["clips"])[0], want["clip_moments"])
    assert_same_pixels(tokenizer.decode(want["moments"]), want["decoded"])


def test_fast_narrows_the_tuned_path_only_on_a_cpu_with_bfloat16(wan22, monkeypatch):
    assert cpu_layers.pays_off(Architecture()) and not cpu_layers.pays_off(wan22[0].autoencoder.architecture)
    monkeypatch.setattr(cpu_layers, "pays_off", lambda architecture: True)
    for precision, instructions in [("exact", True), ("fast", False), ("fast", True)]:
        monkeypatch.setattr(features, "has_bfloat16", lambda answer=instructions: answer)
        _, params = steps.encode_clip_step(wan22[0].autoencoder, "signed", precision, "cpu")
        types = {leaf.dtype.name for leaf in jax.tree.leaves(params)}
        assert ("bfloat16" in types) == (precision == "fast" and instructions)


def test_the_default_batch_of_clips_fits_the_chip():
    class Chip:
        platform = "tpu"

        def memory_stats(self):
            return {"bytes_limit": 16 << 30}

    sizes = [
        default_batch_size(Architecture(), ItemType((81, *size, 3), "uint8"), "fast", Chip())
        for size in ((480, 832), (64, 64))
    ]
    assert sizes[0] == 1 < sizes[1]
