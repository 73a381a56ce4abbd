"""What a stored array is: its type, the meaning of each axis, and its role in training."""

import functools
import math
from typing import Any, Literal, NamedTuple

import ml_dtypes  # noqa: F401 - It teaches NumPy the name `bfloat16`.
import numpy as np

Role = Literal[
    "codes",
    "moments",
    "pixels",
    "first_frame",
    "mask",
    "rgb",
    "alpha",
    "geometry",
    "embedding",
    "feature",
    "array",
]
"""`pixels` are the codes of `--model=pixels`, and `rgb` is one of `--pixel_fields`.

`array` is one that came with the input, and of which nothing is known.
"""

VIEW, TIME, HEIGHT, WIDTH, CHANNEL, TOKEN, OTHER = "view", "time", "height", "width", "channel", "token", ""
LAYER = "layer"

PICTURE_ROLES = ("codes", "moments", "pixels")
"""What a tokenizer can turn back into a picture. A manifest calls all three `codes`."""
MOMENT_ROLES = ("moments", "first_frame")
"""What a batch has as latents."""
UNENCODED_ROLES = ("mask", "rgb", "alpha")
"""What is cut with a picture, and stored at its size."""


class Spec(NamedTuple):
    """As a value in a record, it stands for an array that an encoder's step fills in later."""

    dtype: str
    shape: tuple[Any, ...]
    """Over a whole dataset, None where sizes vary."""
    axes: tuple[str, ...]
    role: Role
    is_reference: bool = False
    """Whether its height and width are its own, and not those of its record's bucket."""

    def axis(self, name: str) -> int | None:
        return self.axes.index(name) if name in self.axes else None

    def to_field(self) -> dict[str, Any]:
        """What a manifest's field says, besides the type and the shape."""
        field = {"role": "codes" if self.role in PICTURE_ROLES else self.role, "axes": list(self.axes)}
        return {**field, "reference": True} if self.is_reference else field


@functools.lru_cache(1024)
def stored_bytes(spec: Spec) -> int:
    return int(math.prod(spec.shape)) * np.dtype(spec.dtype).itemsize


def specs_of(manifest: dict[str, Any]) -> dict[str, Spec]:
    """The spec of each array in an encoded dataset, by field."""
    tensors = {name: field for name, field in manifest["fields"].items() if field["type"] == "tensor"}
    return {name: _spec(field, manifest["model"]) for name, field in tensors.items()}


def _spec(field: dict[str, Any], model: dict[str, Any]) -> Spec:
    role, shape = field.get("role", "array"), tuple(field["shape"])
    if role == "codes":
        role = {"vq": "codes", "kl": "moments", "pixels": "pixels"}[model["kind"]]
    axes = field["axes"] if "axes" in field else _format_1_axes(role, len(shape), model)
    return Spec(field["dtype"], shape, tuple(axes), role, field.get("reference", False))


def _format_1_axes(role: str, rank: int, model: dict[str, Any]) -> list[str]:
    """Format 1 names no axes. It stores `[views, frames, h, w, channels]`, less those that don't apply."""
    if role == "array":
        return [OTHER] * rank
    views = [VIEW] * len(model["view_shape"])
    if role == "mask":
        return [*views, HEIGHT, WIDTH, CHANNEL][:rank]
    frame = [HEIGHT, WIDTH, CHANNEL][: len(model["frame_shape"])]
    return views + [TIME] * (rank - len(views) - len(frame)) + frame
