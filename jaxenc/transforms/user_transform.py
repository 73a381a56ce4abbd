"""The `transform` that a caller of `jaxenc.encode` gives: from a sample to a dict, and back."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from PIL import Image

from jaxenc.errors import CallerError, SampleError, describe
from jaxenc.sources.memory import as_cell, as_key
from jaxenc.sources.sample import MASK_NAMES
from jaxenc.transforms import image
from jaxenc.transforms.fields import FieldView
from jaxenc.transforms.image import masks
from jaxenc.transforms.layout import Layout, MediaField
from jaxenc.transforms.media import Decoded, blamed

Transform = Callable[[dict[str, Any]], Mapping[str, Any] | None]


def transformed(
    transform: Transform,
    view: FieldView,
    dropped: Collection[str],
    decoded: Iterable[Decoded],
    decoding: image.Decoding,
    layout: Layout,
) -> tuple[FieldView, list[Decoded]] | None:
    """The returned fields and pictures. None if the sample is filtered.

    A picture is a PIL image, and a clip a list of them. A returned one with a new name is encoded too.
    """
    sample, sources = view.sample, {name: source for name, (source, _) in view.sources.items()}
    fields = {
        name: view.value(name) for name, source in sources.items() if {name, source}.isdisjoint(dropped)
    }
    before = {one.field.name: _as_pictures(one) for one in decoded}
    copies = {name: list(map(_bare_copy, one.frames)) for name, one in before.items()}
    given = {name: frames if before[name].is_clip else frames[0] for name, frames in copies.items()}
    try:
        result = transform({"key": sample.key, **copy.deepcopy(fields), **given})
    except Exception as error:
        raise CallerError(f"transform raised on the sample {sample.key}: {describe(error)}") from error
    if result is None:
        return None
    try:
        columns, after = _fields_and_pictures(result, before, decoding, layout)
    except (TypeError, ValueError, OSError) as error:
        raise CallerError(f"transform's result for the sample {sample.key} won't do: {error}") from error
    # A picture's path or URL has the picture's name, so the transform never saw it.
    columns |= {name: fields[name] for name in fields.keys() & given.keys() & result.keys()}
    key = str(as_key(columns.pop("key", sample.key)))
    # --keep, --drop and --rename also know a field by its name in the source.
    places = {
        name: source if (source := sources.get(name, name)) not in columns else name for name in columns
    }
    cells = {places[name]: value for name, value in columns.items()}
    cells = {one.field.name: next(iter(one.frames)) for one in after} | cells  # A map is known by their size.
    changed = FieldView(dataclasses.replace(sample, key=key, members={}, columns=cells, fetched={}), None)
    changed.sources = {name: (place, False) for name, place in places.items()}
    return changed, after


def _as_pictures(decoded: Decoded) -> Decoded:
    try:
        frames = list(map(masks.as_image, decoded.frames))
    except SampleError as error:
        raise blamed(decoded.field, error) from None
    return decoded._replace(frames=frames)


def _bare_copy(picture: Image.Image) -> Image.Image:
    """The transform may change it in place. It is upright and converted already, and mustn't be so twice."""
    bare = picture.copy()
    bare.info = {}
    return bare


def _is_clip(value: Any) -> bool:
    """Frames in a list or a tuple, or in one array."""
    if not isinstance(value, list | tuple) and len(getattr(value, "shape", ())) != 4:
        return False
    return len(value) > 0 and all(
        isinstance(frame, Image.Image) or isinstance(as_cell(frame, is_picture=False), Image.Image)
        for frame in value
    )


def _fields_and_pictures(
    result: Any, before: dict[str, Decoded], decoding: image.Decoding, layout: Layout
) -> tuple[dict[str, Any], list[Decoded]]:
    if not isinstance(result, Mapping):
        raise TypeError(f"it is a {type(result).__name__}, not a dict or None")
    columns, pictures = {}, []
    for name in (*(name for name in before if name in result), *(n for n in result if n not in before)):
        old = before.get(name)
        is_clip = old.is_clip if old else _is_clip(result[name])
        field = old.field if old else layout.with_role(MediaField(name, name, True))
        is_mask = old.is_mask if old else field.is_own and name in MASK_NAMES - {"label", "labels"}
        if is_clip and is_mask:
            raise TypeError(f"{name} is a mask, which can't be a clip")
        values = result[name] if is_clip else [result[name]]
        cells = [
            as_cell(value, is_picture=old is not None or is_mask or not field.is_own) for value in values
        ]
        if cells and all(isinstance(cell, Image.Image) for cell in cells):
            frames = [
                masks.decode_mask(cell, decoding) if is_mask else image.decode_picture(cell, decoding)[0]
                for cell in cells
            ]
            pictures.append(Decoded(field, frames, is_clip, is_mask))
        elif old:
            raise TypeError(f"{name} must stay a PIL image or an array of pixels")
        else:
            columns[name] = cells[0]
    if all(one.is_mask or not one.field.is_own for one in pictures):
        raise ValueError("it holds no picture")
    return columns, sorted(pictures, key=lambda one: (one.is_mask, not one.field.is_own))
