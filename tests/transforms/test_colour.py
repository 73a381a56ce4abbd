"""Decoding stills: colour, range and headers."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from making import chunk, column, icc, noise, png, png_of_16_bit_colour, saved, write
from PIL import Image, ImageCms

from jaxenc.errors import SampleError
from jaxenc.sources.sample import Sample
from jaxenc.survey.first_samples import settle
from jaxenc.text import LFS_POINTER
from jaxenc.transforms import image, media
from jaxenc.transforms.image import colour, decode, headers, masks


def decoded(data, **decoding):
    return np.asarray(image.decode_picture(data, image.Decoding(**decoding))[0])


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def with_chunks(data, *bodies, at=33):
    return data[:at] + b"".join(map(chunk, bodies)) + data[at:]


ORANGE = (204, 102, 51)
FLAT = Image.new("RGB", (16, 16), ORANGE)
P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
ADOBE_TO_SRGB = np.array([[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]])
BT2020_TO_SRGB = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)
SAME = np.eye(3)


def in_srgb(matrix, gamma=None, colour=ORANGE):
    """Without a gamma, `colour` has sRGB's curve."""
    values = np.array(colour) / 255
    linear = matrix @ (values**gamma if gamma else ((values + 0.055) / 1.055) ** 2.4)
    return 255 * (1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    ("format", "mode"),
    [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB"), ("WEBP", "RGBA"), ("JPEG", "RGB")],
)
def test_a_profile_is_applied(format, mode):
    data = saved(FLAT.convert(mode, dither=Image.Dither.NONE), format, icc_profile=icc(), lossless=True)
    stored = decoded(data, to_srgb=False)[0, 0]
    assert np.abs(stored.astype(int) - ORANGE).max() <= (2 if format == "JPEG" else 0)
    assert np.abs(decoded(data)[0, 0] - in_srgb(P3_TO_SRGB, 2.2, stored)).max() < 2


@pytest.mark.parametrize(
    "grey", [np.uint8([[51, 255]]), np.uint16([[51 * 257, 65535]]), np.uint8([[[51, 255], [9, 0]]])]
)
def test_a_grey_profile_is_applied(grey):
    pixels = decoded(saved(grey, icc_profile=icc(b"GRAY", 1)))
    assert np.abs(pixels[0] - [in_srgb(SAME, 1, [51] * 3), [255] * 3]).max() < 1


def test_adm_ignores_profiles_unless_asked(encode):
    write({"d/a.png": saved(FLAT, icc_profile=icc())})
    cases = [(), ("--to_srgb",), ("--crop=adm", "--to_srgb"), ("--crop=adm",), ("--to_srgb=false",)]
    found = [encode("d", *flags)[0]["image_codes"][0, 0] for flags in cases]
    assert np.abs(found[:3] - in_srgb(P3_TO_SRGB, 2.2)).max() < 2
    np.testing.assert_array_equal(found[3:], [ORANGE] * 2)


def gamma_chunk(gamma):
    return b"gAMA" + struct.pack(">I", round(1e5 / gamma))


def chromaticities(*primaries):
    return b"cHRM" + struct.pack(">8I", 31270, 32900, *(1000 * value for value in primaries))


def with_code_points(format, primaries, transfer):
    if format == "PNG":
        return with_chunks(saved(FLAT), b"cICP" + bytes([primaries, transfer, 0, 1]))
    if format == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    elif "AVIF" not in Image.registered_extensions().values():
        pytest.skip("this Pillow has no AVIF")
    before, after = saved(FLAT, format, quality=100).split(b"colrnclx")
    return before + b"colrnclx" + struct.pack(">HH", primaries, transfer) + after[4:]


@pytest.mark.parametrize(
    ("bodies", "wanted"),
    [
        ([gamma_chunk(1)], in_srgb(SAME, 1)),
        ([gamma_chunk(2.2), chromaticities(64, 33, 21, 71, 15, 6)], in_srgb(ADOBE_TO_SRGB)),
        ([gamma_chunk(2.2), chromaticities(64, 33, 30, 60, 15, 6)], ORANGE),
        ([b"sRGB\0", gamma_chunk(1)], ORANGE),
        ([b"gAMA" + bytes(4), b"cHRM" + bytes(32)], ORANGE),
        ([b"tEXtgamma\0high", b"tEXtchromaticity\0vivid"], ORANGE),
    ],
    ids=range(6),
)
def test_a_pngs_gamma_and_primaries_are_applied(bodies, wanted):
    assert np.abs(decoded(with_chunks(saved(FLAT), *bodies))[0, 0] - np.array(wanted)).max() < 1


@pytest.mark.parametrize("format", ["PNG", "AVIF", "HEIF"])
def test_code_points_are_applied_and_hdr_is_skipped(format):
    for primaries, matrix in ((1, SAME), (9, BT2020_TO_SRGB), (12, P3_TO_SRGB)):
        data = with_code_points(format, primaries, 13)
        stored = decoded(data, to_srgb=False)[0, 0]
        assert np.abs(decoded(data)[0, 0] - in_srgb(matrix, colour=stored)).max() < 1.5
    for transfer, name in ((16, "PQ"), (18, "HLG")):
        with pytest.raises(SampleError, match=f"HDR .{name}"):
            decoded(with_code_points(format, 9, transfer), to_srgb=False)


def test_a_profile_for_hdr_is_skipped():
    name = b"desc" + struct.pack(">4xI", 18) + b"ITUR_2100_PQ_FULL\0" + bytes(78)
    for profile in (icc(cicp=b"cicp" + bytes([0, 0, 0, 0, 9, 16, 0, 1])), icc(desc=name)):
        with pytest.raises(SampleError, match="HDR"):
            decoded(saved(FLAT, icc_profile=profile))


def test_a_cameras_adobe_rgb_is_applied():
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    data = saved(FLAT, "JPEG", exif=exif)
    stored = decoded(data, to_srgb=False)[0, 0]
    assert np.abs(decoded(data)[0, 0] - in_srgb(ADOBE_TO_SRGB, 2.2, stored)).max() < 1.5


@pytest.mark.parametrize("to_srgb", [False, True])
def test_srgb_and_damaged_profiles_change_nothing(to_srgb):
    for profile in (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"junk"):
        np.testing.assert_equal(decoded(saved(noise(0), icc_profile=profile), to_srgb=to_srgb), noise(0))


@pytest.mark.parametrize(
    "data",
    [
        saved(np.dstack([noise(0), noise(1)[..., 0]]), exif=turned(6)),
        saved(noise(0)[..., :2]),
        saved(Image.fromarray(noise(0)).quantize(8), transparency=3),
        saved(noise(0), transparency=tuple(noise(0)[9, 9].tolist())),
        saved(noise(0)[..., 0] * np.uint16(257), transparency=257 * int(noise(0)[9, 9, 0])),
        saved(np.arange(256, dtype=np.float32).reshape(16, 16) / 300, "TIFF"),
        saved(Image.fromarray(noise(0)).convert("CMYK"), "JPEG"),
        saved(noise(0), icc_profile=icc()),
    ],
    ids=range(8),
)
def test_strips_give_the_same_pixels_as_the_whole(data, monkeypatch):
    whole = decoded(data, to_srgb=True)
    monkeypatch.setattr(colour, "_STRIP_PIXELS", 16 * 3)
    np.testing.assert_equal(decoded(data, to_srgb=True), whole)


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (saved(np.array([[0.5, 4500]], np.float32), "TIFF"), "beyond black"),
        (saved(np.array([[-1, 1]], np.float32), "TIFF"), "beyond black"),
        (saved(np.array([[np.nan, 0, 1]], np.float32), "TIFF"), "NaN"),
        (saved(np.array([[0, 70000]], np.int32), "TIFF"), "beyond black"),
        (saved(np.array([[0.5, 99]], np.float32), "TIFF"), "beyond black"),
        (saved(np.array([[0, 9]], np.float32), "TIFF"), "under a quarter"),
        (saved(np.array([[500, 4500]], np.uint16)), "under a quarter"),
        (png_of_16_bit_colour(np.array([[[0, 900, 4095]]])), "under a quarter"),
    ],
    ids=range(8),
)
def test_a_picture_that_would_lose_its_values_is_skipped(data, wanted):
    with pytest.raises(SampleError, match=wanted):
        decoded(data)


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (png_of_16_bit_colour(np.array([[[0, 900, 60000]]])), [0]),
        (saved(np.array([[500, 60000]], np.uint16)), [2, 233]),
        (saved(np.array([[-1e-6, 1 + 1e-6]], np.float32), "TIFF"), [0, 255]),
        (saved(np.array([[3, 200]], np.float32), "TIFF"), [3, 200]),
        (saved(np.array([[1, 2]], np.uint8)), [1, 2]),
    ],
    ids=range(5),
)
def test_values_within_the_range_are_scaled(data, wanted):
    assert decoded(data)[0, :, 0].tolist() == wanted


