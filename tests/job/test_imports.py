"""`encode --encoded_field`: codes and moments that were made elsewhere."""

import json
import pathlib
import re
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from making import ROOT, column, npy, png, shard_bytes, tar_bytes, write
from PIL import Image
from small_datasets import clips, images, moments  # noqa: F401
from text_models import write_case

import jaxenc
from jaxenc.cli.main import main

FIELDS = {"parquet": "encoding", "webdataset": "indices", "hdf5": "indice", "npy": "codes", "rar": "tokens"}
GRIDS = np.random.default_rng(0).integers(0, 1024, (6, 4, 4))


@pytest.fixture
def run(cli):
    """Imports codes of `tiny` at 32 pixels, and returns the dataset or else the refusal."""

    def run(input, field, *flags, exit=0, output="out"):
        fixed = (f"--output={output}", "--model=tiny", "--resolution=32", "--retries=0")
        said = cli("encode", f"--input={input}", f"--encoded_field={field}", *fixed, *flags, exit=exit).err
        return said if exit else jaxenc.open_dataset(output)

    return run


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Two views of each of four pictures, with captions and class names."""
    folder = tmp_path_factory.mktemp("labelled")
    for n, kind in enumerate(("cat", "cat", "dog", "dog")):
        write({f"{kind}/{n}.png": png(n, 32, 32), f"{kind}/{n}.txt": f"[{n}] é"}, folder / "in")
    flags = ("--model=tiny", "--resolution=32", "--views=mirror", "--labels=folder")
    assert main(["encode", f"--input={folder / 'in'}", f"--output={folder / 'codes'}", *flags]) == 0
    return folder / "codes"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def rar(grids=GRIDS):
    rows = [{"tokens": it.ravel().tolist(), "class_id": n, "caption": f"c {n}"} for n, it in enumerate(grids)]
    write({"rar.jsonl": lines(rows)})
    return "rar.jsonl"


def assert_same(got, wanted, *names):
    for name in names:
        for one, other in zip(column(got, name), column(wanted, name), strict=True):
            np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("format", [*FIELDS, "hub"])
def test_every_token_export_reads_back(cli, run, labelled, format):
    cli("export", f"--input={labelled}", "--output=export", f"--format={format}", "--rows_per_file=3")
    got, wanted = (
        run("export", FIELDS.get(format, "image_codes"), "--shard_size=2"),
        list(jaxenc.open_dataset(labelled)),
    )
    if format not in ("hub", "npy"):
        wanted = [one | {"image_codes": view} for one in wanted for view in one["image_codes"]]
    assert_same(got, wanted, "key", "image_codes", "caption", "label")
    assert got.manifest["classes"] == ["cat", "dog"]
    assert got.manifest["model"]["view_shape"] == ([2] if format in ("hub", "npy") else [])
    assert set(got.manifest["fields"]) - {"view"} == {"key", "image_codes", "caption", "label"}


@pytest.mark.parametrize(
    "format",
    ["hdf5", *(pytest.param(it, marks=pytest.mark.slow) for it in ("parquet", "webdataset", "npy", "hub"))],
)
def test_clips_read_back(cli, run, clips, format):  # noqa: F811
    cli("export", f"--input={clips}", "--output=export", f"--format={format}")
    if format == "hdf5":  # The file itself says where its clips end.
        shutil.copy("export/part-00000.h5", "clips.h5")
    field = (FIELDS | {"hdf5": "video"}).get(format, "video_codes")
    got = run("clips.h5" if format == "hdf5" else "export", field, "--shard_size=2")
    assert_same(got, jaxenc.open_dataset(clips), "key", "video_codes")
    assert got.manifest["fields"]["video_codes"]["axes"] == ["time", "height", "width"]


@pytest.mark.parametrize("format", ["hdf5", "parquet"])
def test_an_export_of_stills_and_clips_is_read_by_its_own_axes(cli, run, format):
    wanted = [GRIDS[:2].tolist(), GRIDS[2:].tolist()]
    write({"clips.jsonl": lines({"tokens": it, "video": "a.mp4"} for it in wanted)})
    run("clips.jsonl", "tokens", "--frames=4", "--short_clips=keep", output="clips")
    run(rar(GRIDS[:2]), "tokens", "--drop=label", output="stills")
    cli("rewrite", "--input=clips", "--input=stills", "--output=both")
    for output, field, flags in (("x", FIELDS[format], ()), ("y", "z", ["--rename=video_codes=z"])):
        field = "video" if field == "indice" else field
        cli("export", "--input=both", f"--output={output}", f"--format={format}", *flags)
        other = {"unit": "signed", "signed": "unit"}[jaxenc.load_tokenizer("tiny").pixel_range]
        assert "needs --pixel_range" in run(output, field, f"--pixel_range={other}", exit=2)
        got = column(run(output, field, output=f"{output}-clips"), "video_codes")
        assert [it.tolist() for it in got] == wanted
    np.testing.assert_array_equal(column(run("y", "image_codes"), "image_codes"), GRIDS[:2])


@pytest.mark.parametrize("format", ["hdf5", "webdataset"])
def test_other_fields_come_along(cli, run, images, format):  # noqa: F811
    cli("export", f"--input={images}", "--output=export", f"--format={format}")
    got, wanted = run("export", FIELDS[format]), jaxenc.open_dataset(images)
    assert_same(got, wanted, "image_codes", "caption", "label", "metadata", "caption_feat", "extra", "late")
    np.testing.assert_array_equal(column(got, "segmasks"), column(wanted, "mask"))


@pytest.mark.parametrize("format", ["parquet", pytest.param("npy", marks=pytest.mark.slow)])
def test_moments_read_back(cli, run, moments, format):  # noqa: F811
    wanted = jaxenc.open_dataset(moments)
    model = (f"--model={wanted.manifest['model']['name']}", "--resolution=8")
    cli("export", f"--input={moments}", "--output=export", f"--format={format}")
    got = column(run("export", FIELDS[format], *model), "image_moments")
    np.testing.assert_array_equal(np.reshape(got, (3, 2, 4, 4, 12)), column(wanted, "image_moments"))


def test_an_edm2_export_states_its_deviations_and_its_model(cli, run, moments):  # noqa: F811
    wanted = jaxenc.open_dataset(moments)
    flags = (f"--model={wanted.manifest['model']['name']}", "--resolution=8", "--input_format=folder")
    cli("export", f"--input={moments}", "--output=export", "--format=edm2")
    assert "needs --pixel_range=signed" in run("export", "npy", *flags, "--pixel_range=unit", exit=2)
    shutil.copytree("export/00000", "bare")
    assert "--moments_layout" in run("bare", "npy", *flags, exit=2)
    got = column(run("export", "npy", *flags), "image_moments")
    told = run("bare", "npy", *flags, "--moments_layout=edm2", output="told")
    np.testing.assert_array_equal(column(told, "image_moments"), got)
    np.testing.assert_allclose(np.reshape(got, (3, 2, 4, 4, 12)), column(wanted, "image_moments"), atol=1e-5)


@pytest.mark.slow
def test_buckets_and_lists_of_captions_read_back(cli, run):
    rows = [{"codes": GRIDS[0].reshape(shape).tolist(), "caption": ["a", "b"]} for shape in ((2, 8), (8, 2))]
    write({"t.jsonl": lines(rows)})
    wanted = run("t.jsonl", "codes", buckets := "--buckets=16x64,64x16", output="first")
    cli("export", "--input=first", "--output=export", "--format=parquet")
    assert "--buckets=16x64,64x16" in run("export", "encoding", exit=2)  # 4x4 has the same length.
    got = run("export", "encoding", buckets)
    assert [it.shape for it in column(got, "image_codes")] == [(2, 8), (8, 2)]
    assert column(got, "caption") == [["a", "b"]] * 2 and "encoding_shape" not in got.manifest["fields"]
    assert [bucket["count"] for bucket in got.manifest["buckets"]] == [1, 1]
    assert_same(got, wanted, "image_codes")
    assert next(iter(jaxenc.training_batches("out", batch_size=1)))["image_codes"].shape[0] == 1


def _table(name):
    table = pa.table({"encoding": [it.ravel().tolist() for it in GRIDS], "label": range(6)})
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(table, name)
    else:
        with pa.ipc.new_file(name, table.schema) as file:
            file.write(table)


def _files(ending):
    files = {f"{n}.{ending}": npy(grid) for n, grid in enumerate(GRIDS)}
    return dict(sorted((files | {f"{n}.cls_id.cls": str(n) for n in range(6)}).items()))


def _llamagen(name):
    write({f"imagenet32_codes/{n}.npy": npy(grid.reshape(1, 1, 16)) for n, grid in enumerate(GRIDS)}, name)
    write({f"imagenet32_labels/{n}.npy": npy(np.array([n])) for n in range(6)}, name)


def _hdf5(name):
    with h5py.File(name, "w") as file:
        file["indice"], file["cls_id"] = GRIDS, np.arange(6)[:, None]


def _csv(name):
    write({name: "Label;codes\n" + "".join(f"{n};{it.ravel().tolist()}\n" for n, it in enumerate(GRIDS))})


@pytest.mark.parametrize(
    "name, field, make",
    [
        ("t.parquet", "encoding", _table),
        ("t.arrow", "encoding", _table),
        ("t.csv", "codes", _csv),
        ("t.h5", "indice", _hdf5),
        ("t.tar", "indices", lambda name: write({name: tar_bytes(_files("indices.npy"))})),
        ("bare", "npy", lambda name: write(_files("npy") | {"0.png": png(0)}, name)),
        ("named", "indices", lambda name: write(_files("indices.npy"), name)),
        ("llamagen", "codes", _llamagen),
    ],
)
def test_what_other_tools_wrote(run, name, field, make):
    make(name)
    got = run(name, field)
    np.testing.assert_array_equal(column(got, "image_codes"), GRIDS.astype(np.uint16), strict=True)
    assert column(got, "label") == list(range(6)) and got.manifest["fields"]["label"]["type"] == "int"


def test_a_rerun_notices_that_llamagens_folders_have_grown(run):
    _llamagen("in")
    run("in", "codes", "--shard_size=3")
    write({"in/imagenet32_codes/6.npy": npy(GRIDS[0])})
    assert "it held 3 samples, and now 4" in run("in", "codes", "--shard_size=3", exit=2)


@pytest.mark.parametrize("format", ["parquet", "npy", "hub"])
def test_an_unfinished_export_is_refused_unless_its_files_are_named(cli, run, labelled, format):
    cli("export", f"--input={labelled}", "--output=export", f"--format={format}", "--rows_per_file=3")
    *parts, last = sorted(pathlib.Path("export").rglob("*-0000[0-9][.-]*"))
    last.unlink()
    field = FIELDS.get(format, "image_codes")
    assert "lacks 1 file. Run that export again" in run("export", field, exit=2)
    if format != "npy":
        assert len(run(last.parent / "*.parquet", field)) == 3 * len(parts)


def test_rows_in_memory(tmp_path):
    rows = [{"codes": grid, "paths": ["a.jpg", "b.jpg"]} for grid in GRIDS]
    flags = {"model": "tiny", "resolution": 32, "encoded_field": "codes"}
    np.testing.assert_array_equal(
        column(jaxenc.encode(rows, tmp_path / "out", **flags), "image_codes"), GRIDS
    )
    with pytest.raises(ValueError, match="need pictures"):
        jaxenc.encode(rows, tmp_path / "other", transform=dict, **flags)


def test_bad_rows_are_skipped_with_their_reasons(run, status):
    good = GRIDS[0].ravel().tolist()
    bad = {
        "holds 1024, outside": [1024, *good[1:]],
        "holds -1, outside": [-1, *good[1:]],
        "holds 65537, outside": [65537, *good[1:]],
        "holds 1.5": [1.5, *good[1:]],
        "holds nan": [float("nan"), *good[1:]],
        "BOS": [0, *good],
        "has 15 values": good[1:],
        "has 0 values": [],
        "has the shape [2, 8]": [good[:8], good[8:]],
        "give --views": good * 2,
        "differ in length": [good[:4], good[4:]],
        "list of numbers": [None, *good[1:]],
        "JSON list": "1 2 3",
        "has no tokens": None,
    }
    write({"t.jsonl": lines({"tokens": it} for it in (*bad.values(), good, [float(it) for it in good]))})
    got = run("t.jsonl", "tokens", "--max_loss=1")
    np.testing.assert_array_equal(column(got, "image_codes"), [GRIDS[0]] * 2)
    reasons = [skip["reason"] for skip in status()["skipped_samples"]]
    assert [words for words, reason in zip(bad, reasons, strict=True) if words not in reason] == []


def test_hdf5_rows_that_are_wrong(run, status):
    with h5py.File("t.h5", "w") as file:
        file["video"], file["start_index_list"] = GRIDS, [[0, 2], [2, 9], [4, 3], [2, 6]]
        file["other"], file["elsewhere"] = [1, 2], h5py.ExternalLink("other.h5", "/")
    got = run("t.h5", "video")
    assert [len(it) for it in column(got, "video_codes")] == [2, 4]
    assert "elsewhere, other" in got.manifest["notes"]["hdf5_left_out"]["message"]
    assert "video runs from 2 to 9" in status()["skipped_samples"][0]["reason"]
    assert "it has other, video" in run("t.h5", "indice", exit=2, output="other")
    write({"cut.h5": pathlib.Path("t.h5").read_bytes()[:1000]})
    assert "truncated" in run("cut.h5", "video", "--input=t.h5", exit=1, output="cut")
    assert status("cut")["written"] == 2
    with h5py.File("stills.h5", "w") as file:
        file["video"] = GRIDS
    assert "import them apart" in run("stills.h5", "video", "--input=t.h5", exit=2, output="mixed")


@pytest.mark.parametrize(
    "flags, words",
    [
        (
            ["--encoded_field=token"],
            "--encoded_field: the samples have no field 'token'; did you mean 'tokens'",
        ),
        (["--resolution=64"], "has 16 values, and --model at this --resolution gives [8, 8]"),
        (["--resolution=16"], "for a clip --frames"),
        (["--buckets=16x64,64x16"], "fits several --buckets"),
        (["--where=image.width > 3"], "--where: image.width needs a picture"),
        (["--moments_layout=edm2"], "is for a KL model"),
        (["--model=pixels"], "leave out --model=pixels"),
        (["--crop=random", "--flip", "--fps=2", "--mask_fields=m"], "--mask_fields, --crop, --flip, --fps"),
    ],
)
def test_a_wrong_request_is_refused(run, tmp_path, flags, words):
    assert words in run(rar(), "tokens", *flags, exit=2)
    assert not (tmp_path / "out").exists()


def test_a_file_of_all_samples_that_cannot_be_read_is_refused(cli, run):
    write({"all.npy": npy(GRIDS)})
    np.savez("all.npz", GRIDS)
    assert "numpy.save" in cli("decode", "--input=all.npz", "--model=tiny", "--grid=a.png", exit=2).err
    assert "a .npy file for each sample" in run("all.npy", "npy", exit=2)


def test_an_export_says_when_the_flags_are_wrong(cli, run, labelled):
    cli("export", f"--input={labelled}", "--output=export", "--format=parquet")
    assert "--encoded_field" in cli("decode", "--input=export", "--grid=a.png", exit=2).err
    assert "--resolution=32x32" in run("export", "encoding", "--resolution=16x64", exit=2)
    other = {"unit": "signed", "signed": "unit"}[jaxenc.load_tokenizer("tiny").pixel_range]
    assert "needs --pixel_range" in run("export", "encoding", f"--pixel_range={other}", exit=2)


def test_a_hub_exports_other_outputs_are_dropped_and_not_stored_as_lists(cli, run):
    write({"pictures/a.png": png(1, 32, 32), "pictures/a.txt": "a cat"})
    flags = ("--model=tiny", "--resolution=32", text_model := f"--text_model={ROOT}/tests/stored/format_2/t5")
    cli("encode", "--input=pictures", "--output=first", "--alpha_mask", *flags)
    cli("export", "--input=first", "--output=export", "--format=hub")
    refusal = run("export", "image_codes", exit=2)
    drop = re.search(r"--drop=\w+,\w+", refusal)[0]
    got = run("export", "image_codes", drop, text_model)
    assert_same(got, jaxenc.open_dataset("first"), "image_codes", "caption_embedding")
    assert "alpha" not in got[0]


def test_the_result_is_an_ordinary_dataset(cli, run, tmp_path):
    manifest = run(rar(), "tokens", "--shard_size=2").manifest
    settings = manifest["job"]["settings"]
    assert settings["encoded_field"] == manifest["imported"]["field"] == "tokens"
    assert not {"crop", "resize_filter", "flip"} & settings.keys() and manifest["model"]["precision"] is None
    before = shard_bytes("out")
    (tmp_path / "out" / manifest["shards"][1]["file"]).unlink()
    run("rar.jsonl", "tokens", "--shard_size=2")
    assert shard_bytes("out") == before
    assert "--encoded_field was tokens" in run("rar.jsonl", "caption", "--shard_size=2", exit=2)
    cli("verify", "--input=out")
    batch = next(iter(jaxenc.training_batches("out", batch_size=6)))
    np.testing.assert_array_equal(
        np.asarray(batch["image_codes"]).reshape(6, 4, 4), GRIDS[np.asarray(batch["label"])]
    )
    cli("export", "--input=out", "--output=hub", "--format=hub")
    assert "--crop" not in (tmp_path / "hub/README.md").read_text()
    flags = ("--input=rar.jsonl", "--model=tiny", "--encoded_field=tokens")
    assert "with --encoded_field there are none" in cli("preview", *flags, exit=2).err


def test_reuse_takes_no_imported_codes_for_a_pictures(cli, run, labelled):
    write(
        {f"in/{n}.png": png(n, 32, 32) for n in range(2)} | {f"in/{n}.npy": npy(GRIDS[n]) for n in range(2)}
    )
    got = run("in", "npy", f"--reuse={labelled}", "--drop=png")
    np.testing.assert_array_equal(column(got, "image_codes"), GRIDS[:2])
    flags = ("--input=in", "--output=fresh", "--model=tiny", "--resolution=32", "--drop=npy", "--reuse=out")
    assert "--encoded_field was npy" in cli("encode", *flags).err
    wanted = [codes[0] for codes in column(jaxenc.open_dataset(labelled), "image_codes")[:2]]
    np.testing.assert_array_equal(column(jaxenc.open_dataset("fresh"), "image_codes"), wanted)


@pytest.mark.slow
def test_it_takes_text_embeddings_and_is_reported_and_merged(cli, run, images, tmp_path):  # noqa: F811
    text = (f"--text_model={write_case('t5_spiece', tmp_path / 't5')}", "--text_length=8")
    at_once = run(rar(), "tokens", *text, "--loader_workers=1", output="embedded")
    run("rar.jsonl", "tokens")
    cli("rewrite", "--input=out", "--output=later", *text)
    later = jaxenc.open_dataset("later")
    assert_same(later, at_once, "image_codes", "caption_embedding")
    assert later.manifest["job"]["settings"]["encoded_field"] == "tokens"
    assert "warning" not in cli("report", "--input=embedded", "--output=report.html").err
    cli("decode", "--input=later", "--grid=grid.png")
    assert min(Image.open("grid.png").size) >= 32
    cli("rewrite", f"--input={images}", "--input=out", "--output=merged")
    sources = jaxenc.open_dataset("merged").manifest["sources"]
    assert [source["settings"]["encoded_field"] for source in sources] == [None, "tokens"]
