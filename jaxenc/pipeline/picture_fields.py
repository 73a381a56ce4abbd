"""What a sample's cut pictures are called: those that encoders are shown, and those stored as they are."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxenc.format.specs import CHANNEL, HEIGHT, TIME, VIEW, WIDTH, Role, Spec
from jaxenc.models.encoders.protocol import Picture
from jaxenc.transforms.layout import Layout, MediaField
from jaxenc.transforms.shared_crop import Cropped, Views

Array = tuple[str, np.ndarray, Spec]
_PLAIN = ("image", "video")


def picture_fields(
    cropped: Sequence[Cropped],
    read: Collection[MediaField],
    layout: Layout,
    new_names: Mapping[str, str],
    *,
    has_view_axis: bool,
) -> tuple[list[Picture], list[Array]]:
    """`read` are the sample's images before any transform."""
    pictures, arrays = [], []
    for field, views, is_clip, alpha in cropped:
        name = field.name if layout.several or field not in read else _PLAIN[is_clip]
        new = new_names.get(name, name)
        is_main = field.is_own and (name in _PLAIN or (field in read and not layout.has_pairs))
        picture = Picture(new, views, has_view_axis, is_clip, field.is_reference, is_main)
        if field.is_encoded:
            pictures.append(picture)
        if layout.pixels:
            is_listed = field.answers_to(layout.pixels)
            if is_listed or MediaField(name, name).answers_to(layout.pixels):
                stem = field.name if is_listed and field.name not in _PLAIN else name
                arrays.append(_array(f"{new_names.get(stem, stem)}_pixels", views, picture, "rgb"))
        if alpha:
            arrays.append(
                _array("alpha" if is_main and not is_clip else f"{new}_alpha", alpha, picture, "alpha")
            )
    return pictures, arrays


def _array(name: str, views: Views, picture: Picture, role: Role) -> Array:
    array: np.ndarray = np.asarray(views)
    leading = [axis for axis, has in ((VIEW, picture.has_view_axis), (TIME, picture.is_clip)) if has]
    array = array[slice(None) if VIEW in leading else 0, slice(None) if TIME in leading else 0]
    axes = (*leading, HEIGHT, WIDTH, CHANNEL)[: array.ndim]
    return name, array, Spec("uint8", array.shape, axes, role, picture.is_reference)
