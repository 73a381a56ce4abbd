"""PNG files: one picture, or a sheet of many."""

import io
import math
import os
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, PngImagePlugin

from jaxenc.dataset import movie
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

    def __init__(self, url: str, *, with_movie: bool = False) -> None:
        folder, slash, self._name = locations.normalise(url).rpartition("/")
        if not self._name.lower().endswith(".png"):
            raise RequestError(f"--grid={url}: give a file name that ends in .png")
        self._store = Store(folder or slash or ".")
        self._store.require_writable()
        self._require_replaceable(url, self._name, is_ours)
        self._movie = f"{self._name[:-4]}.mp4"
        if with_movie:
            movie.require_av()
            self._require_replaceable(url, self._movie, movie.is_ours)

    def _require_replaceable(self, url: str, name: str, is_ours: Callable[[bytes], bool]) -> None:
        if os.path.isdir(self._store.path(name)) or ((data := self._store.read(name)) and not is_ours(data)):
            raise RequestError(f"--grid={url}: {name} exists, and jaxenc didn't make it; choose another name")

    def save_movie(self, data: bytes) -> str:
        """Beside the sheet. Returns its path."""
        self._store.write(self._movie, data)
        self._store.sweep()
        return self._store.path(self._movie)

    def save(self, pictures: Sequence[np.ndarray], *, together: int = 1) -> None:
        """Pictures of any sizes, in rows. Each run of `together` stays in one row."""
        places = _places([picture.shape[:2] for picture in pictures], together)
        boxes = [
            (slice(top, top + picture.shape[0]), slice(left, left + picture.shape[1]))
            for picture, (top, left) in zip(pictures, places, strict=True)
        ]
        size = max(rows.stop for rows, _ in boxes), max(columns.stop for _, columns in boxes)
        sheet = np.full((*size, 3), 255, np.uint8)
        for picture, box in zip(pictures, boxes, strict=True):
            sheet[box] = picture
        self._store.write(self._name, png(sheet))
        self._store.sweep()


def _places(sizes: Sequence[tuple[int, ...]], together: int) -> list[tuple[int, int]]:
    """The top and left of each picture. A row holds about as many pictures as there are rows."""
    columns = together * math.ceil(math.sqrt(len(sizes)) / together)
    room = columns * sum(width + _GAP for _, width in sizes) // len(sizes)
    places, top, bottom, left = [], 0, 0, 0
    for start in range(0, len(sizes), together):
        run = sizes[start : start + together]
        if left and left + sum(width + _GAP for _, width in run) > room:
            top, left = bottom, 0
        for height, width in run:
            places.append((top, left))
            bottom, left = max(bottom, top + height + _GAP), left + width + _GAP
    return places
