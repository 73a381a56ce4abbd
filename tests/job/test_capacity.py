"""A job fits itself to the machine, and says which devices it found."""

import json
import re
import resource
import shutil
import types
from pathlib import Path

import pytest
from making import ROOT, clip, png, write, write_shards

from jaxenc import machine
from jaxenc.job import capacity, devices
from jaxenc.storage.store import Store

T5 = f"--text_model={ROOT}/tests/stored/format_2/t5"
SDXL = capacity.Estimate(10_000_000, 128 * 128 * 8 * 4 + 1000, 10_000)


@pytest.fixture
def large_host(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 112)
    monkeypatch.setattr(machine, "host_memory", lambda: 190 << 30)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    monkeypatch.setattr(capacity, "_free_shared_memory", lambda: 90 << 30)


@pytest.mark.parametrize(
    "size", [SDXL, SDXL._replace(sample_bytes=1500), SDXL._replace(largest_unit=100_000)]
)
@pytest.mark.parametrize("asked", [None, 84])
def test_a_large_host_keeps_its_cores_busy_within_its_disk_and_descriptors(large_host, size, asked):
    said = []
    fit = capacity.fit(size, 1000, 80 * 10**9, asked, model_on_cpu=False, log=said.append)
    open_shards = max(1, fit.processes)
    assert (open_shards + fit.backlog) * size.largest_unit * size.sample_bytes < 80 * 10**9
    assert open_shards <= (24 if asked else 16)
    assert open_shards * fit.threads >= 112
    assert open_shards * fit.budget <= 8 << 30
    assert bool(said) == bool(asked)


def test_one_tar_gets_all_the_cores(large_host):
    assert capacity.fit(SDXL, 1, 80 * 10**9, None, model_on_cpu=False, log=print)[:2] == (0, 112)


@pytest.fixture
def set_free(monkeypatch):
    return lambda free: monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))


def test_a_count_that_is_guessed_from_tars_is_refused_only_by_a_wide_margin(pixels, set_free):
    spec = write_shards(4, 20)
    set_free(5 * 10**6)
    assert "has 5 MB free" in pixels(spec, "--resolution=256", exit=2)
    assert not Path("out").exists()
    set_free(10**7)
    assert "warning: the output needs an estimated" in pixels(spec, "--resolution=256")


@pytest.mark.parametrize("flag", ["--allow_low_disk", "--where=key == '0'", "--buckets=16x16,256x256"])
def test_a_job_that_may_fit_or_is_allowed_to_try_starts(pixels, set_free, flag):
    write({f"{n}.png": png(n) for n in range(8)}, "in")
    set_free(10**6)
    refusal = pixels("in", "--resolution=256", exit=2)
    assert "1.57 MB" in refusal and "--output" in refusal and "--allow_low_disk" in refusal
    assert "warning: the output needs" in pixels("in", "--resolution=256", flag)


def test_pictures_that_will_be_left_out_are_no_reason_to_refuse(pixels, set_free):
    rows = "".join(f"{'small' if n else 'large'}.png,{'cat' if n < 2 else 'dog'}\n" for n in range(8))
    write({"rows.csv": f"image,label\n{rows}", "classes.txt": "cat\n"})
    write({"small.png": png(0), "large.png": png(0, 256, 256)})
    set_free(10**6)
    assert "1 written" in pixels("rows.csv", "--resolution=256", "--no_upscale")
    assert "2 written" in pixels(
        "rows.csv", "--resolution=256", "--classes=classes.txt", "--max_loss=1", "--output=cats"
    )


def test_a_clip_is_told_from_a_still_by_its_file_and_not_by_its_column(pixels, set_free):
    write({"a.png": png(0), "stills.csv": "video_frame\na.png\n"})
    write({"a.mkv": clip(range(16)), "clips.csv": "path\na.mkv\n"})
    set_free(10**6)
    assert "1 written" in pixels("stills.csv", "--resolution=256")
    assert "estimated 3.15 MB" in pixels("clips.csv", "--resolution=256", "--output=clips", exit=2)


