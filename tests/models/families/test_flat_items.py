"""Pictures of several sizes in one program. A TPU's and a GPU's networks are run on the CPU."""

import dataclasses
import functools
import math
import re
import types

import jax
import numpy as np
import pytest
from model_files import load_case, publish, relative_error, seeded_model

from jaxenc import load_tokenizer
from jaxenc.models import flat
from jaxenc.models.encoders.pictures import PictureEncoder
from jaxenc.models.encoders.protocol import CutSample, ItemType, Picture
from jaxenc.models.families.ldm import cpu_network as ldm_network
from jaxenc.models.families.protocol import steps_of
from jaxenc.models.families.wan import cpu_layers as wan_layers
from jaxenc.models.tiles import FlatTiling, cover
from jaxenc.transforms.geometry import Geometry

slow = pytest.mark.slow
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
ODD_SIZES = [(7, 9), (5, 13), (61, 1), (1, 59), (8, 8), (11, 5)]
"""Of latents. They share a capacity."""


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return functools.cache(
        lambda name: load_tokenizer(publish(load_case(name), tmp_path_factory.mktemp(name)))
    )


def in_pixels(sizes, stride):
    return tuple((height * stride, width * stride) for height, width in sizes)


def auto(side, **settings):
    return tuple(Geometry(str(side), buckets=("auto",), **settings).sizes)


def random_sizes(random):
    """Latents of about one area, and of any shape."""
    area = random.integers(30, 90)
    return [(int(height), int(area // height)) for height in random.integers(1, area // 4, 3)] + [
        (int(area), 1)
    ]


def results(encoder, platform, pictures):
    """For each picture's `[views, frames, H, W, 3]`, what a record gets. They share a padded batch."""
    shown = [Picture("image", views, True, views.shape[1] > 1) for views in pictures]
    tasks = encoder.prepare(CutSample(shown, {}.get, []))
    items = [item for task in tasks for item in task.items]
    function, params = encoder.step(ItemType(items[0].shape, "uint8"), platform)
    step, batch = quick_jit(function), np.stack([*items, np.zeros_like(items[0])])
    (outputs,), finite = jax.device_get(step(params, batch))
    assert finite.all()
    # Only a CPU's own step, which takes one item at a time, gives the same bits at another place too.
    others = np.stack([items[0], *[np.zeros_like(items[0])] * len(items)])
    np.testing.assert_array_equal(step(params, others)[0][0][0], outputs[0])
    if platform == "cpu":
        np.testing.assert_array_equal(step(params, batch[::-1])[0][0], outputs[::-1])
    rows, found = iter(outputs), []
    for task in tasks:
        ((_, spec),) = task.outputs
        kept = [next(rows).ravel()[: math.prod(spec.shape) // len(task.items)] for _ in task.items]
        found.append(np.reshape(kept, spec.shape))
    return found


def alone(tokenizer, views):
    if views.shape[1] > 1:
        return tokenizer.encode_video(views)
    return tokenizer.encode(views[:, 0])


CASES = [
    ("diffusers_vq", 1, "tpu"),
    *(
        pytest.param(name, frames, platform, marks=slow)
        for name, frames, platforms in [
            ("taming_vq", 2, ["cpu", "tpu"]),
            ("attending_kl", 1, ["cpu", "tuned cpu", "gpu", "tpu"]),
            ("maskgit", 1, ["tuned cpu", "tpu"]),
            ("open_magvit2", 1, ["tuned cpu", "tpu"]),
            ("wan21", 1, ["tuned cpu", "gpu", "tpu"]),
            ("wan22", 1, ["cpu", "tpu"]),
            ("wan21", 9, ["cpu", "tpu"]),
            ("wan22", 13, ["tuned cpu", "gpu", "tpu"]),  # It is padded to 17.
        ]
        for platform in platforms
    ),
]


@pytest.mark.parametrize(("name", "frames", "platform"), CASES)
def test_pictures_of_mixed_sizes_equal_each_alone(tokenizers, name, frames, platform, monkeypatch):
    tokenizer = attending_kl(tokenizers) if name == "attending_kl" else tokenizers(name)
    random = np.random.default_rng(list(f"{name} {frames} {platform}".encode()))
    sizes = in_pixels(random_sizes(random), tokenizer.stride)
    pictures = [random.integers(0, 256, (frames, *size, 3), np.uint8) for size in sizes[:2]]
    pictures = [np.stack([picture, picture[:, :, ::-1]]) for picture in pictures]
    with monkeypatch.context() as patch:
        for path in (ldm_network, wan_layers):
            patch.setattr(path, "pays_off", lambda architecture: platform == "tuned cpu")
        found = results(PictureEncoder(tokenizer, sizes), platform.split()[-1], pictures)
    for views, got in zip(pictures, found, strict=True):
        want = alone(tokenizer, views)
        assert got.shape == want.shape
        if tokenizer.role == "codes":
            np.testing.assert_array_equal(got, want)
        else:
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())


def attending_kl(tokenizers):
    tokenizer = tokenizers("diffusers_kl")
    shape = dataclasses.replace(tokenizer.autoencoder.architecture, attention_levels=(0,), quant_conv=True)
    return dataclasses.replace(tokenizer, autoencoder=seeded_model(shape))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 6))])
