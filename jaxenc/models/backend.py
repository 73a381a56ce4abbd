"""How JAX is set up for a job, and the defaults that depend on the chip."""

import contextlib
import math
import os
from pathlib import Path
from typing import Literal

import jax

from jaxenc.errors import RequestError
from jaxenc.models.architecture import Architecture

_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_PER_CPU_DEVICE = 1 << 30
"""A full-size model's activations at 512 px, with room to spare."""


def prepare_backend() -> None:
    """Asks for one CPU device a core, and turns on the compilation cache. The user's settings win.

    Commands call this before JAX starts a backend and before `jax.distributed.initialize`. It
    changes the whole process, so the library's own functions never do.
    """
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and jax.config.jax_num_cpu_devices < 0:
        # This fails if a backend is running already, as when a program calls a command: keep its devices.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cpu_device_count())
    if jax.config.jax_compilation_cache_dir is None and (folder := _cache_folder()):
        jax.config.update("jax_compilation_cache_dir", str(folder))


def cpu_device_count() -> int:
    """One for each core that this process may use, as far as half its memory goes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = min([physical, *_numbers("memory.max"), *_numbers("memory/memory.limit_in_bytes")])
    return max(1, min(cores, memory // 2 // _MEMORY_PER_CPU_DEVICE))


def _numbers(name: str) -> list[int]:
    """The integers in a cgroup file; none if it is absent or says `max`."""
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _cache_folder() -> Path | None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxenc" / "compiled"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def resolve_precision(precision: str) -> Literal["exact", "fast"]:
    """`auto` is `exact` on a CPU and `fast` on an accelerator. Only `auto` starts a backend."""
    if precision == "auto":
        return "exact" if jax.default_backend() == "cpu" else "fast"
    if precision == "exact":
        return "exact"
    if precision == "fast":
        return "fast"
    raise RequestError(f"The precision is {precision!r}; choose auto, exact or fast.")


def default_batch_size(architecture: Architecture, height: int, width: int, precision: str) -> int:
    """Images for each device in one step."""
    work = height * width * architecture.stem_width
    if jax.default_backend() == "cpu":
        return max(1, min(16, (1 << 23) // work))
    return max(1, min(256, (1 << 28) // work))
