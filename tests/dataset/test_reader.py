"""`open_dataset`, and TFDS as a second reader."""

import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grain
import numpy as np
import psutil
import pytest
from made_up import write_dataset
from making import ROOT, assert_same_records, column, noise, serve, write_shards

import jaxenc
from jaxenc.dataset import reader
from jaxenc.errors import StorageError
from jaxenc.format import shards
from jaxenc.format.index import key_hash


def altered(source, target, change):
    """A copy of a dataset, as someone might share it, with `change` made to its manifest."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("jaxenc-progress"))
    manifest = json.loads((target / "manifest.json").read_text())
    change(manifest)
    (target / "manifest.json").write_text(json.dumps(manifest))
    return target


def test_any_record_can_be_read_in_any_order(numbered):
    dataset = jaxenc.open_dataset(numbered)
    assert len(dataset) == 120
    for index in np.random.default_rng(0).permutation(np.arange(-120, 120)):
        record = dataset[index]
        assert record["label"] == index % 120 // 30
        np.testing.assert_array_equal(record["image_codes"], noise(index % 120, 2, 2))
    for index in (120, -121):
        with pytest.raises(IndexError, match=f"no record {index}"):
            dataset[index]
    assert_same_records(dataset, [dataset[index] for index in range(120)])
    assert_same_records(grain.MapDataset.source(dataset)[5:7], [dataset[5], dataset[6]])


def test_a_slice_is_a_sequence_of_records(numbered):
    dataset = jaxenc.open_dataset(numbered)
    keys = column(dataset, "key")
    for part in (slice(8, 13), slice(None, None, -50), slice(-2, 999), slice(5, 2)):
        assert (column(dataset[part], "key"), len(dataset[part])) == (keys[part], len(keys[part]))
    assert dataset[10:][::2][-1]["key"] == keys[118]
    assert_same_records(grain.MapDataset.source(dataset[5:7]), [dataset[5], dataset[6]])
    with pytest.raises(ValueError, match="not a slice"):
        jaxenc.training_batches(dataset[:100], 2)


def test_keys_are_found_through_the_index_and_may_repeat(tmp_path, monkeypatch):
    rows = [{"key": key, "n": n} for n, key in enumerate(["a", "same", "b", "c", "d", "same", "é", "3"])]
    path = write_dataset(tmp_path / "codes", rows, 2, {})
    (path / shards.shard_name(1, 4)).unlink()  # It holds none of the keys below, so it is never opened.
    monkeypatch.setattr(reader, "_REMEMBERED_KEYS", 4)
    dataset = jaxenc.open_dataset(path)
    assert (dataset.find("same"), dataset.find("e")) == ([rows[1], rows[5]], [])
    assert (dataset["é"], dataset["3"], "a" in dataset, "e" in dataset) == (rows[6], rows[7], True, False)
    assert len(dataset._key_hashes) == 2
    for key, cause in (("same", "2 records have the key"), ("e", "no record has the key")):
        with pytest.raises(KeyError, match=cause):
            dataset[key]
    monkeypatch.setattr(reader, "key_hash", lambda key: key_hash("a"))
    assert dataset.find("collides with a") == []


def test_keys_are_found_in_a_dataset_without_an_index():
    dataset = jaxenc.open_dataset(ROOT / "tests/stored/format_1/finished")
    assert_same_records([dataset[record["key"]] for record in dataset], dataset)
    assert dataset.find("absent") == []


def test_an_id_among_floats_is_not_rounded(tmp_path, cli):
    rows = [{"key": "a", "id": value} for value in (1e5, 7, 10**17 + 1)]
    path = write_dataset(tmp_path / "codes", rows, 3, {})
    assert list(map(repr, column(jaxenc.open_dataset(path), "id"))) == ["100000.0", "7.0", str(10**17 + 1)]
    for format in ("parquet", "hdf5"):
        assert (
            "would round"
            in cli("export", f"--input={path}", f"--output={format}", f"--format={format}", exit=2).err
        )


def test_empty_shards_are_passed_over(pixels):
    pixels(write_shards(4, 2), "--where=caption == 'caption 2' or caption == 'caption 7'")
    dataset = jaxenc.open_dataset("out")
    assert [dataset[0]["key"], dataset[1]["key"]] == column(dataset, "key") == ["0002", "0007"]


def test_an_unfinished_dataset_is_refused_unless_asked_for(pixels, cli):
    pixels(write_shards(2, 2), "--worker_index=1", "--worker_count=2")
    with pytest.raises(ValueError, match=r"1 of 2 shards.*allow_unfinished"):
        jaxenc.open_dataset("out")
    assert column(jaxenc.open_dataset("out", allow_unfinished=True), "key") == ["0002", "0003"]
    assert "unfinished" in cli("export", "--input=out", "--output=x", "--format=npy", exit=2).err
    assert "unfinished" in cli("verify", "--input=out", exit=1).err
    assert "unfinished" in cli("decode", "--input=out", "--grid=so-far.png").err


def test_what_is_not_a_dataset_is_named(cli):
    cli("convert", f"--input={write_shards(1, 1)}", "--output=converted")
    causes = {"absent": "doesn't exist", "s-0.tar": "is a file", ".": "no manifest", "converted": "not codes"}
    for path, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            jaxenc.open_dataset(path)


def test_a_damaged_shard_is_named_and_the_rest_can_be_read(numbered, tmp_path):
    dataset = jaxenc.open_dataset(shutil.copytree(numbered, tmp_path / "copy"))
    first, second = sorted((tmp_path / "copy").glob("*.array_record-*"))[:2]
    first.unlink()
    second.write_bytes(second.read_bytes().replace(b"0/0012", b"0/0013"))
    for read, shard in (
        (lambda: dataset[0], first),
        (lambda: list(dataset), first),
        (lambda: dataset[12], second),
    ):
        with pytest.raises(OSError, match=shard.name):
            read()
    assert [dataset[index]["key"] for index in (11, 20)] == ["0/0011", "0/0020"]


def test_an_outage_is_not_taken_for_damage(numbered, monkeypatch):
    def fail(url, access):
        raise StorageError(f"{url}: HTTP 503")

    monkeypatch.setattr("jaxenc.storage.streams.local_path", fail)
    with pytest.raises(OSError, match=r"00000-of-00012: HTTP 503$"):
        jaxenc.open_dataset(numbered)[0]


def test_a_shard_cut_while_open_is_named(pixels):
    pixels(write_shards(1, 40, side=64), "--resolution=64")
    dataset = jaxenc.open_dataset("out")
    running = iter(dataset)
    assert dataset[0]["key"] == next(running)["key"]
    (shard,) = Path("out").glob("*.array_record-*")
    os.truncate(shard, 1000)
    for read in (lambda: dataset[39], lambda: list(running)):
        with pytest.raises(OSError, match=f"{shard.name}: the file was cut short"):
            read()


@pytest.mark.parametrize(
    ("kept", "cause"), [((0, 2), "2 of 3 shards"), ((0, 1), "2 of 3"), ((0, 0, 2), "in place of shard 1")]
)
def test_a_manifest_that_omits_a_shard_is_refused(images, tmp_path, kept, cause):
    copy = altered(images, tmp_path / "copy", lambda m: m.update(shards=[m["shards"][i] for i in kept]))
    with pytest.raises(ValueError, match=f"is damaged: its manifest lists .*{cause}.*Run its job"):
        jaxenc.open_dataset(copy)


def test_the_advice_for_an_omitted_shard_mends_it(pixels):
    pixels(write_shards(2, 2))
    manifest = json.loads(Path("out/manifest.json").read_text())
    Path("out/manifest.json").write_text(
        json.dumps(manifest | {"shards": manifest["shards"][:1], "written": 2})
    )
    pixels("s-{0..1}.tar")
    assert len(jaxenc.open_dataset("out")) == 4


def test_a_dataset_outlives_a_change_of_folder(numbered, monkeypatch, tmp_path):
    monkeypatch.chdir(numbered.parent)
    dataset = jaxenc.open_dataset("codes")
    monkeypatch.chdir(tmp_path)
    assert dataset[119]["label"] == 3


def test_5000_shards_are_read_with_256_files_open(numbered, tmp_path):
    def multiply(manifest):
        listed = manifest["shards"]
        manifest["shards"] = [listed[i % 12] | {"file": shards.shard_name(i, 5000)} for i in range(5000)]
        for i, shard in enumerate(manifest["shards"]):
            os.link(tmp_path / "many" / listed[i % 12]["file"], tmp_path / "many" / shard["file"])

    path = altered(numbered, tmp_path / "many", multiply)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    # On top of what other tests have left open in this process.
    resource.setrlimit(resource.RLIMIT_NOFILE, (256 + max(0, psutil.Process().num_fds() - 64), before[1]))
    try:
        one, another = jaxenc.open_dataset(path), jaxenc.open_dataset(path)
        for shard in np.random.default_rng(0).permutation(5000):
            dataset = one if shard % 2 else another
            assert int(dataset[10 * shard + 3]["key"][2:]) == shard % 12 * 10 + 3
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_threads_and_pickles_share_a_dataset(numbered):
    dataset = jaxenc.open_dataset(numbered)
    dataset.files.max_open = 2
    order = np.random.default_rng(0).integers(120, size=600)
    with ThreadPoolExecutor(8) as pool:
        assert [int(record["key"][2:]) for record in pool.map(dataset.__getitem__, order)] == list(order)
    copy = pickle.loads(pickle.dumps(dataset))
    assert repr(copy) == repr(dataset)
    assert_same_records(copy, dataset)


def test_forked_workers_read_without_jax_even_if_the_parent_was_reading(numbered):
    program = """