def test_a_flat_pictures_tiles_with_their_edges_are_its_windows(seed, platform):
    random, multiple = np.random.default_rng(seed), (1, 8, 128)[seed % 3]
    sizes = in_pixels(in_pixels(random_sizes(random) if seed else ODD_SIZES, 1 + seed % 4), 2)
    (capacity,) = flat.by_capacity(sizes)
    pictures = [random.integers(1, 256, (*size, 3), np.uint8) for size in sizes]
    pixels, size = flat.parts(np.concatenate([flat.packed([one], capacity) for one in pictures]))

    def cut(pixels, size):
        tiling = FlatTiling.for_batch(size, capacity, sizes, 2, platform, multiple)
        tiles = tiling.split(pixels - 1) + 1  # Past the picture they hold ones, which must not show.
        windows = tiling.with_edges(tiling.masked(tiles))
        return windows, tiling.join(tiles[:, ::2, ::2]), tiling.mean(tiles)

    found = jax.device_get(quick_jit(cut)(pixels.astype(np.float32), size))
    for picture, windows, (joined,), means in zip(
        pictures, *(np.split(x, len(sizes)) for x in found), strict=True
    ):
        _, tall, wide, _ = windows.shape
        padded = np.pad(picture, [(1, tall), (1, wide), (0, 0)])
        corners = [
            (y, x) for y in range(0, len(picture), tall - 2) for x in range(0, picture.shape[1], wide - 2)
        ]
        np.testing.assert_array_equal(
            windows[: len(corners)], [padded[y:, x:][:tall, :wide] for y, x in corners]
        )
        np.testing.assert_array_equal(joined[: picture.size // 12], picture[::2, ::2].reshape(-1, 3))
        assert not joined[picture.size // 12 :].any()
        np.testing.assert_allclose(means[0], picture.mean(axis=(0, 1)), rtol=1e-5)


@slow
@pytest.mark.parametrize(("name", "platform"), [("taming_vq", "tpu"), ("wan22", "tpu"), ("wan22", "cpu")])
def test_neither_padding_nor_another_picture_taints_a_picture(tokenizers, name, platform):
    model = tokenizers(name).autoencoder
    sizes = in_pixels(ODD_SIZES, model.architecture.stride)
    (capacity,) = flat.by_capacity(sizes)
    network = steps_of(model.architecture).flat_encoder(model, "exact", platform, sizes)
    run = quick_jit(lambda network, pixels: network(pixels, np.array(sizes, np.int32))[1])
    pixels = np.random.default_rng(0).uniform(-1, 1, (len(sizes), capacity, 3)).astype(np.float32)
    clean = np.asarray(run(network, pixels))
    for picture, size in zip(pixels, sizes, strict=True):
        picture[math.prod(size) :] = np.nan
    pixels[1::2] = np.nan
    tainted = np.asarray(run(network, pixels))
    np.testing.assert_array_equal(tainted[::2], clean[::2])
    assert np.isfinite(clean).all() and np.isnan(tainted[1::2, 0]).all()


@slow
@pytest.mark.parametrize(("name", "platform"), [("attending_kl", "tpu"), ("wan22", "gpu")])
def test_fast_is_close(tokenizers, name, platform):
    tokenizer = attending_kl(tokenizers) if name == "attending_kl" else tokenizers(name)
    sizes = in_pixels(ODD_SIZES, tokenizer.stride)
    views = np.random.default_rng(0).integers(0, 256, (1, 1, *sizes[0], 3), np.uint8)
    (got,) = results(
        PictureEncoder(dataclasses.replace(tokenizer, precision="fast"), sizes), platform, [views]
    )
    assert 1e-4 < relative_error(got, alone(tokenizer, views)) < 0.03


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        ("diffusers_kl", "tpu"),
        *(
            pytest.param(*case, marks=slow)
            for case in [("diffusers_kl", "gpu"), ("wan22", "tpu"), ("wan22", "gpu")]
        ),
    ],
)
def test_the_step_lowers_for_accelerators_with_attention_in_blocks(tokenizers, name, platform):
    tokenizer = tokenizers(name)
    sizes = in_pixels([(128, 128), (96, 168), (512, 32)], tokenizer.stride)
    encoder = PictureEncoder(tokenizer, sizes)
    item = encoder.clip_item(*sizes[0])
    function, params = encoder.step(item, platform)
    export = jax.export.export(jax.jit(function), platforms=[platform.replace("gpu", "cuda")])
    text = export(params, jax.ShapeDtypeStruct((1, *item.shape), np.uint8)).mlir_module()
    largest = max(
        math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)xf32>", text)
    )
    assert "stablehlo.convolution" in text and largest < 128**4 // 8


