"""`--first_frame` against diffusers' pipeline: see scripts/make_first_frame_answers.py."""

from pathlib import Path

import numpy as np
import pytest
from making import clip, noise, png, saved, shard_bytes, write
from model_files import DATA, load_case, publish

import jaxenc

ANSWERS = np.load(DATA / "first_frame.npz")


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())


@pytest.fixture
def run(cli, tmp_path):
    model = publish(load_case("wan21"), tmp_path / "wan")

    def run(output, *flags, command="encode", exit=0):
        fixed = ("--input=in", f"--model={model}", "--frames=9", "--precision=exact")
        return cli(command, *fixed, f"--output={output}", *flags, exit=exit)

    return run


def write_clip(name, picture, frames):
    write({f"{n}.png": png(n, *picture.shape[:2]) for n in range(1, frames)}, f"in/{name}")
    write({"0.png": saved(picture)}, f"in/{name}")


@pytest.mark.slow
def test_it_equals_diffusers_and_a_batch_has_its_normalised_mean(run):
    write_clip("full", ANSWERS["wide"], 9)
    write_clip("padded", ANSWERS["wide"], 3)
    run("out", "--input_format=frames", "--resolution=16x24", "--short_clips=pad", "--first_frame")
    for record in (dataset := jaxenc.open_dataset("out")):
        assert_close(record["first_frame_moments"], ANSWERS["wide_moments"])
        assert_close(record["video_moments"][:1], ANSWERS["wide_moments"][:1])
    batch = next(iter(jaxenc.training_batches(dataset, 2)))
    assert_close(batch["first_frame_latents"], np.stack([ANSWERS["wide_latents"]] * 2))
    assert len(dataset) == 2 and (batch["video_latents"][0, 0] != batch["video_latents"][1, 0]).all()


@pytest.mark.slow
def test_buckets_views_and_short_clips(run, cli):
    clips = {"a": ("wide", 9, 3), "b": ("tall", 9, 3), "c": ("wide", 6, 2), "d": ("tall", 2, 1)}
    for key, (name, frames, _) in clips.items():
        write_clip(key, ANSWERS[name], frames)
    flags = ("--input_format=frames", "--buckets=16x24,20x16", "--views=mirror", "--short_clips=keep")
    run("out", *flags, "--first_frame")
    dataset = jaxenc.open_dataset("out")
    for key, (name, _, kept) in clips.items():
        want = np.stack([ANSWERS[f"{view}_moments"][:kept] for view in (name, f"{name}_mirrored")])
        assert_close(dataset[key]["first_frame_moments"], want)
        assert dataset[key]["video_moments"].shape == want.shape
    for batch in jaxenc.training_batches(dataset, 2, epochs=2):
        assert batch["first_frame_latents"].shape == batch["video_latents"].shape
        np.testing.assert_array_equal(batch["first_frame_latents_mask"], batch["video_latents_mask"])
    cli("rewrite", "--input=out", "--output=half", "--store_dtype=float16")
    assert jaxenc.open_dataset("half")[0]["first_frame_moments"].dtype == np.float16
    cli("export", "--input=out", "--output=hub", "--format=hub")
    assert "later frames grey" in Path("hub/README.md").read_text()


@pytest.mark.slow
def test_reuse_resuming_and_looking(run, cli, status):
    write({"in/a.mkv": clip([noise(n) for n in range(9)], 16), "in/b.png": png(1)})
    run("plain", "--resolution=16")
    assert "--first_frame was not set" in run("plain", "--resolution=16", "--first_frame", exit=2).err
    assert "has no effect" in run("fresh", "--resolution=16", "--first_frame").err
    for output, old in (("added", "plain"), ("again", "added")):
        run(output, "--resolution=16", "--first_frame", f"--reuse={old}")
        assert shard_bytes(output) == shard_bytes("fresh") and status(output)["reused"] == 2
    assert jaxenc.open_dataset("again").manifest["reused_fields"]["first_frame_moments"] == 1
    assert "first_frame_moments" in run("", "--resolution=16", "--first_frame", command="preview").out
    cli("decode", "--input=fresh", "--grid=sheet.png")
    cli("report", "--input=fresh", "--output=report.html")
    assert "first_frame_moments" in Path("report.html").read_text()


@pytest.mark.parametrize("model", ["pixels", "diffusers_kl", "qwen_image", "wan22"])
def test_a_model_with_no_use_for_it_refuses(run, tmp_path, model):
    write({"in/a.mkv": clip(range(9))})
    model = model if model == "pixels" else publish(load_case(model), tmp_path / model)
    assert "has no use for --first_frame" in run("out", f"--model={model}", "--first_frame", exit=2).err
    assert not Path("out").exists()
