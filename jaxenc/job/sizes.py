"""How large the records of `encode` will be, judged before any picture is decoded."""

import contextlib
import math
import statistics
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
from jaxenc.survey.survey import Survey, which_are_clips
from jaxenc.transforms.fields import Fields, FieldView


def record_size(
    found: Survey, encoding: Encoding, encoders: Sequence[Encoder], text_encoding: str | None
) -> RecordSize:
    """`typical` takes the largest bucket and whole clips. `least` takes the smallest, and no other fields."""
    layout, prepares = found.layout, [one.prepare for one in encoders if one.reads_pictures]
    kinds = [kind for sample in found.samples if (kind := which_are_clips(sample, layout))] or [(False,)]
    smallest = min(encoding.geometry.sizes, key=math.prod)
    frames = 1 if encoding.clips.short_clips == "keep" else None

    def encoded_bytes(sample: CutSample) -> int:
        return task_bytes(task for prepare in prepares for task in prepare(sample))

    least = min(encoded_bytes(blank_sample(encoding, kind, smallest, frames)) for kind in set(kinds))
    usual = blank_sample(encoding, statistics.mode(kinds))
    pixels = sum(frame[..., 0].size for view in usual.pictures[0].views for frame in view)
    typical = encoded_bytes(usual) + pixels * (3 * len(layout.pixels) + encoding.decoding.alpha_mask)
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
    encoding: Encoding,
    are_clips: Sequence[bool],
    size: tuple[int, int] | None = None,
    frames: int | None = None,
) -> CutSample:
    """With a black still or clip for each of `are_clips`, by default of the largest size and length."""
    geometry, pictures = encoding.geometry, []
    frame = np.broadcast_to(np.uint8(0), (*(size or max(geometry.sizes, key=math.prod)), 3))
    for is_clip in are_clips:
        count = (frames or encoding.clips.frame_count) if is_clip else 1
        views = [[frame] * count] * math.prod(geometry.view_shape)
        pictures.append(Picture("blank", views, bool(geometry.view_shape), is_clip))
    return CutSample(pictures, lambda _: None, [])
