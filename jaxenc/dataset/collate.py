"""A list of records to one batch of arrays, whose names and shapes are the same for every batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxenc.errors import RequestError

_SCALARS = {"int": np.int64, "float": np.float32, "bool": np.bool_}


class Collate:
    """See `training_batches` for the arguments."""

    def __init__(
        self,
        manifest: dict[str, Any],
        names: Sequence[str] | None,
        flat: bool,
        lengths: Mapping[str, int],
        scale: ArrayLike | None,
        shift: ArrayLike | None,
    ) -> None:
        self._model, self._flat, self._known = manifest["model"], flat, manifest["fields"]
        chosen = self._known if names is None else [names] if isinstance(names, str) else names
        self._fields = {name: self._known[name] for name in map(self._stored_name, chosen)}
        self._optional = {
            name for name, field in self._fields.items() if field["count"] < manifest["written"]
        }
        self._lengths = {self._stored_name(name): length for name, length in lengths.items()}
        for name, length in self._lengths.items():
            field = self._known[name]
            if length < 1 or not field.get("shape") or ("role" in field and not self._is_clip(field)):
                raise RequestError(f"lengths[{name!r}] must be positive, and for a clip or an array")
        self._scale: Any = self._model["scale"] if scale is None else np.asarray(scale, np.float32)
        self._shift: Any = self._model["shift"] or 0.0 if shift is None else np.asarray(shift, np.float32)
        if self._scale is None and any(map(self._is_moments, self._fields.values())):
            raise RequestError(
                f"the files of {self._model['name']} give no scale for latents; pass scale= (1.0 for none)"
            )

    def _stored_name(self, name: str) -> str:
        """A field may be asked for by its name in the batch."""
        for stored in (name, name.removesuffix("_latents") + "_moments"):
            if stored in self._known:
                return stored
        raise RequestError(f"the dataset has no field {name!r}, only {', '.join(self._known)}")

    def _is_moments(self, field: dict[str, Any]) -> bool:
        return field.get("role") == "codes" and self._model["kind"] == "kl"

    def _is_clip(self, field: dict[str, Any]) -> bool:
        still = len(self._model["view_shape"]) + len(self._model["frame_shape"])
        return field.get("role") == "codes" and len(field["shape"]) > still

    def __call__(self, records: list[dict[str, Any]], rng: np.random.Generator) -> dict[str, np.ndarray]:
        # One draw serves all the fields of a record, so that pairs and masks stay aligned.
        views = rng.integers(self._model["view_shape"] or 1, size=len(records))
        starts = rng.random(len(records))
        batch = {}
        array: np.ndarray
        for name, field in self._fields.items():
            values = [record[name] for record in records]
            mask = np.array([value is not None for value in values]) if name in self._optional else None
            if "role" in field and self._model["view_shape"]:
                values = [v if v is None else v[view] for v, view in zip(values, views, strict=True)]
            if field["type"] in _SCALARS:
                array = np.array([value or 0 for value in values], _SCALARS[field["type"]])
            elif field["type"] != "tensor":
                array, mask = np.fromiter(values, object, len(values)), None
            else:
                array, mask = self._stack(name, field, values, starts, mask)
                if field.get("role") == "codes":
                    name, array = self._for_training(name, array, mask, rng)
            batch[name] = array
            if mask is not None:
                batch[self._unused(f"{name}_mask")] = mask
        return batch

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in self._fields else name

    def _stack(
        self, name: str, field: dict[str, Any], values: list[Any], starts: np.ndarray, present: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The mask runs along the first axis that varies. If none does, it says who has the field."""
        view_axes = len(self._model["view_shape"]) if "role" in field else 0
        shape, largest = field["shape"][view_axes:], field["largest"][view_axes:]
        if None not in shape and name not in self._lengths:
            blank = None if present is None else np.zeros(shape, field["dtype"])
            return np.array([blank if value is None else value for value in values]), present
        axis, is_clip = shape.index(None) if None in shape else 0, self._is_clip(field)
        length = largest[axis] = self._lengths.get(name, largest[axis])
        array, mask = np.zeros((len(values), *largest), field["dtype"]), np.zeros((len(values), length), bool)
        for row, value in enumerate(values):
            if value is not None:
                first = int(starts[row] * (max(0, len(value) - length) + 1)) if is_clip else 0
                value = value[(slice(None),) * axis + (slice(first, first + length),)]
                array[row][tuple(map(slice, value.shape))] = value
                mask[row, : value.shape[axis]] = True
        return array, mask

    def _for_training(
        self, name: str, array: np.ndarray, mask: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[str, np.ndarray]:
        if self._flat:
            grid = array.ndim - len(self._model["frame_shape"])
            array = array.reshape(*array.shape[:grid], -1, *array.shape[grid + 2 :])
        if self._model["kind"] != "kl":
            return name, array.astype(np.int32) if self._model["kind"] == "vq" else array
        mean, log_variance = np.split(array, 2, axis=-1)
        noise = rng.standard_normal(mean.shape, np.float32)
        latents = (mean + np.exp(0.5 * np.clip(log_variance, -30, 20)) * noise - self._shift) * self._scale
        if mask is not None:
            latents[~mask] = 0
        return self._unused(f"{name.removesuffix('_moments')}_latents"), latents
