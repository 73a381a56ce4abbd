"""What a release wrote, every later one must open and resume. Never regenerate `stored/`: add to it.

`format_1` holds the job `job.yaml` on `input/`, finished with `tiny` and half done with `pixels`, and
`input/` converted. `answers.npz` has each model's codes. Sample 1 is no picture, and 6 is filtered.

`format_2` holds a job with buckets and the seeded text model `t5/`, finished and half done, and its records.
`with_digests` there is the same job with the digests that `--reuse` goes by.
"""

import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds
from making import ROOT, column, shard_bytes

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
    before = shard_bytes("finished")
    assert "to do: 0" in cli("encode", "--config=job.yaml", "--output=finished", "--model=tiny").err
    assert shard_bytes("finished") == before


@pytest.mark.parametrize("without", [None, "checkpoints"])
def test_a_half_done_job_resumes_with_the_same_crops(cli, status, answers, without):
    if without:
        shutil.rmtree(f"half_done/jaxenc-progress/{without}")
    before = shard_bytes("half_done")
    assert (status("half_done")["complete"], status("half_done")["written"]) == (False, 3)
    assert "to do: 1" in cli("encode", "--config=job.yaml", "--output=half_done", "--model=pixels").err
    assert before.items() < shard_bytes("half_done").items()
    assert_whole(cli, status, "half_done", answers["pixels"])


def test_converted_shards_encode_as_their_source_does(cli, status, answers):
    cli("encode", "--config=job.yaml", "--input=converted", "--output=out", "--model=pixels")
    assert_whole(cli, status, "out", answers["pixels"])


@pytest.mark.parametrize(("folder", "to_do"), [("finished", 0), ("half_done", 1)])
def test_format_2_opens_and_resumes(cli, tmp_path, folder, to_do):
    shutil.copytree(ROOT / "tests/stored/format_2", tmp_path, dirs_exist_ok=True)
    before, answers = shard_bytes(folder), np.load("answers.npz")
    assert f"to do: {to_do}" in cli("encode", "--config=job.yaml", f"--output={folder}").err
    assert before.items() <= shard_bytes(folder).items()
    cli("verify", f"--input={folder}")
    dataset = jaxenc.open_dataset(folder)
    found = {f"{n}/{name}": value for n, record in enumerate(dataset) for name, value in record.items()}
    assert found.keys() == set(answers)
    for name, value in found.items():
        if name.endswith("embedding"):  # Another CPU rounds otherwise.
            np.testing.assert_allclose(value, answers[name], atol=4e-3, rtol=2e-3)
        else:
            np.testing.assert_array_equal(value, answers[name])
    batches = jaxenc.training_batches(dataset, 2, epochs=1)
    assert sorted(batch["image_codes"].shape[1:3] for batch in batches) == [(8, 24), (16, 16), (24, 8)]


def test_stored_digests_still_match_their_pictures_and_captions(cli, status, tmp_path, computed):
    shutil.copytree(ROOT / "tests/stored/format_2", tmp_path, dirs_exist_ok=True)
    cli("encode", "--config=job.yaml", "--output=new", "--reuse=with_digests")
    old = jaxenc.open_dataset("with_digests")
    assert status("new")["reused_fields"] == {"image_codes": len(old), "caption_embedding": len(old)}
    assert (shard_bytes("new"), computed.compiled) == (shard_bytes("with_digests"), [])
