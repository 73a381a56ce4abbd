"""`jaxenc preview`."""

import os
import re
import tempfile
import time
from pathlib import Path

import av
import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from making import ROOT, captioned, clip, noise, npy, png, saved, tar_bytes, write, write_shards
from PIL import Image
from sheets import place_of, rows_of

import jaxenc
from jaxenc.inspect.preview import timing
from jaxenc.models import backend
from jaxenc.pipeline.step import Devices

PHOTOS = ROOT / "examples" / "photos"
PIXELS = ("preview", "--model=pixels", "--resolution=16")


def test_the_report_and_the_sheet_hold_the_real_figures(cli, encode):
    """At the resolution of the `images` fixture, whose compiled programs are in the cache."""
    said = cli("preview", f"--input={PHOTOS}", "--model=tiny", "--resolution=32", "--output=unused").out
    assert os.listdir() == ["preview.png"]
    originals = np.stack([record["image_codes"] for record in encode(PHOTOS, "--resolution=32")])
    tiny = jaxenc.load_tokenizer("tiny")
    codes = tiny.encode(originals)
    rebuilt = tiny.decode(codes)
    assert place_of(originals[2], "preview.png")[0] == place_of(rebuilt[2], "preview.png")[0]
    own = 10 * np.log10(255**2 / np.mean((originals[2] / 1.0 - rebuilt[2]) ** 2))
    caption = (PHOTOS / "coffee.txt").read_text().strip()
    assert rows_of("preview.png")[2] == ["coffee", caption, "image", f"PSNR {own:.1f} dB"]
    psnr = 10 * np.log10(255**2 / np.mean((originals / 1.0 - rebuilt) ** 2))
    assert f"PSNR: {psnr:.1f} dB on 4 pictures" in said
    assert f"{len(np.unique(codes))} of 1,024 codes, in 64 tokens" in said
    assert "  caption: text\n  image_codes: uint16 [4, 4]\n" in said
    assert float(re.search(r"agree on ([\d.]+)% of codes", said)[1]) > 80
    rates = re.search(r"input ([\d,.]+) images/s, device ([\d,.]+) images/s. The (\w+) limits", said)
    input, device = (float(rate.replace(",", "")) for rate in rates.groups()[:2])
    assert rates[3] == ("input" if input < device else "device") or input == device
    assert re.search(r"whole job, about 4 inputs: [\d.]+ s, 131 kB", said)
    assert "warning" not in said


def test_the_estimate_counts_compiling(cli, monkeypatch):
    """By a clock on which a step takes three hours to trace, and five to compile."""
    hours, clock, compile = [], time.perf_counter, Devices.step

    def slowly(self, key):
        hours.append(8)
        jax.monitoring.record_event_duration_secs("/jax/core/compile/backend_compile_duration", 5 * 3600)
        jax.monitoring.record_event("/jax/compilation_cache/cache_misses")
        return compile(self, key)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * sum(hours))
    monkeypatch.setattr(Devices, "step", slowly)
    said = cli("preview", f"--input={PHOTOS}", "--model=tiny", "--resolution=32").out
    assert "about 4 inputs: 3.0 h" in said
    assert re.search("compiling take 3.0 h of that. Without .* they would take 8.0 h", said)


def test_compiling_is_spared_only_if_jax_stores_the_program():
    def compiled(least_seconds):
        before = jax.config.jax_persistent_cache_min_compile_time_secs
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)
        try:
            return timing.timed_compiling(jax.jit(lambda x: x * 1234.5).lower(1.0).compile)[1]
        finally:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", before)

    backend.prepare_backend()
    compilation_cache.reset_cache()
    unstored, stored = compiled(1000), compiled(0)
    assert unstored.here == unstored.cold > 0
    assert 0 < stored.here < stored.cold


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
    monkeypatch.setattr("jaxenc.inspect.preview.job._COUNTING_SECONDS", -1)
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
    assert len(rows_of(re.search(r"(\S+preview.png) shows", said)[1])) == 2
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
    for n in range(2):
        write({f"{n}.png": png(n), f"{n}.big.npy": npy(np.zeros(9000, np.uint8))}, "in")
    write({"in/1.npz": "PK"})
    said = cli(*PIXELS, "--input=in").out
    assert re.search(r"A record takes 9\.9\d kB on average: big 90%, image_codes 8%, key <1%", said)
    assert re.search(r"1 record: .*cache.* \(the first is 1\)", said)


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


RAMP = np.arange(256).reshape(16, 16)


def write_samples(members):
    write({"in/0.tar": tar_bytes({f"{n}.{name}": data for n in range(4) for name, data in members.items()})})


@pytest.mark.slow
def test_the_worst_picture_of_a_sample_leads(cli):
    """At this size a photograph comes back fairly well. Noise doesn't, nor do class ids, though dark."""
    cat, ids = (PHOTOS / "cat.jpg").read_bytes(), saved(noise(0, 64, 64)[..., 0] // 64)
    write_samples({"a.jpg": cat, "b.png": png(0, 64, 64), "parts.png": ids})
    flags = ("--model=tiny", "--resolution=64", "--samples=1", "--reference_fields=b,parts")
    said = cli("preview", "--input=in", *flags).out
    found = re.search(r"PSNR: (\S+) dB on 1 picture of parts, the worst field \(b (\S+) dB, a (\S+) dB", said)
    assert float(found[1]) < float(found[2]) < 14 < 20 < float(found[3])
    assert "warning: parts uses only 4 levels of 256" in said
    (row,) = rows_of("preview.png")
    assert row[2::2] == ["a", "b", "parts"]
    assert row[3::2] == [f"PSNR {found[n]} dB" for n in (3, 2, 1)]


@pytest.mark.parametrize(
    ("name", "depth"), [("png", (RAMP * 4).astype(np.uint16)), ("tiff", (RAMP * 10 + 300).astype(np.float32))]
)
def test_a_depth_map_is_not_taken_for_a_picture(cli, name, depth):
    write_samples({"png": png(0), f"depth.{name}": saved(depth, name)})
    assert "--mask_fields" in cli(*PIXELS, "--input=in", exit=2).err
    said = cli(*PIXELS, "--input=in", "--mask_fields=depth").out
    assert "PSNR: lossless on 4 pictures" in said and "warning" not in said
    assert rows_of("preview.png")[0][-1] == f"depth, from {depth.min():g} to {depth.max():g}"


def test_views_clips_and_a_rare_mask_are_all_on_the_sheet(cli):
    write(captioned(range(20)) | {"0013.mask.png": saved(noise(0)[..., 0] // 128)}, "in")
    write({"in/0020.mkv": clip([noise(n, 32, 32) for n in range(9)])})
    cli(*PIXELS, "--input=in", "--views=mirror", "--frames=9", "--samples=6")
    rows = {
        key: [label for label in labels if "PSNR" not in label] for key, _, *labels in rows_of("preview.png")
    }
    assert rows["0013"] == [
        *(f"image, view {n}" for n in range(2)),
        *(f"mask, view {n}, from 0 to 1" for n in range(2)),
    ]
    assert rows["0020"] == [f"video, view {view}, frame {frame}" for view in (0, 1) for frame in (0, 8)]
