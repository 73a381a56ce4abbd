"""A text model that doesn't fit one chip. CPU devices that claim little memory stand in for chips."""

import socket
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
import text_models
from language_models import CAPTIONS, write_case, write_published
from making import noise, saved, tar_bytes

import jaxenc
from jaxenc.errors import RequestError
from jaxenc.models.encoders import text
from jaxenc.models.encoders.protocol import ItemType
from jaxenc.models.text.settings import TextSettings
from jaxenc.pipeline.chunks import StepKey
from jaxenc.pipeline.step import Devices, mesh_for, sharded_step
from jaxenc.tpu import compile as compiling

V5E = 16_900_000_000


def load(folder, precision="exact", weights=True):
    settings = TextSettings(text_model=str(folder))
    return text.load_text_encoder(settings, precision=precision, store_dtype=None, weights=weights)


@pytest.mark.parametrize("name", ["qwen_image", pytest.param("sdxl", marks=pytest.mark.slow)])
def test_sharded_equals_unsharded(name, tmp_path, monkeypatch):
    whole = load((text_models.write_case if name == "sdxl" else write_case)(name, tmp_path))
    monkeypatch.setattr(text, "device_memory", lambda _: whole.weight_bytes)
    split, results = load(tmp_path), []
    assert split.weight_bytes < whole.weight_bytes and split.identity == whole.identity
    items = np.stack([whole.prepare.task(caption, []).items[0] for caption in ("a cat", "the sofa", "")])
    for encoder in (whole, split):
        step = Devices([encoder]).step(StepKey(0, ItemType(items.shape[1:], "int32")))
        held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(step._params))
        assert held == encoder.weight_bytes
        results.append(step.collect(step.submit(np.resize(items, (step.size, items.shape[1])))))
    assert results[1].finite.all() and results[1].outputs[0].any()
    assert [x.tobytes() for x in results[0].outputs] == [x.tobytes() for x in results[1].outputs]


def test_a_model_too_large_for_the_whole_host_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "device_memory", lambda _: 1000)
    with pytest.raises(RequestError, match="more or larger chips"):
        load(write_case("z_image", tmp_path))


@pytest.mark.parametrize(
    ("name", "chips", "gigabytes"),
    [
        ("Z-Image", 8, 7.8),
        ("Qwen-Image", 8, 2.7),
        ("FLUX.2 dev", 8, 5.5),
        ("FLUX.2 dev", 4, 9.7),
        ("FLUX.2 dev", 12, 9.7),
    ],
)
def test_what_a_v5e_holds_at_the_published_sizes(name, chips, gigabytes, tmp_path):
    encoder = load(write_published(name, tmp_path), "balanced", weights=False)
    encoder.fit_to([types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": V5E})] * chips)
    assert round(encoder.weight_bytes / 1e9, 1) == gigabytes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Z-Image", "Qwen-Image", "FLUX.2 dev"])
def test_the_published_sizes_lower_for_a_tpu(name, tmp_path, monkeypatch):
    encoder = load(write_published(name, tmp_path), "balanced", weights=False)
    monkeypatch.setattr(text, "device_memory", lambda _: V5E * (1 + ("dev" in name)))
    encoder.fit_to(jax.devices())
    step = encoder.step(ItemType((256,), "int32"), "tpu")
    program = jax.jit(sharded_step(step, mesh_for(step, jax.devices())))
    lowered = jax.export.export(program, platforms=["tpu"])(step.params, np.zeros((8, 256), np.int32))
    assert ("all_gather" in lowered.mlir_module()) == (name != "Z-Image")


@pytest.mark.slow
def test_tpu_compile_shards_as_a_job_does(cli, tmp_path, monkeypatch):
    size = load(write_case("dev", tmp_path), "balanced", weights=False).weight_bytes
    monkeypatch.setattr(compiling, "describe_slice", lambda *_: jax.devices()[:2])
    monkeypatch.setattr(text, "device_memory", lambda _: size)
    report = cli("tpu", "compile", "--model=pixels", f"--text_model={tmp_path}", "--topology=v5e:1x2").out
    assert "sharded over 2 chips" in report and "all-gather" in report


@pytest.mark.slow
def test_a_pod_of_sharded_hosts_writes_what_one_host_does(cli, tmp_path):
    size = load(write_case("qwen_image", tmp_path / "model")).weight_bytes
    for shard in range(2):
        members = {}
        for n, caption in enumerate(CAPTIONS[:2]):
            members |= {f"{shard}{n}.png": saved(noise(n, 8, 8)), f"{shard}{n}.txt": caption + " on" * shard}
        (tmp_path / f"in{shard}.tar").write_bytes(tar_bytes(members))
    flags = ["encode", "--input=in*.tar", "--model=pixels", "--resolution=8", "--text_model=model"]
    cli(*flags, "--output=one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags += [f"--coordinator_address=127.0.0.1:{free.getsockname()[1]}", "--process_count=2"]
    program = "import runpy; from jaxenc.models.encoders import text;"
    program += f"text.device_memory = lambda _: {size}; runpy.run_module('jaxenc', run_name='__main__')"
    command = [sys.executable, "-c", program, *flags, "--distributed", "--mesh=pod", "--output=pod"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    hosts = [subprocess.Popen([*command, f"--process_id={n}"], **output) for n in range(2)]
    try:
        logs = "".join(host.communicate(timeout=180)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0] and "sharded over 2 chips" in logs, logs
    one, pod = ([r["caption_embedding"].tobytes() for r in jaxenc.open_dataset(n)] for n in ("one", "pod"))
    assert one == pod and len(set(one)) == 4
