"""What a release wrote, every later one must open. Never regenerate `stored/`: add to it.

`format_1` holds the job `job.yaml` on `input/`, finished with `tiny` and half done with `pixels`, and
`input/` converted. `answers.npz` has each model's codes. Sample 1 is no picture, and 6 is filtered.

`format_2` holds a job with buckets and the seeded text model `t5/`, finished and half done, and its records.
`with_digests` there is the same job with the digests that `--reuse` goes by. `kinds` has a plain still,
one in Display P3, one with a mask, and a clip.

`format_3` holds format 2's job, finished and half done, and half of the job `joined.yaml`. `conditioning` has
lists of captions with bfloat16 embeddings, a reference, a pixel field and alpha. `imported` is half
of the job `import.yaml`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from making import ROOT, column, serve, shard_bytes, write

import jaxenc

KEPT = [0, 2, 3, 4, 5, 7]


@pytest.fixture
def answers(cli, tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_1", tmp_path, dirs_exist_ok=True)
    return np.load("answers.npz")


def assert_whole(cli, status, folder, codes):
    wanted = [
        {
            "key": str(n),
            "caption": "" if n == 5 else f"légende {n}",
            "label": n % 3,
            "metadata": {"score": n / 10},
            "embedding": np.full((1 + n % 2, 2), n, np.float16),
            "image_codes": picture,
        }
        for n, picture in zip(KEPT, codes, strict=True)
    ]
    np.testing.assert_equal(list(jaxenc.open_dataset(folder)), wanted)
    found = status(folder)
    assert [found[name] for name in ("complete", "written", "filtered", "skipped")] == [True, 6, 1, 1]
    cli("verify", f"--input={folder}")


def test_a_finished_dataset_opens_whole(cli, status, answers):
    assert_whole(cli, status, "finished", answers["codes"])
    assert "not a picture" in cli("status", "--input=finished", "--skipped").out
    source = tfds.builder_from_directory("finished").as_data_source(split="train")
    np.testing.assert_array_equal(column(source, "image_codes"), answers["codes"])
    assert jaxenc.open_dataset("finished").tokenizer().name == "tiny"  # Its weights' hash still holds.


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("without", [None, "checkpoints"])
def test_a_half_done_job_opens(cli, status, answers, without):
    if without:
        shutil.rmtree(f"half_done/jaxenc-progress/{without}")
    assert (status("half_done")["complete"], status("half_done")["written"]) == (False, 3)
    dataset = jaxenc.open_dataset("half_done", allow_unfinished=True)
    np.testing.assert_array_equal(column(dataset, "image_codes"), answers["pixels"][:3])
    assert "is unfinished" in cli("verify", "--input=half_done", exit=1).err


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
@pytest.mark.parametrize(
    ("folder", "lost", "advice"),
    [
        ("half_done", (), "the version that began it"),
        ("finished", (), "can be read as it is"),
        ("finished", ("plan.json", "job.json"), "can be read as it is"),
    ],
)
def test_an_earlier_releases_job_is_refused_and_left_as_it_is(cli, tmp_path, stored, folder, lost, advice):
    shutil.copytree(ROOT / "tests/stored" / stored, tmp_path, dirs_exist_ok=True)
    for name in lost:
        Path(folder, "jaxenc-progress", name).unlink(missing_ok=True)
    before = files_in(folder)
    said = cli("encode", "--config=job.yaml", f"--output={folder}", "--model=pixels", exit=2).err
    assert "an earlier version" in said and advice in said and f"--reuse={folder}" in said
    assert files_in(folder) == before


def test_verify_removes_nothing_that_this_release_could_not_make_again(cli, answers):
    next(Path("finished").glob("*array_record*")).write_bytes(b"cut")
    before = files_in("finished")
    assert "another version" in cli("verify", "--input=finished", "--redo", exit=1).err
    assert files_in("finished") == before


def test_reuse_needs_digests(cli, status, answers):
    said = cli("encode", "--config=job.yaml", "--output=out", "--model=pixels", "--reuse=half_done").err
    assert "has no digests" in said and status()["reused"] == 0
    assert_whole(cli, status, "out", answers["pixels"])


def test_converted_shards_encode_as_their_source_does(cli, status, answers):
    cli("encode", "--config=job.yaml", "--input=converted", "--output=out", "--model=pixels")
    assert_whole(cli, status, "out", answers["pixels"])


def assert_as_answered(dataset):
    answers = np.load("answers.npz")
    found = {f"{n}/{name}": value for n, record in enumerate(dataset) for name, value in record.items()}
    assert found.keys() == set(answers)
    for name, value in found.items():
        if name.endswith("embedding"):  # Another CPU rounds otherwise.
            np.testing.assert_allclose(value, answers[name], atol=4e-3, rtol=2e-3)
        else:
            np.testing.assert_array_equal(value, answers[name])


def test_format_2_opens_whole(cli, tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_2", tmp_path, dirs_exist_ok=True)
    cli("verify", "--input=finished")
    dataset = jaxenc.open_dataset("finished")
    np.testing.assert_equal(list(jaxenc.open_dataset("half_done", allow_unfinished=True)), list(dataset)[:3])
    assert_as_answered(dataset)
    batches = jaxenc.training_batches(dataset, 2, epochs=1)
    assert sorted(batch["image_codes"].shape[1:3] for batch in batches) == [(8, 24), (16, 16), (24, 8)]


def test_stored_digests_still_match_their_pictures_and_captions(cli, status, tmp_path, computed):
    shutil.copytree(ROOT / "tests/stored/format_2", tmp_path, dirs_exist_ok=True)
    cli("encode", "--config=job.yaml", "--output=new", "--reuse=with_digests")
    old = jaxenc.open_dataset("with_digests")
    assert status("new")["reused_fields"] == {"image_codes": len(old), "caption_embedding": len(old)}
    assert (shard_bytes("new"), computed.compiled) == (shard_bytes("with_digests"), [])


def test_reuse_takes_only_plain_stills_from_format_2(cli, status, encode, tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_2/kinds", tmp_path, dirs_exist_ok=True)
    fresh = encode("input", "--frames=2")
    flags = ("--input=input", "--model=pixels", "--resolution=16", "--frames=2")
    assert "An earlier version" in cli("encode", *flags, "--output=new", "--reuse=mixed").err
    assert (status("new")["reused"], status("new")["written"]) == (1, 4)
    np.testing.assert_equal(list(jaxenc.open_dataset("new")), fresh)
    assert (jaxenc.open_dataset("mixed")[3]["image_codes"] != fresh[3]["image_codes"]).any()
    cli("rewrite", "--input=mixed", "--output=rewritten")
    cli("encode", *flags, "--output=again", "--reuse=rewritten")
    assert status("again")["reused"] == 1


def test_reuse_takes_no_download_from_format_2(cli, status, tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_2/kinds", tmp_path, dirs_exist_ok=True)
    with serve({"/a.png": Path("input/plain.png").read_bytes()}) as server:
        write({"x.csv": f"url\n{server.url}/a.png"})
        flags = ("--model=pixels", "--resolution=16", "--frames=2", "--allow_private_urls")
        cli("encode", "--input=x.csv", "--output=out", "--reuse=mixed", *flags)
    assert (status()["reused"], status()["written"]) == (0, 1)


@pytest.mark.parametrize(("folder", "to_do"), [("finished", 0), ("half_done", 1)])
def test_format_3_opens_and_resumes(cli, tmp_path, folder, to_do):
    datasets = shutil.ignore_patterns("finished", "half_done")
    shutil.copytree(ROOT / "tests/stored/format_2", tmp_path, dirs_exist_ok=True, ignore=datasets)
    shutil.copytree(ROOT / "tests/stored/format_3", tmp_path, dirs_exist_ok=True)
    before = shard_bytes(folder)
    assert f"to do: {to_do}" in cli("encode", "--config=job.yaml", f"--output={folder}").err
    assert before.items() <= shard_bytes(folder).items()
    cli("verify", f"--input={folder}")
    assert_as_answered(jaxenc.open_dataset(folder))


def test_format_3_resumes_with_its_classes_and_joins(cli, tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_3", tmp_path, dirs_exist_ok=True)
    assert "to do: 1" in cli("encode", "--config=joined.yaml", "--output=joined_half_done").err
    dataset = jaxenc.open_dataset("joined_half_done")
    found = [(record["label"], record["caption"], record["image_codes"].max()) for record in dataset]
    assert found == [(n // 2, f"number {n}", n * 60) for n in range(4)]


def test_format_3_opens_with_its_caption_lists_and_conditioning(cli, tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_3", tmp_path, dirs_exist_ok=True)
    cli("verify", "--input=conditioning")
    dataset = jaxenc.open_dataset("conditioning")
    some_values = [[[0.498, 0.326]], [[0.498, 0.326], [-0.832, 0.002]]]
    for n, record in enumerate(dataset):
        assert record["caption"] == ["a cat", "a dog on a hill"][: n + 1]
        embeddings = record["caption_embedding"]
        assert [(x.dtype.name, len(x)) for x in embeddings] == [("bfloat16", 3), ("bfloat16", 13)][: n + 1]
        np.testing.assert_allclose([x[-2, :2].astype(float) for x in embeddings], some_values[n], atol=1e-3)
        assert (record["alpha"] == 100 + n).all() and (record["edges_pixels"] == (0, 0, 50 + n)).all()
        assert (record["style_codes"] == (9 + n, 9, 9)).all()
    batches = jaxenc.training_batches(dataset, 1, epochs=1)
    assert sorted(batch["style_codes"].shape for batch in batches) == [(1, 8, 24, 3), (1, 16, 16, 3)]


def test_format_3_resumes_an_import(cli, tmp_path):
    shutil.copytree(ROOT / "tests/stored/format_3", tmp_path, dirs_exist_ok=True)
    assert "to do: 1" in cli("encode", "--config=import.yaml", "--output=imported").err
    dataset = jaxenc.open_dataset("imported")
    found = [(record["label"], record["image_codes"].tolist()) for record in dataset]
    assert found == [(n, [[n, 100 + n], [200 + n, 1023]]) for n in range(4)]
    assert dataset.manifest["imported"]["field"] == "tokens"
