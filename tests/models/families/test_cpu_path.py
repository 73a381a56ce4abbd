"""The tuned CPU path against XLA's own convolution, and against the original implementations."""

import jax
import numpy as np
import pytest
from model_files import load_case, publish, relative_error, seeded_model

from jaxenc import load_tokenizer
from jaxenc.models import steps
from jaxenc.models.cpu import attention, features, filters, winograd
from jaxenc.models.cpu.blocks import Blocks, Extent
from jaxenc.models.cpu.convolution import convolve, convolve_frames
from jaxenc.models.cpu.filters import DirectFilter, Filter
from jaxenc.models.families.ldm import autoencoder
from jaxenc.models.families.ldm import cpu_network as network
from jaxenc.models.families.ldm.architecture import Architecture
from jaxenc.models.families.ldm.quantizers import best_match

# Every kind of layer and of tile: five levels, attention, and shortcuts that change the width.
DEEP = Architecture(
    stem_width=8,
    widths=(8, 8, 16, 16, 24),
    res_blocks=2,
    attention_levels=(4,),
    z_channels=6,
    embed_dim=4,
    quantizer="kl",
    norm_groups=4,
)
LARGE_MEANS = {"encoder.down.1.block.0.conv2.bias": 300.0, "decoder.up.0.block.0.conv2.bias": 300.0}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def direct(x, kernel, algorithm):
    """The convolution that `algorithm` stands for, from its definition, in float64."""
    if algorithm is winograd.DOUBLING:
        x = x.repeat(2, axis=0).repeat(2, axis=1)
    padded = np.pad(x.astype(float), [(1, 1), (1, 1), (0, 0)])
    y = np.einsum("hwcij,ijco->hwo", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (0, 1)), kernel)
    return y[1::2, 1::2] if algorithm.step == 2 * algorithm.tile else y


@pytest.mark.parametrize(
    ("name", "rows_at_once", "on_left"),
    [
        ("TILE_6", 6, False),
        ("TILE_4", 5, True),
        ("TILE_2", 5, False),
        ("HALVING_3", 6, True),
        ("HALVING_2", 5, False),
        ("DOUBLING", 6, True),
        ("DIRECT", 5, False),
    ],
)
def test_one_program_gives_a_layer_and_its_statistics_for_every_size(
    name, rows_at_once, on_left, monkeypatch
):
    """The padding is NaN, so that none of it can reach a result unnoticed."""
    monkeypatch.setattr(features, "rows_at_once", lambda: rows_at_once)
    monkeypatch.setattr(filters, "_WIDE", 0 if on_left else 1000)
    algorithm, kernel, bias = getattr(winograd, name), normal(3, 3, 5, 7), 1000 + normal(7)
    halves = algorithm.step == 2 * algorithm.tile
    drawn = np.random.default_rng(0).integers(1, 40, (20, 2)).tolist()
    sizes = [(h << halves, w << halves) for h, w in [(1, 1), (1, 300), (300, 1), (60, 71), *drawn]]
    capacity = max(h * w for h, w in sizes)
    is_direct = algorithm is winograd.DIRECT
    f = DirectFilter(kernel, bias) if is_direct else Filter.of(kernel, bias, algorithm, bfloat16=False)

    @jax.jit
    def run(x, f, into, height, width):
        blocks = Blocks.of(Extent(height, width, capacity, sizes), algorithm, f.block_limits)
        return convolve(x, f, blocks, into, before=lambda x: x + 1, add=True)

    def flat(picture, capacity):
        rows = picture.reshape(-1, picture.shape[-1])
        return np.pad(rows, [(0, capacity - len(rows)), (0, 0)], constant_values=np.nan)

    for height, width in sizes:
        x = normal(height, width, 5)
        want = direct(x + 1, kernel, algorithm) + bias
        residual, room = normal(*want.shape), capacity * algorithm.tile**2 // algorithm.step**2
        want += residual
        got, (mean, variance) = run(flat(x, capacity), f, flat(residual, room), height, width)
        np.testing.assert_allclose(got, flat(want, room), rtol=0, atol=5e-4)
        np.testing.assert_allclose(mean, want.mean(axis=(0, 1)), rtol=1e-6)
        np.testing.assert_allclose(variance, want.var(axis=(0, 1)), rtol=1e-4)


def test_each_frame_may_have_its_own_filter():
    x, kernels, a = normal(3, 15, 23, 4), normal(3, 3, 3, 4, 6), winograd.TILE_4
    each = [Filter.of(kernel, np.zeros(6, np.float32), a, bfloat16=False) for kernel in kernels]
    got = jax.jit(lambda x, each: convolve_frames(x.reshape(3, -1, 4), each, Extent.fixed(15, 23)))(x, each)
    want = np.stack([direct(frame, kernel, a) for frame, kernel in zip(x, kernels, strict=True)])
    assert relative_error(got.reshape(want.shape), want) < 1e-5


@pytest.fixture(scope="module")
def deep():
    return seeded_model(DEEP, LARGE_MEANS)


