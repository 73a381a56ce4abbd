"""The exports for EDM2 and maxdiffusion, a row for each view, and what each format warns of.

`scripts/check_exports.py` reads real jobs' exports with TensorFlow and PyTorch, which these tests lack.
"""

import json
import os
import struct
from pathlib import Path

import google_crc32c
import h5py
import ml_dtypes
import numpy as np
import pyarrow.parquet
import pytest
import webdataset
from caches import files
from made_up import latent_rows, write_bucketed, write_latents
from making import ROOT, column
from tensorflow_datasets.proto import tf_example_pb2

import jaxenc
from jaxenc.cli.main import main
from jaxenc.export import tfrecord
from jaxenc.storage.store import Store

SDXL = {"scale": 0.13025, "shift": 0.0}
FLUX = {"scale": 0.3611, "shift": 0.1159}
WAN = {
    "causal": True,
    "time_stride": 4,
    "scale": None,
    "latents_mean": [1, 2, 3, 4],
    "latents_std": [2, 4, 1, 8],
}


def mean_and_std(moments):
    mean, log_variance = np.split(moments.astype(np.float32), 2, -1)
    return mean, np.exp(log_variance / 2)


def tensor(data):
    """Parses a `TensorProto` whose sizes are under 128."""
    dtype = {1: np.float32, 3: np.int32, 14: ml_dtypes.bfloat16}[data[1]]
    shape = tuple(data[4 : 4 + data[3]][3::4])
    return np.frombuffer(data[-np.prod(shape) * np.dtype(dtype).itemsize :], dtype).reshape(shape)


def examples(folder="x"):
    found = []
    for _, data in sorted(files(folder).items()):
        while data:
            (length,) = struct.unpack_from("<Q", data)
            features = tf_example_pb2.Example.FromString(data[12 : 12 + length]).features.feature
            values = {name: feature.bytes_list.value[0] for name, feature in features.items()}
            found.append({name: v.decode() if name == "key" else tensor(v) for name, v in values.items()})
            data = data[16 + length :]
    return found


