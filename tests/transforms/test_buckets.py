import json
from pathlib import Path

import numpy as np
import pytest
from making import column, noise, png, saved, shard_bytes, tar_bytes, write
from PIL import Image

import jaxenc
from jaxenc.transforms import buckets
from jaxenc.transforms.geometry import Draw, Geometry

SIZES = [(40, 40), (30, 70), (90, 40), (33, 35), (20, 64), (64, 64), (100, 45)]
BUCKETS = "--buckets=32x32,16x48,48x16"


@pytest.fixture
def mixed(cli):
    write({f"in/{n}.png": png(n, *size) for n, size in enumerate(SIZES)})
    return "in"


def test_auto_gives_sd_scripts_buckets():
    (sizes,) = buckets.automatic(512 * 512, with_smaller=False)
    tall = [(1024, 256), (960, 256), (896, 256), (832, 256), (768, 320), (704, 320), (640, 384), (576, 448)]
    assert set(sizes) == {(512, 512), *tall, *(size[::-1] for size in tall)}
    assert buckets.choose([sizes], 1920, 1080, upscale=True) == (384, 640)


def test_bucketed_codes_equal_those_of_each_picture_alone(mixed, encode, status):
    records = encode(mixed, "--model=tiny", BUCKETS, "--batch_size=2", "--shard_size=4")
    wanted = [(32, 32), (16, 48), (48, 16), (32, 32), (16, 48), (32, 32), (48, 16)]
    tokenizer = jaxenc.load_tokenizer("tiny")
    for n, (record, size) in enumerate(zip(records, wanted, strict=True)):
        (crop,) = Geometry("{}x{}".format(*size)).cut(Image.open(f"in/{n}.png"), Draw(0, 0, False))
        np.testing.assert_array_equal(record["image_codes"], tokenizer.encode(crop))
        assert (record["key"], tuple(record["original_size"])) == (str(n), SIZES[n])
    counts = [{"size": [32, 32], "count": 3}, {"size": [16, 48], "count": 2}, {"size": [48, 16], "count": 2}]
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert (manifest["buckets"], status()["buckets"], manifest["format_version"]) == (counts, counts, 3)


def test_the_summary_counts_buckets_and_processes_give_the_same_shards(mixed, pixels, cli):
    said = pixels(mixed, BUCKETS, "--shard_size=4")
    assert "32x32: 3, 16x48: 2, 48x16: 2" in said and "--resolution has no effect" in said
    pixels(mixed, BUCKETS, "--shard_size=4", "--loader_workers=1", "--output=processes")
    assert shard_bytes("out") == shard_bytes("processes")
    cli("verify", "--input=out")


@pytest.mark.parametrize("views", ["one", "mirror"])
def test_the_recorded_geometry_gives_the_crop_again(mixed, encode, views):
    records = encode(
        mixed, "--record_geometry", "--resize=none", "--crop=random", "--flip", f"--views={views}"
    )
    for n, record in enumerate(records):
        crops, corners = record["image_codes"].reshape(-1, 16, 16, 3), record["crop_top_left"].reshape(-1, 2)
        for crop, (top, left), flipped in zip(crops, corners, np.ravel(record["flipped"]), strict=True):
            wanted = noise(n, *record["original_size"])[top : top + 16, left : left + 16]
            np.testing.assert_array_equal(crop, wanted[:, ::-1] if flipped else wanted)
    assert len({bool(np.ravel(record["flipped"])[0]) for record in records}) == 2


def test_pairs_and_masks_share_the_first_pictures_bucket(encode):
    members = {"a.before.png": png(0, 20, 60), "a.after.png": png(1, 30, 90)}
    write({"x.tar": tar_bytes(members | {"a.mask.png": saved(np.zeros((20, 60), np.uint8))})})
    (record,) = encode("x.tar", BUCKETS, "--image_fields=before,after")
    assert {record[name].shape[:2] for name in ("before_codes", "after_codes", "mask")} == {(16, 48)}


def test_reduced_decoding_records_the_true_size(encode):
    write({"in/a.jpg": saved(noise(0, 301, 803), "JPEG")})
    (record,) = encode("in", BUCKETS, "--reduced_decode")
    assert (record["original_size"].tolist(), record["image_codes"].shape) == ([301, 803], (16, 48, 3))


def test_no_upscale_takes_a_smaller_bucket_or_skips(encode, status):
    write({f"in/{n}.png": png(n, side, side) for n, side in enumerate([300, 200, 100, 20, 10, 12])})
    records = encode("in", "--buckets=auto", "--resolution=256", "--no_upscale")
    assert [record["image_codes"].shape[0] for record in records] == [256, 176, 80]
    assert "--no_upscale" in status()["skipped_samples"][0]["reason"]
    assert len(encode("in", "--no_upscale")) == 4


@pytest.mark.parametrize("names", [("width", "height"), ("image.width", "image.height")])
def test_where_sees_a_pictures_own_size(mixed, encode, status, names):
    records = encode(mixed, "--where={} >= 40 and {} < 90".format(*names))
    assert (column(records, "key"), status()["filtered"]) == (["0", "1", "4", "5"], 3)


def test_a_column_named_width_keeps_its_meaning_and_filters_before_fetching(encode, status):
    write(
        {
            "x.csv": "path,width\na.png,500\nb.png,500\nmissing.png,1\n",
            "a.png": png(0),
            "b.png": png(0, 16, 40),
        }
    )
    assert column(encode("x.csv", "--where=width > 100 and image.width > 20"), "path") == ["b.png"]
    assert status()["filtered"] == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--buckets=32x"], "--buckets=32x: give"),
        (["--buckets=32x32,30x30", "--model=tiny"], "multiples of 8"),
        (["--buckets=auto", "--resize=64"], "no --resize"),
        (["--crop=adm", "--resolution=16x32"], "square"),
    ],
)
def test_what_cannot_be_cut_is_refused(mixed, pixels, flags, cause):
    assert cause in pixels(mixed, *flags, exit=2)


@pytest.mark.parametrize("seed", range(12))
def test_adm_crops_to_the_bit(seed):
    height, width = np.random.default_rng(seed).integers(9, 200, 2)
    picture = original = Image.fromarray(noise(seed, height, width))
    while min(picture.size) >= 32:
        picture = picture.resize((picture.width // 2, picture.height // 2), Image.Resampling.BOX)
    scale = 16 / min(picture.size)
    whole = np.asarray(
        picture.resize([round(side * scale) for side in picture.size], Image.Resampling.BICUBIC)
    )
    top, left = ((side - 16) // 2 for side in whole.shape[:2])
    (crop,) = Geometry("16", crop="adm").cut(original, Draw(0, 0, False))
    np.testing.assert_array_equal(crop, whole[top : top + 16, left : left + 16])


def test_a_mask_of_another_shape_than_its_picture_is_skipped(encode, status):
    masks = {"a": (50, 80), "b": (13, 20), "c": (50, 50)}
    write({f"in/{key}.png": png(0, 50, 80) for key in masks})
    write({f"in/{key}.mask.png": saved(np.zeros(size, np.uint8)) for key, size in masks.items()})
    assert [record["key"] for record in encode("in")] == ["a", "b"]
    assert "another aspect ratio" in status()["skipped_samples"][0]["reason"]
