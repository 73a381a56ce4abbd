"""Which devices a process should take, and what to say of those that JAX found."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PCI = Path("/sys/bus/pci/devices")
_GPU_FILES = "/dev/nvidia[0-9]*"
_GOOGLE = "0x1ae0"
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def device_kind() -> str:
    import jax

    return str(jax.local_devices()[0].device_kind)


def describe_devices() -> Iterator[str]:
    import jax

    local, hosts = jax.local_devices(), jax.process_count()
    others = f", of {jax.device_count()} on {hosts} hosts" if hosts > 1 else ""
    yield f"Devices: {len(local)} x {local[0].device_kind}{others}."
    if local[0].platform == "cpu" and (found := _accelerator()):
        chip, extra = found
        remedy = f"Install jaxenc with its {extra}, and check that no other process holds the {chip}"
        if jax.config.values["jax_platforms"] == "cpu":
            remedy = "JAX_PLATFORMS=cpu asks for that"
        yield f"warning: this machine has a {chip}, but JAX runs on the CPU, which is far slower. {remedy}."


def _accelerator() -> tuple[str, str] | None:
    if _visible_gpus():
        return "GPU", "[cuda] extra, or [cuda12] for a driver older than 580"
    for device in _PCI.glob("*"):
        try:
            vendor, chip = ((device / name).read_text().strip() for name in ("vendor", "device"))
        except OSError:
            continue
        if vendor == _GOOGLE and chip in _TPU_CHIPS:
            return "TPU", "[tpu] extra"
    return None


def _visible_gpus() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return len(glob.glob(_GPU_FILES))
    return sum(1 for name in visible.split(",") if name.strip() not in ("", "-1", "NoDevFiles"))


def local_gpu_ids() -> list[int] | None:
    """This task's share of its node's GPUs. Under Slurm or Open MPI, JAX alone would give it just one."""
    gpus, place = _visible_gpus(), _place_on_node()
    if not gpus or place is None or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    task, tasks = place
    if gpus < tasks or "SLURM_GPUS_PER_TASK" in os.environ:  # It sees only its own already.
        return list(range(gpus))
    return list(range(gpus * task // tasks, gpus * (task + 1) // tasks))


def _place_on_node() -> tuple[int, int] | None:
    """This task's number among those on its node, and how many they are."""
    variables = os.environ
    try:
        if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
            return int(variables["OMPI_COMM_WORLD_LOCAL_RANK"]), int(variables["OMPI_COMM_WORLD_LOCAL_SIZE"])
        # `2(x3),1` is two tasks on each of three nodes, and one on a fourth.
        listed = variables.get("SLURM_STEP_TASKS_PER_NODE") or variables["SLURM_TASKS_PER_NODE"]
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
        by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
        return int(variables["SLURM_LOCALID"]), by_node[int(variables.get("SLURM_NODEID", 0))]
    except (LookupError, ValueError):
        return None