def test_what_a_killed_job_had_staged_counts_as_free(pixels, monkeypatch):
    write({f"{n}.png": png(n) for n in range(2)}, "in")
    pixels("in", "--shard_size=1", "--worker_index=0", "--worker_count=2")
    left = Path(Store("out")._staging, "killed")
    write({left.name: "half a shard"}, left.parent)
    monkeypatch.setattr(capacity, "free_bytes", lambda _: 0 if left.exists() else 10**6)
    assert "Complete: 2 written" in pixels("in", "--shard_size=1")


def test_a_resumed_job_counts_only_what_remains(pixels, set_free):
    write({f"{n}.png": png(n) for n in range(8)}, "in")
    flags = ("--resolution=256", "--shard_size=2")
    set_free(10**6)
    assert "size of those: 78" in pixels("in", *flags, "--worker_index=0", "--worker_count=2")
    set_free(5 * 10**5)
    assert "needs an estimated 78" in pixels("in", *flags, exit=2)
    set_free(10**6)
    assert "Complete: 8 written" in pixels("in", *flags)


@pytest.mark.parametrize("command", ["encode", "rewrite"])
def test_embeddings_are_estimated_from_the_real_captions(cli, pixels, set_free, command):
    pictures, sizes = {f"{n}.png": png(n, 2, 2) for n in range(8)}, []
    for words in (100, 400):
        write(pictures | {f"{n}.txt": "a " * words for n in range(8)}, f"in{words}")
        flags = [f"--input=in{words}", "--model=pixels", "--resolution=2"]
        if command == "rewrite":
            set_free(10**9)
            cli("encode", *flags, f"--output=plain{words}")
            flags = [f"--input=plain{words}"]
        set_free(1000)
        refusal = cli(command, *flags, T5, "--store_dtype=float32", "--output=out", exit=2).err
        sizes.append(float(re.search(r"needs an estimated ([\d.]+) kB", refusal)[1]) * 1000)
    width = json.loads((ROOT / "tests/stored/format_2/t5/config.json").read_text())["d_model"]
    assert sizes == pytest.approx([8 * words * (4 * width + 2) for words in (100, 400)], rel=0.05)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("variables", "ids"),
    [
        ({"SLURM_TASKS_PER_NODE": "1(x4)", "SLURM_NODEID": "3", "SLURM_LOCALID": "0"}, list(range(8))),
        ({"SLURM_TASKS_PER_NODE": "8(x2),2", "SLURM_NODEID": "2", "SLURM_LOCALID": "1"}, [4, 5, 6, 7]),
        ({"SLURM_TASKS_PER_NODE": "8", "SLURM_LOCALID": "5"}, [5]),
        ({"SLURM_TASKS_PER_NODE": "8", "SLURM_LOCALID": "5", "CUDA_VISIBLE_DEVICES": "5"}, [0]),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}, list(range(8))),
        ({"SLURM_TASKS_PER_NODE": "1", "SLURM_LOCALID": "0", "JAX_LOCAL_DEVICE_IDS": "0"}, None),
        ({}, None),
    ],
)
def test_tasks_share_out_their_nodes_gpus(monkeypatch, variables, ids):
    monkeypatch.setattr(devices.os, "environ", {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"} | variables)
    assert devices.local_gpu_ids() == ids


def test_the_devices_are_logged_and_an_idle_accelerator_draws_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(devices, "_PCI", tmp_path)
    write({"network/vendor": "0x1ae0\n", "network/device": "0x0042\n"}, tmp_path)
    assert list(devices.describe_devices()) == ["Devices: 2 x cpu."]
    write({"chip/vendor": "0x1ae0\n", "chip/device": "0x0063\n"}, tmp_path)
    assert "has a TPU, but JAX runs on the CPU" in list(devices.describe_devices())[1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "has a GPU" in list(devices.describe_devices())[1]


@pytest.mark.slow
def test_a_new_loader_process_with_many_threads_fails_no_unit(pixels, large_host):
    assert "Complete: 800 written" in pixels(write_shards(2, 400), "--loader_workers=1")
