"""The first frames of a clip. They are decoded one by one, so a clip's length costs no memory."""

import dataclasses
import importlib.util
import io
import itertools
from collections.abc import Iterator
from typing import Literal

from PIL import Image

from jaxenc.errors import RequestError, SampleError, describe
from jaxenc.options import option
from jaxenc.sources.sample import File
from jaxenc.storage.streams import open_uncached
from jaxenc.transforms.image import check_pixels

# No playlist formats: they would have FFmpeg open the files and URLs that a sample names.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,gif"


@dataclasses.dataclass(frozen=True)
class Clips:
    frames: int | None = option(
        None, "Frames to encode of each clip. By default 16, or what suits the model."
    )
    frame_stride: int = option(1, "Take every Nth frame.")
    short_clips: Literal["skip", "pad", "keep"] = option(
        "skip", "For a clip with too few frames: skip it, repeat its last frame, or keep it short."
    )

    def __post_init__(self) -> None:
        if self.frame_count < 1 or self.frame_stride < 1:
            raise RequestError("--frames and --frame_stride must be at least 1")

    @property
    def frame_count(self) -> int:
        return 16 if self.frames is None else self.frames

    def padding(self, found: int) -> int:
        """How often to repeat the last of `found` frames."""
        if not found:
            raise SampleError("a clip with no frames")
        if found < self.frame_count and self.short_clips == "skip":
            raise SampleError(f"the clip gives {found} of {self.frames} frames (see --frames, --short_clips)")
        return self.frame_count - found if self.short_clips == "pad" else 0


def require_decoder() -> None:
    if importlib.util.find_spec("av") is None:
        raise RequestError("the input holds video; install jaxenc with its [video] extra")


def decode_frames(clip: bytes | File, clips: Clips, max_pixels: int) -> Iterator[Image.Image]:
    """Upright RGB frames, at most `clips.frames`."""
    require_decoder()
    import av

    with io.BytesIO(clip) if isinstance(clip, bytes) else open_uncached(clip.url, timeout=300) as file:
        try:
            with av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as box:
                if not box.streams.video:
                    raise SampleError("a clip with no video stream")
                stream = box.streams.video[0]
                decoder = getattr(stream, "cctx", None) or stream.codec_context  # PyAV 19 renamed it.
                check_pixels(decoder.width, decoder.height, max_pixels)
                decoder.thread_count = 1  # The loader's own workers use the cores.
                last = (clips.frame_count - 1) * clips.frame_stride
                for frame in itertools.islice(box.decode(stream), 0, last + 1, clips.frame_stride):
                    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
                    yield image.rotate(frame.rotation, expand=True) if frame.rotation else image
        except (av.FFmpegError, ValueError, AttributeError) as error:
            raise SampleError(f"a damaged clip: {describe(error)}") from None


def first_frame(clip: bytes | File, max_pixels: int) -> Image.Image:
    one = Clips(frames=1)
    frames = list(decode_frames(clip, one, max_pixels))
    one.padding(len(frames))
    return frames[0]
