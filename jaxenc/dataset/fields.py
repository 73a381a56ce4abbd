"""What a manifest says of its fields: their axes, which is the caption or the label, and names for files."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc.format.specs import HEIGHT, UNENCODED_ROLES, VIEW, WIDTH, Spec, specs_of
from jaxenc.sources.sample import CAPTION_NAMES

Size = tuple[int, int]
"""A bucket's height and width, in pixels."""

_NAME_LENGTH = 48  # Characters, of up to four bytes each, in a file name of at most 255.


def stored_name(name: str, manifest: dict[str, Any]) -> str | None:
    """A field may be asked for by its name in a batch. None if the dataset lacks it."""
    candidates = (name, name.removesuffix("_latents") + "_moments")
    return next((stored for stored in candidates if stored in manifest["fields"]), None)


def job_settings(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """By flag name. A job without a plan has none."""
    return dict((manifest["job"] or {}).get("settings", {}))


def caption_field(fields: Iterable[str], settings: Mapping[str, Any]) -> str | None:
    """`settings` are the job's, by flag name."""
    names = (*CAPTION_NAMES, settings.get("text_field"), "members/txt")
    return _first_of(fields, settings, [*names, *(f"columns/{name}" for name in CAPTION_NAMES)])


def label_field(fields: Iterable[str], settings: Mapping[str, Any]) -> str | None:
    return _first_of(fields, settings, ["label", "columns/label", "members/cls"])


def _first_of(fields: Iterable[str], settings: Mapping[str, Any], names: Sequence[Any]) -> str | None:
    """The first that is a field, under its own name or the one that `--rename` gave it."""
    pairs = (re.split("[=:]", item) for item in settings.get("rename") or ())
    new_names, present = {pair[0].strip(): pair[-1].strip() for pair in pairs}, set(fields)
    return next((new for name in names if (new := new_names.get(name, name)) in present), None)


def without_axis(spec: Spec, name: str) -> Spec:
    kept = [axis for axis, own in enumerate(spec.axes) if own != name]
    return spec._replace(shape=tuple(spec.shape[a] for a in kept), axes=tuple(spec.axes[a] for a in kept))


def largest_shape(spec: Spec, field: dict[str, Any]) -> tuple[int, ...]:
    """Of one view."""
    return without_axis(spec._replace(shape=tuple(field["largest"])), VIEW).shape


def fields_with_views(manifest: dict[str, Any]) -> set[str]:
    """Those whose first axis is the views."""
    specs = specs_of(manifest)
    names = {name for name, spec in specs.items() if VIEW in spec.axes}
    if manifest["model"]["view_shape"]:  # Masks of several dtypes have a role, but no one spec.
        names |= {name for name, field in manifest["fields"].items() if "role" in field and name not in specs}
    return names


def for_bucket(spec: Spec, size: Size | None, stride: int) -> Spec:
    """The spec in the records of one bucket, whose height and width in pixels are `size`."""
    if size is None or spec.is_reference:
        return spec
    step = 1 if spec.role in UNENCODED_ROLES else stride
    sides = {HEIGHT: size[0] // step, WIDTH: size[1] // step}
    return spec._replace(shape=tuple(map(sides.get, spec.axes, spec.shape)))


def varies_in_size(spec: Spec) -> bool:
    """Whether records differ in the height or the width, as with buckets."""
    return any(
        side is None and axis in (HEIGHT, WIDTH) for side, axis in zip(spec.shape, spec.axes, strict=True)
    )


def flattened(array: np.ndarray, spec: Spec) -> np.ndarray:
    """With the height and the width as one axis. `array` may have axes of its own before the spec's."""
    axis = array.ndim - len(spec.axes) + spec.axes.index(HEIGHT)
    return array.reshape(
        *array.shape[:axis], math.prod(array.shape[axis : axis + 2]), *array.shape[axis + 2 :]
    )


def safe_names(names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """For each field, a piece of a file name. They differ from each other and from `taken`, in any case."""
    used, chosen = {name.lower() for name in taken}, {}
    # A name that needs no change keeps it.
    for name in sorted(names, key=lambda name: _cleaned(name) != name):
        new = _cleaned(name)
        while new.lower() in used:
            new += "_"
        chosen[name] = new
        used.add(new.lower())
    return chosen


def _cleaned(name: str) -> str:
    # The webdataset library doesn't decode a field that starts with underscores.
    return re.sub(r"[^\w-]", "_", name).lstrip("_")[:_NAME_LENGTH] or "field"
