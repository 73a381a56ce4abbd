"""An encoder's step, compiled for one shape and sharded over this host's devices or the whole pod's."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxenc.errors import UnitError
from jaxenc.machine import host_memory
from jaxenc.models import sharding
from jaxenc.models.backend import compiler_options
from jaxenc.models.encoders.protocol import Encoder, ItemType, Step
from jaxenc.pipeline.batching import Result
from jaxenc.pipeline.chunks import StepKey
from jaxenc.wording import counted


def mesh_for(step: Step, devices: Sequence[Any]) -> Mesh:
    """Where weights are sharded, a second axis runs along each group of one host's devices."""
    if (group := sharding.group_size(step.params)) == 1:
        return Mesh(np.array(devices), ["data"])
    by_host = sorted(devices, key=lambda device: device.process_index)
    return Mesh(np.array(by_host).reshape(-1, group), ["data", sharding.AXIS])


def sharded_step(step: Step, mesh: Mesh) -> Any:
    """Each device has its own items, and all the weights but those that are `Sharded`."""
    by_item = P(mesh.axis_names)
    specs: dict[str, Any] = {
        "in_specs": (sharding.partition_specs(step.params), by_item),
        "out_specs": by_item,
    }
    return jax.shard_map(step.function, mesh=mesh, check_vma=False, **specs)


def compile_step(step: Step, item: ItemType, batch_size: int, devices: Sequence[Any]) -> Any:
    """Only shapes are needed, so the devices may be those of a slice that is merely described."""
    mesh = mesh_for(step, devices)

    def outline(x: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    params = jax.tree.map(outline, step.params, sharding.partition_specs(step.params))
    items = outline(
        jax.ShapeDtypeStruct((batch_size * mesh.size, *item.shape), item.dtype), P(mesh.axis_names)
    )
    options = compiler_options(devices[0], (batch_size, *item.shape))
    return jax.jit(sharded_step(step, mesh), compiler_options=options).lower(params, items).compile()


def reserved_bytes(encoders: Sequence[Encoder], key: StepKey) -> int:
    """The other encoders' weights, on one device."""
    return sum(one.weight_bytes for n, one in enumerate(encoders) if n != key.encoder and one.runs_on_device)


def batch_size_for(encoders: Sequence[Encoder], key: StepKey, device: Any) -> int:
    return encoders[key.encoder].batch_size(key.item, device, reserved_bytes(encoders, key))


def memory_remedy(encoder: Encoder, batch_size: int) -> str:
    """What to say of a step that is too large for its device. --batch_size counts pictures only."""
    if not encoder.reads_pictures:
        problem = f"{encoder.name} on {counted(batch_size, 'caption')}"
        return f"{problem}; try --precision=fast, a lower --text_length or a chip with more memory"
    smaller = (
        f"--batch_size={batch_size // 2}" if batch_size > 1 else "a lower --resolution, or --precision=fast"
    )
    return f"{encoder.name} at --batch_size={batch_size}; try {smaller}"


class Devices:
    """Makes a job's steps. Each weight is put on the devices once, however many steps use it."""

    def __init__(self, encoders: Sequence[Encoder], *, pod: bool = False) -> None:
        self._encoders, self._pod = encoders, pod
        self._placed: dict[tuple[int, int], tuple[Any, jax.Array]] = {}

    def size(self, key: StepKey) -> int:
        """The items in this host's batch."""
        devices = jax.local_devices() if self._pod else _local_devices(self._encoders[key.encoder], key.item)
        return batch_size_for(self._encoders, key, devices[0]) * len(devices)

    def step(self, key: StepKey) -> "MeshStep":
        encoder = self._encoders[key.encoder]
        devices = jax.devices() if self._pod else _local_devices(encoder, key.item)
        batch_size = batch_size_for(self._encoders, key, jax.local_devices()[0])
        step = encoder.step(key.item, jax.default_backend())
        mesh, remedy = mesh_for(step, devices), memory_remedy(encoder, batch_size)
        with _explaining_memory(remedy):
            specs = sharding.partition_specs(step.params)
            params = jax.tree.map(lambda leaf, spec: self._place(leaf, spec, mesh), step.params, specs)
            compiled = compile_step(step, key.item, batch_size, devices)
        return MeshStep(compiled, params, mesh, batch_size, remedy)

    def _place(self, leaf: Any, spec: P, mesh: Mesh) -> jax.Array:
        if (name := (id(leaf), mesh.size)) not in self._placed:
            whole, layout = np.asarray(leaf), NamedSharding(mesh, spec)
            placed = jax.make_array_from_callback(whole.shape, layout, lambda index: whole[index])
            self._placed[name] = leaf, placed  # The leaf is kept, so that no other gets its id.
        return self._placed[name][1]


def _local_devices(encoder: Encoder, item: ItemType) -> list[Any]:
    """CPU devices share the host's memory, so large items may get fewer of them."""
    devices = jax.local_devices()
    if devices[0].platform != "cpu":
        return devices
    return devices[: max(1, host_memory() // 2 // max(1, encoder.working_bytes(item)))]


class MeshStep:
    def __init__(self, compiled: Any, params: Any, mesh: Mesh, batch_size: int, remedy: str) -> None:
        self._compiled, self._params, self._remedy = compiled, params, remedy
        self._by_item, self._whole_size = NamedSharding(mesh, P(mesh.axis_names)), batch_size * mesh.size
        self.size = batch_size * len(mesh.local_devices)

    def submit(self, batch: np.ndarray) -> Any:
        with _explaining_memory(self._remedy):
            shape = (self._whole_size, *batch.shape[1:])
            items = jax.make_array_from_process_local_data(self._by_item, batch, shape)
            outputs, finite = self._compiled(self._params, items)
            for shard in (shard for output in (*outputs, finite) for shard in output.addressable_shards):
                shard.data.copy_to_host_async()
            return outputs, finite

    def collect(self, submitted: Any) -> Result:
        outputs, finite = submitted
        with _explaining_memory(self._remedy):
            return Result([_local_part(output) for output in outputs], _local_part(finite))


@contextlib.contextmanager
def _explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
            raise
        raise UnitError(f"the device ran out of memory for {remedy}") from None


def _local_part(array: jax.Array) -> np.ndarray:
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.asarray(shard.data) for shard in shards])
