"""Clips: `file`, `numbered_frames` and `animation` give timed frames, and `clips` picks from them."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from PIL import Image

from jaxenc.errors import SampleError
from jaxenc.format.notes import Note
from jaxenc.sources.sample import File
from jaxenc.transforms.image import Decoding
from jaxenc.transforms.video.animation import Animation
from jaxenc.transforms.video.clip_times import Stretch, stretch_of, unused_times
from jaxenc.transforms.video.clips import ClipReader, NoMoreClips, Timing, Video
from jaxenc.transforms.video.file import IsStill, VideoFile, require_decoder
from jaxenc.transforms.video.numbered_frames import NumberedFrames, as_bytes, holds_frames
from jaxenc.transforms.video.settings import NEEDS_RATE, Clips

__all__ = [
    "Clips",
    "IsStill",
    "NoMoreClips",
    "OpenVideos",
    "Stretch",
    "Timing",
    "as_bytes",
    "first_frame",
    "require_decoder",
    "stretch_of",
    "unused_times",
]


def open_video(clip: bytes | File, clips: Clips, decoding: Decoding) -> Video:
    if not holds_frames(clip):
        return VideoFile(clip, decoding)
    if clips.is_timed and not clips.input_fps:
        raise SampleError(NEEDS_RATE)
    return NumberedFrames(clip, clips.input_fps, decoding)


def first_frame(clip: bytes | File, max_pixels: int) -> Image.Image:
    with contextlib.closing(open_video(clip, Clips(), Decoding(max_pixels))) as video:
        for frame in video.frames(0):
            return frame.picture()
    raise SampleError("a clip with no frames")


class OpenVideos:
    """A sample's videos, which stay open from one of its records to the next."""

    def __init__(self, clips: Clips, decoding: Decoding, stretch: Callable[[], Stretch]) -> None:
        self._clips, self._decoding, self._stretch = clips, decoding, stretch
        self._files: list[Video] = []
        self.readers: dict[Hashable, ClipReader] = {}

    def next_clip(
        self, name: Hashable, data: Any, notes: list[Note], *, is_animation: bool, is_reference: bool
    ) -> Iterator[Image.Image] | None:
        """Opens the file at once, and decodes the frames as they are taken. None if the file is a still."""
        if name not in self.readers:
            try:
                self._files.append(
                    Animation(data, self._decoding)
                    if is_animation
                    else open_video(data, self._clips, self._decoding)
                )
            except IsStill:
                return None
            self.readers[name] = ClipReader(self._files[-1], self._clips, self._stretch())
        return self._in_step(self.readers[name], notes, is_reference)

    def _in_step(self, reader: ClipReader, notes: list[Note], is_reference: bool) -> Iterator[Image.Image]:
        """Only the sample's first video may end its records without a word, or decide a clip's length."""
        first = next(iter(self.readers.values()))
        try:
            yield from reader.next_clip(notes)
        except NoMoreClips:
            if reader is first:
                raise
            raise SampleError("it ends before the sample's first video, whose rest is left out") from None
        if reader.length != first.length and not is_reference:
            raise SampleError(
                "it has another length than the sample's first clip. If they needn't line up, name one in "
                f"--reference_fields. The frames: '{reader.length}' for '{first.length}'"
            )

    @property
    def timing(self) -> Timing | None:
        """Of the first video's last clip."""
        return next((reader.timing for reader in self.readers.values()), None)

    def close(self) -> None:
        self.readers.clear()
        while self._files:
            self._files.pop().close()
