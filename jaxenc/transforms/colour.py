"""A decoded picture of any mode to the 8-bit RGB that a viewer shows."""

import functools
import io
import itertools

import numpy as np
from PIL import Image, ImageCms

from jaxenc.format.notes import Note

_STRIP_PIXELS = 1 << 20
_MAP_ADVICE = "If it is a map, such as depth, name it in --mask_fields, which keeps its values"

CLIPPED = Note(
    "clipped_values", f"a picture had values beyond black or white, which were clipped. {_MAP_ADVICE}"
)
CRUSHED = Note(
    "crushed_values",
    f"a 16-bit or float picture uses under a quarter of its range, so it lost most of its levels. "
    f"{_MAP_ADVICE}",
)
PROFILED = Note(
    "colour_profiles",
    "a picture has an RGB colour profile other than sRGB, which was ignored; --to_srgb applies it",
    is_warning=False,
)


def to_rgb(image: Image.Image, notes: list[Note], *, to_srgb: bool) -> Image.Image:
    """`image` itself if it needs no change. A large one is converted in strips, which saves memory."""
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes):
        profile = None
    elif image.mode not in ("CMYK", "LAB"):
        if image.mode not in ("RGB", "RGBA", "P", "PA") or not _differs_from_srgb(profile):
            profile = None
        elif not to_srgb:
            add_note(notes, PROFILED)
            profile = None
    if image.mode == "RGB" and not profile and not image.has_transparency_data:
        return image
    white = _white_level(image, notes) if image.mode.startswith("I") or image.mode == "F" else None
    if image.width * image.height <= _STRIP_PIXELS:
        return _converted(image, profile, white)
    result = Image.new("RGB", image.size, None)
    for box in _strips(image):
        result.paste(_converted(image.crop(box), profile, white), box)
    return result


def add_note(notes: list[Note], note: Note) -> None:
    if note not in notes:
        notes.append(note)


def is_crushed(lowest: float, highest: float, white: float) -> bool:
    return 0 < highest - lowest < white / 4


def _strips(image: Image.Image) -> list[tuple[int, int, int, int]]:
    rows = max(1, _STRIP_PIXELS // image.width)
    return [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def _white_level(image: Image.Image, notes: list[Note]) -> int:
    """The value that stands for white in a 16-bit or float picture."""
    lowest, highest, has_nan = np.inf, -np.inf, False
    for box in _strips(image):
        values = np.asarray(image.crop(box))
        lowest = np.fmin(lowest, float(np.fmin.reduce(values, axis=None)))
        highest = np.fmax(highest, float(np.fmax.reduce(values, axis=None)))
        has_nan = has_nan or bool(np.isnan(values).any())
    white = 65535 if image.mode != "F" else 1 if highest <= 1 else 255
    if has_nan or lowest < 0 or highest > white:
        add_note(notes, CLIPPED)
    elif is_crushed(lowest, highest, white):
        add_note(notes, CRUSHED)
    return white


def _converted(image: Image.Image, profile: bytes | None, white: int | None) -> Image.Image:
    if white:
        image = _to_8_bits(image, white)
    elif profile:
        if image.mode not in ("CMYK", "LAB"):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if transform := _srgb_transform(profile, image.mode):
            image = ImageCms.applyTransform(image, transform) or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image, white: int) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(image)
    within = np.clip(np.nan_to_num(values.astype(np.float32)), 0, white)
    grey = np.rint(within * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


@functools.lru_cache(16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged or doesn't fit the mode. A viewer goes on without it too."""
    flags = ImageCms.Flags.NOCACHE  # Threads share the transform.
    target = "RGBA" if mode == "RGBA" else "RGB"
    try:
        return ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, target, flags=flags
        )
    except (ImageCms.PyCMSError, OSError):
        return None


@functools.lru_cache(64)
def _differs_from_srgb(profile: bytes) -> bool:
    """sRGB comes in many files under many names, so a profile is judged by what it does to colours."""
    transform = _srgb_transform(profile, "RGB")
    if transform is None:
        return False
    colours = np.array([list(itertools.product((48, 96, 160, 224), repeat=3))], np.uint8)
    shown = np.asarray(ImageCms.applyTransform(Image.fromarray(colours), transform))
    return bool(np.abs(shown.astype(int) - colours).max() > 2)
