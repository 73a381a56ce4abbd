"""An animated GIF or WebP is a clip with `--frames`, and else a still."""

import numpy as np
import pytest
from making import saved, shard_bytes, write
from PIL import Image


def animation(format, count, duration=100):
    """Each frame is 10 levels lighter, and has a transparent corner."""
    frames = np.full((count, 16, 16, 4), 255, np.uint8)
    frames[..., :3], frames[:, :4, :4, 3] = 10 * np.arange(count)[:, None, None, None], 0
    first, *rest = map(Image.fromarray, frames)
    return saved(
        first, format, save_all=True, append_images=rest, duration=duration, lossless=True, disposal=2
    )


@pytest.mark.parametrize("format", ["GIF", "WEBP"])
def test_frames_times_and_transparency(encode, status, format):
    moving = animation(format, 4, [100, 300, 100, 100])
    write({f"a.{format}": moving, f"b.{format}": animation(format, 1), f"c.{format}": moving[:-60]}, "in")
    clip, still = encode("in", "--frames=4", "--alpha_mask")
    assert clip["video_codes"][:, 8, 8, 0].tolist() == [0, 10, 20, 30] and status()["skipped"] == 1
    assert (clip["video_codes"][:, 0, 0] == 255).all() and not clip["video_alpha"][:, :4, :4].any()
    assert still["image_codes"].shape == (16, 16, 3)
    timed = encode("in", "--frames=6", "--fps=10")[0]
    assert timed["video_codes"][:, 8, 8, 0].tolist() == [0, 10, 10, 10, 20, 30]
    assert encode("in")[0]["image_codes"][8, 8, 0] == 0


def test_the_default_number_of_frames_differs_from_none(pixels):
    write({"in/a.gif": animation("GIF", 16)})
    pixels("in")
    assert "--frames (as given) was not set" in pixels("in", "--frames=16", exit=2)
    pixels("in", "--frames=16", "--output=new", "--reuse=out")
    pixels("in", "--frames=16", "--output=fresh")
    assert shard_bytes("new") == shard_bytes("fresh") != shard_bytes("out")
