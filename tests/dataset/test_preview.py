"""`jaxenc preview`."""

import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from making import ROOT, captioned, clip, noise, tar_bytes, write, write_shards
from PIL import Image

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
