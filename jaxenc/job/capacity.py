"""Fits a job to this machine's cores, memory, disk and descriptors. None of it changes the output."""

import contextlib
import math
import os
import resource
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxenc import machine
from jaxenc.errors import StorageError
from jaxenc.job.plan import Plan
from jaxenc.progress import Log
from jaxenc.sources.base import Input
from jaxenc.storage import locations
from jaxenc.storage.store import Store
from jaxenc.threads import in_parallel
from jaxenc.wording import byte_size, counted

_MOST_PROCESSES = 16  # Each has a shard open, which a preemption loses. Their threads use the other cores.
_WORTH_PROCESSES = 5000  # Samples. Starting a process takes seconds.
_MEMORY_A_PROCESS = 1 << 30
_SHARED_MEMORY_A_PROCESS = 64 << 20
_DESCRIPTORS_A_PROCESS, _SPARE_DESCRIPTORS = 32, 256  # In the main process: pipes, chunks and a shard.
_MOST_BACKLOG = 8
_DISK_SHARE = 0.7
_SAMPLES_IN_A_STREAM = 10_000  # A guess, for a pipe or a server. It is img2dataset's default.
_UNITS_MEASURED = 20


class Capacity(NamedTuple):
    processes: int
    """Loader processes, each with one shard open. With 0 a thread loads, and one shard is open."""
    threads: int
    """That decode, in each."""
    budget: int
    """The bytes that samples may take while they are prepared, in each."""
    backlog: int
    """Finished shards that may wait to be published."""


class Estimate(NamedTuple):
    samples: int
    sample_bytes: int
    largest_unit: int
    """In samples."""
    least_share: float = 0.0
    """The share of the estimated bytes that is as good as sure."""
    is_counted: bool = True
    """False if the length of a stream was guessed."""

    def describe(self) -> str:
        each = f"{byte_size(self.sample_bytes)} a sample"
        return f"{byte_size(self.samples * self.sample_bytes)}, at {each}" if self.is_counted else each


def estimate(plan: Plan, inputs: Sequence[Input], numbers: Iterable[int]) -> Estimate:
    """Of those of the plan's units. Some of the tars stand for the rest."""
    units = [plan.units[number] for number in numbers]
    counted_units = [unit.size for unit in units if unit.size is not None]
    others = [inputs[unit.input].url for unit in units if unit.size is None]
    sizes = in_parallel(_size_if_known, others[:: 1 + len(others) // _UNITS_MEASURED])
    guessed = [_SAMPLES_IN_A_STREAM if size is None else size // max(1, plan.sample_bytes) for size in sizes]
    samples = sum(counted_units) + sum(guessed) * len(others) // max(1, len(guessed))
    each, least = plan.record_size
    share = 0.0 if None in sizes else least / max(1, each)
    if others or any(inputs[unit.input].format == "webdataset" for unit in units):
        share /= 2  # The count goes by the size of the first samples, and later ones may be larger.
    return Estimate(samples, each, max([*counted_units, *guessed], default=0), share, None not in sizes)


def _size_if_known(url: str) -> int | None:
    with contextlib.suppress(StorageError):  # Its unit will fail, and the others go on.
        return locations.size_of(url)
    return None


def fit(
    size: Estimate,
    units: int,
    free_disk: int,
    asked: int | None,
    *,
    model_on_cpu: bool,
    log: Log,
) -> Capacity:
    cores = machine.usable_cores()
    shards_on_disk = int(_DISK_SHARE * free_disk) // max(1, size.largest_unit * size.sample_bytes)
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limits = {
        "the free disk": shards_on_disk - max(1, min(_MOST_BACKLOG, shards_on_disk // 4)),
        "the limit on open files": (descriptors - _SPARE_DESCRIPTORS) // _DESCRIPTORS_A_PROCESS,
        "/dev/shm": _free_shared_memory() // _SHARED_MEMORY_A_PROCESS,
    }
    if descriptors == resource.RLIM_INFINITY:
        del limits["the limit on open files"]
    tightest = min(limits, key=lambda name: limits[name])
    most = max(0, limits[tightest])
    if asked is None:
        # A model on the CPU is far slower than decoding, and a few threads keep up with it.
        is_worthwhile = not model_on_cpu and cores >= 4 and size.samples > _WORTH_PROCESSES
        wanted = min(
            cores * 3 // 4, _MOST_PROCESSES, machine.host_memory() // 4 // _MEMORY_A_PROCESS, most, units
        )
        processes = wanted if is_worthwhile and wanted > 1 else 0
    else:
        processes = min(asked, most, units)
        if processes < min(asked, units):
            log(f"warning: --loader_workers is lowered to {processes}: {tightest} allows no more.")
    decoders = min(8, 1 + cores // 4) if model_on_cpu and not processes else cores
    threads = math.ceil(decoders / max(1, processes))
    budget = min(max(256 << 20, decoders * (96 << 20)), 8 << 30, machine.host_memory() // 4)
    backlog = max(0, min(_MOST_BACKLOG, shards_on_disk - max(1, processes)))
    return Capacity(processes, threads, budget // max(1, processes), backlog)


def shortage(size: Estimate, store: Store) -> tuple[str | None, bool]:
    """Why the output may not fit, if so, with the remedy; and whether that is as good as sure."""
    free = free_bytes(store)
    if store.is_local:
        what, needed = "the output", size.samples * size.sample_bytes
        remedy = "Free some room, or give an --output on a larger disk or in a bucket"
    else:  # Each shard passes through this disk.
        what, needed = (
            f"a shard of {counted(size.largest_unit, 'sample')}",
            size.largest_unit * size.sample_bytes,
        )
        remedy = (
            "Free some room, set TMPDIR to a larger disk, or give a lower --shard_size with a new --output"
        )
    if needed <= free:
        return None, False
    disk = f"the disk of {_staging_place(store)} has {byte_size(free)} free"
    return (
        f"{what} needs an estimated {byte_size(needed)}, and {disk}. {remedy}",
        needed * size.least_share > free,
    )


def _staging_place(store: Store) -> str:
    return store.url if store.is_local else tempfile.gettempdir()


def free_bytes(store: Store) -> int:
    """On the disk where shards are written before they are published."""
    nearest = os.path.abspath(_staging_place(store))
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    return shutil.disk_usage(nearest).free


def _free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 1 << 40
