"""Whole jobs with buckets, whose pictures share their programs and their batches."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from making import png, shard_bytes, tar_bytes, write

import jaxenc

SIZES = [(24, 40), (40, 24), (32, 32), (8, 120), (56, 16), (16, 64)]


def job(sizes):
    """Of two shards, each with a picture of each size."""
    for shard in range(2):
        members = {f"{shard}-{n}.png": png(10 * shard + n, *size) for n, size in enumerate(sizes)}
        write({f"in/{shard}.tar": tar_bytes(members)})
    return "--input=in/*.tar", f"--buckets={','.join(f'{h}x{w}' for h, w in sizes)}", "--views=mirror"


def test_one_program_serves_all_buckets(cli, computed):
    cli("encode", *job(SIZES), "--model=tiny", "--output=out")
    assert computed.compiled == [0]
    assert [bucket["count"] for bucket in jaxenc.open_dataset("out").manifest["buckets"]] == [2] * len(SIZES)


@pytest.mark.slow
def test_a_job_that_is_resumed_with_other_batches_writes_the_same(cli, computed):
    flags = ("encode", *job(SIZES), "--model=tiny")
    cli(*flags, "--output=out")
    shutil.copytree("out", "resumed")
    Path("resumed/jaxenc-train.array_record-00001-of-00002").write_bytes(b"cut")
    cli("verify", "--input=resumed", "--redo", exit=1)
    cli(*flags, "--output=resumed", "--batch_size=5")
    assert computed.compiled == [0, 0] and shard_bytes("resumed") == shard_bytes("out")


@pytest.mark.slow
def test_unlike_areas_take_three_programs_and_give_each_pictures_own_codes(cli, computed):
    flags = ("encode", *job([(8, 8), (8, 24), (40, 24), (24, 56), (72, 72)]))
    cli(*flags, "--model=tiny", "--output=codes")
    cli(*flags, "--model=pixels", "--output=pixels")
    assert computed.compiled == [0, 0, 0]
    tokenizer = jaxenc.load_tokenizer("tiny")
    for codes, pixels in zip(jaxenc.open_dataset("codes"), jaxenc.open_dataset("pixels"), strict=True):
        np.testing.assert_array_equal(codes["image_codes"], tokenizer.encode(pixels["image_codes"]))


@pytest.mark.slow
def test_preview_rebuilds_each_bucket_as_a_job_of_that_size_does(cli, computed):
    def quality(*flags):
        return re.search(r"[\d.]+ dB", cli("preview", "--input=in/*.tar", "--model=tiny", *flags).out)[0]

    job(SIZES[:1])
    assert quality("--buckets=24x40,32x32") == quality("--resolution=24x40")
    computed.compiled.clear()
    quality(*job(SIZES[:3])[1:])
    assert computed.compiled == [0]
