"""PNG files: one picture, or a sheet of many."""

import io
import math
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image, PngImagePlugin

from jaxenc.errors import RequestError
from jaxenc.storage import locations
from jaxenc.storage.store import Store

_GAP = 4
_SIGNATURE = b"Software\0jaxenc"


def png(picture: np.ndarray) -> bytes:
    notes, file = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text("Software", "jaxenc")
    Image.fromarray(picture).save(file, "PNG", pnginfo=notes, compress_level=3)
    return file.getvalue()


def is_ours(data: bytes) -> bool:
    return _SIGNATURE in data[:100]


class Sheet:
    """A place for a sheet. It is checked at once, so that a bad one fails before the work."""

    def __init__(self, url: str) -> None:
        folder, slash, self._name = locations.normalise(url).rpartition("/")
        if not self._name.lower().endswith(".png"):
            raise RequestError(f"--grid={url}: give a file name that ends in .png")
        self._store = Store(folder or slash or ".")
        self._store.require_writable()
        if os.path.isdir(self._store.path(self._name)) or not is_ours(
            self._store.read(self._name) or _SIGNATURE
        ):
            raise RequestError(f"--grid={url}: that exists, and jaxenc didn't make it; choose another name")

    def save(self, pictures: Sequence[np.ndarray], *, together: int = 1) -> None:
        """Pictures of one size, in rows. Each run of `together` stays in one row."""
        columns = together * math.ceil(math.sqrt(len(pictures)) / together)
        height, width = (side + _GAP for side in pictures[0].shape[:2])
        rows = math.ceil(len(pictures) / columns)
        sheet = np.full((rows * height - _GAP, columns * width - _GAP, 3), 255, np.uint8)
        for i, picture in enumerate(pictures):
            top, left = i // columns * height, i % columns * width
            sheet[top : top + height - _GAP, left : left + width - _GAP] = picture
        self._store.write(self._name, png(sheet))
        self._store.sweep()
