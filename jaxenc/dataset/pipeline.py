"""`training_batches`: the grain pipeline that a trainer wants from an encoded dataset."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np
from numpy.typing import ArrayLike

from jaxenc.dataset.order import Shuffle
from jaxenc.dataset.reader import Dataset, open_dataset
from jaxenc.errors import RequestError

_FOREVER = 2**62
_SCALARS = {"int": np.int64, "float": np.float32, "bool": np.bool_}


def training_batches(
    dataset: Dataset | str | os.PathLike[str],
    batch_size: int,
    *,
    fields: Sequence[str] | None = None,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    drop_remainder: bool = True,
    host_index: int | None = None,
    host_count: int | None = None,
    flat: bool = False,
    lengths: Mapping[str, int] | None = None,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
) -> grain.IterDataset:
    """Batches of `batch_size` records for this host, as dicts of NumPy arrays.

    Codes are widened to int32. Where records have several views, one is drawn for all of a record's
    fields. `NAME_moments` are sampled into `NAME_latents`, which is `(z - shift) * scale`. A field whose
    length varies, or that some records lack, is padded with zeros, and `NAME_mask` is True where it is real.
    Text, JSON and bytes come as object arrays. A batch depends on the arguments and its number alone, so
    an iterator's state is that number; save it with `grain.checkpoint.CheckpointSave`.

    Args:
        fields: The fields to load. By default all.
        epochs: None repeats for ever.
        drop_remainder: Gives every host the same number of whole batches, as collectives need.
        host_index: With `host_count`, which share of each epoch to take. By default JAX's process.
        flat: Codes as `[h * w]` rather than `[h, w]`.
        lengths: The length of a field's first axis, by name. A longer clip gives a random run of that many
            frames, and another array its start. By default the longest in the dataset.
        scale: With `shift`, replaces the KL model's own.
    """
    dataset = dataset if isinstance(dataset, Dataset) else open_dataset(dataset)
    if (host_index is None) != (host_count is None):
        raise RequestError("give both host_index and host_count, or neither")
    if host_index is None or host_count is None:
        import jax

        host_index, host_count = jax.process_index(), jax.process_count()
    if batch_size < 1 or not 0 <= host_index < host_count or (epochs is not None and epochs < 0):
        raise RequestError("batch_size must be positive, epochs at least 0, and 0 <= host_index < host_count")
    start, stop = (len(dataset) * host // host_count for host in (host_index, host_index + 1))
    share = len(dataset) // host_count if drop_remainder else stop - start
    if not share and (drop_remainder or epochs is None):
        raise RequestError(f"{len(dataset)} records are too few for {host_count} hosts")
    total = _FOREVER if epochs is None else epochs * share
    collate = _Collate.of(dataset.manifest, fields, flat, lengths or {}, scale, shift)
    order = Shuffle(dataset, seed, start, stop) if shuffle else None
    batch = _Batches(dataset, order, collate, batch_size, start, share, total, (seed % 2**64, host_index))
    count = total // batch_size if drop_remainder else -(-total // batch_size)
    # One thread: parsing holds the GIL, and a remote window must be read in order.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    return grain.MapDataset.range(count).map(batch).to_iter_dataset(options)


@dataclasses.dataclass(frozen=True)
class _Batches:
    dataset: Dataset
    order: Shuffle | None
    collate: "_Collate"
    size: int
    start: int
    share: int
    total: int
    seed: tuple[int, int]

    def __call__(self, number: int) -> dict[str, np.ndarray]:
        records = []
        for count in range(number * self.size, min((number + 1) * self.size, self.total)):
            epoch, position = count // self.share, self.start + count % self.share
            records.append(self.dataset[self.order.record(epoch, position) if self.order else position])
        return self.collate(records, np.random.default_rng([*self.seed, number]))


@dataclasses.dataclass(frozen=True)
class _Collate:
    fields: dict[str, dict[str, Any]]
    model: dict[str, Any]
    records: int
    flat: bool
    lengths: Mapping[str, int]
    scale: Any
    shift: Any

    @classmethod
    def of(
        cls,
        manifest: dict[str, Any],
        names: Sequence[str] | None,
        flat: bool,
        lengths: Mapping[str, int],
        scale: ArrayLike | None,
        shift: ArrayLike | None,
    ) -> "_Collate":
        known, model = manifest["fields"], manifest["model"]
        for name in (*(names or ()), *lengths):
            if name not in known:
                raise RequestError(f"the dataset has no field {name!r}, only {', '.join(known)}")
        scale, shift = model["scale"] if scale is None else scale, model["shift"] if shift is None else shift
        if model["kind"] == "kl" and scale is None:
            raise RequestError(f"the files of {model['name']} gave no scale for its latents; pass scale=")
        fields = {name: known[name] for name in (known if names is None else names)}
        return cls(fields, model, manifest["written"], flat, lengths, scale, 0.0 if shift is None else shift)

    def __call__(self, records: list[dict[str, Any]], rng: np.random.Generator) -> dict[str, np.ndarray]:
        views = (
            rng.integers(self.model["view_shape"][0], size=len(records)) if self.model["view_shape"] else None
        )
        moments = rng.random(len(records))  # Where in its clip each record's run of frames starts.
        batch = {}
        array: np.ndarray
        for name, field in self.fields.items():
            values = [record[name] for record in records]
            mask = (
                np.array([value is not None for value in values]) if field["count"] < self.records else None
            )
            if field["type"] in _SCALARS:
                array = np.array([value or 0 for value in values], _SCALARS[field["type"]])
            elif field["type"] != "tensor":
                array, mask = np.fromiter(values, object, len(values)), None
            else:
                array, mask = self._stack(name, field, values, views, moments, mask)
            if field.get("role") == "codes" and field["type"] == "tensor":
                name, array = self._for_training(name, array, rng)
            batch[name] = array
            if mask is not None:
                batch[f"{name}_mask"] = mask
        return batch

    def _stack(
        self, name: str, field: dict[str, Any], values: list[Any], views: Any, moments: Any, present: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        shape, largest = field["shape"], field["largest"]
        if views is not None and "role" in field:
            values = [
                None if value is None else value[view] for value, view in zip(values, views, strict=True)
            ]
            shape, largest = shape[1:], largest[1:]
        if present is None and None not in shape and name not in self.lengths:
            return np.stack(values), None
        if name in self.lengths:
            largest = [self.lengths[name], *largest[1:]]
        # The mask runs along the first axis that varies. If none does, it says which records have the field.
        axis = 0 if name in self.lengths else shape.index(None) if None in shape else None
        is_clip = field.get("role") == "codes" and len(shape) > len(self.model["frame_shape"])
        array = np.zeros((len(values), *(largest or [1])), field["dtype"])
        mask = present if axis is None else np.zeros((len(values), largest[axis]), bool)
        for row, value in enumerate(values):
            if value is not None and axis is not None:
                first = int(moments[row] * (max(0, len(value) - largest[0]) + 1)) if is_clip else 0
                value = value[first : first + largest[0]]
                mask[row, : value.shape[axis]] = True
            if value is not None:
                array[row][tuple(slice(size) for size in value.shape)] = value
        return array.reshape(len(values), *largest), mask

    def _for_training(self, name: str, array: np.ndarray, rng: np.random.Generator) -> tuple[str, np.ndarray]:
        grid = array.ndim - len(self.model["frame_shape"])
        if self.flat:
            array = array.reshape(*array.shape[:grid], -1, *array.shape[grid + 2 :])
        if self.model["kind"] != "kl":
            return name, array.astype(np.int32) if self.model["kind"] == "vq" else array
        mean, log_variance = np.split(array, 2, axis=-1)
        noise = rng.standard_normal(mean.shape, np.float32)
        latents = mean + np.exp(0.5 * np.clip(log_variance, -30, 20)) * noise
        return f"{name.removesuffix('_moments')}_latents", ((latents - self.shift) * self.scale).astype(
            np.float32
        )
