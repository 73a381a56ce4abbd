"""A clip that a batch cuts short stays in line with its pixels and alpha."""

import numpy as np
import pytest
from making import clip, write

import jaxenc


def test_a_random_run_of_frames_is_one_for_the_codes_and_the_pixels(encode):
    write({"a.mkv": clip(range(16), 16)}, "in")
    encode("in", "--pixel_fields=video")
    with pytest.raises(ValueError, match="video_pixels wouldn't line up"):
        jaxenc.training_batches("out", 1, lengths={"video_codes": 4})
    jaxenc.training_batches("out", 1, lengths={"video_codes": 4}, clip_start="first")
    batches = list(jaxenc.training_batches("out", 1, lengths={"video_codes": 4, "video_pixels": 4}, epochs=4))
    assert all(np.array_equal(batch["video_codes"], batch["video_pixels"]) for batch in batches)
    assert len({batch["video_pixels"].min() for batch in batches}) > 1
