"""An animated GIF or WebP as a clip, through Pillow."""

import contextlib
import functools
from collections.abc import Generator

from PIL import Image, ImageSequence

from jaxenc.transforms import image
from jaxenc.transforms.image import colour, decode, profiles
from jaxenc.transforms.video.frame import Frame

# In milliseconds. Browsers show a frame for the usual delay if its own is no longer than the shortest.
_SHORTEST_DELAY, _USUAL_DELAY = 10, 100


class Animation:
    damage = None

    def __init__(self, data: bytes, decoding: image.Decoding) -> None:
        self._data, self._decoding = data, decoding
        self.rate: float | None = None
        with contextlib.closing(self.frames(0)) as frames:
            self.rate = 1 / next(frames).duration

    def frames(self, start: float) -> Generator[Frame, None, None]:
        """A frame is drawn over those before it, so all are decoded."""
        elapsed, decoding = 0, self._decoding
        with decode.opened(self._data, decoding.max_pixels) as file:
            profile = None if decoding.to_srgb is False else profiles.of_picture(file, self._data)
            turn = image.turn_of(file)

            def as_shown(picture: Image.Image) -> Image.Image:
                picture = colour.to_rgb(picture, profile, keep_alpha=decoding.alpha_mask)
                return picture if turn is None else picture.transpose(turn)

            for frame in ImageSequence.Iterator(file):
                image.check_pixels(*frame.size, decoding.max_pixels)
                picture, delay = frame.copy(), frame.info.get("duration", 0)
                delay = delay if delay > _SHORTEST_DELAY else _USUAL_DELAY
                yield Frame(elapsed / 1000, delay / 1000, functools.partial(as_shown, picture))
                elapsed += delay

    def close(self) -> None:
        pass