@pytest.mark.parametrize(
    ("part", "shape"), [("encode", (1, 48, 80, 3)), ("decoder", (1, 3, 5, DEEP.z_channels))]
)
@pytest.mark.slow
def test_the_whole_network_agrees_with_the_native_one(deep, part, shape, monkeypatch):
    monkeypatch.setattr(filters, "_WIDE", 16 * 16)
    x, prepare = normal(*shape), network.encoder if part == "encode" else network.decoder
    want = jax.jit(lambda model, x: getattr(model, part)(x))(deep, x)
    exact, fast = (jax.jit(lambda f, x: f(x))(prepare(deep, bfloat16=b), x) for b in (False, True))
    assert relative_error(exact, want) < 2e-4
    assert relative_error(exact, want) < relative_error(fast, want) / 5 < 0.01


def test_bfloat16_stays_close():
    x, kernel = normal(20, 12, 32), normal(3, 3, 32, 8)
    for algorithm in (winograd.TILE_2, winograd.HALVING_2, winograd.TILE_6):
        f = Filter.of(kernel, np.zeros(8, np.float32), algorithm, bfloat16=True)
        got = jax.jit(lambda x, f: convolve_frames(x.reshape(1, -1, 32), [f], Extent.fixed(20, 12)))(x, f)
        assert relative_error(got, direct(x, kernel, algorithm).reshape(got.shape)) < 2**-7


def test_a_tokenizer_on_this_path_agrees_with_diffusers(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "pays_off", lambda architecture: True)
    case = load_case("diffusers_kl")
    tokenizer, want = load_tokenizer(publish(case, tmp_path)), case.answers
    moments = tokenizer.encode(want["images"])
    np.testing.assert_allclose(moments, want["moments"], rtol=0, atol=1e-3 * np.abs(want["moments"]).max())
    assert np.abs(tokenizer.decode(want["moments"]).astype(int) - want["decoded"]).max() <= 1


@pytest.mark.parametrize("name", ["open_magvit2", pytest.param("maskgit", marks=pytest.mark.slow)])
def test_the_other_layouts_decode_on_this_path_as_their_originals(tmp_path, monkeypatch, name):
    monkeypatch.setattr(network, "pays_off", lambda architecture: True)
    monkeypatch.setattr(autoencoder.Decoder, "__call__", None)
    case = load_case(name)
    decoded = load_tokenizer(publish(case, tmp_path)).decode(case.answers["codes"])
    assert np.abs(decoded.astype(int) - case.answers["decoded"]).max() <= 1


def test_the_search_finds_the_first_best_code_of_any_codebook():
    directions, latents = normal(6, 300), normal(1, 7, 9, 6)
    directions[:, 200] = directions[:, 3]
    offsets = -0.5 * (directions**2).sum(axis=0) - 50  # Below zero, where padding with zeros would win.
    latents[0, 0, :2] = directions.T[[200, 299]]
    got = jax.jit(network.search(directions, offsets))(latents)
    np.testing.assert_array_equal(got, best_match(directions, offsets, latents))
    assert got[0, 0, :2].tolist() == [3, 299]


@pytest.mark.parametrize("make_step", [steps.encode_step, steps.decode_step])
def test_fast_uses_bfloat16_only_on_a_cpu_that_has_it(deep, make_step, monkeypatch):
    monkeypatch.setattr(network, "pays_off", lambda architecture: True)
    for precision, instructions in [("exact", True), ("fast", False), ("fast", True)]:
        monkeypatch.setattr(features, "has_bfloat16", lambda answer=instructions: answer)
        types = {leaf.dtype.name for leaf in jax.tree.leaves(make_step(deep, "signed", precision, "cpu")[1])}
        assert ("bfloat16" in types) == (precision == "fast" and instructions)


def test_f16_takes_this_path_and_tiny_does_not():
    assert network.pays_off(Architecture())
    assert not network.pays_off(load_tokenizer("tiny").autoencoder.architecture)


def test_attention_over_many_keys_agrees_with_a_plain_softmax():
    keys, queries, attend_to = 5 * normal(2501, 8), 5 * normal(2502, 8)[1:], jax.jit(attention.attend_to)
    for count in (1, 900, 2501):
        scores = queries[:count].astype(float) @ keys[:count].T / 8**0.5
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        wanted = weights @ keys[:count] / weights.sum(axis=1, keepdims=True)
        got = attend_to(keys, queries, count)
        assert relative_error(got[:count], wanted) < 1e-5 and np.isfinite(got).all()


def test_the_search_takes_a_large_codebook_in_parts(monkeypatch):
    monkeypatch.setattr(network, "_CODES_AT_ONCE", 256)
    directions, latents = normal(6, 900), normal(1, 7, 9, 6)
    directions[:, 700] = directions[:, 300]
    offsets = -0.5 * (directions**2).sum(axis=0) - 50
    latents[0, 0, :2] = directions.T[[700, 899]]
    got = jax.jit(network.search(directions, offsets))(latents)
    np.testing.assert_array_equal(got, best_match(directions, offsets, latents))
    assert got[0, 0, :2].tolist() == [300, 899]
