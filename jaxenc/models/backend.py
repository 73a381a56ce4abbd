"""How JAX is set up for a job, and the defaults that depend on the chip."""

import contextlib
import os
from typing import Any, cast, get_args

import jax

from jaxenc.errors import RequestError
from jaxenc.machine import host_memory, usable_cores
from jaxenc.models.families.protocol import Precision
from jaxenc.storage.cache import user_folder

_FAST_TF32 = ("8.0", "9.", "10.")
"""The compute capabilities of the A100, H100 and B200. On others, two TF32 passes gain nothing on float32."""
_MEMORY_PER_CPU_DEVICE = 1 << 30
"""A full-size model's activations at 512 px, with room to spare."""


def prepare_backend() -> None:
    """Asks for one CPU device a core, and turns on the compilation cache. The user's settings win.

    Commands call this before JAX starts a backend and before `jax.distributed.initialize`. It
    changes the whole process, so the library's own functions never do.
    """
    flags = os.environ.get("XLA_FLAGS", "")
    # XLA uses only half of an AVX-512 register unless asked. A value that isn't flags names a file of them.
    if "xla_cpu_prefer_vector_width" not in flags and flags.lstrip()[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_prefer_vector_width=512".strip()
    if "xla_force_host_platform_device_count" not in flags and jax.config.values["jax_num_cpu_devices"] < 0:
        # This fails if a backend is running already, as when a program calls a command: keep its devices.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cpu_device_count())
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):
            os.makedirs(folder := user_folder("compiled"), exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", folder)


def cpu_device_count() -> int:
    """One for each core that this process may use, as far as half its memory goes."""
    return max(1, min(usable_cores(), host_memory() // 2 // _MEMORY_PER_CPU_DEVICE))


def resolve_precision(precision: str) -> Precision:
    """`auto` is `balanced` where that is faster than `exact`. Only `auto` starts a backend."""
    if precision != "auto":
        if precision not in get_args(Precision):
            raise RequestError(f"The precision is {precision!r}; choose auto, exact, balanced or fast.")
        return cast(Precision, precision)
    if jax.default_backend() == "cpu":
        return "exact"
    capability = getattr(jax.local_devices()[0], "compute_capability", None)
    return "exact" if capability and not capability.startswith(_FAST_TF32) else "balanced"


def compiler_options(device: Any, batch_shape: tuple[int, ...]) -> dict[str, Any]:
    """What to give `jax.jit` as `compiler_options` for a step that runs on this `jax.Device`."""
    if device.platform == "gpu":
        # Sharded, each host tunes a part of a program and waits for the others' parts. Hosts meet their
        # shapes in different orders, so each would wait for another.
        return {"xla_gpu_shard_autotuning": False}
    is_many_stills = len(batch_shape) == 4 and batch_shape[0] >= 8 and batch_shape[1] > 1  # Not flat ones.
    if device.device_kind == "TPU v5 lite" and is_many_stills:
        # A v5e has 128 MB of vector memory, and by default lets one operation use 16. With 32 the
        # convolutions take larger windows, and the compiler's estimate for f16 falls by 5%. It unrolls
        # each window, so compiling takes twice as long, which is too long for the tiles of large items.
        return {"xla_tpu_scoped_vmem_limit_kib": 32 * 1024}
    return {}


def device_memory(device: Any) -> int | None:
    """The bytes that JAX may use on an accelerator, if that is known."""
    try:
        return (device.memory_stats() or {}).get("bytes_limit")
    except jax.errors.JaxRuntimeError:  # A TPU that is only described, for `jaxenc tpu compile`.
        return getattr(device, "device_memory_bytes_limit", None)
