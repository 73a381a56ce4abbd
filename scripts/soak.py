"""Kills many-host jobs at random moments, resumes them on other host counts, and compares the shards.

    python scripts/soak.py --kills=100

The hosts are real processes on loopback, with two CPU devices each. A round starts on 2 hosts and is
killed, resumes on 1 and on 3 and is killed each time, and finishes on 2. Rounds alternate the mesh modes.
With --video the samples are small videos, each of which gives several clips. Other flags go to the job,
such as --buckets=16x16,24x40,48x24, of which two share a program.
"""

import argparse
import io
import multiprocessing
import os
import random
import socket
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
from PIL import Image

_PATIENCE = 120
_SIZES = [(40, 56), (64, 36), (40, 40)]
_LIBRARIES = [
    "jaxenc.cli.jobs",
    "jaxenc.pipeline.step",
    "orbax.checkpoint",
    "tensorflow_datasets",
]


def _command(arguments: Sequence[str], log: str, environment: dict[str, str]) -> None:
    import jax

    from jaxenc.cli.main import run

    os.setsid()
    os.environ.update(environment)
    jax.config.update("jax_num_cpu_devices", int(environment["JAX_NUM_CPU_DEVICES"]))
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = ["jaxenc", *arguments]
    run()


def start(arguments: Sequence[str], log: Path, *, devices: int = 2) -> BaseProcess:
    """`jaxenc ARGUMENTS`, forked from a process that has imported the libraries and started nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices)}
    process = context.Process(target=_command, args=(arguments, str(log), environment))
    process.start()
    return process


def with_flags(arguments: Sequence[str], *flags: str) -> list[str]:
    """`flags` replace those of the same names."""
    names = {flag.partition("=")[0] for flag in flags}
    return [*(word for word in arguments if word.partition("=")[0] not in names), *flags]


def start_hosts(count: int, arguments: Sequence[str], log: Path) -> list[BaseProcess]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator_address=127.0.0.1:{probe.getsockname()[1]}", f"--process_count={count}"]
    return [start([*arguments, *cluster, f"--process_id={index}"], log) for index in range(count)]


def exit_codes(processes: Sequence[BaseProcess]) -> list[int | None]:
    """None for one that hung, and had to be killed."""
    deadline = time.monotonic() + _PATIENCE
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def receipts(output: Path) -> int:
    return len(list(output.glob("jaxenc-progress/receipts/*/*.json")))


def wait_for_receipts(output: Path, count: int, processes: Sequence[BaseProcess]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while receipts(output) < count and any(p.is_alive() for p in processes) and time.monotonic() < deadline:
        time.sleep(0.005)


def _jpeg(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


def _video(pixels: np.ndarray, rate: int, count: int) -> bytes:
    """`count` frames in which the picture scrolls."""
    import av

    file, (height, width, _) = io.BytesIO(), pixels.shape
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=rate, width=width, height=height, pix_fmt="yuv420p")
        for shift in range(count):
            frame = av.VideoFrame.from_ndarray(np.roll(pixels, shift, 1), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def make_job(folder: Path, shards: int = 48, *, video: bool = False) -> list[str]:
    """Shards of unequal sizes, some empty, some with a broken picture; and the flags that encode them."""
    rng = np.random.default_rng(0)
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:03d}.tar", "w") as archive:
            for number in range((5 * shard + 3) % 13 // (2 if video else 1)):
                pixels = rng.integers(0, 256, (*_SIZES[(shard + number) % 7 % 3], 3), np.uint8)
                rate, seconds = (4, 6, 10)[number % 3], 1 + (shard + number) % 2
                data = _video(pixels, rate, rate * seconds) if video else _jpeg(pixels)
                data = b"broken" if number == (4 if video else 9) else data
                header = tarfile.TarInfo(f"{shard}-{number}.{'mp4' if video else 'jpg'}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    flags = ["--model=tiny", "--resolution=32", "--crop=random", "--flip", "--batch_size=2"]
    if video:  # Two or four clips a file.
        flags += ["--frames=2", "--fps=4", "--clips=all"]
    return ["encode", f"--input={folder}/*.tar", *flags]


def published(output: Path) -> dict[str, bytes]:
    """Every file of the dataset, temporary ones too, but for the progress."""
    paths = {str(path.relative_to(output)): path for path in output.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if not name.startswith("jaxenc-progress")}


def play_round(job: Sequence[str], output: Path, mesh: str, rng: random.Random) -> int:
    """Returns how many of its three kills struck a job that was still unfinished."""
    arguments, log, struck = [*job, f"--output={output}", f"--mesh={mesh}"], output.with_suffix(".log"), 0
    for count in (2, 1, 3):
        target = receipts(output) + rng.randint(1, 8)
        hosts = start_hosts(count, arguments, log)
        if rng.random() < 0.8:
            wait_for_receipts(output, target, hosts)
            time.sleep(rng.uniform(0, 0.02))
        else:  # While they start up, plan or compile.
            time.sleep(rng.uniform(0, 1.5))
        for host in rng.sample(hosts, count):
            host.kill()
            time.sleep(rng.uniform(0, 0.01))
        exit_codes(hosts)
        struck += not (output / "manifest.json").exists()
    if (codes := exit_codes(start_hosts(2, arguments, log))) != [0, 0]:
        raise AssertionError(f"the last run's hosts exited {codes}:\n{log.read_text()[-3000:]}")
    return struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="Kills that must strike an unfinished job.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--video", action="store_true", help="Encode videos, with several clips a file.")
    options, more = parser.parse_known_args()
    rng, struck, rounds = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ.update(JAX_PLATFORMS="cpu", XDG_CACHE_HOME=str(folder / "cache"))
        job = with_flags(make_job(folder, video=options.video), *more)
        if exit_codes([start([*job, f"--output={folder}/clean"], folder / "clean.log")]) != [0]:
            sys.exit((folder / "clean.log").read_text())
        while struck < options.kills:
            output, mesh = folder / f"round{rounds}", ("host", "pod")[rounds % 2]
            struck, rounds = struck + play_round(job, output, mesh, rng), rounds + 1
            if published(output) != published(folder / "clean"):
                sys.exit(f"round {rounds} (--mesh={mesh}) differs from the clean run")
            print(f"{rounds} rounds, {struck} kills: all files equal the clean run's", flush=True)


if __name__ == "__main__":
    main()
