"""Arrays and their specs, handled by the names of their axes."""

import math
from typing import Any

import numpy as np

from jaxenc.format.specs import HEIGHT, PICTURE_ROLES, VIEW, WIDTH, Spec, specs_of


def without_axis(spec: Spec, name: str) -> Spec:
    kept = [axis for axis, own in enumerate(spec.axes) if own != name]
    return spec._replace(shape=tuple(spec.shape[a] for a in kept), axes=tuple(spec.axes[a] for a in kept))


def fields_with_views(manifest: dict[str, Any]) -> set[str]:
    """Those whose first axis is the views."""
    specs = specs_of(manifest)
    names = {name for name, spec in specs.items() if VIEW in spec.axes}
    if manifest["model"]["view_shape"]:  # Masks of several dtypes have a role, but no one spec.
        names |= {name for name, field in manifest["fields"].items() if "role" in field and name not in specs}
    return names


def for_bucket(spec: Spec, size: tuple[int, int] | None, stride: int) -> Spec:
    """The spec in the records of one bucket, whose height and width in pixels are `size`."""
    if size is None or spec.role not in (*PICTURE_ROLES, "mask"):
        return spec
    step = 1 if spec.role == "mask" else stride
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
