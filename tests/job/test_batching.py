import random

import jax
import numpy as np
import pytest
from making import column, noise, write_shards

import jaxenc
from jaxenc.job.batching import Batcher, Result
from jaxenc.job.lane import Chunk, Ending


class LazyStep:
    """Reads its batch as late as a device might."""

    def __init__(self, size):
        self.shape, self.submitted = (size, 1, 1, 3), 0

    def submit(self, batch):
        self.submitted += 1
        return batch

    def collect(self, batch):
        return Result(batch + 1, np.ones(len(batch), bool))


@pytest.mark.parametrize("seed", range(20))
def test_every_frame_comes_back_to_its_chunk_and_only_the_last_batch_is_padded(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 2, 7, 30]) for _ in range(rng.randint(0, 25))]
    chunks = [Chunk(i, frames=noise(i, size, 1)[:, None] if size else None) for i, size in enumerate(sizes)]
    step = LazyStep(rng.randint(1, 9))
    encoded = list(Batcher(step).encode(chunks))
    assert [one.chunk.unit for one in encoded] == list(range(len(sizes)))
    np.testing.assert_equal(
        [one.codes for one in encoded], [c.frames if c.frames is None else c.frames + 1 for c in chunks]
    )
    assert step.submitted == -(-sum(sizes) // step.shape[0])


def test_a_finished_unit_does_not_wait_for_a_stalled_input():
    def chunks():
        yield Chunk(0, frames=noise(0, 1, 1)[:, None], ending=Ending("x"))
        yield None
        pytest.fail("it waited")

    assert next(Batcher(LazyStep(8)).encode(chunks())).chunk.unit == 0


def test_a_job_compiles_once_and_stores_what_the_tokenizer_gives(encode, caplog):
    spec = write_shards(3, 5, side=32)
    jax.config.update("jax_log_compiles", True)  # For every thread, unlike the context manager.
    try:
        records = encode(spec, "--model=tiny", "--resolution=32", "--batch_size=2")
    finally:
        jax.config.update("jax_log_compiles", False)
    assert sum("Compiling jit(step)" in record.message for record in caplog.records) == 1
    wanted = jaxenc.load_tokenizer("tiny").encode(np.stack([noise(n, 32, 32) for n in range(15)]))
    np.testing.assert_array_equal(column(records, "image_codes"), wanted)
    assert records[0]["image_codes"].dtype == np.uint16


def test_loader_processes_give_the_shards_that_threads_do(pixels):
    from making import shard_bytes

    spec = write_shards(5, 300)
    pixels(spec, "--crop=random", "--flip", "--loader_workers=2")
    pixels(spec, "--crop=random", "--flip", "--output=threads")
    assert shard_bytes("out") == shard_bytes("threads")


def test_running_out_of_memory_names_a_batch_size(pixels, monkeypatch):
    from jaxenc.job import mesh

    def exhausted(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(mesh, "_local_part", exhausted)
    assert "try --batch_size=4" in pixels(write_shards(1, 1), "--model=tiny", "--batch_size=8", exit=1)


def test_the_summary_and_the_profile(pixels):
    from pathlib import Path

    said = pixels(write_shards(1, 2), "--profile=trace")
    assert all(
        part in said for part in ("images/s", "waiting for input", "device", "writing", "To go faster")
    )
    assert list(Path("trace").rglob("*.xplane.pb"))


def test_large_images_get_only_the_cpu_devices_that_memory_allows(monkeypatch):
    from jaxenc.job.mesh import MeshStep
    from jaxenc.models import backend

    tokenizer, images = jaxenc.load_tokenizer("tiny"), np.stack([noise(0, 32, 32)])
    assert len(backend.usable_devices(tokenizer.autoencoder.architecture, 32, 32)) == 2
    monkeypatch.setattr(backend, "_host_memory", lambda: 300_000)
    step = MeshStep(tokenizer, (32, 32), "uint16", 1, pod=False)
    assert step.shape == images.shape
    np.testing.assert_array_equal(step.collect(step.submit(images)).codes, tokenizer.encode(images))
