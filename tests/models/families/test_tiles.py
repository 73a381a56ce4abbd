"""The tiles that stand in for a batch on a TPU, run on the CPU."""

import re

import jax
import numpy as np
import pytest
from model_files import load_case, publish, relative_error

from jaxenc import load_tokenizer
from jaxenc.models import steps
from jaxenc.models.tiles import Tiling

QUICK = {"xla_backend_optimization_level": 0}


def loaded(family, folder):
    case = load_case(family)
    return load_tokenizer(publish(case, folder)).autoencoder, case.answers


def run(make_step, model, platform, inputs):
    step, params = make_step(model, "signed", "exact", platform)
    return np.asarray(jax.jit(step, compiler_options=QUICK)(params, inputs)[0])


@pytest.mark.parametrize(
    ("height", "width", "most"), [(5, 7, 8), (1, 9, 4), (7, 3, 6), (2, 2, 128), (3, 3, 1)]
)
def test_a_tile_with_its_edges_is_a_window_of_the_padded_picture(height, width, most):
    tiling = Tiling.of(height, width, most)
    pictures = np.random.default_rng(0).uniform(1, 2, (2, 2 * height, 2 * width, 3)).astype(np.float32)

    def cut(pictures):
        tiles = tiling.split(pictures - 1) + 1  # Past the picture they hold ones, which must not show.
        windows = tiling.with_edges(tiling.masked(tiles)), tiling.masked(tiling.with_edges(tiles), border=1)
        return windows, tiling.join(tiles), tiling.mean(tiles)

    windows, joined, means = jax.jit(cut, compiler_options=QUICK)(pictures)
    count, tall, wide, _ = windows[0].shape
    padded = np.pad(pictures, [(0, 0), (1, 99), (1, 99), (0, 0)])
    want = [
        padded[n, row * (tall - 2) :, column * (wide - 2) :][:tall, :wide]
        for n, row, column in np.ndindex(2, tiling.rows, tiling.columns)
    ]
    assert count <= 2 * most
    np.testing.assert_array_equal(windows, [want, want])
    np.testing.assert_array_equal(joined, pictures)
    np.testing.assert_allclose(means, pictures.mean(axis=(1, 2)).repeat(count // 2, axis=0), rtol=1e-5)


@pytest.mark.slow
def test_a_small_batch_in_tiles_equals_the_whole_pictures(tmp_path):
    model, _ = loaded("ldm_kl", tmp_path)
    stride = model.architecture.stride
    images = np.random.default_rng(0).integers(0, 256, (2, 5 * stride, 7 * stride, 3), np.uint8)
    tiled, whole = (run(steps.encode_step, model, platform, images) for platform in ("tpu", "gpu"))
    assert relative_error(tiled, whole) < 1e-4


@pytest.mark.slow
def test_clips_in_tiles_equal_diffusers(tmp_path):
    model, want = loaded("wan21", tmp_path)
    assert (
        relative_error(run(steps.encode_clip_step, model, "tpu", want["clips"]), want["clip_moments"]) < 1e-4
    )


@pytest.mark.slow
def test_clips_in_tiles_that_reach_past_the_edge_equal_the_whole_frames(tmp_path, monkeypatch):
    model, _ = loaded("wan22", tmp_path)
    monkeypatch.setattr("jaxenc.models.families.wan.tiled_network._LANES", 8)
    stride = model.architecture.stride
    clips = np.random.default_rng(0).integers(0, 256, (2, 9, 3 * stride, 7 * stride, 3), np.uint8)
    tiled, whole = (run(steps.encode_clip_step, model, platform, clips) for platform in ("tpu", "gpu"))
    assert relative_error(tiled, whole) < 1e-4


@pytest.mark.parametrize(
    ("family", "count", "batch"),
    [("diffusers_kl", 6, 24), pytest.param("wan21", 1, 128, marks=pytest.mark.slow)],
)
def test_a_tpus_convolutions_get_a_batch_that_fills_its_registers(family, count, batch, tmp_path):
    model, _ = loaded(family, tmp_path)
    step, params = steps.encode_step(model, "signed", "fast", "tpu")
    text = jax.jit(step).lower(params, np.zeros((count, 256, 256, 3), np.uint8)).as_text()
    batches = re.findall(r"stablehlo\.convolution.*: \(tensor<(\d+)x.*, tensor<(?:1x)?3x3x", text)
    assert len(batches) > 8 and set(batches) == {str(batch)}
