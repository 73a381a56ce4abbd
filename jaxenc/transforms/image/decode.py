"""Opening a picture's file with Pillow, and decoding it upright and in sRGB."""

import contextlib
import dataclasses
import functools
import importlib
import io
import warnings
from collections.abc import Callable, Collection, Iterator

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from jaxenc.errors import SampleError, describe
from jaxenc.fetch.wrapping import unwrap
from jaxenc.options import option, require_at_least
from jaxenc.text import LFS_POINTER, is_lfs_pointer
from jaxenc.transforms.image import colour, headers, profiles

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_UPRIGHT[orientation] for orientation in range(5, 9)]
_ANY_SIZE = 1 << 64


@dataclasses.dataclass(frozen=True)
class Decoding:
    max_pixels: int = option(250_000_000, "A picture with more pixels is skipped without being decoded.")
    to_srgb: bool | None = option(
        None, "Convert pictures to sRGB by their colour profiles. By default on, except with --crop=adm."
    )
    alpha_mask: bool = option(
        False, "Add `alpha`: the picture's opacity, from 0 to 255, as a mask for the loss."
    )

    def __post_init__(self) -> None:
        require_at_least(1, max_pixels=self.max_pixels)


def decode_picture(
    data: bytes | Image.Image,
    decoding: Decoding,
    scale_needed: Callable[[int, int], float] | None = None,
) -> tuple[Image.Image, tuple[float, float]]:
    """An upright RGB picture, and how much of it is real. A PIL image that is given is left as it is.

    With `alpha_mask`, a picture that has transparency is RGBA.
    With `scale_needed(width, height)`, a JPEG is decoded at a half, a quarter or an eighth of its size
    where that still covers the need. Its last row and column may then be partly padding.
    """
    is_file = isinstance(data, bytes)
    if isinstance(data, bytes) and not scale_needed and (plain := _plain_jpeg(data, decoding.max_pixels)):
        return plain, plain.size
    with opened(data, decoding.max_pixels) as image:
        extent = None
        if is_file and scale_needed and image.format in ("JPEG", "MPO"):
            width, height = image.size
            scale = max(scale_needed(width, height), scale_needed(height, width))
            drafted = image.draft(None, (max(1, round(width * scale)), max(1, round(height * scale))))
            extent = drafted[1][2:] if drafted else None
        lost_bits = loses_bits(image)
        image.load()
        turn = turn_of(image)
        profile = profiles.of_picture(image, unwrap(data) if isinstance(data, bytes) else b"")
        profile = None if decoding.to_srgb is False else profile
        picture = colour.to_rgb(image, profile, keep_alpha=decoding.alpha_mask)
        if is_file and picture is not image:
            image.close()  # Frees its pixels, so that a turn doesn't make a third copy.
        if lost_bits and np.max(picture.getextrema()[:3]) < 256 / 4:  # Such as 12 bits that weren't scaled.
            raise colour.crushed()
        if turn is not None:
            picture, extent = picture.transpose(turn), None
        return picture, extent or picture.size


def _plain_jpeg(data: bytes, max_pixels: int) -> Image.Image | None:
    """Pillow's decoder without its parser, which takes longer than decoding a thumbnail does.

    None unless this is a sound colour JPEG with no metadata that could change its look.
    """
    size, is_plain = headers.read_jpeg(data)
    if not size or not is_plain or not 0 < size[0] * size[1] <= max_pixels:
        return None
    image = Image.new("RGB", size, None)
    try:
        image.frombytes(data, "jpeg", "RGB", "")
    except (ValueError, OSError):
        return None
    return image


def plain_pixels(data: bytes, sizes: Collection[tuple[int, int]], max_pixels: int) -> np.ndarray | None:
    """What `decode_picture` gives, as an array, for a plain JPEG whose height and width are among `sizes`.

    Pillow has the same decoder, but copying the pixels out of its picture would add a fifth to the time.
    None for any other file, and for one at which the decoder so much as warns.
    """
    size, is_plain = headers.read_jpeg(data)
    if not size or not is_plain or size[::-1] not in sizes or size[0] * size[1] > max_pixels:
        return None
    try:
        return np.asarray(simplejpeg.decode_jpeg(data, fastdct=False, fastupsample=False, strict=True))
    except ValueError:
        return None


def picture_size(data: bytes | Image.Image) -> tuple[int, int]:
    """The upright width and height, without decoding. Raises SampleError if this is no picture."""
    with opened(data, _ANY_SIZE) as image:
        if image.format == "TIFF":  # Pillow turns these itself.
            return image.size
        # Pillow would decode a PNG, to look for EXIF behind the pixels.
        header_only = image.format == "PNG" and isinstance(data, bytes) and b"eXIf" not in data
        return image.size[::-1] if turn_of(image, header_only=header_only) in _SIDEWAYS else image.size


