"""A caller's JAX function of the uint8 batch `[n, H, W, 3]`, as an `Encoder`."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc.errors import CallerError, describe
from jaxenc.format.specs import OTHER, TIME, VIEW, Spec
from jaxenc.models.encoders.protocol import CutSample, Encoder, ItemType, Step, Task

_PIXELS_IN_A_BATCH = {"cpu": 1 << 18, "other": 1 << 21}
_BYTES_A_PIXEL = 1024  # A guess at a feature's activations.


@dataclasses.dataclass(frozen=True)
class EachFrame:
    name: str
    outputs: Mapping[tuple[int, ...], tuple[str, tuple[int, ...]]]
    """By a frame's shape, the dtype and shape of its feature."""

    @property
    def summary(self) -> str:
        dtype, shape = next(iter(self.outputs.values()))
        return f"Feature {self.name}: {dtype} {list(shape)}"

    @property
    def overflow_reason(self) -> str:
        remedy = "; try store_dtype='float32'" if next(iter(self.outputs.values()))[0] == "float16" else ""
        return f"the feature {self.name} gave non-finite values{remedy}"

    def __call__(self, sample: CutSample) -> list[Task]:
        tasks = []
        for picture, views, has_view_axis, is_clip, *_ in sample.pictures:
            dtype, shape = self.outputs[views[0][0].shape]
            leading = {VIEW: len(views)} if has_view_axis else {}
            if is_clip:
                leading[TIME] = len(views[0])
            spec = Spec(dtype, (*leading.values(), *shape), (*leading, *[OTHER] * len(shape)), "feature")
            field = self.name if picture == "image" else f"{picture}_{self.name}"
            tasks.append(Task([frame for view in views for frame in view], ((field, spec),)))
        return tasks


class FeatureEncoder(Encoder):
    constants = ()
    reads_pictures, items_repeat, runs_on_device = True, False, True

    def __init__(
        self,
        name: str,
        function: Callable[[Any], Any],
        sizes: Sequence[tuple[int, int]],
        *,
        store_dtype: str | None,
        batch_size: int | None,
    ) -> None:
        """The arrays in a `jax.tree_util.Partial`, or in any callable pytree, are the function's weights."""
        import jax

        self.name, self._batch_size = name, batch_size
        leaves, self._tree = jax.tree.flatten(function)
        is_weight = [isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves]
        self._weights = [leaf if weight else None for leaf, weight in zip(leaves, is_weight, strict=True)]
        self._others = [None if weight else leaf for leaf, weight in zip(leaves, is_weight, strict=True)]
        arrays = [np.asarray(leaf) for leaf in self._weights if leaf is not None]
        digest = hashlib.sha256(repr([(array.dtype.name, array.shape) for array in arrays]).encode())
        for array in arrays:
            digest.update(array.tobytes())
        self.weight_bytes = sum(array.nbytes for array in arrays)
        self.description = {}
        self.identity = {f"features[{name}]": f"weights {digest.hexdigest()[:16]}"}
        outputs: dict[tuple[int, ...], tuple[str, tuple[int, ...]]]
        outputs = {(*size, 3): self._output(size, store_dtype or "float16") for size in sizes}
        self.prepare = self._each_frame = EachFrame(name, outputs)
        self.expected_items = [ItemType(shape, "uint8") for shape in outputs if len(outputs) == 1]
        self.summary, self.overflow_reason = self._each_frame.summary, self._each_frame.overflow_reason

    def _call(self, weights: list[Any], images: Any) -> Any:
        import jax

        leaves = (
            other if weight is None else weight for weight, other in zip(weights, self._others, strict=True)
        )
        try:
            return jax.tree.unflatten(self._tree, leaves)(images)
        except Exception as error:
            batch = f"a batch of uint8 {list(images.shape)}"
            raise CallerError(
                f"the feature {self.name} raised on {batch}: {describe(error)}. JAX traces the functions in "
                "features=, so give one that uses PyTorch or NumPy in host_features="
            ) from error

    def _output(self, size: tuple[int, int], float_dtype: str) -> tuple[str, tuple[int, ...]]:
        import jax
        import jax.numpy as jnp

        found = jax.eval_shape(self._call, self._weights, jax.ShapeDtypeStruct((3, *size, 3), np.uint8))
        if not isinstance(found, jax.ShapeDtypeStruct) or found.shape[:1] != (3,) or 0 in found.shape:
            raise CallerError(
                f"the feature {self.name} must give one array [n, ...]; for n = 3 it gave {found}"
            )
        return float_dtype if jnp.issubdtype(found.dtype, jnp.floating) else found.dtype.name, found.shape[1:]

    def step(self, item: ItemType, platform: str) -> Step:
        import jax.numpy as jnp

        from jaxenc.models.steps import for_platform

        def step(weights: list[Any], images: Any) -> tuple[tuple[Any, ...], Any]:
            values, dtype = self._call(weights, images), np.dtype(self._each_frame.outputs[item.shape][0])
            # Before the cast, which a compiler may leave out of a test. NaN compares false.
            largest = jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float32).max
            fits = jnp.abs(values).astype(np.float32) <= np.float32(largest)
            return (values.astype(dtype),), fits.reshape(len(fits), -1).all(axis=1)

        return Step(for_platform(step, platform), self._weights)

    def batch_size(self, item: ItemType, device: Any, reserved_bytes: int) -> int:
        pixels = _PIXELS_IN_A_BATCH["cpu" if device.platform == "cpu" else "other"]
        return self._batch_size or max(1, min(32, pixels // math.prod(item.shape[:2])))

    def working_bytes(self, item: ItemType) -> int:
        return _BYTES_A_PIXEL * math.prod(item.shape[:2])
