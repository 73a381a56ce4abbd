"""A caller's NumPy or PyTorch function of the uint8 batch `[n, H, W, 3]`, as an `Encoder`."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from jaxenc.errors import CallerError, describe
from jaxenc.format.floats import is_float
from jaxenc.models.encoders.features import EachFrame
from jaxenc.models.encoders.protocol import Encoder, ItemType, Step

_LARGEST_BATCH = 32


class HostFeatureEncoder(Encoder):
    constants = expected_items = ()
    reads_pictures, items_repeat, runs_on_device, weight_bytes = True, False, False, 0

    def __init__(
        self,
        name: str,
        function: Callable[[np.ndarray], Any],
        sizes: Sequence[tuple[int, int]],
        *,
        store_dtype: str | None,
        batch_size: int | None,
    ) -> None:
        """A record's shapes are settled before its features are computed, so each size is tried here."""
        self.name, self._function, self._batch_size = name, function, batch_size or _LARGEST_BATCH
        self.identity, self.description = {f"features[{name}]": "on the host"}, {}
        self._outputs: dict[tuple[int, ...], tuple[str, tuple[int, ...]]] = {}
        for size in sizes:
            found = self._call(np.zeros((1 if self._outputs else 2, *size, 3), np.uint8))
            dtype = store_dtype or "float16" if is_float(found.dtype) else found.dtype.name
            self._outputs[*size, 3] = dtype, found.shape[1:]
        self.prepare = each_frame = EachFrame(name, self._outputs)
        self.summary, self.overflow_reason = each_frame.summary, each_frame.overflow_reason
        self.on_host = self._compute

    def _compute(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dtype, shape = self._outputs[items.shape[1:]]
        stored, finite = np.empty((len(items), *shape), dtype), np.ones(len(items), bool)
        for start in range(0, len(items), self._batch_size):
            rows = slice(start, start + self._batch_size)
            values = self._call(items[rows].copy())  # The function may change what it is given.
            if values.shape[1:] != shape or not (is_float(dtype) or np.can_cast(values.dtype, dtype)):
                raise CallerError(
                    f"the feature {self.name} gave {values.dtype} {list(values.shape[1:])} for a picture, "
                    f"and {dtype} {list(shape)} for another of its size. It must always give one shape"
                )
            if is_float(dtype):  # NaN compares false.
                fits = abs(values.astype(np.float64)) <= float(ml_dtypes.finfo(dtype).max)
                finite[rows], values = fits.reshape(len(fits), -1).all(axis=1), np.where(fits, values, 0)
            stored[rows] = values
        return stored, finite

    def _call(self, images: np.ndarray) -> np.ndarray:
        batch = f"a batch of uint8 {list(images.shape)}"
        try:
            result = self._function(images)
            if hasattr(result, "detach"):  # PyTorch's, on any device. NumPy can't take its bfloat16.
                result = (result.float() if result.is_floating_point() else result).detach().cpu()
            values = np.asarray(result if hasattr(result, "shape") or isinstance(result, list) else None)
        except Exception as error:
            raise CallerError(f"the feature {self.name} raised on {batch}: {describe(error)}") from error
        is_numbers = values.dtype.kind in "biu" or is_float(values.dtype)
        if not is_numbers or values.shape[:1] != images.shape[:1] or not values.size:
            found = f"{values.dtype} {list(values.shape)}" if values.ndim else f"a {type(result).__name__}"
            raise CallerError(
                f"the feature {self.name} must give one array [n, ...]; for {batch} it gave {found}"
            )
        return values

    def step(self, item: ItemType, platform: str) -> Step:
        raise AssertionError("it has no step on a device")

    def batch_size(self, item: ItemType, device: Any, reserved_bytes: int) -> int:
        return self._batch_size

    def working_bytes(self, item: ItemType) -> int:
        return 0