def test_tensors_and_frames_are_tensorflows_to_the_byte():
    assert google_crc32c.value(b"123456789") == 0xE3069283
    assert (
        tfrecord.serialize_tensor(np.array([[1, 2]], np.float32).T).hex()
        == "08011208120208021202080122080000803f00000040"
    )
    assert tfrecord.serialize_tensor(np.zeros(200, np.int32))[:12].hex() == "08031205120308c80122a006"
    assert tfrecord.serialize_tensor(np.array([1.5], ml_dtypes.bfloat16)).hex() == "080e1204120208012202c03f"
    assert tfrecord.framed(b"jaxenc").hex() == "06000000000000007369d5376a6178656e63c0014517"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_edm2_has_the_mean_then_the_deviation_and_no_other_array(export, dtype):
    rows = write_latents("in", latent_rows(views=2, dtype=dtype), pipeline="SDXL")
    said = export("edm2", "--rows_per_file=3")
    assert "each view is a row" in said and "left out: caption_embedding, caption_pooled" in said
    names = [f"00000/img-mean-std-{n:08d}.npy" for n in range(10)]
    assert sorted(name for name in files("x") if name.endswith(".npy")) == names
    labels = json.loads(Path("x/dataset.json").read_text())["labels"]
    assert labels == [[name, rows[n // 2]["label"]] for n, name in enumerate(names)]
    for n, name in enumerate(names):
        wanted = np.concatenate(mean_and_std(rows[n // 2]["image_moments"][n % 2]), -1).transpose(2, 0, 1)
        np.testing.assert_allclose(np.load(f"x/{name}"), wanted, rtol=1e-6, strict=True)


def test_edm2_warns_of_the_pixel_range_and_the_autoencoder(export):
    write_latents("in", latent_rows(side=(4, 4)))
    said = export("edm2")
    assert "--pixel_range=unit" in said and "REPA uses -1..1" in said
    write_latents("unit", latent_rows(side=(4, 4)), model={"pixel_range": "unit"})
    assert "warning" not in export("edm2", input="unit", output="y")
    write_latents("other", latent_rows(), model=SDXL)
    said = export("edm2", input="other", output="z")
    assert "scale 0.13025" in said and "only square" in said


def test_edm2_holds_pixels_too(export, views):
    export("edm2", input=views)
    wanted = jaxenc.open_dataset(views)[1]["image_codes"][1].transpose(2, 0, 1)
    np.testing.assert_array_equal(np.load("x/00000/img00000003.npy"), wanted, strict=True)
    assert json.loads(Path("x/dataset.json").read_text()) == {"labels": None}


@pytest.mark.parametrize("format", ["npy", "edm2", "webdataset", "hdf5"])
def test_labels_that_a_trainer_cannot_use_are_announced(export, format):
    write_latents("words", [row | {"label": "cat"} for row in latent_rows()])
    assert "--classes=FILE" in export(format, input="words")
    write_latents("some", [row | {"label": row["label"] or None} for row in latent_rows()])
    if format in ("npy", "webdataset"):
        assert "2 of the rows have no label" in export(format, input="some", output="y")
    if format == "edm2":
        assert Path("x/dataset.json").read_text() == '{"labels":null}'
        write_latents("negative", [row | {"label": -1} for row in latent_rows()])
        assert "negative in 5" in export(format, input="negative", output="z")


def test_maxdiffusion_for_sd_keeps_the_moments(export):
    rows = write_latents(
        "in", latent_rows(dtype=np.float16), pipeline="SD 1.x and 2.x", model={"scale": None}
    )
    export("maxdiffusion", "--rows_per_file=2")
    assert [name.rpartition(".")[2] for name in os.listdir("x")] == ["tfrec"] * 3
    for got, row in zip(examples(), rows, strict=True):
        assert got.pop("key") == row["key"] and set(got) == {"moments", "clip_embeddings"}
        np.testing.assert_array_equal(got["moments"], row["image_moments"].astype("f4"), strict=True)
        np.testing.assert_array_equal(
            got["clip_embeddings"], row["caption_embedding"].astype("f4"), strict=True
        )


def test_maxdiffusion_for_sdxl_samples_each_row_from_the_seed(export):
    rows = write_latents("in", latent_rows(side=(16, 12)), pipeline="SDXL", model=SDXL)
    export("maxdiffusion")
    noises = []
    for got, row in zip(examples(), rows, strict=True):
        mean, std = mean_and_std(row["image_moments"])
        noises.append(((got["pixel_values"].transpose(1, 2, 0) / 0.13025 - mean) / std).ravel())
        np.testing.assert_array_equal(got["prompt_embeds"], row["caption_embedding"])
        np.testing.assert_array_equal(got["text_embeds"], row["caption_pooled"])
        assert (got["input_ids"].shape, got["input_ids"].dtype) == ((2, 6), np.int32)
    np.testing.assert_allclose(np.cov(noises), np.eye(5), atol=0.2)
    export("maxdiffusion", "--rows_per_file=2", output="split")
    export("maxdiffusion", "--seed=1", output="other")
    np.testing.assert_equal(examples("split"), examples())
    assert (examples("other")[0]["pixel_values"] != examples()[0]["pixel_values"]).all()


def test_maxdiffusion_for_flux_packs_the_mean(export):
    rows = write_latents("in", latent_rows(), pipeline="FLUX.1", model=FLUX)
    export("maxdiffusion")
    got, row = examples()[3], rows[3]
    latents = (row["image_moments"][..., :4] - 0.1159) * 0.3611
    assert got["img_ids"].tolist() == [[0, y, x] for y in range(2) for x in range(3)]
    packed = [
        [latents[2 * y + dy, 2 * x + dx, c] for c in range(4) for dy in (0, 1) for dx in (0, 1)]
        for _, y, x in got["img_ids"].astype(int)
    ]
    np.testing.assert_allclose(got["pixel_values"].astype("f4"), packed, rtol=2**-8)
    assert got["pixel_values"].dtype == got["input_ids"].dtype == ml_dtypes.bfloat16
    assert got["input_ids"].tolist() == [[0, 0, 0]] * 6
    np.testing.assert_array_equal(got["text_embeds"], row["caption_embedding"])
    np.testing.assert_array_equal(got["prompt_embeds"], row["caption_pooled"])


def test_maxdiffusion_is_told_fluxs_length_and_schnell_takes_only_256_tokens(export):
    write_latents("in", latent_rows(1), pipeline="FLUX.1", model=FLUX)
    manifest = json.loads(Path("in/manifest.json").read_text())
    for name, length, exit in (("schnell", 512, 2), ("schnell", 256, 0), ("dev", 512, 0)):
        manifest["text_model"]["name"] = f"black-forest-labs/FLUX.1-{name}"
        manifest["text_model"]["fields"]["caption_embedding"]["length"] = length
        Path("in/manifest.json").write_text(json.dumps(manifest))
        said = export("maxdiffusion", output=name, exit=exit)
        assert ("--text_length=256" if exit else f"max_sequence_length={length},") in said
        assert os.path.exists(name) != bool(exit) and ("--text_length=256" in said) == (length != 256)


@pytest.mark.parametrize("frames", [3, 0])
def test_maxdiffusion_for_wan_normalises_by_channel_and_pads_the_text(export, frames):
    rows = latent_rows(frames=frames, log_variance=-30)
    rows = write_latents("in", rows, pipeline="Wan", padded=True, model=WAN)
    export("maxdiffusion")
    for got, row in zip(examples(), rows, strict=True):
        wanted = (row["image_moments"][..., :4].reshape(-1, 4, 6, 4) - [1, 2, 3, 4]) / [2, 4, 1, 8]
        np.testing.assert_allclose(got["latents"], wanted.transpose(3, 0, 1, 2), atol=1e-5)
        tokens, states = row["caption_embedding"], got["encoder_hidden_states"]
        assert states.shape == (6, 3) and not states[len(tokens) :].any()
        np.testing.assert_array_equal(states[: len(tokens)], tokens)


def _ragged():
    return [
        row | {"image_moments": row["image_moments"][: 1 + n % 2]}
        for n, row in enumerate(latent_rows(frames=2))
    ]


@pytest.mark.parametrize(
    ("format", "rows", "options", "cause"),
    [
        ("edm2", latent_rows(frames=2), {}, "frames for channels"),
        ("edm2", latent_rows(), {"model": {"kind": "vq"}}, "has VQ codes"),
        ("edm2", [*latent_rows(), {"key": "none"}], {}, "absent from 1"),
        ("maxdiffusion", latent_rows(), {"model": {"kind": "vq"}, "pipeline": "SDXL"}, "has codes"),
        ("maxdiffusion", latent_rows(), {}, "--text_model"),
        ("maxdiffusion", latent_rows(), {"pipeline": "SD3"}, "are from SD3"),
        ("maxdiffusion", latent_rows(), {"pipeline": None}, "a bare encoder"),
        ("maxdiffusion", latent_rows(), {"pipeline": None, "model": WAN}, "a bare encoder"),
        ("maxdiffusion", latent_rows(), {"pipeline": "SDXL", "model": {"pixel_range": "unit"}}, "0..1"),
        ("maxdiffusion", latent_rows(), {"pipeline": "Wan"}, "is no causal video model"),
        ("maxdiffusion", latent_rows(), {"pipeline": "FLUX.1", "model": WAN}, "is a causal video model"),
        (
            "maxdiffusion",
            latent_rows(),
            {"pipeline": "FLUX.1", "model": WAN | {"causal": False}},
            "by channel",
        ),
        ("maxdiffusion", latent_rows(), {"pipeline": "SDXL", "model": FLUX}, "shifts its latents"),
        ("maxdiffusion", latent_rows(), {"pipeline": "SDXL", "model": {"scale": None}}, "gives no scale"),
        ("maxdiffusion", latent_rows(frames=2), {"pipeline": "SDXL"}, "takes stills"),
        ("maxdiffusion", latent_rows(side=(3, 4)), {"pipeline": "FLUX.1"}, "a multiple of 16"),
        ("maxdiffusion", _ragged(), {"pipeline": "Wan", "model": WAN}, "--short_clips=skip"),
    ],
)
def test_what_a_trainer_would_misread_is_refused(export, format, rows, options, cause):
    write_latents("in", rows, **options)
    assert cause in export(format, exit=2)
    assert not os.path.exists("x")


def test_buckets_pairs_and_flags_that_do_not_fit_are_refused(export, awkward):
    write_bucketed("in", [0, 1], 2)
    for format in ("edm2", "maxdiffusion"):
        assert "several buckets; choose parquet or webdataset or hub" in export(format, exit=2)
        assert "one name in --image_fields" in export(format, input=awkward, exit=2)
        assert "names are the trainer's" in export(format, "--rename=key=id", exit=2)
    assert "only with --format=webdataset" in export("hub", "--caption_list", exit=2)
    assert "encode with --text_model" in export("webdataset", "--caption_list", exit=2)
    assert not os.path.exists("x")
    said = export("parquet", "--row_per_view", "--seed=3")
    assert "--row_per_view has no effect" in said and "--seed has no effect" in said


@pytest.mark.parametrize("format", ["hub", "edm2", "maxdiffusion"])
@pytest.mark.parametrize("order", [(), ("--shuffle",)])
def test_a_failed_export_resumes_to_the_same_bytes(export, monkeypatch, format, order):
    write_latents("in", latent_rows(views=2), pipeline="SDXL", model=SDXL)
    flags, publish = ("--row_per_view", "--rows_per_file=3", *order), Store.publish

    def fail_at_the_third(store, staged, name, **options):
        if "-00002" in name:
            raise OSError("the disk is full")
        return publish(store, staged, name, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "publish", fail_at_the_third)
        export(format, *flags, exit=1)
    assert "--rows_per_file was 3" in export(format, *flags, "--rows_per_file=4", exit=2)
    assert "1 of 4" not in export(format, *flags)
    assert " of 4" not in export(format, *flags)
    assert "choose a" in export(format, *flags, "--rows_per_file=4", exit=2)
    export(format, *flags, output="clean")
    assert files("x") == files("clean")


@pytest.mark.slow
def test_an_export_to_a_bucket_equals_a_local_one(export, bucket, capfd):
    write_latents("in", latent_rows(3), pipeline="SDXL", model=SDXL)
    for format in ("hub", "edm2", "maxdiffusion"):
        export(format, output=format)
        for is_first in (True, False):  # Not through `cli`: the emulator prints tracebacks of its own.
            assert main(["export", "--input=in", f"--output=gs://bucket/{format}", f"--format={format}"]) == 0
            assert ("1 of 1" in capfd.readouterr().err) == is_first
        stored = {path.split("/", 2)[2]: bucket.cat_file(path) for path in bucket.find(f"bucket/{format}")}
        assert stored == files(format)


def test_maxdiffusions_folder_may_hold_nothing_else(export):
    write_latents("in", latent_rows(), pipeline="SDXL", model=SDXL)
    export("maxdiffusion")
    assert "other files" in export("maxdiffusion", "--seed=1", exit=2)
    Path("x/.DS_Store").touch()
    assert "(.DS_Store)" in export("maxdiffusion", exit=2)


def test_each_view_gets_a_row_in_every_format(export, views):
    records = list(jaxenc.open_dataset(views))
    codes, masks = (np.concatenate(column(records, name)) for name in ("image_codes", "mask"))
    for format in ("parquet", "webdataset", "hdf5"):
        assert "each view is a row" in export(format, "--rows_per_file=7", input=views, output=format)
    assert "--row_per_view" in export("npy", input=views, output="axis")
    assert "views" not in export("npy", "--row_per_view", input=views, output="npy")
    assert "views" not in export("npy", input=views, output="flip")
    assert "--row_per_view was not set" in export("npy", "--row_per_view", input=views, output="axis", exit=2)
    table = pyarrow.parquet.read_table("parquet").to_pydict()
    assert table["encoding"] == codes.reshape(8, -1).tolist() and table["view"] == [0, 1] * 4
    assert table["key"] == np.repeat(column(records, "key"), 2).tolist()
    samples = list(webdataset.WebDataset("webdataset/part-0000{0..1}.tar", shardshuffle=False).decode())
    np.testing.assert_array_equal(column(samples, "indices.npy"), codes)
    np.testing.assert_array_equal(column(samples, "segmasks.npy"), masks)
    np.testing.assert_array_equal(h5py.File("hdf5/part-00000.h5")["indice"], codes[:7])
    np.testing.assert_array_equal(np.load("npy/imagenet8_codes/7.npy"), codes[7].reshape(1, 1, 64, 3))


def test_shuffled_views_are_all_there_and_apart(export):
    rows = write_latents("in", latent_rows(count=40, views=2, frames=2))
    export("hub", "--row_per_view", "--shuffle", "--rows_per_file=33")
    table = pyarrow.parquet.read_table("x/data").to_pydict()
    pairs = list(zip(map(int, table["key"]), table["view"], strict=True))
    assert sorted(pairs) == [(n, view) for n in range(40) for view in (0, 1)]
    assert table["image_moments"] == [rows[n]["image_moments"][view].tolist() for n, view in pairs]
    assert table["flipped"] == [view == 1 for view in table["view"]]
    assert len(set(table["key"][:40])) == 40 and sum(table["view"][:40]) == 20


def test_a_caption_list_is_what_discrete_interpolants_text_loader_reads(export):
    rows = write_latents("in", latent_rows(), pipeline=None, padded=True)
    assert "--caption_list writes both" in export("webdataset", output="plain")
    assert "caption.json" not in export("webdataset", "--caption_list")
    sample = list(webdataset.WebDataset("x/part-00000.tar", shardshuffle=False).decode())[1]
    assert sample["caption.json"] == [rows[1]["caption"]] and "caption.txt" not in sample
    assert sample["caption_feat.npy"].shape == (1, 6, 3)
    np.testing.assert_array_equal(sample["caption_feat.npy"][0, :2], rows[1]["caption_embedding"])


def test_release_1s_formats_name_their_trainers_expectations(export):
    write_latents("in", latent_rows(), model={"pixel_range": "unit"})
    said = export("npy")
    assert "1,281,167 files; change that number to 5" in said and "--pixel_range=signed" in said
    assert "--format=hub keeps" in export("parquet", output="y")
    write_latents("f16", latent_rows(), model={"kind": "vq", "stride": 16, "codebook_size": 16384})
    assert "--pixel_range=unit" in export("parquet", input="f16", output="z")


def test_release_1s_dataset_of_codes_is_refused_with_a_remedy(export):
    for format in ("edm2", "maxdiffusion"):
        assert "hub" in export(format, input=ROOT / "tests/stored/format_1/finished", exit=2)


@pytest.mark.parametrize("format", ["hub", "edm2", "maxdiffusion", "parquet"])
@pytest.mark.parametrize("other", [{"model": SDXL | {"scale": 0.5}}, {"classes": ["x", "y", "z"]}])
def test_the_same_shards_with_another_scale_or_classes_are_another_dataset(export, format, other):
    usual = {"pipeline": "SDXL", "model": SDXL, "classes": ["a", "b", "c"]}
    write_latents("in", latent_rows(), **usual)
    write_latents("other", latent_rows(), **usual | other)
    export(format)
    before = files("x")
    assert "choose a" in export(format, input="other", exit=2)
    assert files("x") == before


@pytest.mark.parametrize("format", ["parquet", "maxdiffusion"])
def test_of_two_exports_that_found_one_folder_empty_only_one_goes_on(export, monkeypatch, format):
    write_latents("in", latent_rows(), pipeline="SDXL", model=SDXL)
    write_json, theirs = Store.write_json, {}

    def after_the_other(store, *arguments, **options):
        monkeypatch.setattr(Store, "write_json", write_json)
        export(format, "--shuffle")
        theirs.update(files("x"))
        return write_json(store, *arguments, **options)

    monkeypatch.setattr(Store, "write_json", after_the_other)
    assert "--output" in export(format, exit=2)
    assert files("x") == theirs


@pytest.mark.parametrize("format", ["edm2", "hdf5"])
def test_a_missing_label_never_becomes_a_class_or_costs_the_others_theirs(export, format):
    first, *others = latent_rows()
    write_latents("in", [first | {"label": None}, *(row | {"label": 1} for row in others)])
    assert "rewrite --where='label != null'" in export(format, exit=2)
    assert not os.path.exists("x")


@pytest.mark.parametrize("format", ["edm2", "maxdiffusion"])
def test_views_are_counted_as_rows(export, format):
    write_latents("in", latent_rows(views=2), pipeline="SDXL", model=SDXL)
    assert "Exported 10 rows" in export(format)


def test_edm2_leaves_out_masks_of_several_dtypes(export):
    masks = [np.zeros((4, 4), dtype) for dtype in (np.uint8, np.int32)]
    write_latents("in", [row | {"mask": mask} for row, mask in zip(latent_rows(2), masks, strict=True)])
    manifest = json.loads(Path("in/manifest.json").read_text())
    manifest["fields"]["mask"]["role"] = "mask"
    Path("in/manifest.json").write_text(json.dumps(manifest))
    assert "left out: mask" in export("edm2")
    assert "mask" not in Path("x/part-00000.jsonl").read_text()
