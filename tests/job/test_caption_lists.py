"""Several captions with their embeddings, from the job to batches, changed datasets and exports."""

import collections
import io
import itertools
import json
import tarfile
from pathlib import Path

import h5py
import language_models
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from making import ROOT, png, shard_bytes, write
from model_files import load_case, publish
from text_models import write_case

import jaxenc
from jaxenc.errors import SampleError
from jaxenc.format.specs import Spec
from jaxenc.models.encoders.protocol import CutSample, Task
from jaxenc.models.text.captions import PrepareCaption

T5 = f"{ROOT}/tests/stored/format_2/t5"
TEXTS = ["a cat", "the long road, " * 12, "tea on the road", "a cat on a cat", "tea", ""]
CAPTIONS = [TEXTS[:3], TEXTS[3], None, [TEXTS[4], None, TEXTS[0]], []]
CHOICES = [TEXTS[:3], TEXTS[3:4], [""], [TEXTS[4], TEXTS[0]], [""]]
OPTIONS = {"model": "pixels", "buckets": ["2x4", "4x2"], "views": "mirror", "store_dtype": "bfloat16"}


def same(got, wanted):
    np.testing.assert_array_equal(np.asarray(got, np.float32), np.asarray(wanted, np.float32), strict=True)


def encoded(folder, captions, **options):
    rows = [{"image": png(n, *((4, 8) if n % 2 else (8, 4))), "caption": it} for n, it in enumerate(captions)]
    return jaxenc.encode(rows, folder, **OPTIONS | {"text_model": T5} | options)


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """The dataset, and the embedding that each text gets as a record's only caption."""
    folder = tmp_path_factory.mktemp("captions")
    both = encoded(folder / "out", [*CAPTIONS, *TEXTS])
    return both, {text: record["caption_embedding"] for text, record in zip(TEXTS, both[5:], strict=True)}


def test_each_caption_is_drawn_about_equally_with_its_own_embedding(listed):
    dataset, alone = listed
    drawn, dropped = collections.defaultdict(collections.Counter), 0
    options = {"caption_dropout": 0.2, "lengths": {"caption_embedding": 64}, "drop_remainder": False}
    for batch in jaxenc.training_batches(dataset, 6, epochs=300, **options):
        for row, (key, text) in enumerate(zip(batch["key"], batch["caption"], strict=True)):
            drawn[key][text] += 1
            real = batch["caption_embedding"][row][batch["caption_embedding_mask"][row]]
            assert np.array_equal(real, alone["" if batch["caption_dropped"][row] else text][:64])
        dropped += batch["caption_dropped"].sum()
    for number, texts in enumerate(CHOICES):
        assert drawn[f"rows:{number}"] == pytest.approx(dict.fromkeys(texts, 300 / len(texts)), abs=30)
    assert dropped == pytest.approx(0.2 * 300 * len(dataset), rel=0.15)


def test_a_list_whose_embeddings_would_not_fit_in_a_record_is_skipped():
    task = Task([], (("caption_embedding", Spec("float16", (512, 4096), (), "embedding")),))
    prepare = PrepareCaption(field="caption", task=lambda *_: task)
    assert len(prepare(CutSample((), lambda _: ["a"] * 200, []))) == 200
    with pytest.raises(SampleError, match="its 600 captions would take"):
        prepare(CutSample((), lambda _: ["a"] * 600, []))


def test_a_restored_iterator_draws_the_same_whatever_fields_it_loads(listed):
    dataset, alone = listed
    first = iter(jaxenc.training_batches(dataset, 2, seed=3))
    list(itertools.islice(first, 7))
    restored = iter(jaxenc.training_batches(dataset, 2, seed=3, fields=["caption_embedding"]))
    restored.set_state(first.get_state())
    for one, other in itertools.islice(zip(first, restored, strict=True), 30):
        same(other["caption_embedding"], one["caption_embedding"])
        same(other["caption_embedding"][0][other["caption_embedding_mask"][0]], alone[one["caption"][0]])


