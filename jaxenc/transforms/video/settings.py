"""The flags that say which frames make a clip."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection
from typing import Literal

from jaxenc.errors import RequestError
from jaxenc.options import option

NEEDS_RATE = "numbered frames have no times, which --fps, --clips and --clip_times need; give --input_fps"


@dataclasses.dataclass(frozen=True)
class Clips:
    frames: int | None = option(
        None,
        "Frames to encode of each clip. By default 16, or what suits the model. "
        "If it is given, an animated GIF or WebP is a clip too.",
    )
    frame_stride: int = option(1, "Take every Nth frame.")
    short_clips: Literal["skip", "pad", "keep"] = option(
        "skip", "For a clip with too few frames: skip it, repeat its last frame, or keep it short."
    )
    fps: float | None = option(
        None, "Take frames by their times, this many a second. By default every frame."
    )
    clips: str | None = option(
        None, "Consecutive clips to take of each file: first (the default), all, or at most N."
    )
    clip_times: tuple[str, ...] = option(
        (),
        "START,END: the fields that bound a row's stretch of its file, in seconds or as HH:MM:SS.sss. "
        "Or one field with a list of [start, end], each of which gives a record.",
    )
    input_fps: float | None = option(None, "The rate of the numbered frames of --input_format=frames.")

    def __post_init__(self) -> None:
        if self.frame_count < 1 or self.frame_stride < 1:
            raise RequestError("--frames and --frame_stride must be at least 1")
        for name, rate in (("fps", self.fps), ("input_fps", self.input_fps)):
            if rate is not None and not 0.001 <= rate <= 1000:
                raise RequestError(f"--{name}={rate:g}: give a rate from 0.001 to 1000")
        if self.fps and self.frame_stride > 1:
            raise RequestError("--fps and --frame_stride both say how far apart frames are; give one of them")
        if self.clips not in (None, "first", "all") and not (str(self.clips).isdecimal() and self.most):
            raise RequestError(f"--clips={self.clips}: give first, all, or a number from 1")
        if len(self.clip_times) > 2 or len(set(self.clip_times)) < len(self.clip_times):
            raise RequestError(f"--clip_times={','.join(self.clip_times)}: give START,END, or only START")
        if any(re.search(r"frame|milli|(?<![a-z])ms(?![a-z])|(?-i:Ms)$", it, re.I) for it in self.clip_times):
            raise RequestError(
                f"--clip_times={','.join(self.clip_times)}: times must be in seconds or HH:MM:SS, not in "
                "frames or milliseconds. Add columns that hold them so"
            )

    @property
    def frame_count(self) -> int:
        return 16 if self.frames is None else self.frames

    @property
    def most(self) -> float:
        """The clips that one sample may give."""
        if self.clips is None or self.clips == "first":
            return 1
        return math.inf if self.clips == "all" else int(self.clips)

    @property
    def is_timed(self) -> bool:
        """Whether records hold their rate and their start."""
        return bool(self.fps or self.clips or self.clip_times or self.input_fps)

    def check_inputs(self, formats: Collection[str], log: Callable[[str], None]) -> None:
        if "frames" in formats and self.is_timed and not self.input_fps:
            raise RequestError(NEEDS_RATE)
        if self.input_fps and "frames" not in formats and "converted" not in formats:
            log("warning: --input_fps has no effect on video files; it is for --input_format=frames.")
