"""Which of a sample's fields a record gets, and under which names."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from jaxenc.errors import RequestError, SampleError
from jaxenc.format.notes import Note
from jaxenc.options import option
from jaxenc.sources.sample import MASK_NAMES, PICTURES, Sample, sniff
from jaxenc.transforms import byt5, image
from jaxenc.transforms.fields.view import FieldView, as_json
from jaxenc.transforms.image import masks

_CACHE_FILES = ("npz", "safetensors", "sft", "pt", "pth", "ckpt", "latent")
_MAP_NAMES = MASK_NAMES - {"label", "labels"} | {"depth", "disparity", "normal", "normals", "flow"}
_CACHE_LEFT_OUT = "{}, which looks like another tool's cache, was left out; --keep can name it"
_STORED_WHOLE = (
    "{} holds a picture file, which is stored whole and takes its full size; "
    "see --image_fields, --mask_fields and --drop"
)


@dataclasses.dataclass(frozen=True)
class Fields:
    keep: tuple[str, ...] = option((), "Keep only these fields, besides the key and the codes.")
    drop: tuple[str, ...] = option((), "Drop these fields.")
    rename: tuple[str, ...] = option((), "OLD=NEW, for a field or for a picture and its codes.")
    json_keys: tuple[str, ...] = option((), "Keep only these keys of the `metadata` JSON.")
    raw_arrays: tuple[str, ...] = option(
        (), "NAME:DTYPE:SIBLING reads the bytes in NAME as an array whose shape is in the field SIBLING."
    )
    byt5_length: int | None = option(
        None, "Add the caption's ByT5 `input_ids`, cut or padded to this length."
    )
    record_shard: bool = option(False, "Add `source_shard`, the name of the input that held the sample.")

    def __post_init__(self) -> None:
        if self.byt5_length is not None and self.byt5_length < 1:
            raise RequestError("--byt5_length must be at least 1")
        names = [*self.new_names.values()]
        if len(set(names)) < len(names) or "key" in (*names, *self.new_names, *self.drop):
            raise RequestError("--rename and --drop must leave `key` alone, and give no two fields one name")
        _ = self.arrays

    @functools.cached_property
    def new_names(self) -> dict[str, str]:
        pairs = [re.split("[=:]", item) for item in self.rename]
        if not all(len(pair) == 2 and all(pair) for pair in pairs):
            raise RequestError(f"--rename={','.join(self.rename)}: give OLD=NEW")
        return {old.strip(): new.strip() for old, new in pairs}

    @functools.cached_property
    def arrays(self) -> dict[str, tuple[np.dtype, str]]:
        arrays = {}
        for item in self.raw_arrays:
            try:
                name, dtype, sibling = item.split(":")
                if np.dtype(dtype).kind not in "biuf":
                    raise TypeError
            except (ValueError, TypeError):
                raise RequestError(
                    f"--raw_arrays={item}: give NAME:DTYPE:SIBLING, as in emb:float32:dims"
                ) from None
            arrays[name] = (np.dtype(dtype), sibling)
        return arrays

    def is_kept(self, *names: str) -> bool:
        """`names` are what one field may be called: as it is recorded, and as its source has it."""
        if not self.keep and not self.drop:
            return True
        aliases = {*names, *(self.new_names[name] for name in names if name in self.new_names)}
        return aliases.isdisjoint(self.drop) and (not self.keep or not aliases.isdisjoint(self.keep))

    def is_named(self, *names: str) -> bool:
        """Whether a flag says what to do with the field, which settles any doubt about it."""
        return not {*self.keep, *self.drop, *self.new_names, *self.arrays}.isdisjoint(names)

    def uncropped_map(self, view: FieldView, name: str) -> str | None:
        """Why the field can't be stored, if it would be stored whole beside a picture that is cropped."""
        source = view.sources[name][0]
        if not self.is_kept(name, source) or self.is_named(name, source):
            return None
        if not _looks_like_map(view.sample, name, view.value(name)):
            return None
        return (
            f"the array {name} looks like a map of its picture. Name it in --mask_fields to resize and "
            "crop it with the picture, in --keep to store it whole, or in --drop"
        )

    def select(self, view: FieldView) -> dict[str, Any]:
        """The values to record. A field that isn't kept isn't read, so it can't spoil the sample."""
        values: dict[str, Any] = {"key": view.sample.key}
        for name, (source, _) in view.sources.items():
            if not self.is_kept(name, source):
                continue
            if _is_cache(view.sample, source) and not self.is_named(name, source):
                view.sample.notes.append(Note("caches_left_out", _CACHE_LEFT_OUT.format(name), False))
                continue
            value = self._value(view, name)
            add(values, self.new_names.get(name) or self.new_names.get(source, name), value)
            if not isinstance(value, str | int | float):
                if problem := self.uncropped_map(view, name):
                    raise SampleError(problem)
                if not self.is_named(name, source) and _holds_picture(value):
                    view.sample.notes.append(Note("unencoded_pictures", _STORED_WHOLE.format(name)))
        if self.byt5_length:
            caption = next((old for old, new in self.new_names.items() if new == "caption"), "caption")
            if not isinstance(written := view.lookup(caption), str | int | float | None):
                raise SampleError(f"--byt5_length needs text, and {caption} is a {type(written).__name__}")
            ids = byt5.input_ids(str(written or ""), self.byt5_length)
            add(values, self.new_names.get("input_ids", "input_ids"), ids)
        if self.record_shard:
            add(values, self.new_names.get("source_shard", "source_shard"), view.sample.shard)
        return values

    def _value(self, view: FieldView, name: str) -> Any:
        value = view.value(name)
        if name in self.arrays and value is not None:
            dtype, sibling = self.arrays[name]
            return shaped(name, value, dtype, view.lookup(sibling))
        if name == "metadata" and self.json_keys and isinstance(document := as_json(value), dict):
            return {key: document[key] for key in self.json_keys if key in document}
        return view.json_texts.get(name, value)


