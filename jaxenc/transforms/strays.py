"""Fields that are stored as they are, where the user may have meant something else."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from jaxenc.format.notes import Note
from jaxenc.sources.sample import MASK_NAMES, PICTURES, Sample, sniff
from jaxenc.transforms import image, maps
from jaxenc.wording import byte_size

if TYPE_CHECKING:
    from jaxenc.transforms.fields import Fields

_CACHE_FILES = ("npz", "safetensors", "pt", "pth")
_MAP_NAMES = MASK_NAMES - {"label", "labels"} | {"depth", "disparity", "normal", "normals", "flow"}


def note_on(sample: Sample, name: str, source: str, value: Any) -> Note | None:
    """For the field `name`, whose `value` comes from the member or column `source`."""
    if shape := maps.grid_shape(value):
        is_named = isinstance(value, np.ndarray) and name.lower() in _MAP_NAMES  # Lists may be polygons.
        if is_named or _is_as_large_as_picture(sample, shape):
            message = (
                f"the array {name} looks like a map of its picture, but isn't resized or cropped with it"
            )
            return Note("uncropped_maps", f"{message}; name it in --mask_fields")
    elif _holds_picture(value):
        message = f"{name} holds a picture that is stored as it is, not encoded"
        return Note("unencoded_pictures", f"{message}; name it in --image_fields, --mask_fields or --drop")
    elif isinstance(value, bytes) and source.rpartition(".")[2] in _CACHE_FILES and source in sample.members:
        message = f"hold a copy of their .{source} file; --drop={name} leaves it out"
        return Note("copied_caches", message, is_warning=False)  # `cache_warnings` warns, with the size.
    return None


def cache_warnings(fields: "Fields", samples: Sequence[Sample]) -> Iterator[str]:
    """Of files such as sd-scripts' `a.npz`, which hold another tool's latents."""
    sizes: dict[str, list[int]] = {}
    for sample in samples:
        for name, member in fields.kept_members(sample):
            if member.rpartition(".")[2] in _CACHE_FILES and isinstance(
                data := sample.members[member], bytes
            ):
                sizes.setdefault(name, []).append(len(data))
    for name, found in sizes.items():
        if name not in fields.keep:
            size = byte_size(sum(found) / len(found))
            yield (
                f"the field {name} looks like another tool's cache of latents or embeddings. It is copied "
                f"into each record, at {size} apiece; --drop={name} leaves it out"
            )


def _holds_picture(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("bytes")
    return isinstance(value, Image.Image) or (isinstance(value, bytes) and sniff(value[:16]) is not None)


def _is_as_large_as_picture(sample: Sample, shape: tuple[int, ...]) -> bool:
    members = (data for name, data in sample.members.items() if name.rpartition(".")[2] in PICTURES)
    cells = (cell.get("bytes") if isinstance(cell, Mapping) else cell for cell in sample.columns.values())
    for data in (*members, *sample.fetched.values(), *filter(_holds_picture, cells)):
        size = image.stored_size(data) if isinstance(data, bytes | Image.Image) else None
        if size and sorted(size) in (sorted(shape[:2]), sorted(shape[-2:])):
            return True
    return False
