"""`jaxenc preview`."""

import os
import re
import tempfile
from pathlib import Path

import av
import numpy as np
import pytest
from making import ROOT, captioned, clip, noise, npy, png, saved, tar_bytes, write, write_shards
from PIL import Image, ImageCms

import jaxenc

PHOTOS = ROOT / "examples" / "photos"
PIXELS = ("preview", "--model=pixels", "--resolution=16")


def test_the_report_and_the_sheet_hold_the_real_figures(cli, encode):
    said = cli("preview", f"--input={PHOTOS}", "--model=tiny", "--resolution=64", "--output=unused").out
    assert os.listdir() == ["preview.png"]
    originals = np.stack([record["image_codes"] for record in encode(PHOTOS, "--resolution=64")])
    tiny = jaxenc.load_tokenizer("tiny")
    codes = tiny.encode(originals)
    rebuilt = tiny.decode(codes)
    sheet = np.asarray(Image.open("preview.png"))
    np.testing.assert_array_equal(sheet[68:, :64], originals[2])
    np.testing.assert_array_equal(sheet[68:, 68:132], rebuilt[2])
    psnr = 10 * np.log10(255**2 / np.mean((originals / 1.0 - rebuilt) ** 2))
    assert f"PSNR: {psnr:.1f} dB on 4 pictures" in said
    assert f"{len(np.unique(codes))} of 1,024 codes, in 256 tokens" in said
    assert "  caption: text\n  image_codes: uint16 [8, 8]\n" in said
    assert float(re.search(r"agree on ([\d.]+)% of codes", said)[1]) > 80
    rates = re.search(r"input ([\d,.]+) images/s, device ([\d,.]+) images/s. The (\w+) limits", said)
    input, device = (float(rate.replace(",", "")) for rate in rates.groups()[:2])
    assert rates[3] == ("input" if input < device else "device") or input == device
    assert re.search(r"whole job, about 4 inputs: [\d.]+ s, 131 kB", said)
    assert "warning" not in said


def test_it_warns_of_the_wrong_pixel_range(cli):
    said = cli("preview", f"--input={PHOTOS}", "--model=tiny", "--resolution=64", "--pixel_range=unit").out
    assert "warning: --pixel_range=signed reconstructs clearly better" in said


def test_a_kl_model(cli, moments):
    model = jaxenc.open_dataset(moments).manifest["model"]["name"]
    said = cli("preview", f"--input={PHOTOS}", f"--model={model}", "--resolution=8").out
    assert "image_moments: float32 [4, 4, 12]" in said
    assert float(re.search(r"relative error of (\S+)\.\n", said)[1]) < 0.1


def test_the_estimates_are_near_the_job(cli, pixels):
    write({f"{i}.tar": tar_bytes(captioned(range(count), 32)) for i, count in enumerate((100, 200, 300))})
    flags = ("--resolution=32", "--where=caption != 'caption 3'")
    said = cli(*PIXELS, "--input=*.tar", *flags).out
    inputs, megabytes = re.search(r"about (\d+) inputs: .*, ([\d.]+) MB", said).groups()
    pixels("*.tar", *flags)
    assert "1 filtered" in said
    assert int(inputs) == pytest.approx(600, rel=0.03)
    size = sum(path.stat().st_size for path in Path("out").glob("*.array_record-*"))
    assert float(megabytes) * 1e6 == pytest.approx(size, rel=0.1)


def test_a_long_stream_is_not_read_to_its_end(cli, monkeypatch):
    monkeypatch.setattr("jaxenc.dataset.preview._COUNTING_SECONDS", -1)
    write_shards(1, 50)
    assert "each million inputs" in cli(*PIXELS, "--input=pipe:cat s-0.tar").out
    assert 25 < int(re.search(r"about (\d+) inputs", cli(*PIXELS, "--input=s-0.tar").out)[1]) < 100


def test_trouble_in_the_first_samples_is_shown(cli):
    files = {"bad.png": "no picture", "clip.mkv": clip([noise(n, 32, 32) for n in range(3)])}
    write(captioned(range(2)) | files, "in")
    said = cli(*PIXELS, "--input=in", "--frames=3").out
    assert "video_codes: uint8 [3, 16, 16, 3] (in 1 of 3)" in said
    assert "Skipped bad: " in said
    assert "PSNR: lossless on 5 pictures" in said
    assert (
        "none of the first samples is usable" in cli(*PIXELS, "--input=in", "--where=key == 'x'", exit=2).err
    )
    write({"0.tar": tar_bytes(captioned(range(4)))[:5000], "1.tar": tar_bytes(captioned(range(2)))})
    assert "warning: 0.tar can't be read to its end" in cli(*PIXELS, "--input=*.tar", "--retries=0").out


def test_the_sheet_never_joins_the_input(cli, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    write(captioned(range(2)))
    said = cli(*PIXELS, "--input=.").out
    assert Image.open(re.search(r"(\S+preview.png) shows", said)[1]).size == (36, 36)
    assert "inside the input" in cli(*PIXELS, "--input=.", "--grid=new/sheet.png", exit=2).err
    assert len(os.listdir()) == 4


def test_buckets_are_counted_and_each_is_on_the_sheet(cli):
    sizes = [(16, 16)] * 40 + [(8, 32)] * 2 + [(32, 8)]
    write({f"{n:02d}.png": png(n, *size) for n, size in enumerate(sizes)}, "in")
    said = cli("preview", "--input=in", "--model=pixels", "--buckets=8x32,16x16,32x8,8x64").out
    assert "Buckets (3 of 4 so far): 40 at 16x16, 2 at 8x32, 1 at 32x8." in said
    assert "image_codes: uint8 [up to 32, up to 32, 3]" in said
    assert "lossless on 8 pictures" in said
    sheet = np.asarray(Image.open("preview.png"))
    for n in (0, 40, 41, 42):
        assert sheet.tobytes().count(noise(n, *sizes[n])[-1].tobytes()) == 2


def test_each_fields_share_of_the_size_and_the_notes(cli):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    odd = profile.replace(b"rXYZ", b"\0XYZ").replace(b"gXYZ", b"rXYZ").replace(b"\0XYZ", b"gXYZ")
    for n in range(2):
        picture = saved(noise(n), icc_profile=odd if n else None)
        write({f"{n}.png": picture, f"{n}.big.npy": npy(np.zeros(9000, np.uint8))}, "in")
    said = cli(*PIXELS, "--input=in").out
    assert re.search(r"A record takes 9\.9\d kB on average: big 90%, image_codes 8%, key <1%", said)
    assert re.search(r"1 record: .*profile.* \(the first is 1\)", said)


def test_the_first_clip_is_written_as_a_playable_file(cli):
    write({"in/a.mkv": clip([40, 120, 200]), "mine.mp4": "mine"})
    flags = (*PIXELS, "--input=in", "--frames=3", "--views=mirror", "--clip_format=mp4")
    for _ in range(2):
        assert "preview.mp4 plays the first clip" in cli(*flags).out
    with av.open("preview.mp4") as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert frames.shape == (3, 16, 32, 3)
    np.testing.assert_allclose(frames.mean((1, 2, 3)), [40, 120, 200], atol=3)
    assert "mine.mp4 exists" in cli(*flags, "--grid=mine.png", exit=2).err
