"""Where the bytes of a sample's pictures are: in a member, in a cell, or behind a path or URL."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from PIL import Image

from jaxenc.errors import SampleError
from jaxenc.fetch import cells, templates
from jaxenc.sources.sample import CLIPS, File, Sample, read_file, sniff
from jaxenc.storage import locations
from jaxenc.transforms import image
from jaxenc.transforms.fields import FieldView
from jaxenc.transforms.image import masks
from jaxenc.transforms.layout import TEMPLATE, Layout, MediaField


class Decoded(NamedTuple):
    """A picture, clip or mask at its own size."""

    field: MediaField
    frames: Iterable[Any]
    """PIL images, but a still or a mask may be an array. A clip's are decoded once, as they are taken."""
    is_clip: bool = False
    is_mask: bool = False
    reduced: tuple[tuple[int, int], tuple[float, float]] | None = None
    """For a JPEG decoded at a reduced size: its true size, and how much of the frame is real."""


def apply_template(sample: Sample, template: str | None) -> None:
    """Gives a table's row the column that holds its picture's path."""
    if template and not sample.members and not sample.problem:
        view = FieldView(sample, None)
        values = {name: view.lookup(name) for name in templates.template_names(template)}
        sample.columns[TEMPLATE] = templates.fill_template(template, values)


def hide_template_token(sample: Sample, template: str | None) -> None:
    """For a fetched sample that `convert` stores whole. Of its picture's URL, only the extension stays."""
    if template and TEMPLATE in sample.fetched and templates.may_hold_a_token(template):
        sample.columns[TEMPLATE] = f"file.{cells.extension(sample.columns[TEMPLATE])}"


def references(sample: Sample, layout: Layout, template: str | None) -> list[cells.Reference]:
    """The paths and URLs that have yet to be read into `sample.fetched`."""
    if not sample.columns:
        return []
    apply_template(sample, template)
    columns = (field.source for field in layout.roles(sample).fields if field.is_column)
    template_is_url = bool(locations.scheme(template or ""))
    return [
        cells.Reference(name, sample.columns[name], trusted=name == TEMPLATE and template_is_url)
        for name in columns
        if name not in sample.fetched and not _is_held(sample.columns[name])
    ]


def content(sample: Sample, field: MediaField) -> bytes | File | Image.Image:
    if not field.is_column:
        return sample.members[field.source]
    if field.source in sample.fetched:
        return sample.fetched[field.source]
    return _held(sample.columns[field.source]) or b""


def _is_held(cell: object) -> bool:
    return bool(masks.grid_shape(cell)) or _held(cell) is not None


def _held(cell: object) -> bytes | Image.Image | None:
    if isinstance(cell, Image.Image):
        return cell
    return masks.as_file(cell) if masks.grid_shape(cell) else cells.embedded(cell)


def is_clip(data: bytes | File | Image.Image, field: MediaField) -> bool:
    if isinstance(data, Image.Image):
        return False
    return (
        isinstance(data, File) or field.extension in CLIPS or (field.is_column and sniff(data[:16]) == "mp4")
    )


def may_be_clip(data: bytes | File | Image.Image, field: MediaField) -> bool:
    """A file's name may mislead either way, so a file that is opened as a clip may yet be a still."""
    if is_clip(data, field):
        return True
    return isinstance(data, bytes) and sniff(data[:16]) == "mp4" and not image.stored_size(data)


def in_memory(data: bytes | File | Image.Image) -> Any:
    """For a still that was left on disk, since it is named as a clip."""
    return read_file(data.url) if isinstance(data, File) else data


def blamed(field: MediaField, error: SampleError) -> SampleError:
    return SampleError(f"{field.source}: {error}", expected=error.expected)


def is_replaced(sample: Sample, field: MediaField) -> bool:
    """A path or URL stays in the record beside the codes. A cell that holds the picture itself doesn't."""
    is_text = field.source in sample.fetched and isinstance(sample.columns[field.source], str)
    return not is_text or field.source == TEMPLATE
