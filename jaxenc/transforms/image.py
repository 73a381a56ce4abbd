"""A file's bytes to the picture that a viewer shows, or to a mask's class ids."""

import base64
import binascii
import codecs
import contextlib
import dataclasses
import functools
import io
import re
import struct
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from jaxenc.errors import SampleError, describe
from jaxenc.format.notes import Note
from jaxenc.options import option, require_at_least

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG_FRAMES, _JPEG_SCAN = (0xFFC0, 0xFFC2), 0xFFDA
_JPEG_TABLES = (0xFFE0, 0xFFDB, 0xFFC4, 0xFFDD, 0xFFFE)  # JFIF, quantization, Huffman, restarts, a comment.
_BASE64 = re.compile(rb"\s*(?:data:[^,]*,)?\"?([\w+/\s-]{16,}={0,2})\"?\s*")


@dataclasses.dataclass(frozen=True)
class Decoding:
    max_pixels: int = option(250_000_000, "A picture with more pixels is skipped without being decoded.")

    def __post_init__(self) -> None:
        require_at_least(1, max_pixels=self.max_pixels)


@functools.cache
def _formats() -> list[str]:
    """What may be decoded. EPS and its like are left out, since they run another program."""
    Image.MAX_IMAGE_PIXELS = None  # `--max_pixels` replaces it.
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Complaints about EXIF blocks and the like.
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    wanted = "JPEG PNG WEBP GIF TIFF BMP AVIF HEIF JPEG2000 JXL PPM PSD QOI ICO TGA".split()
    return [name for name in wanted if name in Image.OPEN]


def unwrap(data: bytes) -> bytes:
    """A file that was stored as base64, or as the text of a Python bytes literal, or both."""
    bare = data.strip() if data[:1] in b"b \n" else data
    if bare[:2] in (b"b'", b'b"') and bare[-1:] == bare[1:2]:
        with contextlib.suppress(ValueError):
            data = codecs.escape_decode(bare[2:-1])[0]  # type: ignore[assignment]
    if data[:32].isascii() and (found := _BASE64.fullmatch(data)):
        with contextlib.suppress(binascii.Error):
            return base64.b64decode(found[1] + b"==", altchars=b"-_")
    return data


@contextlib.contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Decoders fail in many ways on damaged files; all of them leave here as SampleError."""
    try:
        image = Image.open(io.BytesIO(unwrap(data)), formats=_formats())
        check_pixels(*image.size, max_pixels)
        yield image
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp" and data[8:11] in (b"hei", b"mif"):
            raise SampleError("a HEIC picture; install pillow-heif to read these") from None
        raise SampleError(
            f"not a picture: it starts with {data[:16]!r}" if data else "an empty file"
        ) from None
    except (SampleError, MemoryError):
        raise
    except Exception as error:
        raise SampleError(f"a damaged picture: {describe(error)}") from None


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise SampleError(f"{width}x{height} pixels are more than --max_pixels={max_pixels}")


def decode_picture(
    data: bytes,
    decoding: Decoding,
    notes: list[Note],
    scale_needed: Callable[[int, int], float] | None = None,
) -> tuple[Image.Image, tuple[float, float]]:
    """An upright RGB picture, and how much of it is real.

    With `scale_needed(width, height)`, a JPEG is decoded at a half, a quarter or an eighth of its size
    where that still covers the need. Its last row and column may then be partly padding.
    """
    if not scale_needed and (plain := _plain_jpeg(data, decoding.max_pixels)):
        return plain, plain.size
    with _opened(data, decoding.max_pixels) as image:
        extent = None
        if scale_needed and image.format in ("JPEG", "MPO"):
            width, height = image.size
            scale = max(scale_needed(width, height), scale_needed(height, width))
            drafted = image.draft(None, (max(1, round(width * scale)), max(1, round(height * scale))))
            extent = drafted[1][2:] if drafted else None
        upright = _upright(image)
        return _to_rgb(upright), extent if extent and upright is image else upright.size


def _plain_jpeg(data: bytes, max_pixels: int) -> Image.Image | None:
    """Pillow's decoder without its parser, which takes a fifth as long on a small picture.

    None unless this is a sound colour JPEG with no metadata that could change its look.
    """
    at, size = 2, None
    with contextlib.suppress(struct.error, ValueError, OSError):
        while data[:2] == b"\xff\xd8":
            marker, length = struct.unpack_from(">HH", data, at)
            if marker in _JPEG_FRAMES:
                bits, height, width, channels = struct.unpack_from(">BHHB", data, at + 4)
                if size or (bits, channels) != (8, 3) or not 0 < width * height <= max_pixels:
                    break
                size = (width, height)
            elif marker == _JPEG_SCAN and size:
                image = Image.new("RGB", size, None)
                image.frombytes(data, "jpeg", "RGB", "")
                return image
            elif marker not in _JPEG_TABLES:
                break
            at += 2 + length
    return None


def decode_mask(data: bytes, decoding: Decoding) -> Image.Image:
    """Palette indices and grey levels are class ids, and stay as they are. Colour masks stay RGB."""
    if data.startswith(b"\x93NUMPY"):
        try:
            ids = np.load(io.BytesIO(data), allow_pickle=False)
            if ids.ndim != 2 or ids.dtype.kind not in "biu":
                raise ValueError(f"it is {ids.dtype} {list(ids.shape)}, not a grid of integers")
        except (ValueError, EOFError, MemoryError) as error:
            raise SampleError(f"not a mask: {error}") from None
        return Image.fromarray(ids.astype(np.uint8 if ids.dtype in (bool, np.uint8) else np.int32))
    with _opened(data, decoding.max_pixels) as image:
        image = _upright(image)
        if image.mode in ("1", "P"):
            return Image.fromarray(np.asarray(image).astype(np.uint8))
        if image.mode.startswith("I"):
            return Image.fromarray(np.asarray(image).astype(np.int32))
        return image.convert("L" if image.mode in ("L", "LA") else "RGB")


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return image
    try:
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows a picture whose EXIF block is broken.
        return image
    return image if turn is None else image.transpose(turn)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    elif image.mode in ("CMYK", "LAB"):
        image = _by_profile(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(image)
    top = 65535 if image.mode != "F" else 1 if np.nanmax(values) <= 1 else 255
    grey = np.rint(np.clip(np.nan_to_num(values.astype(np.float32)), 0, top) * (255 / top)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _by_profile(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        with contextlib.suppress(ImageCms.PyCMSError, OSError):  # As a viewer does, go on without it.
            return ImageCms.applyTransform(image, _to_srgb(profile, image.mode)) or image
    return image


@functools.lru_cache(8)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform:
    flags = ImageCms.Flags.NOCACHE  # Threads share the transform.
    return ImageCms.buildTransform(
        io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
    )
