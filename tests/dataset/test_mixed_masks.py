"""Masks of 8 and of 16 bits in one dataset are still cut by view."""

import json

import numpy as np
import pyarrow.parquet
import pytest
from making import noise, png, saved, write

import jaxenc


@pytest.mark.parametrize("rewrite", [None, [], ["--where=key == '0'"]])
def test_each_view_has_its_own_mask(cli, rewrite):
    masks = [noise(0, 8, 8)[..., 0], noise(1, 8, 8)[..., 0].astype(np.uint16)]
    write({f"{n}.png": png(n, 8, 8) for n in (0, 1)}, "in")
    write({f"{n}.mask.png": saved(mask) for n, mask in enumerate(masks)}, "in")
    cli("encode", "--input=in", "--output=a", "--model=pixels", "--resolution=8", "--views=mirror")
    if rewrite is not None:
        cli("rewrite", "--input=a", "--output=b", *rewrite)
    dataset = "a" if rewrite is None else "b"
    cli("export", f"--input={dataset}", "--output=x", "--format=hub", "--row_per_view")
    for row in pyarrow.parquet.read_table("x/data").to_pylist():
        mask = json.loads(row["mask"]) if isinstance(row["mask"], str) else row["mask"]
        assert mask == np.array(row["image_codes"])[..., 0].tolist()
    for batch in jaxenc.training_batches(dataset, 1, epochs=2):
        np.testing.assert_array_equal(batch["mask"][0], batch["image_codes"][0, ..., 0], strict=False)
        assert batch["mask"][0].shape == (8, 8)
