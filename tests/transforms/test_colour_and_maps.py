import io
import struct
import zlib

import numpy as np
import pytest
from making import noise, npy, png, saved
from PIL import Image, ImageCms

from jaxenc.errors import SampleError
from jaxenc.sources.sample import Sample
from jaxenc.transforms import colour, image, layout, slots, strays
from jaxenc.transforms.fields import Fields, FieldView


def decoded(data, **decoding):
    notes = []
    picture = image.decode_picture(data, image.Decoding(**decoding), notes)[0]
    return np.asarray(picture), [note.name for note in notes]


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def display_p3():
    """Display P3's primaries as ICC adapts them to D50, with a gamma of 2.2."""

    def xyz(*values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(65536 * value) for value in values))

    curve = b"curv" + bytes(4) + struct.pack(">IH2x", 1, 563)
    tags = {
        b"wtpt": xyz(0.9642, 1, 0.8249),
        b"rXYZ": xyz(0.5151, 0.2412, -0.0011),
        b"gXYZ": xyz(0.2920, 0.6922, 0.0419),
        b"bXYZ": xyz(0.1571, 0.0666, 0.7841),
        **dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve),
    }
    table, at = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, body in tags.items():
        table, at = table + struct.pack(">4sII", name, at, len(body)), at + len(body)
    header = struct.pack(">I4xI4s4s4s12x4s", at, 0x02100000, b"mntr", b"RGB ", b"XYZ ", b"acsp")
    return header.ljust(128, b"\0") + table + b"".join(tags.values())