import multiprocessing, sys, jaxenc
dataset = jaxenc.open_dataset(sys.argv[1])
dataset[0]
def label(index):
    return dataset[index]["label"]
with dataset.files._lock, multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(label, [0, 30, 60, 119]), "jax" in sys.modules)
"""
    ran = subprocess.run(
        [sys.executable, "-c", program, numbered], capture_output=True, text=True, timeout=120
    )
    assert ran.stdout == "[0, 1, 2, 3] False\n", ran.stderr


def test_the_tokenizer_is_rebuilt_and_its_weights_checked(images, moments, tmp_path):
    dataset = jaxenc.open_dataset(images)
    np.testing.assert_array_equal(dataset.tokenizer().encode(noise(5, 32, 32)), dataset[5]["image_codes"])
    model = jaxenc.open_dataset(moments).manifest["model"]["name"]
    with pytest.raises(ValueError, match="weights' hash"):
        dataset.tokenizer(model)
    facts = {
        "name": "/gone/vae",
        "config": "/gone/c.json",
        "pixel_range": "unit",
        "precision": "fast",
        "scale": 2.0,
    }
    moved = jaxenc.open_dataset(altered(moments, tmp_path / "moved", lambda m: m["model"].update(facts)))
    with pytest.raises(ValueError, match="/gone/vae, which isn't here"):
        moved.tokenizer()
    found = moved.tokenizer(model)
    assert (found.pixel_range, found.precision, found.scale) == ("unit", "fast", 2.0)


def test_a_manifest_cannot_have_anything_fetched_or_run(images, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with serve({}) as server:
        names = (
            f"{server.url}/m.ckpt",
            f" {server.url}/m.ckpt",
            f"pipe:touch {tmp_path}/ran",
            f"{tmp_path}/fifo",
        )
        for i, name in enumerate(names):
            copy = altered(images, tmp_path / f"name{i}", lambda m, name=name: m["model"].update(name=name))
            with pytest.raises(ValueError, match="the dataset was made with"):
                jaxenc.open_dataset(copy).tokenizer()
        for i, name in enumerate(names):
            copy = altered(
                images, tmp_path / f"config{i}", lambda m, name=name: m["model"].update(config=name)
            )
            assert jaxenc.open_dataset(copy).tokenizer().name == "tiny"
        assert server.requests == []
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m["shards"][0].update(file="../elsewhere"),
        lambda m: m["shards"][0].update(skips="../elsewhere"),
        lambda m: m["shards"][0].update(written=-1),
        lambda m: m["model"].update(frame_shape=["/../../x", 2, 3]),
        lambda m: m.pop("fields"),
        lambda m: m.update(shards=None),
    ],
)
def test_a_malformed_manifest_is_refused(views, cli, change):
    copy = altered(views, Path("copy"), change)
    assert "is damaged: its manifest" in cli("verify", f"--input={copy}", exit=2).err
    assert "is damaged" in cli("export", f"--input={copy}", "--output=x", "--format=npy", exit=2).err
    assert os.listdir() == ["copy"]


@pytest.mark.parametrize("name", ["images", "clips", "moments", "awkward"])
def test_tfds_reads_the_same_records(name, request):
    import tensorflow_datasets as tfds

    path = request.getfixturevalue(name)
    dataset = jaxenc.open_dataset(path)
    source = tfds.builder_from_directory(path).as_data_source(split="train")
    undeclared = {"images": {"extra"}, "awkward": {"../before_codes", "record_number"}}.get(name, set())
    assert len(source) == len(dataset)
    for index, ours in enumerate(dataset):
        theirs = source[index]
        assert set(theirs) == set(ours) - undeclared
        for field, value in theirs.items():
            kind = dataset.manifest["fields"][field]["type"]
            if value is None:
                assert ours[field] in (None, "")
            elif kind in ("text", "json"):
                assert (json.loads if kind == "json" else bytes.decode)(value) == ours[field]
            else:
                np.testing.assert_array_equal(
                    value, np.float32(ours[field]) if kind == "float" else ours[field]
                )
    assert "tensorflow" not in sys.modules
