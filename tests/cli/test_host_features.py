"""`jaxenc.encode(host_features=)`."""

import threading

import numpy as np
import pytest
from making import ROOT, column, noise, shard_bytes

import jaxenc
from jaxenc.models.encoders.protocol import ItemType
from jaxenc.pipeline.batching import Encoded, Result
from jaxenc.pipeline.chunks import Chunk, StepKey
from jaxenc.pipeline.host_steps import with_host_steps

ROWS = [{"image": noise(n, 16, 16 << n % 2)} for n in range(6)]


@pytest.fixture
def run(tmp_path):
    def run(function, output="out", **options):
        options = {
            "model": "pixels",
            "resolution": 16,
            "version": "1",
            "host_features": {"f": function},
        } | options
        return jaxenc.encode(ROWS, tmp_path / output, **options)

    return run


def test_features_follow_buckets_and_views_and_are_reused(run, tmp_path):
    batches = []

    def columns(images):
        batches.append(len(images))
        result = images.mean((1, 3))
        images[...] = 0  # The batch is the function's own.
        return result

    options = {"buckets": ["16x16", "16x32"], "resolution": None, "views": "mirror", "batch_size": 4}
    dataset = run(columns, **options)
    for record, row in zip(dataset, ROWS, strict=True):
        np.testing.assert_array_equal(record["image_codes"][0], row["image"])
        np.testing.assert_array_equal(record["f"], record["image_codes"].mean((1, 3)).astype(np.float16))
    assert sorted(batches[2:]) == [2, 2, 4, 4]
    for batch in jaxenc.training_batches(dataset, 3, epochs=1):
        np.testing.assert_allclose(batch["f"], batch["image_codes"].mean((1, 3)), atol=0.1)
    batches.clear()
    run(columns, "again", reuse=tmp_path / "out", **options)
    assert len(batches) == 2 and shard_bytes(tmp_path / "again") == shard_bytes(tmp_path / "out")
    changed = run(lambda images: images[:, 0, 0], "changed", reuse=tmp_path / "out", **options, version="2")
    assert (changed[0]["f"].dtype, changed[0]["f"].shape) == (np.uint8, (2, 3))
    with pytest.raises(ValueError, match="only version="):
        run(columns, **options, version=None)


@pytest.mark.parametrize("bad", [np.nan, 1e6])
def test_a_value_that_cannot_be_stored_skips_its_sample(run, bad):
    def function(images):
        return np.where((images == ROWS[2]["image"]).all((1, 2, 3)), bad, 1.0)

    dataset = run(function)
    assert column(dataset, "f") == [1] * 5 and dataset.manifest["skipped"] == 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda images: {"a": images}, "must give one array .* it gave a dict"),
        (lambda images: images[0], r"must give one array .* uint8 \[16, 16, 3\]"),
        (lambda images: np.zeros((len(images), len(images))), "must always give one shape"),
        (lambda images: (images.any() and 1 / 0) or images, "raised on a batch .*division"),
    ],
)
def test_a_faulty_function_is_named(run, tmp_path, function, reason):
    with pytest.raises(RuntimeError, match=f"the feature f .*{reason}"):
        run(function)
    assert not shard_bytes(tmp_path / "out")


def test_a_function_that_jax_cannot_trace_is_sent_here(run):
    with pytest.raises(RuntimeError, match="PyTorch or NumPy in host_features="):
        run(None, host_features={}, features={"f": np.asarray})


def test_the_devices_go_on_while_the_host_computes_but_only_so_far():
    taken, ahead, key = [], threading.Event(), StepKey(0, ItemType((1,), "uint8"))

    def chunks():
        for number in range(50):
            taken.append(number)
            if number == 2:
                ahead.set()
            yield Encoded(Chunk(number), {key: Result([np.full((1, 1), number)])})

    class Slow:
        def on_host(self, items):
            assert ahead.wait(30)
            return items + 1, np.ones(1, bool)

    for number, encoded in enumerate(with_host_steps(chunks(), [Slow()])):
        assert encoded.results[key].outputs[0] == number + 1 and len(taken) <= number + 5


def test_the_example_is_short():
    assert len((ROOT / "examples/dino_features.py").read_text().splitlines()) < 40
