"""The float types that `--store_dtype` offers. NumPy doesn't count ml_dtypes' bfloat16 as a float."""

from typing import Any, Literal

import ml_dtypes
import numpy as np

from jaxenc.format.lists import is_array_list

StoreDtype = Literal["float32", "float16", "bfloat16"]


def is_float(dtype: Any) -> bool:
    return np.dtype(dtype).kind == "f" or np.dtype(dtype) == ml_dtypes.bfloat16


def widened(value: Any) -> Any:
    """A bfloat16 array as float32, which loses nothing. PyTorch, .npy, Arrow and HDF5 take only that."""
    if is_array_list(value):
        return list(map(widened, value))
    is_bfloat16 = isinstance(value, np.ndarray) and value.dtype == ml_dtypes.bfloat16
    return value.astype(np.float32) if is_bfloat16 else value


def cast(array: np.ndarray, dtype: str) -> np.ndarray | None:
    """None if a value is too large for `dtype`."""
    array = widened(array)
    return (
        array.astype(dtype) if float(abs(array).max(initial=0)) <= float(ml_dtypes.finfo(dtype).max) else None
    )