@pytest.mark.parametrize("name", ["taming_vq", "wan21"])
@pytest.mark.parametrize(("no_upscale", "programs"), [(False, 1), (True, 3)])
def test_auto_at_1024_px_has_few_programs_which_share_their_weights(tokenizers, name, no_upscale, programs):
    sizes = auto(1024, no_upscale=no_upscale)
    encoder = PictureEncoder(tokenizers(name), sizes)
    blanks = (Picture("image", [[np.broadcast_to(np.uint8(0), (*size, 3))]], False, False) for size in sizes)
    shapes = {encoder.prepare(CutSample([blank], {}.get, []))[0].items[0].shape for blank in blanks}
    assert len(sizes) > 30 and len(shapes) == programs
    assert len({id(encoder.step(ItemType(shape, "uint8"), "tpu").params) for shape in shapes}) == 1
    is_sure = programs == 1 and name != "wan21"
    assert {item.shape for item in encoder.expected_items} == (shapes if is_sure else set())


def test_capacities_are_added_only_for_unlike_areas_and_waste_least():
    def capacities(*areas):
        return list(flat.by_capacity(tuple((area, 1) for area in areas)))

    assert capacities(100, 75, 90, 100) == [100]
    assert capacities(100, 74, 70) == [74, 100]
    assert capacities(1, 2, 4, 30, 60, 100) == [4, 60, 100]


@pytest.mark.parametrize(("stride", "multiple"), [(8, 1), (8, 8), (8, 128), (16, 8), (16, 128)])
def test_autos_tiles_hold_no_more_than_the_square(stride, multiple):
    tall, wide, count = cover(tuple((h // stride, w // stride) for h, w in auto(1024)), multiple)
    assert (tall * stride, wide * stride, count) == (64, 64, 256)


def test_a_size_of_more_than_16_bits_survives_packing():
    picture = np.arange(70_000 * 3).astype(np.uint8).reshape(1, 1, 70_000, 3)
    np.testing.assert_array_equal(flat.unpacked(flat.packed(picture, 70_008)), picture)


def test_a_flat_item_is_batched_as_its_largest_picture_is_but_for_room_for_its_tiles():
    square, mixed = (
        PictureEncoder(load_tokenizer("tiny"), sizes) for sizes in (auto(256), [(256, 256), (64, 960)])
    )

    def batches(platform, memory):
        device = types.SimpleNamespace(platform=platform, memory_stats=lambda: {"bytes_limit": memory})
        return [one.batch_size(one.expected_items[0], device, 0) for one in (square, mixed)]

    assert (batches("cpu", 0), batches("gpu", 1 << 40), batches("gpu", 200 << 20)) == (
        [8, 8],
        [256, 256],
        [16, 8],
    )
    assert len({one.working_bytes(one.expected_items[0]) for one in (square, mixed)}) == 1


def test_a_cpu_does_not_encode_the_items_that_pad_a_batch(monkeypatch):
    encoded = []

    def network(pixels, size):
        jax.debug.callback(lambda size: encoded.append(size.tolist()), size)
        return pixels[:, :2, 0].astype(np.int32), pixels

    monkeypatch.setattr(
        "jaxenc.models.families.ldm.steps.flat_encoder", lambda *_: jax.tree_util.Partial(network)
    )
    encoder = PictureEncoder(load_tokenizer("tiny"), [(8, 16), (16, 8)])
    results(encoder, "cpu", [np.zeros((1, 1, 16, 8, 3), np.uint8)])
    jax.effects_barrier()
    assert encoded == [[[16, 8]]] * 3


@pytest.mark.parametrize(("name", "frames"), [("diffusers_kl", None), pytest.param("wan22", 5, marks=slow)])
def test_the_tuned_step_has_the_same_types_where_the_caller_enables_x64(
    tokenizers, name, frames, monkeypatch
):
    for path in (ldm_network, wan_layers):
        monkeypatch.setattr(path, "pays_off", lambda architecture: True)
    encoder = PictureEncoder(tokenizers(name), [(16, 32), (32, 16)], frames=frames)
    item = encoder.clip_item(16, 32)
    with jax.enable_x64():
        function, params = encoder.step(item, "cpu")
        program = jax.make_jaxpr(function)(params, np.zeros((1, *item.shape), np.uint8))
    assert [out.dtype for out in program.out_avals] == [np.float32, bool]