@pytest.mark.parametrize("at", [33, -12])
@pytest.mark.parametrize(
    "start", [b"zTXtComment\0\0", b"iTXtComment\0\1\0\0\0", b"iTXtXML:com.adobe.xmp\0\1\0\0\0"]
)
def test_a_large_comment_is_not_unpacked_whole(start, at, monkeypatch):
    monkeypatch.setattr(headers, "MAX_PNG_METADATA", 1 << 20)
    data = with_chunks(png(0), start + zlib.compress(bytes(40 << 20), 1), at=at)
    decoded(png(0))
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(decoded(data), noise(0))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_large_profile_and_a_large_xmp_block_count():
    data = saved(FLAT, icc_profile=icc() + bytes(3 << 20))
    assert np.abs(decoded(data)[0, 0] - in_srgb(P3_TO_SRGB, 2.2)).max() < 2
    xmp = zlib.compress(b'<x tiff:Orientation="3"/>' + b" " * (3 << 20))
    data = with_chunks(png(0), b"iTXtXML:com.adobe.xmp\0\1\0\0\0" + xmp)
    np.testing.assert_array_equal(decoded(data), noise(0)[::-1, ::-1])


@pytest.mark.parametrize("container", [False, True])
@pytest.mark.parametrize("size", [(16, 16), (16, 24), (30, 40), (11, 600), (8, 40)])
def test_jpeg_xl(size, container):
    pytest.importorskip("pillow_jxl")
    data = saved(noise(0, *size), "JXL", lossless=True, use_container=container, effort=1)
    np.testing.assert_array_equal(decoded(data), noise(0, *size))
    assert image.stored_size(data) == size[::-1]
    with pytest.raises(SampleError, match="--max_pixels"):
        decoded(data[:-20], max_pixels=99)
    with pytest.raises(SampleError, match="damaged"):
        decoded(data[:-20])


