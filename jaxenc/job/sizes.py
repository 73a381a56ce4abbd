"""How large the records of `encode` will be, judged before any picture is decoded."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxenc.errors import SampleError
from jaxenc.fetch import cells
from jaxenc.format.specs import stored_bytes
from jaxenc.job.plan import RecordSize
from jaxenc.job.settings import Encoding
from jaxenc.models.encoders.protocol import CutSample, Encoder, Picture, Task
from jaxenc.pipeline.record import source_name
from jaxenc.survey.survey import Survey
from jaxenc.transforms.fields import Fields, FieldView


def record_size(
    found: Survey, encoding: Encoding, encoders: Sequence[Encoder], text_encoding: str | None
) -> RecordSize:
    """`typical` takes the largest bucket and whole clips. `least` takes the smallest, and no other fields."""
    layout, prepares = found.layout, [one.prepare for one in encoders if one.reads_pictures]
    usual = layout.images if layout.several else layout.images[:1]
    required = [name for name in layout.required if name in layout.images]
    sure = required if layout.several else [min(layout.images, key=_is_clip)]
    smallest = min(encoding.geometry.sizes, key=math.prod)
    frames = 1 if encoding.clips.short_clips == "keep" else None
    typical, least = (
        task_bytes(task for prepare in prepares for task in prepare(sample))
        for sample in (blank_sample(encoding, usual), blank_sample(encoding, sure, smallest, frames))
    )
    first = blank_sample(encoding, usual[:1]).pictures[0].views
    channels = 3 * len(layout.pixels) + encoding.decoding.alpha_mask
    typical += channels * len(first) * len(first[0]) * math.prod(first[0][0].shape[:2])
    text = RecordSize.of(list(_text_bytes(found, encoding, encoders, text_encoding)))
    usable = sum(not sample.problem for sample in found.samples)
    least = 0 if encoding.geometry.no_upscale else (least + text.least) * usable // len(found.samples)
    paths = (cells.reference(sample.columns.get(name)) for sample in found.samples for name in layout.columns)
    if any(path and path.startswith(("http://", "https://")) for path in paths):
        least //= 2  # Many links may be dead.
    return RecordSize(typical + text.typical + found.kept_bytes, least)


def _text_bytes(
    found: Survey, encoding: Encoding, encoders: Sequence[Encoder], text_encoding: str | None
) -> Iterator[int]:
    """Of the embeddings of each of the first samples."""
    prepares = [one.prepare for one in encoders if not one.reads_pictures]
    captions = encoding.captions(found.classes)
    for sample in found.samples if prepares else ():
        with contextlib.suppress(SampleError):
            view = FieldView(sample, text_encoding)
            shown = CutSample(
                (), _lookup(captions.rewritten(view) if captions else view, encoding.fields), []
            )
            yield task_bytes(task for prepare in prepares for task in prepare(shown))


def _lookup(view: FieldView, fields: Fields) -> Callable[[str], Any]:
    return lambda name: view.lookup(source_name(name, fields))


def task_bytes(tasks: Iterable[Task]) -> int:
    return sum(stored_bytes(spec) for task in tasks for _, spec in task.outputs)


def blank_sample(
    encoding: Encoding, names: Sequence[str], size: tuple[int, int] | None = None, frames: int | None = None
) -> CutSample:
    """With black pictures of these names, by default of the largest size and with all their frames."""
    geometry, pictures = encoding.geometry, []
    frame = np.broadcast_to(np.uint8(0), (*(size or max(geometry.sizes, key=math.prod)), 3))
    for name in names:
        count = frames or encoding.clips.frame_count if _is_clip(name) else 1
        views = [[frame] * count] * math.prod(geometry.view_shape)
        pictures.append(Picture(name, views, bool(geometry.view_shape), _is_clip(name)))
    return CutSample(pictures, lambda _: None, [])


def _is_clip(name: str) -> bool:
    return name.startswith("video")
