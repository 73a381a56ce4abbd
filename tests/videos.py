"""Small videos whose frames say their own number."""

import io
from fractions import Fraction

import av
import numpy as np


def frame(number, side=32):
    """Eight black or white stripes, the bits of `number`. They survive lossy codecs and resizing."""
    bits = (number >> np.arange(8) & 1).repeat(side // 8)
    return np.broadcast_to((bits * 255).astype(np.uint8)[:, None, None], (side, side, 3)).copy()


def numbers(frames):
    rows = (picture[len(picture) // 16 :: len(picture) // 8, picture.shape[1] // 2, 0] for picture in frames)
    return [int((row > 127) @ 2 ** np.arange(8)) for row in rows]


def movie(
    frames,
    rate=10,
    format="matroska",
    codec="libx264",
    side=32,
    options=None,
    title=None,
    sound_seconds=0,
    **encoder,
):
    """`frames` is their count, or their times in milliseconds."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        if title:
            container.metadata["title"] = title
        stream = container.add_stream(codec, rate=rate, width=side, height=side, pix_fmt="yuv420p")
        context = stream.cctx if hasattr(stream, "cctx") else stream.codec_context
        context.options = {"threads": "1", **(options or {})}
        tick = 1 / Fraction(rate) if isinstance(frames, int) else Fraction(1, 1000)
        for name, value in {"time_base": tick, **encoder}.items():
            setattr(context, name, value)
        if sound_seconds:
            sound = container.add_stream("pcm_s16le", rate=8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence))
        for number, time in enumerate(range(frames) if isinstance(frames, int) else frames):
            picture = av.VideoFrame.from_ndarray(frame(number, side), format="rgb24")
            picture.pts, picture.time_base = time, tick
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return file.getvalue()