def test_the_exports_give_all_the_captions(listed, cli):
    dataset, alone = listed
    given = f"--input={dataset.files.store.url}"
    cli("export", given, "--output=tars", "--format=webdataset", "--caption_list")
    cli("export", given, "--output=hub", "--format=hub")
    rows = pyarrow.parquet.read_table("hub/data").to_pylist()
    with tarfile.open("tars/part-00000.tar") as archive:
        for number, texts in enumerate(CHOICES):
            name, row = f"{2 * number:09d}", rows[number]  # A row for each view.
            assert (
                json.load(archive.extractfile(f"{name}.caption.json")) == texts == json.loads(row["caption"])
            )
            features = np.load(io.BytesIO(archive.extractfile(f"{name}.caption_feat.npy").read()))
            assert features.shape[:2] == (len(texts), 512)
            assert row["caption_embedding_lengths"] == [len(alone[text]) for text in texts]
            for text, padded, in_table in zip(texts, features, row["caption_embedding"], strict=True):
                same(padded[: len(alone[text])], alone[text])
                same(in_table[: len(alone[text])], alone[text])
                assert not padded[len(alone[text]) :].any()


def test_show_verify_and_the_report_take_lists(listed, cli):
    dataset, alone = listed
    given = f"--input={dataset.files.store.url}"
    shown = cli("show", given, "--number=0").out
    assert all(f"bfloat16 {list(alone[text].shape)}" in shown for text in CHOICES[0])
    whole = json.loads(cli("show", given, "--number=3", "--json").out)["record"]
    same(whole["caption_embedding"][1], alone[TEXTS[0]])
    cli("verify", given)
    cli("report", given, "--output=report.html")
    assert "for each of up to 3 captions" in Path("report.html").read_text()
    assert dataset.manifest["fields"]["caption_embedding"]["count"] == len(dataset)


def test_rewrite_keeps_casts_and_renames_lists_and_refuses_to_make_them_stale(listed, cli):
    dataset, alone = listed
    given = f"--input={dataset.files.store.url}"
    cli(
        "rewrite",
        given,
        "--output=new",
        "--store_dtype=float32",
        "--rename=caption=text,caption_embedding=t5",
    )
    new = jaxenc.open_dataset("new")
    assert [array.dtype for array in new[0]["t5"]] == [np.float32] * 3
    for batch in jaxenc.training_batches(new, 1, epochs=3):
        same(batch["t5"][0][batch["t5_mask"][0]], alone[batch["text"][0]])
    for flag in ("--caption_lines", "--caption_template=x"):
        assert "would be stale" in cli("rewrite", given, "--output=stale", flag, exit=2).err


@pytest.mark.slow
def test_reuse_and_rewrite_compute_only_what_changed(cli):
    encoded("old", CAPTIONS)
    changed = [[*TEXTS[:2], "tea"], *CAPTIONS[1:]]
    for name, captions, options, count in (
        ("one", changed, {}, 4),
        ("template", CAPTIONS, {"caption_template": "a {caption}"}, 0),
    ):
        encoded(f"{name}_fresh", captions, **options)
        reused = encoded(name, captions, reuse="old", **options).manifest["reused_fields"]
        assert (reused["image_codes"], reused.get("caption_embedding", 0)) == (5, count)
        assert shard_bytes(name) == shard_bytes(f"{name}_fresh")
    flags = (f"--text_model={T5}", "--caption_template=a {caption}")
    cli("rewrite", "--input=old", "--output=rewritten", *flags)
    cli("rewrite", "--input=rewritten", "--output=again", *flags)
    for name in ("rewritten", "again"):
        for got, wanted in zip(jaxenc.open_dataset(name), jaxenc.open_dataset("template"), strict=True):
            np.testing.assert_equal(got, wanted)
    again = encoded("last", CAPTIONS, reuse="again", caption_template="a {caption}")
    assert again.manifest["reused_fields"]["caption_embedding"] == 5


