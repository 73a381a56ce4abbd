"""A job fits itself to the machine, and says which devices it found."""

import resource
import shutil
import types

import pytest
from making import write, write_shards

from jaxenc import machine
from jaxenc.job import capacity, devices

SDXL = capacity.Estimate(10_000_000, 128 * 128 * 8 * 4 + 1000, 10_000, is_sure=True)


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


def test_the_room_is_checked_before_any_work(pixels, monkeypatch, status):
    spec = write_shards(4, 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10**6))
    assert "has 1 MB free" in pixels(spec, "--resolution=256", exit=1)
    assert status()["written"] == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10**7))
    assert "warning: the output takes an estimated" in pixels(spec, "--resolution=256")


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
