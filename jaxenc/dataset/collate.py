"""Stored records to one batch of arrays. All batches of a bucket have the same names and shapes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxenc.dataset.captions import CaptionDraw
from jaxenc.dataset.columns import parse_columns
from jaxenc.dataset.fields import (
    Size,
    fields_with_views,
    flattened,
    for_bucket,
    largest_shape,
    stored_name,
    without_axis,
)
from jaxenc.dataset.files import DatasetFiles
from jaxenc.errors import RequestError
from jaxenc.format import floats, normalization
from jaxenc.format.specs import MOMENT_ROLES, PICTURE_ROLES, TIME, TOKEN, VIEW, Spec, specs_of

_SCALARS = {"int": np.int64, "float": np.float32, "bool": np.bool_}
_SEARCHED_RECORDS = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchForm:
    """What a batch holds. See `training_batches`."""

    fields: Sequence[str] | None
    flat: bool
    lengths: Mapping[str, int]
    scale: ArrayLike | None
    shift: ArrayLike | None
    clip_start: Literal["first", "random"] | None
    caption_dropout: float


class Collate:
    def __init__(self, files: DatasetFiles, form: BatchForm) -> None:
        self.files, manifest = files, files.manifest
        self._form, self._model, known = form, manifest["model"], manifest["fields"]
        self._found_shapes: dict[tuple[str, Size], tuple[int, ...] | None] = {}
        names = known if form.fields is None else [_required(name, manifest) for name in form.fields]
        self.fields = {name: known[name] for name in names}
        self._optional = {name for name in names if known[name]["count"] < manifest["written"]}
        stored = specs_of(manifest)
        self._specs = {name: without_axis(spec, VIEW) for name, spec in stored.items()}
        self._largest = {name: largest_shape(spec, known[name]) for name, spec in stored.items()}
        self._with_views = fields_with_views(manifest)
        self._lengths = {_required(name, manifest): length for name, length in form.lengths.items()}
        for name, length in self._lengths.items():
            if length < 1 or not _has_length(self._specs.get(name)):
                raise RequestError(f"lengths[{name!r}] must be positive, and for a clip or an array")
        self._unmasked: set[str] = set()
        if manifest.get("text_model"):
            self._follow_text_model(manifest["text_model"])
        self._captions = CaptionDraw(manifest, self.fields)
        self._empty_caption = self._load_empty_caption() if form.caption_dropout else {}
        self._random_runs = form.clip_start == "random" or not (form.clip_start or self._model.get("causal"))
        if self._random_runs:
            self._require_runs_in_line()
        self.normalization = normalization.Normalization.of(self._model).replaced(form.scale, form.shift)
        if not self.normalization.is_known and self._with_role(*MOMENT_ROLES):
            raise RequestError(
                f"the files of {self._model['name']} give no scale for latents; pass scale= (1.0 for none), "
                "or scale='dataset' to normalise each channel by the dataset's own mean and deviation"
            )

    def _with_role(self, *roles: str) -> list[str]:
        return [name for name in self.fields if name in self._specs and self._specs[name].role in roles]

    def _require_runs_in_line(self) -> None:
        """One draw gives fields the same frames only if they have one length, stored and cut."""
        cut = {length for name, length in self._lengths.items() if TIME in self._specs[name].axes}
        is_causal = self._model.get("causal")
        for name in self._with_role("first_frame", "rgb", "alpha"):
            if cut and TIME in self._specs[name].axes and (is_causal or cut != {self._lengths.get(name)}):
                remedy = "" if is_causal else ", or give it the clip's length in lengths"
                raise RequestError(
                    f"{name} wouldn't line up with a clip that is cut at random; "
                    f"pass clip_start='first'{remedy}"
                )

    def _follow_text_model(self, text_model: dict[str, Any]) -> None:
        """Pads as the model's pipeline does. One of its outputs has tokens, whatever it was renamed to."""
        padding = next((field for field in text_model["fields"].values() if field["length"]), None)
        for name in self._with_role("embedding"):
            if padding is None or TOKEN not in self._specs[name].axes:
                continue
            if not padding["pads_with_zeros"] and self._lengths.get(name, 0) > padding["length"]:
                raise RequestError(
                    f"lengths[{name!r}] can't be over {padding['length']}: this model doesn't pad with zeros"
                )
            self._lengths.setdefault(name, padding["length"])
            if not padding["needs_mask"] and name not in self._optional:
                self._unmasked.add(name)

    def _load_empty_caption(self) -> dict[str, np.ndarray]:
        constants = self.files.constants
        found = {name: constants[name] for name in self._with_role("embedding") if name in constants}
        if not found:
            remedy = "add them to fields" if constants else "encode it with --text_model"
            raise RequestError(
                f"caption_dropout needs the text embeddings of {self.files.store.url}; {remedy}"
            )
        return found

    def __call__(
        self, records: list[bytes], size: Size | None, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """`size` is the bucket's."""
        # One draw serves all the fields of a record, so that pairs and masks stay aligned.
        views = rng.integers(self._model["view_shape"] or 1, size=len(records))
        starts = rng.random(len(records))
        batch = {}
        columns = parse_columns(self.files, records, dict.fromkeys([*self.fields, *self._captions.fields]))
        # These have generators of their own, so that the rest of the batch is the same.
        if self._empty_caption or self._captions.fields:
            for_dropout, for_caption = (own.random(len(records)) for own in rng.spawn(2))
            self._captions.choose(columns, for_caption)
        if self._empty_caption:
            dropped = for_dropout < self._form.caption_dropout
            for name, empty in self._empty_caption.items():
                columns[name] = [empty if drop else v for v, drop in zip(columns[name], dropped, strict=True)]
            batch[self._unused("caption_dropped")] = dropped
        array: np.ndarray
        for name, field in self.fields.items():
            values = columns[name]
            mask = np.array([value is not None for value in values], bool) if name in self._optional else None
            if name in self._with_views and isinstance(values, np.ndarray):
                values = values[np.arange(len(values)), views]
            elif name in self._with_views:
                values = [v if v is None else v[view] for v, view in zip(values, views, strict=True)]
            if field["type"] in _SCALARS:
                array = np.array([value or 0 for value in values], _SCALARS[field["type"]])
            elif field["type"] != "tensor":
                array, mask = np.fromiter(values, object, len(values)), None
            else:
                spec = for_bucket(self._specs[name], size, self._model["stride"])
                if size and (spec.role == "feature" or spec.is_reference):
                    spec = self._found_spec(name, size, values)
                array, mask = self._stack(name, spec, values, starts, mask)
                if spec.role in MOMENT_ROLES:
                    name = self._unused(f"{name.removesuffix('_moments')}_latents")
                    array = self._latents(array, spec, mask, rng)
                elif spec.role in PICTURE_ROLES:
                    array = self._laid_out(array.astype(np.int32) if spec.role == "codes" else array, spec)
            batch[name] = floats.widened(array)
            if mask is not None and name not in self._unmasked:
                batch[self._unused(f"{name}_mask")] = mask
        return batch

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in self.fields else name

    def _found_spec(self, name: str, size: Size, values: Any) -> Spec:
        """A feature or a reference has one shape in a batch, time aside, and only the records say which."""
        spec = self._specs[name]
        if None not in without_axis(spec, TIME).shape:
            return spec
        shape = next((value.shape for value in values if value is not None), None)
        if shape is None:  # Another host's batch may have the field, and the shapes must agree.
            if (name, size) not in self._found_shapes:
                self._found_shapes[name, size] = _shape_in_bucket(self.files, name, size)
            shape = (self._found_shapes[name, size] or self._largest[name])[-len(spec.axes) :]
        sides = zip(spec.axes, spec.shape, shape, strict=True)
        return spec._replace(shape=tuple(side if axis == TIME else own for axis, side, own in sides))

    def _stack(
        self, name: str, spec: Spec, values: Any, starts: np.ndarray, present: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The mask runs along the first axis that varies. If none does, it says who has the field."""
        if None not in spec.shape and name not in self._lengths:
            if present is not None:
                blank = np.zeros(spec.shape, spec.dtype)
                values = [blank if value is None else value for value in values]
            return np.asarray(values, spec.dtype).reshape(len(values), *spec.shape), present
        shape = [
            most if side is None else side for side, most in zip(spec.shape, self._largest[name], strict=True)
        ]
        axis = spec.shape.index(None) if None in spec.shape else 0
        length = shape[axis] = self._lengths.get(name, shape[axis])
        is_run = self._random_runs and spec.axes[axis] == TIME
        array, mask = np.zeros((len(values), *shape), spec.dtype), np.zeros((len(values), length), bool)
        for row, value in enumerate(values):
            if value is not None:
                first = int(starts[row] * (max(0, value.shape[axis] - length) + 1)) if is_run else 0
                value = value[(slice(None),) * axis + (slice(first, first + length),)]
                array[row][tuple(map(slice, value.shape))] = value
                mask[row, : value.shape[axis]] = True
        return array, mask

    def _laid_out(self, array: np.ndarray, spec: Spec) -> np.ndarray:
        return flattened(array, spec) if self._form.flat else array

    def _latents(
        self, moments: np.ndarray, spec: Spec, mask: np.ndarray | None, rng: np.random.Generator
    ) -> np.ndarray:
        if spec.role == "first_frame":  # Image-to-video models are conditioned on the mean.
            latents = normalization.mean_and_deviation(moments)[0]
        else:
            noise = rng.standard_normal((*moments.shape[:-1], moments.shape[-1] // 2), np.float32)
            latents = normalization.sample(moments, noise)
        if self.normalization.scale is None:  # Statistics may go by the place in the grid.
            latents = self._laid_out(self.normalization.apply(latents), spec)
        else:  # A caller's arrays are shaped like the batch.
            latents = self.normalization.apply(self._laid_out(latents, spec))
        if mask is not None:
            latents[~mask] = 0
        return np.asarray(latents)


def _shape_in_bucket(files: DatasetFiles, name: str, size: Size) -> tuple[int, ...] | None:
    """A field's shape in the bucket's first record that has it. None if its first thousand all lack it."""
    bucket = [tuple(listed["size"]) for listed in files.manifest["buckets"]].index(size)
    numbers = (
        files.starts[shard] + row
        for shard, listed in enumerate(files.shards)
        if "buckets" not in listed or listed["buckets"][bucket]
        for row in np.flatnonzero(files.index(shard)["bucket"] == bucket).tolist()
    )
    values = (files.record(number)[name] for number in itertools.islice(numbers, _SEARCHED_RECORDS))
    return next((value.shape for value in values if value is not None), None)


def _required(name: str, manifest: dict[str, Any]) -> str:
    if (stored := stored_name(name, manifest)) is None:
        raise RequestError(f"the dataset has no field {name!r}, only {', '.join(manifest['fields'])}")
    return stored


def _has_length(spec: Spec | None) -> bool:
    if spec is None or not spec.shape:
        return False
    return spec.axes[0] in (TIME, TOKEN) or spec.role in ("array", "feature")