@pytest.mark.slow
@pytest.mark.parametrize("source", ["coco", "csv", "parquet"])
def test_cocos_captions_each_get_their_embedding_and_pooled_output(cli, tmp_path, source):
    import tensorflow_datasets as tfds

    texts = {"1": ["a cat", "tea", "the road"], "2": ["on the sofa"]}
    pairs = [(name, text) for name, some in texts.items() for text in some]
    write({f"{name}.png": png(int(name)) for name in texts}, "in")
    images = [{"id": int(name), "file_name": f"{name}.png"} for name in texts]
    notes = [{"id": n, "image_id": int(name), "caption": text} for n, (name, text) in enumerate(pairs)]
    write({"coco.json": json.dumps({"images": images, "annotations": notes})})
    write({"rows.csv": "key,caption\n" + "".join(f"{name},{text}\n" for name, text in pairs)})
    firsts = [some[0] for some in texts.values()]
    table = pa.table({"key": list(texts), "caption": firsts, "captions": list(texts.values())})
    pyarrow.parquet.write_table(table, "rows.parquet")
    model = write_case("sdxl", tmp_path / "sdxl")
    join = {"coco": "coco.json"}.get(source, f"rows.{source}")
    job = ("--input=in", f"--join={join}", "--model=pixels", "--resolution=16", f"--text_model={model}")
    job += ("--text_field=captions", "--caption_template=a {caption}")
    cli("encode", *job, "--output=out")
    alone = encoded("alone", [f"a {text}" for _, text in pairs], text_model=str(model), store_dtype="float16")
    alone, seen = {record["caption"]: record for record in alone}, set()
    for batch in jaxenc.training_batches("out", 2, epochs=30):
        assert list(batch["caption"]) == list(batch["captions"])
        for row, text in enumerate(batch["caption"]):
            same(batch["captions_embedding"][row], alone[text]["caption_embedding"])
            same(batch["captions_pooled"][row], alone[text]["caption_pooled"])
            seen.add(text)
    assert seen == set(alone)
    if source != "coco":
        return
    assert "for each of up to 3 captions" in cli("preview", *job).out
    assert tfds.builder_from_directory("out").as_data_source(split="train")[0]["caption"] == b"a a cat"
    for format in ("hdf5", "npy", "parquet", "edm2"):
        cli("export", "--input=out", f"--output={format}", f"--format={format}")
    vae = publish(load_case("diffusers_kl"), tmp_path / "vae")
    cli("encode", *job, "--output=latents", f"--model={vae}", "--reuse=out")
    refusal = cli("export", "--input=latents", "--output=records", "--format=maxdiffusion", exit=2).err
    assert "holds one caption a record" in refusal
    cli("export", "--input=out", "--output=tars", "--format=webdataset", "--caption_list")
    with tarfile.open("tars/part-00000.tar") as archive:
        assert json.load(archive.extractfile("000000000.caption.json")) == list(alone)[:3]
    pooled = [record["caption_pooled"] for record in alone.values()]
    same(np.load("npy/imagenet16_captions_pooled/0.npy"), pooled[:3])
    with h5py.File("hdf5/part-00000.h5") as file:
        same(file["captions_pooled"], pooled)
        assert file["captions_pooled_index_list"][:].tolist() == [[0, 3], [3, 4]]


@pytest.mark.slow
def test_stacked_layers_reach_batches_changed_datasets_and_exports(cli, tmp_path):
    options = {
        "text_model": str(language_models.write_case("krea_layers", tmp_path / "krea")),
        "text_length": 40,
    }
    texts = ["a cat", "tea on the road", "the long road"]
    dataset = encoded("out", [texts[:2], *texts], store_dtype=None, views=None, **options)
    alone = {record["caption"]: record["caption_embedding"] for record in dataset[1:]}
    assert {(array.dtype.name, array.shape[1]) for array in alone.values()} == {("bfloat16", 3)}
    alone[""] = dataset.constants["caption_embedding"]
    cli("rewrite", "--input=out", "--output=wide", "--store_dtype=float32")
    for batch in jaxenc.training_batches(["out", "wide"], 2, epochs=8, caption_dropout=0.2):
        for row, text in enumerate(np.where(batch["caption_dropped"], "", batch["caption"])):
            same(batch["caption_embedding"][row][batch["caption_embedding_mask"][row]], alone[text])
    again = encoded("again", [texts[:2], *texts], store_dtype=None, views=None, reuse="out", **options)
    assert again.manifest["reused_fields"]["caption_embedding"] == 4
    assert shard_bytes("again") == shard_bytes("out")
    cli("export", "--input=out", "--output=tars", "--format=webdataset", "--caption_list")
    with tarfile.open("tars/part-00000.tar") as archive:
        features = np.load(io.BytesIO(archive.extractfile("000000000.caption_feat.npy").read()))
    assert features.shape[:3] == (2, 40, 3)
    same(features[1, : len(alone[texts[1]])], alone[texts[1]])
    cli("export", "--input=out", "--output=hub", "--format=hub")
    same(pyarrow.parquet.read_table("hub/data").to_pylist()[3]["caption_embedding"], alone[texts[2]][None])
    cli("report", "--input=out", "--output=report.html")
    assert "token, layer, channel" in Path("report.html").read_text()
