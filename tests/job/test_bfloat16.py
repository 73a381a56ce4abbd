"""`--store_dtype=bfloat16`, from the job to everything that reads its output."""

import json
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pyarrow.parquet
import pytest
from making import ROOT, assert_same_records, png, write
from model_files import load_case, publish

import jaxenc
from jaxenc.errors import SampleError
from jaxenc.format import records

T5 = f"--text_model={ROOT}/tests/stored/format_2/t5"
FILES = {"a.png": png(0), "a.txt": "a cat", "b.png": png(1), "b.txt": "the long road"}
FLOATS = ("image_moments", "caption_embedding")


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_record_holds_bfloat16_and_refuses_its_infinity():
    array = np.array([[1.5, -3e38], [2, 0]], ml_dtypes.bfloat16).T
    same(records.parse(records.serialize({"x": array})[0])["x"], array)
    with pytest.raises(SampleError, match="infinity"):
        records.serialize({"x": np.array([np.inf], ml_dtypes.bfloat16)})


def test_a_feature_beyond_float16_is_kept_and_one_beyond_bfloat16_is_skipped(cli):
    def feature(images):
        return jnp.where(images[:, 0, 0, :1] > 0, np.finfo(np.float32).max, 2.0**20)

    rows = [{"image": np.full((16, 16, 3), level, np.uint8)} for level in (0, 0, 1)]
    options = {"model": "pixels", "resolution": 16, "store_dtype": "bfloat16"}
    jaxenc.encode(rows, output="out", features={"large": feature}, **options)
    dataset = jaxenc.open_dataset("out")
    assert (len(dataset), dataset.manifest["skipped"]) == (2, 1)
    same(dataset[0]["large"], np.array([2**20], ml_dtypes.bfloat16))
    same(dataset.__getitems__([1])[0]["large"], np.array([2**20], np.float32))
    failed = cli("rewrite", "--input=out", "--output=half", "--store_dtype=float16", exit=1)
    assert "large doesn't fit in float16" in failed.err


@pytest.mark.slow
def test_moments_and_embeddings_are_float32s_rounded_wherever_they_are_read(cli):
    import tensorflow_datasets as tfds

    write(FILES, "in")
    job = ("--input=in", f"--model={publish(load_case('diffusers_kl'), Path('kl'))}", "--resolution=16", T5)
    cli("encode", *job, "--output=wide", "--store_dtype=float32")
    cli("encode", *job, "--output=out", "--store_dtype=bfloat16")
    wide, out = jaxenc.open_dataset("wide"), jaxenc.open_dataset("out")
    rounded = {name: wide[1][name].astype(ml_dtypes.bfloat16) for name in FLOATS}
    empty = wide.constants["caption_embedding"].astype(ml_dtypes.bfloat16)
    same(out.constants["caption_embedding"], empty)

    cli("export", "--input=out", "--output=table", "--format=parquet")
    same(np.load("table/.constants/caption_embedding.npy"), empty.astype(np.float32))
    row = pyarrow.parquet.read_table("table").to_pylist()[1]
    assert row["caption_embedding"] == rounded["caption_embedding"].astype(float).tolist()
    shown = json.loads(cli("show", "--input=out", "--number=1", "--json").out)["record"]
    source = tfds.builder_from_directory("out").as_data_source(split="train")
    for name, array in rounded.items():
        same(out[1][name], array)
        same(source[1][name], array)
        assert shown[name] == array.astype(float).tolist()
    batch = next(iter(jaxenc.training_batches(out, 2, scale=1.0, caption_dropout=1)))
    same(batch["caption_embedding"][0, : len(empty)], empty.astype(np.float32))
    cli("verify", "--input=out")
    cli("report", "--input=out", "--output=report.html")
    assert "bfloat16" in Path("report.html").read_text()
    assert "image_moments: bfloat16" in cli("preview", *job, "--store_dtype=bfloat16").out

    cli("rewrite", "--input=wide", "--output=cast", "--store_dtype=bfloat16")
    cli("rewrite", "--input=cast", "--output=half", "--store_dtype=float16")
    cli("encode", *job, "--output=again", "--store_dtype=bfloat16", "--reuse=cast")
    cli("encode", *job, "--output=fresh", "--store_dtype=float16", "--reuse=half")
    for name in ("cast", "again"):
        assert_same_records(list(jaxenc.open_dataset(name)), list(out))
        same(jaxenc.open_dataset(name).constants["caption_embedding"], empty)
    assert jaxenc.open_dataset("again").manifest["reused_fields"] == dict.fromkeys(FLOATS, 2)
    assert jaxenc.open_dataset("fresh").manifest["reused_fields"] == {}  # They would be rounded twice.
