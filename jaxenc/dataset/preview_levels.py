"""What a picture loses before the model sees it.

A 16-bit depth map that is taken for a picture becomes a few dark levels, or all white. Any model rebuilds
that well, so its PSNR must be against the file's own values and range.
"""

import dataclasses
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxenc.errors import SampleError
from jaxenc.format.notes import Note
from jaxenc.pipeline.maker import RecordMaker
from jaxenc.pipeline.run import Work
from jaxenc.sources.sample import Sample
from jaxenc.transforms import colour, image, slots
from jaxenc.transforms.layout import Slot
from jaxenc.transforms.pictures import Cutter, Decoded

_NOTE = "preview_levels"
_MOST_VALUES = 1 << 18


class Levels(NamedTuple):
    """How 8-bit levels stand for a picture's values. Errors are shares of the values' own range."""

    kept: int
    """The levels that the values span."""
    step: float
    """What an error of one level amounts to."""
    squared_error: float
    """The mean of what is lost in the conversion to 8 bits."""
    is_deep: bool
    """Whether the file has 16-bit or float values."""


def of_dim_pictures(pictures: Sequence[np.ndarray]) -> Levels | None:
    """For 8-bit pictures that together use little of the range, as class ids do."""
    lowest, highest = min(int(one.min()) for one in pictures), max(int(one.max()) for one in pictures)
    if not colour.is_crushed(lowest, highest, 255):
        return None
    return Levels(highest - lowest + 1, 1 / (highest - lowest), 0.0, is_deep=False)


def _of_conversion(values: np.ndarray, converted: np.ndarray) -> Levels | None:
    """The straight line that best restores the values from their levels shows what is left of them."""
    every = 1 + values.size // _MOST_VALUES
    wanted, levels = (array.ravel()[::every].astype(np.float64) for array in (values, converted))
    wanted, levels = wanted[np.isfinite(wanted)], levels[np.isfinite(wanted)]
    if not wanted.size or not np.ptp(wanted):
        return None
    wanted, centred = (wanted - wanted.mean()) / np.ptp(wanted), levels - levels.mean()
    step = float(wanted @ centred / (centred @ centred)) if centred.any() else 0.0
    return Levels(int(np.ptp(levels)) + 1, step, float(np.mean((wanted - step * centred) ** 2)), is_deep=True)


def _is_deep(data: Any) -> bool:
    try:
        picture = Image.open(io.BytesIO(image.unwrap(data))) if isinstance(data, bytes) else data
    except Exception:  # The job's own decoder has read it, and knows best.
        return False
    return isinstance(picture, Image.Image) and picture.mode.startswith(("I", "F"))


class _MeasuringCutter(Cutter):
    """Its findings travel to the record as notes, which `taken_from` removes."""

    def decode(
        self, sample: Sample, pictures: Iterable[Slot], *args: Any, **kwargs: Any
    ) -> Iterator[Decoded]:
        for number, decoded in enumerate(super().decode(sample, pictures, *args, **kwargs)):
            if not decoded.is_clip and not decoded.is_mask and (levels := self._levels(sample, decoded)):
                sample.notes.append(Note(_NOTE, json.dumps([number, *levels])))
            yield decoded

    def _levels(self, sample: Sample, decoded: Decoded) -> Levels | None:
        data: Any = slots.content(sample, decoded.slot)
        try:
            values = np.asarray(image.decode_mask(data, self.decoding)) if _is_deep(data) else None
        except SampleError:
            return None
        if values is None:
            return None
        (frame,) = decoded.frames
        return _of_conversion(values, np.asarray(frame.getchannel(0)))


def measuring(work: Work) -> Work:
    """The same work, with a note on the `Levels` of each 16-bit or float picture."""
    assert isinstance(work.maker, RecordMaker)
    settings = {field.name: getattr(work.maker.cutter, field.name) for field in dataclasses.fields(Cutter)}
    return dataclasses.replace(
        work, maker=dataclasses.replace(work.maker, cutter=_MeasuringCutter(**settings))
    )


def taken_from(notes: Sequence[Note]) -> tuple[dict[int, Levels], list[Note]]:
    """The levels by the picture's position in its sample, and the other notes."""
    found = (json.loads(note.message) for note in notes if note.name == _NOTE)
    return {number: Levels(*rest) for number, *rest in found}, [note for note in notes if note.name != _NOTE]
