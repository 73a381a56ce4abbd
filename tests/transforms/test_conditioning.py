"""Pairs, references, pixel fields and alpha: from the input to the trainer's batch."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
from making import assert_same_records, clip, column, noise, png, saved, serve, shard_bytes, write
from PIL import Image

import jaxenc

BUCKETS = "--buckets=16x16,16x32,32x16"


def marked(height, width, point, scale=1):
    """uint8 `[H, W]`, black but for a white square."""
    levels = np.zeros((height, width), np.uint8)
    levels[point[0] - 4 : point[0] + 4, point[1] - 4 : point[1] + 4] = 255
    return levels.repeat(scale, 0).repeat(scale, 1)


def centre(array):
    weights = np.atleast_3d(array)[..., 0].astype(float)
    return [(weights.sum(1 - axis) * np.arange(weights.shape[axis])).sum() / weights.sum() for axis in (0, 1)]


def test_a_marked_point_lies_at_one_place_in_every_field(encode):
    rng, rows = np.random.default_rng(25), ["image,edited,canny,mask"]
    for n in range(5):
        height, width = rng.integers(44, 66, 2)
        point = (height // 2 + rng.integers(-4, 5), width // 2 + rng.integers(-4, 5))
        square = marked(height, width, point)
        # Red over white shows the square in alpha, and its negative in green.
        red = np.dstack([np.full_like(square, 255), 0 * square, 0 * square, square])
        files = [red, marked(height, width, point, 2), marked(height, width, point, 3), square]
        write({f"{n}-{at}.png": saved(file) for at, file in enumerate(files)})
        rows.append(",".join(f"{n}-{at}.png" for at in range(4)))
    write({"in.csv": "\n".join(rows)})
    sizes = ["", "--resize=44", "--resize=none", "--buckets=32x32,32x40,40x32", "--buckets=auto"]
    cases = [("--crop=adm", ""), ("--crop=squash", ""), ("--crop=squash", sizes[3])]
    cases += [(f"--crop={crop}", size) for crop in ("center", "random") for size in sizes]
    compared = 0
    for crop, size in cases:
        views = rng.choice(["one", "mirror", "ten_crop"][: 3 if crop == "--crop=center" else 2])
        flags = [crop, size, f"--views={views}", f"--flip={rng.random() < 0.7}", f"--seed={rng.integers(99)}"]
        records = encode(
            "in.csv", "--resolution=32", "--pixel_fields=canny", "--alpha_mask", *filter(None, flags)
        )
        assert len(records) == 5
        for record in records:
            fields = [record[name] for name in ("edited_codes", "canny_pixels", "mask", "alpha")]
            fields.append(255 - record["image_codes"][..., 1])
            for *others, picture in [fields] if views == "one" else zip(*fields, strict=True):
                if (picture > 127).sum() > 8:  # Else this crop has missed the square.
                    compared += 1
                    for other, slack in zip(others, (0.2, 0.2, 0.75, 0.05), strict=True):
                        assert other.shape[:2] == picture.shape
                        np.testing.assert_allclose(
                            centre(other), centre(picture), atol=slack, err_msg=str(flags)
                        )
    assert compared >= 5 * len(cases)


def test_pictures_that_share_a_crop_must_share_an_aspect_ratio(encode, status):
    sizes = [(30, 40), (15, 20), (22, 29), (32, 32)]
    write({f"in/{n}.png": png(n, 30, 40) for n in range(4)})
    write({f"in/{n}.source.png": png(9, *size) for n, size in enumerate(sizes)})
    assert column(encode("in"), "key") == ["0", "1", "2"]
    assert "name one in --reference_fields" in str(status())
    assert len(encode("in", "--reference_fields=source")) == 4


@pytest.fixture
def edits(cli):
    """Portraits, whose references are wide, square or absent, and come first in the table."""
    references = [(20, 40), (30, 30), None, (24, 48), (20, 20), (20, 40), (40, 20), (22, 44)]
    rows = ["ref,target"]
    for n, size in enumerate(references):
        write({f"t{n}.png": png(n, 40, 20), f"r{n}.png": png(n + 10, *(size or (1, 1)))})
        rows.append(f"{f'r{n}.png' if size else ''},t{n}.png")
    write({"in.csv": "\n".join(rows)})
    return ("in.csv", BUCKETS, "--reference_fields=ref", "--shard_size=3")


def test_a_reference_gets_its_own_bucket_and_a_batch_one_shape(encode, cli, edits):
    records = encode(*edits, "--views=mirror", "--alpha_mask")
    assert_same_records(encode(*edits, "--views=mirror", "--alpha_mask", "--image_fields=target"), records)
    alone = encode("in.csv", BUCKETS, "--image_fields=ref", "--views=mirror", "--drop=target")
    assert_same_records(column(records, "ref_codes"), column(alone, "image_codes"))
    assert {record["alpha"].shape for record in records} == {(2, 32, 16)}
    assert all(list(record["original_size"]) == [40, 20] for record in records)
    cli("rewrite", "--input=out", "--output=rewritten", "--rename=ref_codes=other_codes")
    for folder, name in (("out", "ref_codes"), ("rewritten", "other_codes")):
        dataset, shapes = jaxenc.open_dataset(folder), collections.Counter()
        assert [bucket["count"] for bucket in dataset.manifest["buckets"]] == [0, 0, 7]
        for batch in jaxenc.training_batches(dataset, 3, epochs=1, drop_remainder=False):
            shapes[batch[name].shape[1:3]] += len(batch["key"])
            assert batch["target_codes"].shape[1:3] == (32, 16) and f"{name}_mask" not in batch
            for key, reference in zip(batch["key"], batch[name], strict=True):
                assert any(np.array_equal(reference, view) for view in dataset[key][name])
        assert shapes == {(16, 32): 4, (16, 16): 2, (32, 16): 1}
    hosts = [jaxenc.training_batches("out", 1, epochs=3, host_index=n, host_count=2) for n in range(2)]
    assert all(one["ref_codes"].shape == other["ref_codes"].shape for one, other in zip(*hosts, strict=True))


def test_a_control_is_filtered_as_a_picture_is_and_not_encoded(encode, status):
    files = {
        f"{n}.{name}": png(n + at, 30, 40) for n in range(3) for at, name in enumerate(("png", "seg.png"))
    }
    write(files | {"3.png": png(3), "4.seg.png": png(4)}, "in")
    records = encode("in", "--pixel_fields=seg", "--keep=key")
    assert {*records[0]} == {"key", "image_codes", "seg_pixels"} and status()["skipped"] == 2
    both = encode("in", "--pixel_fields=seg", "--image_fields=image,seg")
    assert_same_records(column(records, "seg_pixels"), column(both, "seg_codes"))
    assert_same_records(column(both, "seg_pixels"), column(both, "seg_codes"))


def test_the_only_picture_is_both_encoded_and_kept(cli):
    write({"a.png": png(0), "in.csv": "photo\na.png", "in/a.png": png(0)})
    for output, (input, field) in enumerate([("in", "image"), ("in.csv", "image"), ("in.csv", "photo")]):
        flags = ("--model=pixels", "--resolution=16", f"--pixel_fields={field}")
        cli("encode", f"--input={input}", f"--output=out{output}", *flags)
        (record,) = jaxenc.open_dataset(f"out{output}")
        assert_same_records([record["image_codes"], record[f"{field}_pixels"]], [noise(0)] * 2)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--pixel_fields=canyn", "--pixel_fields: the first samples have no 'canyn'"),
        ("--reference_fields=other", "--reference_fields: the first samples have no 'other'"),
        ("--pixel_fields=image,canny", "--image_fields must too"),
        ("--reference_fields=image,canny", "no picture of their own"),
        ("--pixel_fields=canny --mask_fields=Canny", "name it in one"),
    ],
)
def test_refusals(pixels, flags, reason):
    write({"in/a.png": png(0), "in/a.canny.png": png(1)})
    assert reason in pixels("in", *flags.split(), exit=2) and not Path("out").exists()


def test_alpha_is_smooth_and_leaves_the_colours_alone(encode):
    rgba = np.dstack([noise(0, 32, 32), noise(1, 32, 32)[..., 0]])
    halves = np.repeat([[0, 65535]], 16, 0).repeat(8, 1).astype(np.uint16)
    palette = Image.fromarray((halves > 0).astype(np.uint8)).convert("P")
    keyed = {"c.png": saved(halves, transparency=0), "d.png": saved(palette, transparency=0)}
    write({"a.png": saved(rgba), "b.jpg": saved(noise(2), "JPEG"), **keyed}, "in")
    records = encode("in", "--alpha_mask")
    smooth = np.asarray(Image.fromarray(rgba[..., 3]).resize((16, 16), Image.Resampling.LANCZOS))
    assert_same_records(column(records, "alpha"), [smooth, np.full((16, 16), 255), halves >> 8, halves >> 8])
    assert_same_records(column(records, "image_codes"), column(encode("in"), "image_codes"))


def test_each_picture_of_a_pair_has_its_alpha_and_a_clip_one_for_each_frame(encode):
    rgba = np.dstack([noise(0), np.full((16, 16), 7, np.uint8)])
    write({"pairs/a.source.png": png(0), "pairs/a.target.png": saved(rgba)})
    (record,) = encode("pairs", "--alpha_mask", "--image_fields=source,target")
    assert (record["source_alpha"].min(), record["target_alpha"].max()) == (255, 7)
    write({"frames/a/0.png": png(0), "frames/a/1.png": saved(rgba)})
    (record,) = encode("frames", "--input_format=frames", "--frames=2", "--alpha_mask")
    assert record["video_alpha"].mean((1, 2)).tolist() == [255, 7]
    write({"clips/a.mkv": clip([1, 2]), "clips/a.depth.mkv": clip([3, 4])})
    (record,) = encode("clips", "--frames=2", "--pixel_fields=depth", "--views=mirror")
    assert record["depth_pixels"].mean((2, 3, 4)).tolist() == [[3, 4]] * 2 and "depth_codes" not in record


def test_a_transform_sees_alpha_and_may_make_controls_and_references(tmp_path):
    rgba = np.dstack([noise(0), noise(1)[..., 0]])

    def transform(sample):
        made = {"seg": sample["image"].getchannel("A"), "ref": noise(2, 16, 32)}
        return made | sample

    flags = {
        "pixel_fields": "seg",
        "reference_fields": "ref",
        "buckets": ["16x16", "16x32"],
        "alpha_mask": True,
    }
    (record,) = jaxenc.encode(
        [{"image": saved(rgba)}], tmp_path, model="pixels", transform=transform, **flags
    )
    got = [record["alpha"], record["seg_pixels"][..., 1], record["ref_codes"]]
    assert_same_records(got, [rgba[..., 3], rgba[..., 3], noise(2, 16, 32)])
    assert "seg_codes" not in record


def test_reuse_copies_nothing_that_has_changed(cli, status):
    def run(output, *flags):
        cli("encode", "--input=in", f"--output={output}", "--model=pixels", BUCKETS, "--crop=random", *flags)

    def check(name, flags, old, reused):
        run(name, *flags, f"--reuse={old}")
        run(f"{name}-fresh", *flags)
        assert (shard_bytes(name), status(name)["reused"]) == (shard_bytes(f"{name}-fresh"), reused)

    write(
        {f"in/{n}.{name}": png(n + at, 20, 30) for n in range(3) for at, name in enumerate(("png", "b.png"))}
    )
    run("masks", "--mask_fields=b")
    check("controls", ["--pixel_fields=b"], "masks", 3)
    check("masks2", ["--mask_fields=b"], "controls", 3)
    check("alpha", ["--pixel_fields=b", "--alpha_mask"], "controls", 3)
    translucent = np.dstack([noise(0, 20, 30), noise(5, 20, 30)[..., 0]])
    write({"in/0.png": saved(translucent), "in/1.b.png": png(7, 20, 30)})
    check("changed", ["--pixel_fields=b", "--alpha_mask"], "alpha", 2)
    check("pairs", [], "changed", 0)
    check("references", ["--reference_fields=b"], "pairs", 0)
    check("references2", ["--reference_fields=b"], "references", 3)
    check("pairs2", [], "references", 0)


def test_reuse_downloads_a_control_again(cli, status):
    with serve({"/a.png": png(0), "/b.png": png(1)}) as server:
        write({"in.csv": f"url,edges\n{server.url}/a.png,{server.url}/b.png"})
        flags = ("--input=in.csv", "--model=pixels", "--resolution=16", "--allow_private_urls")
        cli("encode", *flags, "--output=old", "--pixel_fields=edges")
        cli("encode", *flags, "--output=out", "--reuse=old", "--pixel_fields=edges")
        cli("encode", *flags, "--output=both", "--reuse=old", "--image_fields=url,edges")
    assert shard_bytes("out") == shard_bytes("old") and (status()["reused"], status("both")["reused"]) == (
        1,
        0,
    )


def test_a_job_resumes_only_with_the_same_flags_and_controls(pixels):
    write({"a.png": png(0), "b.png": png(1), "in.csv": "image,canny\na.png,b.png"})
    pixels("in.csv", "--pixel_fields=canny")
    assert "--pixel_fields was canny" in pixels("in.csv", exit=2)
    for flag, before in (("--alpha_mask", "False"), ("--reference_fields=canny", "not set")):
        said = pixels("in.csv", "--pixel_fields=canny", flag, exit=2)
        assert f"{flag.partition('=')[0]} was {before}" in said
    write({"b.png": png(2, 32, 32)})
    assert "b.png has changed" in pixels("in.csv", "--pixel_fields=canny", exit=2)


@pytest.mark.slow
def test_every_command_takes_the_new_fields(cli, edits):
    input, *flags = edits
    flags += [
        "--image_fields=target,ref",
        "--pixel_fields=target,ref",
        "--alpha_mask",
        "--views=mirror",
        "--model=tiny",
    ]
    assert "ref_pixels" in cli("preview", f"--input={input}", *flags).out
    cli("encode", f"--input={input}", "--output=out", *flags)
    cli("verify", "--input=out")
    cli("decode", "--input=out", "--output=decoded", "--grid=sheet.png")
    cli("report", "--input=out", "--output=report.html")
    assert all(name in Path("report.html").read_text() for name in ("ref_pixels, view 1", "alpha, view 0"))
    for format in ("hub", "parquet", "webdataset"):
        cli("export", "--input=out", f"--output={format}", f"--format={format}")
    batch = next(iter(jaxenc.training_batches("out", 2, flat=True)))
    shapes = [batch[name].shape for name in ("target_codes", "target_pixels", "alpha")]
    assert shapes == [(2, 8), (2, 32, 16, 3), (2, 32, 16)] and batch["ref_pixels"].dtype == np.uint8
    cli("encode", f"--input={input}", "--output=square", *flags[1:], "--resolution=16")
    for format in ("npy", "hdf5"):
        cli("export", "--input=square", f"--output={format}", f"--format={format}")


def test_a_reference_that_most_rows_leave_empty_is_optional(encode):
    write({"a.png": png(0), "in.csv": "target,style\na.png,a.png\na.png,\na.png,\n"})
    records = encode("in.csv", "--reference_fields=style")
    assert [codes is None for codes in column(records, "style_codes")] == [False, True, True]


def test_no_upscale_goes_by_the_first_picture_with_reduced_decode_too(encode):
    write({"a.png": png(0, 64, 64), "a.edges.png": png(1, 8, 8), "b.png": png(0, 8, 8)}, "in")
    records = encode("in", "--pixel_fields=edges", "--no_upscale", "--reduced_decode")
    assert column(records, "key") == ["a"]


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def test_a_control_that_the_metadata_names_is_no_sample(pixels, encode):
    write({"in/a.png": png(0), "in/edges/a.png": png(1), "in/a.mask.png": png(2)})
    row = {"file_name": "a.png", "own": "a.mask.png", "was": "raw/a.jpg"}
    write({"in/metadata.jsonl": lines([row | {"edges": "edges/a.png"}])})
    assert "second picture in 'edges'" in pixels("in", exit=2) and not Path("out").exists()
    (record,) = encode("in/metadata.jsonl", "--image_fields=file_name", "--pixel_fields=edges")
    assert_same_records([record["image_codes"], record["edges_pixels"]], [noise(0), noise(1)])
    Path("in/edges/a.png").unlink()
    assert column(encode("in"), "key") == ["a"]


def test_a_picture_is_never_written_with_a_part_of_its_references(encode, status):
    rows = [{"image": "a.png", "refs": ["a.png"] * count} for count in (1, 2, 1)]
    write({"a.png": png(0), "in.jsonl": lines(rows)})
    assert column(encode("in.jsonl", "--reference_fields=refs"), "key") == ["in.jsonl:0", "in.jsonl:2"]
    assert "a column of its own" in str(status())


def test_a_reference_may_be_left_empty_in_any_way(encode):
    styles = ["a.png", "", " ", float("nan"), {"bytes": None, "path": None}]
    write({"a.png": png(0), "in.jsonl": lines({"image": "a.png", "style": it} for it in styles)})
    records = encode("in.jsonl", "--reference_fields=style")
    assert [codes is None for codes in column(records, "style_codes")] == [False, *[True] * 4]


@pytest.mark.parametrize(
    ("flag", "field"), [("reference", "extra_codes"), ("pixel", "extra_pixels"), ("mask", "extra")]
)
def test_a_named_picture_may_first_come_late(encode, flag, field):
    write({f"in/{n:02}.png": png(n) for n in range(70)} | {"extra/68.png": png(99)})
    records = encode("in", "--join=extra=extra", f"--{flag}_fields=extra")
    assert_same_records(column(records, field), [*[None] * 68, noise(99), None])


@pytest.mark.parametrize("input", ["in", "in.csv"])
def test_pairs_that_never_line_up_are_refused(pixels, input):
    exif = Image.Exif()
    exif[270] = "A long description. " * 2000
    large = saved(noise(0, 600, 900), "JPEG", quality=100, subsampling=0, exif=exif)
    write({f"in/{n}.{name}": it for n in "ab" for name, it in (("jpg", large), ("source.png", png(1)))})
    write({"in.csv": "image,source\nin/a.jpg,in/a.source.png"})
    assert "--reference_fields" in pixels(input, exit=2) and not Path("out").exists()
    assert "Complete" in pixels(input, "--reference_fields=source")


def test_a_control_clip_that_ends_early_is_skipped(encode, status):
    write({f"in/{n}.mkv": clip(range(6)) for n in "ab"})
    write({"in/a.pose.mkv": clip(range(6)), "in/b.pose.mkv": clip(range(4))})
    assert len(encode("in", "--pixel_fields=pose", "--frames=3", "--clips=all")) == 3
    assert "pose.mkv: it ends before" in str(status())
    for rule in ("keep", "pad"):
        flags = ("--frames=8", f"--short_clips={rule}")
        assert column(encode("in", "--pixel_fields=pose", *flags), "key") == ["a"]
    assert len(encode("in", "--reference_fields=pose", *flags)) == 2