def add(values: dict[str, Any], name: str, value: Any) -> None:
    if name in values:
        raise SampleError(f"two fields would be called {name!r}; use --rename or --drop")
    values[name] = value


def shaped(name: str, data: Any, dtype: np.dtype, shape: Any) -> np.ndarray:
    shape = as_json(shape)
    try:
        sizes = list(shape.values()) if isinstance(shape, dict) else np.ravel(shape).tolist()
        return np.frombuffer(data, dtype).reshape(sizes)
    except (ValueError, TypeError, OverflowError) as error:
        raise SampleError(f"{name} can't be read as {dtype} of shape {shape!r:.60}: {error}") from None


def _is_cache(sample: Sample, source: str) -> bool:
    """Whether the member or column is a file such as sd-scripts' `a.npz`, of another tool's latents."""
    is_file = source in sample.members or isinstance(sample.columns.get(source), bytes)
    return is_file and source.rpartition(".")[2] in _CACHE_FILES


def _holds_picture(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("bytes")
    return isinstance(value, Image.Image) or (isinstance(value, bytes) and sniff(value[:16]) is not None)


def _looks_like_map(sample: Sample, name: str, value: Any) -> bool:
    """Whether it is a grid with a map's name, or of the size of one of the sample's pictures."""
    if not (shape := masks.grid_shape(value)):
        return False
    if isinstance(value, np.ndarray) and name.lower() in _MAP_NAMES:  # Lists may be polygons.
        return True
    members = (data for member, data in sample.members.items() if member.rpartition(".")[2] in PICTURES)
    cells = (cell.get("bytes") if isinstance(cell, Mapping) else cell for cell in sample.columns.values())
    for data in (*members, *sample.fetched.values(), *filter(_holds_picture, cells)):
        size = image.stored_size(data) if isinstance(data, bytes | Image.Image) else None
        if size and sorted(size) in (sorted(shape[:2]), sorted(shape[-2:])):
            return True
    return False
