"""Choices that change a job's speed and never its output."""

import os
import shutil

from jaxenc.job.lane import Lane
from jaxenc.machine import usable_cores
from jaxenc.storage import locations

_SHARED_MEMORY_A_WORKER = 64 << 20
_WORTH_PROCESSES = 5000  # Samples. Starting a worker takes seconds.
_BYTES_A_SAMPLE = 50_000


def loader_size(lane: Lane, asked: int | None, *, model_on_cpu: bool) -> tuple[int, int]:
    """How many worker processes (0: none), and how many decoding threads in each."""
    cores = usable_cores()
    workers = asked
    if workers is None:
        # A model on the CPU is far slower than decoding, and a few threads keep up with it.
        wanted = not model_on_cpu and cores >= 4 and len(lane.units) > 1 and _is_large(lane)
        room = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 1 << 40
        workers = min(cores * 3 // 4, room // _SHARED_MEMORY_A_WORKER) if wanted else 0
    workers = min(workers, len(lane.units))
    if workers:
        return workers, max(1, min(8, cores // workers))
    return 0, min(8, 1 + cores // 4 if model_on_cpu else cores)


def _is_large(lane: Lane) -> bool:
    samples = 0
    for _, unit in lane.units:
        url = lane.inputs[unit.input].url
        if unit.size is None and locations.scheme(url):
            return True
        samples += unit.size or (locations.size_of(url) or 0) // _BYTES_A_SAMPLE
        if samples > _WORTH_PROCESSES:
            return True
    return False
