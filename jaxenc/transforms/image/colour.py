"""A decoded picture of any mode to the 8-bit RGB that a viewer shows."""

import numpy as np
from PIL import Image, ImageCms

from jaxenc.errors import SampleError
from jaxenc.transforms.image import profiles

_STRIP_PIXELS = 1 << 20
_MAP_ADVICE = "If it is a map, such as depth, name it in --mask_fields, which keeps its values; else scale it"


def to_rgb(image: Image.Image, profile: bytes | None, *, keep_alpha: bool = False) -> Image.Image:
    """`image` itself if it needs no change. A large one is converted in strips, which saves memory.

    With `keep_alpha`, a picture that has transparency comes out as RGBA.
    """
    is_grey = profile and profile[16:20] == b"GRAY" and Image.getmodebase(image.mode) == "L"
    mode = image.mode if image.mode in ("CMYK", "LAB") else "L" if is_grey else "RGB"
    transform = profiles.to_srgb(profile, mode) if profile else None
    if image.mode == "RGB" and not transform and not image.has_transparency_data:
        return image
    white = _white_level(image) if image.mode.startswith("I") or image.mode == "F" else None
    if image.width * image.height <= _STRIP_PIXELS:
        return _converted(image, transform, white, keep_alpha)
    result = Image.new("RGBA" if keep_alpha and image.has_transparency_data else "RGB", image.size, None)
    for box in _strips(image):
        result.paste(_converted(image.crop(box), transform, white, keep_alpha), box)
    return result


def flattened(picture: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """An RGB or RGBA picture over white, and its alpha if it has any."""
    if picture.mode != "RGBA":
        return picture, None
    over_white = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    return over_white.convert("RGB"), picture.getchannel("A")


def is_crushed(lowest: float, highest: float, white: float) -> bool:
    return 0 < highest - lowest < white / 4


def crushed() -> SampleError:
    reason = "a 16-bit or float picture that uses under a quarter of its range would lose most of its levels"
    return SampleError(f"{reason}. {_MAP_ADVICE}")


def _strips(image: Image.Image) -> list[tuple[int, int, int, int]]:
    rows = max(1, _STRIP_PIXELS // image.width)
    return [(0, top, image.width, min(top + rows, image.height)) for top in range(0, image.height, rows)]


def _white_level(image: Image.Image) -> int:
    """The value that stands for white in a 16-bit or float picture. Raises SampleError if none can."""
    white = 1 if image.mode == "F" else 65535
    lowest, highest, is_whole, is_8_bit = np.inf, -np.inf, True, True
    for box in _strips(image):
        values = np.asarray(image.crop(box), np.float32)
        if not np.isfinite(values).all():
            raise SampleError("a float picture that holds NaN or infinity")
        lowest, highest = min(lowest, float(values.min())), max(highest, float(values.max()))
        is_whole = is_whole and bool((values == np.rint(values)).all())
        levels = np.clip(values, 0, white) * (255 / white)
        is_8_bit = is_8_bit and bool(np.abs(levels - np.rint(levels)).max() < 1e-3)
    if white == 1 and is_whole and 1 < highest <= 255:  # The levels of an 8-bit picture, kept as floats.
        white, is_8_bit = 255, False
    rounding = white / 510
    if lowest < -rounding or highest > white + rounding:
        reason = f"its values, '{lowest:g}' to '{highest:g}', lie beyond black (0) or white ({white})"
        raise SampleError(f"{reason}. {_MAP_ADVICE}")
    if is_crushed(lowest, highest, white) and not is_8_bit:
        raise crushed()
    return white


def _converted(
    image: Image.Image, transform: ImageCms.ImageCmsTransform | None, white: int | None, keep_alpha: bool
) -> Image.Image:
    if white:
        image = _to_8_bits(image, white)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if transform:
        image = ImageCms.applyTransform(image.convert(transform.input_mode), transform) or image
        if alpha:
            image.putalpha(alpha)
    if alpha:
        return image if keep_alpha else flattened(image)[0]
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image, white: int) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(image)
    grey = np.rint(np.clip(values.astype(np.float32), 0, white) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey = np.dstack([grey, np.where(values == image.info["transparency"], 0, 255).astype(np.uint8)])
    return Image.fromarray(grey)
