"""JPEGs of a job's own size are decoded by simplejpeg, and must give just what Pillow gives."""

import random

import numpy as np
import pytest
import simplejpeg
from making import icc, noise, saved, shard_bytes, tar_bytes, write
from PIL import Image

import jaxenc
from jaxenc.transforms import image

SIZE = (21, 35)


def plain_jpegs(height, width):
    pixels = noise(0, height, width)
    yield from (simplejpeg.encode_jpeg(pixels, colorsubsampling=kind) for kind in ("440", "411"))
    for subsampling in ("4:4:4", "4:2:2", "4:2:0"):
        yield saved(pixels, "JPEG", subsampling=subsampling, restart_marker_rows=1, comment="plain")
        yield saved(pixels, "JPEG", subsampling=subsampling, progressive=True)


def other_jpegs():
    picture, turned = Image.fromarray(noise(0, *SIZE)), Image.Exif()
    turned[0x0112] = 3
    yield from (saved(picture.convert(mode), "JPEG") for mode in ("L", "CMYK"))
    for options in ({"keep_rgb": True}, {"exif": turned}, {"icc_profile": icc()}):
        yield saved(picture, "JPEG", **options)
    yield saved(picture, "MPO", save_all=True, append_images=[picture.rotate(180)])
    yield saved(noise(0, 40, 50), "JPEG")


def damaged(data, count):
    rng = random.Random(0)
    yield from (data[:-2], data + b"more")
    for at in rng.sample(range(2, len(data)), count):
        yield from (data[:at], data[:at] + b"\xff\xd9", data[:at] + rng.randbytes(1) + data[at + 1 :])


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (5, 4), (16, 16), (17, 33), SIZE])
def test_the_pixels_are_pillows(size):
    for data in plain_jpegs(*size):
        wanted = image.decode_picture(data, image.Decoding())[0]
        np.testing.assert_array_equal(image.plain_pixels(data, [size], 1000), wanted, strict=True)


@pytest.mark.parametrize(
    "flags",
    [
        ["--resolution=21x35"],
        ["--resolution=21x35", "--max_pixels=734"],
        ["--resolution=21x35", "--flip", "--views=mirror"],
        ["--resolution=21x35", "--resize=30"],
        ["--resolution=21x35", "--reduced_decode"],
        ["--buckets=21x35,16x16"],
    ],
    ids=" ".join,
)
def test_a_job_writes_and_skips_the_same(cli, status, monkeypatch, flags):
    plain = list(plain_jpegs(*SIZE))
    files = [*plain, *other_jpegs(), *(broken for data in plain[-2:] for broken in damaged(data, 20))]
    files.append(saved(noise(0), "JPEG"))
    write({"a.tar": tar_bytes({f"{number:03d}.jpg": data for number, data in enumerate(files)})})
    job = ("encode", "--input=a.tar", "--model=pixels", "--max_loss=1", *flags)
    cli(*job, "--output=fast")
    monkeypatch.setattr(image, "plain_pixels", lambda *_: None)
    cli(*job, "--output=pillow")
    assert shard_bytes("fast") == shard_bytes("pillow") != []
    assert status("fast")["skipped_samples"] == status("pillow")["skipped_samples"] != []


def test_a_transform_gets_a_pil_image(tmp_path):
    write({"a.jpg": (data := next(plain_jpegs(*SIZE)))}, under=tmp_path / "in")
    jaxenc.encode(
        str(tmp_path / "in"),
        output=str(tmp_path / "out"),
        model="pixels",
        resolution="21x35",
        transform=lambda sample: {"image": sample["image"].rotate(180)},
    )
    wanted = np.asarray(image.decode_picture(data, image.Decoding())[0])[::-1, ::-1]
    np.testing.assert_array_equal(jaxenc.open_dataset(tmp_path / "out")[0]["image_codes"], wanted)
