"""The one compiled step of a job, sharded over this host's devices or over the whole pod's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxenc.errors import UnitError
from jaxenc.job.batching import Result
from jaxenc.models.backend import compiler_options, default_batch_size, usable_devices
from jaxenc.models.steps import encode_step
from jaxenc.models.tokenizer import Tokenizer


class MeshStep:
    def __init__(
        self, tokenizer: Tokenizer, size: tuple[int, int], dtype: str, batch_size: int | None, *, pod: bool
    ) -> None:
        model = tokenizer.autoencoder
        assert model is not None
        self.batch_size = batch_size or default_batch_size(model.architecture, *size, tokenizer.precision)
        mesh = Mesh(np.array(jax.devices() if pod else usable_devices(model.architecture, *size)), ["data"])
        self.shape = (self.batch_size * len(mesh.local_devices), *size, 3)
        self._by_image, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
        self._whole_shape = (self.batch_size * mesh.size, *size, 3)
        encode, params = encode_step(model, tokenizer.pixel_range, tokenizer.precision, jax.default_backend())

        def step(params: Any, images: jax.Array) -> tuple[jax.Array, jax.Array]:
            codes, finite = encode(params, images)
            return codes.astype(dtype), finite

        sharded = jax.shard_map(
            step, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=False
        )
        images = jax.ShapeDtypeStruct(self._whole_shape, np.uint8, sharding=self._by_image)
        with self._explaining_memory():
            self._params = jax.tree.map(lambda leaf: _place(np.asarray(leaf), everywhere), params)
            options = compiler_options(jax.local_devices()[0])
            self._step = jax.jit(sharded, compiler_options=options).lower(self._params, images).compile()

    def submit(self, batch: np.ndarray) -> Any:
        with self._explaining_memory():
            images = jax.make_array_from_process_local_data(self._by_image, batch, self._whole_shape)
            outputs = self._step(self._params, images)
            for shard in (shard for output in outputs for shard in output.addressable_shards):
                shard.data.copy_to_host_async()
            return outputs

    def collect(self, submitted: Any) -> Result:
        with self._explaining_memory():
            return Result(*map(_local_part, submitted))

    @contextlib.contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error) and "out of memory" not in str(error).lower():
                raise
            remedy = f"--batch_size={self.batch_size // 2}" if self.batch_size > 1 else "a lower --resolution"
            raise UnitError(
                f"the device ran out of memory at --batch_size={self.batch_size}; try {remedy}"
            ) from None


def _place(whole: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])


def _local_part(array: jax.Array) -> np.ndarray:
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.asarray(shard.data) for shard in shards])