def test_jpeg_xl_without_its_plugin_names_it(monkeypatch):
    monkeypatch.setattr(decode, "_formats", lambda: ["PNG"])
    with pytest.raises(SampleError, match="install pillow-jxl-plugin"):
        decoded(b"\xff\x0a" + bytes(30))


def test_a_git_lfs_pointer_is_named(encode, status):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"
    write({"a.png": pointer, "b.mp4": pointer, "c.png": png(0), "d.png": png(1), "e.png": png(2)}, "d")
    assert len(encode("d")) == 3
    assert [LFS_POINTER in reason for reason in column(status()["skipped_samples"], "reason")] == [True] * 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_sizes_come_from_the_header(format, orientation, monkeypatch):
    data = saved(noise(0, 10, 30), format, exif=turned(orientation))
    height, width, _ = decoded(data).shape
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    assert image.picture_size(data) == (width, height) == ((10, 30) if orientation == 6 else (30, 10))
    assert image.decoded_bytes(data) == 2400
    assert image.picture_size(png(0, 10, 30)) == (30, 10)


@pytest.mark.parametrize("data", [b"", b"\xff\xd8\xff", b"\xff\xd8" + bytes(99), png(0)[:20], b"words"])
def test_an_unreadable_header_has_no_size(data):
    assert image.decoded_bytes(data) == 0
    with pytest.raises(SampleError):
        image.picture_size(data)


def test_columns_of_pil_images():
    photo = Image.open(io.BytesIO(saved(noise(0, 8, 16)[..., 0], exif=turned(8))))
    depth = np.linspace(0, 900, 128, dtype=np.float32).reshape(16, 8)
    sample = Sample("k", columns={"photo": photo, "url": "http://127.0.0.1:9/", "d": Image.fromarray(depth)})
    found = settle([sample], (), ("d",))
    picture, mask = found.roles(sample).fields
    assert not media.references(sample, found, None)
    for _ in range(2):
        pixels = decoded(media.content(sample, picture))
        np.testing.assert_array_equal(pixels, np.rot90(noise(0, 8, 16)[..., [0, 0, 0]]))
    np.testing.assert_array_equal(masks.decode_mask(media.content(sample, mask), image.Decoding()), depth)
