"""Which frames make a clip. They are decoded one by one, so a file's length costs no memory."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from jaxenc.errors import SampleError
from jaxenc.format.notes import Note
from jaxenc.transforms.video.animation import Animation
from jaxenc.transforms.video.clip_times import Stretch
from jaxenc.transforms.video.file import VideoFile
from jaxenc.transforms.video.frame import Frame
from jaxenc.transforms.video.numbered_frames import NumberedFrames
from jaxenc.transforms.video.settings import Clips

_ROUNDING = 0.0011  # Seconds. Matroska and most tables round times to milliseconds.
_REPEATED = Note(
    "repeated_frames", "frames are repeated, where the file has fewer a second than --fps", False
)
_FROZEN = "the file holds one frame for as long as a whole clip lasts at this --fps"

Video = VideoFile | NumberedFrames | Animation
"""Each has:

- `rate`: the frames a second that it claims to have, or None.
- `frames(start)`: all frames to the end, from one at or before the time `start`. Call it once.
- `damage`: once the frames have run out, why that was too early, if it was.
- `close()`.
"""


class Timing(NamedTuple):
    """The fields that a timed clip's record gains."""

    fps: float | None
    start_seconds: float


class NoMoreClips(Exception):
    """A file has given at least one clip, and what is left of it makes no other."""


class ClipReader:
    """One pass over a stretch of a video, which gives one clip after another."""

    def __init__(self, video: Video, clips: Clips, stretch: Stretch) -> None:
        self._video, self._clips, self._stretch, self._taken = video, clips, stretch, 0
        frames = video.frames(stretch.start)
        if clips.fps:
            self._chosen = _at_rate(frames, stretch, clips.fps)
        else:
            every = ((frame.time, frame) for frame in _within(frames, stretch, video.rate))
            self._chosen = itertools.islice(every, 0, None, clips.frame_stride)
        self.timing: Timing | None = None
        """Of the last clip that was taken whole."""
        self.length = 0
        """Its frames, before any padding."""

    def next_clip(self, notes: list[Note]) -> Iterator[Image.Image]:
        """Its upright RGB frames. At their end it may raise NoMoreClips, or SampleError for a first clip."""
        try:
            yield from self._frames(notes)
        except SampleError as error:
            if not self._taken:
                raise
            raise SampleError(f"the rest of the file, after clip {self._taken}: {error}") from None
        self._taken += 1

    def _frames(self, notes: list[Note]) -> Iterator[Image.Image]:
        times: list[float] = []
        wanted, rule, shown = self._clips.frame_count, self._clips.short_clips, None
        distinct = 0
        for time, frame in itertools.islice(self._chosen, wanted):
            if frame is not shown:
                shown, picture, distinct = frame, frame.picture(), distinct + 1
            elif _REPEATED not in notes:
                notes.append(_REPEATED)
            times.append(time)
            yield picture
        if len(times) < wanted and self._clips.is_timed and self._video.damage:
            raise SampleError(self._video.damage)
        if distinct == 1 < len(times) == wanted:
            raise SampleError(_FROZEN)
        if not times or (len(times) < wanted and rule == "skip"):
            raise NoMoreClips if self.timing else SampleError(self._too_short(len(times)))
        self.length = len(times)
        self.timing = Timing(self._clips.fps or self._measured_rate(times), round(times[0], 6))
        yield from itertools.repeat(picture, wanted - len(times) if rule == "pad" else 0)

    def _too_short(self, found: int) -> str:
        if found:
            return f"the clip gives {found} of {self._clips.frame_count} frames (see --frames, --short_clips)"
        if self._stretch == Stretch():
            return "a clip with no frames"
        start, end = self._stretch
        return f"the file has no frames in the row's stretch, in seconds: '{start:g}' to '{end:g}'"

    def _measured_rate(self, times: list[float]) -> float | None:
        """The rate that the file claims, where the frames' times bear it out. None if they are uneven."""

        def error(rate: float) -> float:
            return max(abs(time - times[0] - number / rate) for number, time in enumerate(times))

        claimed = self._video.rate and self._video.rate / self._clips.frame_stride
        if times[-1] == times[0] or (claimed and error(claimed) <= _ROUNDING):
            return claimed
        mean = (len(times) - 1) / (times[-1] - times[0])
        return round(mean, 6) if error(mean) <= 0.25 / mean else None


def _spans(frames: Iterator[Frame], end: float, rate: float | None) -> Iterator[tuple[Frame, float]]:
    """Each frame before `end`, with the time up to which it is the one to take.

    That is the nearest frame, and the earlier of two that are as near. But no frame is taken more than
    half a step of `rate` early, so a picture that a variable rate holds for long is held here too.
    """
    frame = next(frames, None)
    while frame is not None:
        after = next(frames, None)
        rounding = min(_ROUNDING, frame.duration / 4)
        if after is None or after.time >= end - rounding:
            yield frame, min(end, after.time if after else frame.time + frame.duration) - rounding
            return
        early = min(after.time - frame.time, 1 / rate if rate else math.inf) / 2
        yield frame, after.time - early + min(rounding, early / 4)
        frame = after


def _at_rate(frames: Iterator[Frame], stretch: Stretch, fps: float) -> Iterator[tuple[float, Frame]]:
    number = 0
    for frame, until in _spans(frames, stretch.end, fps):
        while (time := stretch.start + number / fps) <= until:
            yield time, frame
            number += 1


def _within(frames: Iterator[Frame], stretch: Stretch, rate: float | None) -> Iterator[Frame]:
    if stretch == Stretch():  # No frame is decoded ahead, so damage past the clip's end does no harm.
        return frames
    return (frame for frame, until in _spans(frames, stretch.end, rate) if until >= stretch.start)