def stored_size(data: bytes | Image.Image) -> tuple[int, int] | None:
    """The width and height in a picture's header, before any EXIF turn. None if it is unreadable."""
    if isinstance(data, bytes) and (size := headers.size_of(data)):
        return size
    with contextlib.suppress(SampleError), opened(data, _ANY_SIZE) as image:
        return image.size
    return None


def decoded_bytes(data: bytes | Image.Image) -> int:
    """Roughly the most memory that decoding takes, from the header alone. 0 if that is unreadable.

    Pillow keeps four bytes a pixel, and converting or turning a picture makes a second one.
    """
    if isinstance(data, bytes) and data.startswith(headers.NPY_START):
        return 3 * len(data)
    width, height = stored_size(data) or (0, 0)
    return 8 * width * height


def is_animated(data: object) -> bool:
    """Whether it is the file of a GIF or WebP with several frames."""
    if isinstance(data, bytes) and (data.startswith(b"GIF8") or data[8:12] == b"WEBP"):
        with contextlib.suppress(SampleError), opened(data, _ANY_SIZE) as image:
            return bool(getattr(image, "is_animated", False))
    return False


def is_plain_srgb(data: bytes) -> bool:
    """Whether its header shows a still of 8 bits a channel, and colours that need no conversion."""
    with contextlib.suppress(SampleError), opened(data, _ANY_SIZE) as image:
        if (
            image.format not in ("JPEG", "PNG", "WEBP", "BMP", "GIF")
            or loses_bits(image)
            or is_animated(data)
        ):
            return False
        profile = profiles.of_picture(image, unwrap(data))
        is_srgb = profile is None or (image.mode == "RGB" and profiles.to_srgb(profile, "RGB") is None)
        return is_srgb and image.mode in ("1", "L", "LA", "P", "RGB", "RGBA")
    return False


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise SampleError(f"{width}x{height} pixels are more than --max_pixels={max_pixels}")


def loses_bits(image: Image.Image) -> bool:
    """Whether the file has 16-bit colour, of which Pillow keeps the high bytes. Ask before loading."""
    if image.format not in ("PNG", "TIFF", "PPM") or image.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    tiles = getattr(image, "tile", ())[:1]
    return any(";16" in str(tile[3]) or tile[3] == ("RGB", 65535) for tile in tiles)


def turn_of(image: Image.Image, *, header_only: bool = False) -> Image.Transpose | None:
    """What sets it upright."""
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return None
    if image.format == "JXL" and not getattr(image, "jpeg", False):  # Its decoder has turned it already.
        return None
    try:
        exif = Image.Image.getexif(image) if header_only else image.getexif()
        return _UPRIGHT.get(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows a picture whose EXIF block is broken.
        return None


@contextlib.contextmanager
def opened(data: bytes | Image.Image, max_pixels: int) -> Iterator[Image.Image]:
    """Decoders fail in many ways on damaged files; all of them leave here as SampleError."""
    try:
        image = _open(unwrap(data), max_pixels) if isinstance(data, bytes) else data
        check_pixels(*image.size, max_pixels)
        yield image
    except (SampleError, MemoryError):
        raise
    except Exception as error:
        raise SampleError(f"a damaged picture: {describe(error)}") from None


def _open(file: bytes, max_pixels: int) -> Image.Image:
    formats = _formats()
    if file.startswith(headers.PNG_START):
        file = headers.without_comments(file)
    elif file.startswith(headers.JXL_STARTS):
        if "JXL" not in formats:
            raise SampleError("a JPEG XL picture; install pillow-jxl-plugin to read these")
        check_pixels(*headers.jxl_size(file), max_pixels)
    try:
        return Image.open(io.BytesIO(file), formats=formats)
    except UnidentifiedImageError:
        if file[4:8] == b"ftyp" and file[8:11] in (b"hei", b"mif") and "HEIF" not in formats:
            raise SampleError("a HEIC picture; install pillow-heif to read these") from None
        if is_lfs_pointer(file[:1024]):
            raise SampleError(LFS_POINTER) from None
        raise SampleError(
            f"not a picture: it starts with {file[:16]!r}" if file else "an empty file"
        ) from None


@functools.cache
def _formats() -> list[str]:
    """What may be decoded. EPS and its like are left out, since they run another program."""
    Image.MAX_IMAGE_PIXELS = None  # `--max_pixels` replaces it.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, headers.MAX_PNG_METADATA)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Complaints about EXIF blocks and the like.
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    with contextlib.suppress(ImportError):
        importlib.import_module("pillow_jxl")  # It registers itself.
    Image.init()
    wanted = "JPEG PNG WEBP GIF TIFF BMP AVIF HEIF JPEG2000 JXL PPM PSD QOI ICO TGA".split()
    return [name for name in wanted if name in Image.OPEN]