def png_of_16_bit_colour(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return png(0)[:8] + chunk(b"IHDR" + header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_profile_is_noted_or_applied(mode):
    picture = Image.new("RGB", (2, 2), (204, 102, 51)).convert(mode, dither=Image.Dither.NONE)
    data = saved(picture, icc_profile=display_p3())
    pixels, notes = decoded(data)
    assert (pixels[0, 0].tolist(), notes) == ([204, 102, 51], ["colour_profiles"])
    pixels, notes = decoded(data, to_srgb=True)
    p3_to_srgb = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
    linear = p3_to_srgb @ (np.array([204, 102, 51]) / 255) ** 2.2
    assert np.abs(pixels[0, 0] - 255 * (1.055 * linear ** (1 / 2.4) - 0.055)).max() < 2
    assert not notes


@pytest.mark.parametrize("to_srgb", [False, True])
def test_srgb_and_damaged_profiles_change_nothing(to_srgb):
    for profile in (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"junk"):
        np.testing.assert_equal(
            decoded(saved(noise(0), icc_profile=profile), to_srgb=to_srgb), (noise(0), [])
        )


@pytest.mark.parametrize(
    "data",
    [
        saved(np.dstack([noise(0), noise(1)[..., 0]]), exif=turned(6)),
        saved(noise(0)[..., :2]),
        saved(Image.fromarray(noise(0)).quantize(8), transparency=3),
        saved(noise(0), transparency=tuple(noise(0)[9, 9].tolist())),
        saved(noise(0)[..., 0] * np.uint16(257), transparency=257 * int(noise(0)[9, 9, 0])),
        saved(np.arange(256, dtype=np.float32).reshape(16, 16) / 100, "TIFF"),
        saved(Image.fromarray(noise(0)).convert("CMYK"), "JPEG"),
        saved(noise(0), icc_profile=display_p3()),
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
        (saved(np.array([[0.5, 4500]], np.float32), "TIFF"), ["clipped_values"]),
        (saved(np.array([[-1, 1]], np.float32), "TIFF"), ["clipped_values"]),
        (saved(np.array([[np.nan, 0, 1]], np.float32), "TIFF"), ["clipped_values"]),
        (saved(np.array([[0, 70000]], np.int32), "TIFF"), ["clipped_values"]),
        (saved(np.array([[0.5, 9]], np.float32), "TIFF"), ["crushed_values"]),
        (saved(np.array([[500, 4500]], np.uint16)), ["crushed_values"]),
        (png_of_16_bit_colour(np.array([[[0, 900, 4095]]])), ["crushed_values"]),
        (png_of_16_bit_colour(np.array([[[0, 900, 60000]]])), []),
        (saved(np.array([[500, 60000]], np.uint16)), []),
        (saved(np.array([[0, 1]], np.float32), "TIFF"), []),
        (saved(np.array([[1, 2]], np.uint8)), []),
    ],
    ids=range(11),
)
def test_lost_values_are_noted(data, wanted):
    assert decoded(data)[1] == wanted


def halved_and_mirrored(picture):
    smaller = picture.resize((picture.width // 2, picture.height // 2), Image.Resampling.NEAREST)
    return [np.asarray(smaller)[:, ::-1]]


@pytest.mark.parametrize("channels", [(), (2,), (3,)])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4", "uint16", "uint64"])
def test_an_array_keeps_its_values(dtype, channels):
    scale = 2**60 if dtype == "uint64" else 5000
    values = (np.random.default_rng(0).random((12, 20, *channels)) * scale).astype(dtype)
    (view,) = image.cut_mask(npy(values), image.Decoding(), [], halved_and_mirrored)
    assert view.tolist() == values[1::2, 1::2][:, ::-1].tolist()


@pytest.mark.parametrize(("dtype", "format"), [("float32", "TIFF"), ("float32", "PPM"), ("uint16", "PNG")])
def test_a_map_in_a_picture_file_keeps_its_values(dtype, format):
    values = (np.random.default_rng(0).random((12, 20)) * 5000).astype(dtype)
    (view,) = image.cut_mask(saved(values, format), image.Decoding(), [], halved_and_mirrored)
    assert view.tolist() == values[1::2, 1::2][:, ::-1].tolist()


def test_odd_maps():
    values, notes = np.random.default_rng(0).random((2, 12, 20)), []
    (view,) = image.cut_mask(npy(values), image.Decoding(), notes, halved_and_mirrored)
    np.testing.assert_array_equal(view[..., 1], values[1, 1::2, 1::2][:, ::-1])
    with pytest.raises(SampleError, match="not a grid"):
        image.cut_mask(npy(values[0, 0]), image.Decoding(), notes, halved_and_mirrored)
    image.decode_mask(png_of_16_bit_colour(noise(0)), image.Decoding(), notes)
    assert [note.name for note in notes] == ["narrowed_masks"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_sizes_come_from_the_header(format, orientation, monkeypatch):
    data = saved(noise(0, 10, 30), format, exif=turned(orientation))
    height, width, _ = decoded(data)[0].shape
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
    found = layout.settle([sample], (), ("d",))
    (picture,), (mask,) = found.roles(sample)
    assert not slots.references(sample, found, None)
    for _ in range(2):
        pixels = decoded(slots.content(sample, picture))[0]
        np.testing.assert_array_equal(pixels, np.rot90(noise(0, 8, 16)[..., [0, 0, 0]]))
    np.testing.assert_array_equal(image.decode_mask(slots.content(sample, mask), image.Decoding()), depth)


def notes_on(sample, **settings):
    Fields(**settings).select(FieldView(sample, None, without=["png", "image"]))
    return [note.name for note in sample.notes]


@pytest.mark.parametrize(
    ("member", "content", "wanted"),
    [
        ("z.npy", npy(np.zeros((12, 20))), ["uncropped_maps"]),
        ("z.npy", npy(np.zeros((3, 12, 20))), ["uncropped_maps"]),
        ("depth.npy", npy(np.zeros((6, 10))), ["uncropped_maps"]),
        ("z.npy", npy(np.zeros((77, 20))), []),
        ("edited.png", png(1), ["unencoded_pictures"]),
        ("npz", b"PK", ["copied_caches"]),
        ("z.bytes", b"PK", []),
    ],
    ids=range(7),
)
def test_fields_that_may_have_been_meant_otherwise_are_noted(member, content, wanted):
    members = {"png": png(0, 12, 20), member: content}
    assert notes_on(Sample("k", members)) == wanted
    assert notes_on(Sample("k", members), drop=(member,)) == []


def test_a_map_in_a_row_is_noted():
    row = {"image": {"bytes": png(0, 12, 20)}, "z": np.zeros((12, 20))}
    assert notes_on(Sample("k", columns=row)) == ["uncropped_maps"]


def test_caches_are_named_with_their_size():
    samples = [Sample("k", {"png": png(0), "npz": bytes(size)}) for size in (60_000, 70_000)]
    (warning,) = strays.cache_warnings(Fields(), samples)
    assert "65 kB" in warning and "--drop=npz" in warning
    assert not list(strays.cache_warnings(Fields(drop=("npz",)), samples))


WHOLE = npy(np.zeros((12, 20)))


@pytest.mark.parametrize(
    "data",
    [
        b"PK\x03\x04",
        b"PK\x05\x06" + bytes(18),
        WHOLE.replace(b"}", b"("),
        WHOLE.replace(b"<f8", b",,8"),
        WHOLE[:-1],
    ],
    ids=range(5),
)
def test_a_damaged_array_spoils_only_its_sample(data):
    with pytest.raises(SampleError, match="a sound"):
        notes_on(Sample("k", {"png": png(0), "z.npy": data}))
    with pytest.raises(SampleError):
        image.cut_mask(data, image.Decoding(), [], halved_and_mirrored)
