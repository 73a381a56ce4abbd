"""Real processes on loopback, with two CPU devices each."""

import os
import random
import signal
from pathlib import Path

import pytest
import soak
from making import shard_bytes, write_shards

import jaxenc


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    job = soak.make_job(folder)
    assert soak.exit_codes([soak.start([*job, f"--output={folder}/clean"], folder / "log", devices=1)]) == [0]
    return job, folder / "clean"


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["host", "pod"])
def test_killed_and_resumed_on_other_host_counts(clean, tmp_path, mesh):
    job, wanted = clean
    assert soak.play_round(job, tmp_path / "out", mesh, random.Random(mesh))
    assert soak.published(tmp_path / "out") == soak.published(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["host", "pod"])
def test_a_job_with_buckets_is_killed_and_resumed(clean, tmp_path, mesh):
    """Two of them share a program and its batches, and the third has its own."""
    job = [*clean[0], "--buckets=16x16,24x40,48x24"]
    assert soak.exit_codes([soak.start([*job, f"--output={tmp_path}/clean"], tmp_path / "log")]) == [0]
    assert soak.play_round(job, tmp_path / "out", mesh, random.Random(0))
    assert soak.published(tmp_path / "out") == soak.published(tmp_path / "clean")


@pytest.mark.slow
def test_a_pod_that_reuses_part_of_a_dataset_is_killed_and_resumed(clean, tmp_path):
    """Only some hosts have anything to compute, and the others must keep in step with them."""
    job, wanted = clean
    first = soak.start([*job, "--limit=30", f"--output={tmp_path}/old"], tmp_path / "log")
    assert soak.exit_codes([first]) == [0]
    soak.play_round([*job, f"--reuse={tmp_path}/old"], tmp_path / "out", "pod", random.Random(0))
    assert shard_bytes(tmp_path / "out") == shard_bytes(wanted)
    assert jaxenc.open_dataset(tmp_path / "out").manifest["reused"] == len(
        jaxenc.open_dataset(tmp_path / "old")
    )


def test_one_and_four_devices_give_the_same_records(clean, tmp_path):
    job, wanted = clean
    process = soak.start(
        soak.with_flags(job, f"--output={tmp_path}/out", "--batch_size=3"), tmp_path / "log", devices=4
    )
    assert soak.exit_codes([process]) == [0]
    assert soak.published(tmp_path / "out") == soak.published(wanted)


@pytest.mark.parametrize("mesh", ["host", "pod"])
def test_hosts_without_work_neither_hang_nor_abort_the_rest(clean, tmp_path, mesh):
    arguments = [*clean[0], "--limit=10", f"--output={tmp_path}/out", f"--mesh={mesh}"]
    assert soak.exit_codes(soak.start_hosts(3, arguments, tmp_path / "log")) == [0, 0, 0]
    assert len(jaxenc.open_dataset(tmp_path / "out")) == 10


def stalling_job(folder):
    """Shards 0 and 1 are there at once; the others hang until `go` exists."""
    write_shards(4, 3, side=32, under=folder)
    command = f"n={{0..3}}; while [ $n -gt 1 -a ! -e {folder}/go ]; do sleep 0.1; done; cat {folder}/s-$n.tar"
    return ["encode", f"--input=pipe:{command}", f"--output={folder}/out", "--model=tiny", "--resolution=32"]


@pytest.mark.parametrize("mesh", ["host", "pod"])
@pytest.mark.slow
def test_sigterm_to_one_host_stops_all_with_their_finished_shards_published(tmp_path, mesh, status):
    arguments = [*stalling_job(tmp_path), "--batch_size=2", f"--mesh={mesh}"]
    hosts = soak.start_hosts(2, arguments, tmp_path / "log")
    soak.wait_for_receipts(tmp_path / "out", 2, hosts)
    running = status()
    os.kill(hosts[1].pid, signal.SIGTERM)
    assert soak.exit_codes(hosts) == [1, 1]
    assert [(worker["index"], worker["state"]) for worker in running["workers"]] == [
        (0, "running"),
        (1, "running"),
    ]
    assert (status()["written"], [worker["state"] for worker in status()["workers"]]) == (6, ["stopped"] * 2)
    assert (tmp_path / "log").read_text().count("again to resume") == 2


def test_a_wrong_request_on_one_host_ends_all(tmp_path):
    spec = write_shards(2, 1, under=tmp_path)
    arguments = ["encode", f"--input={spec}", "--model=pixels", "--output=~/out"]
    homes = iter(["a", "b"])
    start = soak.start
    with pytest.MonkeyPatch.context() as patch:  # Each host has a disk of its own.
        patch.setattr(
            soak, "start", lambda *args: patch.setenv("HOME", str(tmp_path / next(homes))) or start(*args)
        )
        hosts = soak.start_hosts(2, arguments, tmp_path / "log")
    assert soak.exit_codes(hosts) == [2, 2]
    assert "all hosts must share --output" in (tmp_path / "log").read_text()


def test_independent_workers_apart_in_time_and_in_other_numbers(pixels, encode, status):
    spec = write_shards(5, 2)
    assert "share is done" in pixels(spec, "--worker_index=2", "--worker_count=3")
    assert (status()["complete"], status()["written"]) == (False, 4)
    assert "to do: 0" in pixels(spec, "--worker_index=0", "--worker_count=9")
    assert "share is done" in pixels(spec, "--worker_index=0", "--worker_count=2")
    assert "Complete: 10 written" in pixels(spec, "--worker_index=1", "--worker_count=2")
    Path("out").rename("shared")
    encode(spec)
    assert soak.published(Path("shared")) == soak.published(Path("out"))


def test_independent_workers_together_with_leftovers(tmp_path, encode):
    spec = write_shards(12, 2, under=tmp_path)
    arguments = [
        "encode",
        f"--input={spec}",
        f"--output={tmp_path}/shared",
        "--model=pixels",
        "--resolution=16",
    ]
    shares = [(0, 3), (1, 3), (2, 3), (0, 1)]
    workers = [
        soak.start([*arguments, f"--worker_index={i}", f"--worker_count={n}"], tmp_path / "log")
        for i, n in shares
    ]
    assert soak.exit_codes(workers) == [0] * 4, (tmp_path / "log").read_text()
    encode(spec)
    assert soak.published(tmp_path / "shared") == soak.published(tmp_path / "out")
