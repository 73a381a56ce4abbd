"""The exports for REPA and RAR, and large codebooks in every export of tokens.

`scripts/check_imagenet_trainers.py` reads them with the trainers' own classes.
"""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import webdataset
from caches import files
from made_up import latent_rows, write_dataset
from making import noise

from jaxenc.storage.store import Store

SD = {"name": "sd-vae-ft-mse", "kind": "kl", "stride": 8, "scale": 0.18215, "shift": 0.0}
MASKGIT = {"codebook_size": 1024, "stride": 16, "pixel_range": "unit"}


def write_for_repa(model=None, pixels="image_pixels", labels=(0, 1, 2, 0, 6), channels=8):
    rows = latent_rows(side=(2, 2), views=2)
    for n, row in enumerate(rows):
        row |= {"label": labels[n], "image_moments": row["image_moments"][..., :channels]}
        row[pixels] = np.stack([noise(n), noise(n)[:, ::-1]])
    axes = ("view", "height", "width", "channel")
    roles = {"image_moments": ("moments", *axes), pixels: ("rgb", *axes), "flipped": ("geometry", "view")}
    write_dataset("in", rows, 4, roles, model=SD | {"view_shape": [2]} | (model or {}))
    return rows


def write_codes(model=MASKGIT, labels=(0, 3, 1), dtype=np.uint16):
    codes = np.random.default_rng(0).integers(model["codebook_size"], size=(3, 2, 2, 3)).astype(dtype)
    codes[0, 0, 0, 0] = model["codebook_size"] - 1
    rows = [
        {"key": str(n), "caption": "猫\n\u2028", "tokens": "mine", "label": label, "image_codes": codes[n]}
        for n, label in enumerate(labels)
    ]
    roles = {"image_codes": ("codes", "view", "height", "width")}
    write_dataset("in", rows, 2, roles, model=model | {"view_shape": [2]})
    return codes.reshape(6, -1).tolist()


@pytest.mark.parametrize("order", [(), ("--shuffle",)])
def test_repas_folders_pair_each_picture_with_its_latents_and_label(export, order):
    rows = write_for_repa()
    assert "--resolution=16 and --num-classes=7" in export("repa", "--rows_per_file=3", *order)
    pictures, latents = (sorted(Path("x", folder).rglob("*.npy")) for folder in ("images", "vae-sd"))
    labels, found = dict(json.loads(Path("x/vae-sd/dataset.json").read_text())["labels"]), set()
    assert str(pictures[9]) == "x/images/00000/img00000009.npy" and len(labels) == 10
    for picture, latent in zip(pictures, latents, strict=True):
        pixels = np.load(picture).transpose(1, 2, 0)
        ((n, view),) = (at for at in np.ndindex(5, 2) if (rows[at[0]]["image_pixels"][at[1]] == pixels).all())
        mean, log_variance = np.split(rows[n]["image_moments"][view].transpose(2, 0, 1), 2)
        wanted = np.concatenate([mean, np.exp(log_variance / 2)])
        np.testing.assert_allclose(np.load(latent), wanted, rtol=1e-6, strict=True)
        assert pixels.dtype == np.uint8 and labels[str(latent.relative_to("x/vae-sd"))] == rows[n]["label"]
        found.add((n, view))
    assert len(found) == 10


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"model": {"scale": 0.13025}}, "--model=sd-vae-ft-mse"),
        ({"model": {"scale": None}}, "--model=sd-vae-ft-mse"),
        ({"model": {"shift": 0.1}}, "--model=sd-vae-ft-mse"),
        ({"model": {"stride": 16}}, "--model=sd-vae-ft-mse"),
        ({"model": {"kind": "vq"}}, "--model=sd-vae-ft-mse"),
        ({"channels": 6}, "has 3 channels"),
        ({"model": {"pixel_range": "unit"}}, "--pixel_range=signed"),
        ({"pixels": "edges_pixels"}, "--pixel_fields=image"),
        ({"labels": [None] * 5}, "--labels=folder"),
        ({"labels": "abcde"}, "--classes=FILE"),
        ({"labels": (0, 1, 2, 3, None)}, "label != null"),
        ({"labels": (0, 1, 2, 3, -1)}, "label >= 0"),
        ({"labels": "abcde", "pixels": "a_pixels"}, "--pixel_fields=image and --classes=FILE"),
    ],
)
def test_what_repa_would_misread_is_refused(export, options, remedy):
    write_for_repa(**options)
    assert remedy in export("repa", exit=2)
    assert not os.path.exists("x")


@pytest.mark.parametrize(("format", "write"), [("repa", write_for_repa), ("rar", write_codes)])
def test_a_failed_export_resumes_to_the_same_bytes(export, monkeypatch, format, write):
    write()
    publish = Store.publish

    def fail_at_the_second(store, staged, name, **options):
        if "-00001" in name:
            raise OSError("the disk is full")
        return publish(store, staged, name, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "publish", fail_at_the_second)
        export(format, "--rows_per_file=3", exit=1)
    assert not os.path.exists("x/vae-sd/dataset.json")
    assert "part-00000.jsonl" not in export(format, "--rows_per_file=3")
    export(format, "--rows_per_file=3", output="clean")
    assert files("x") == files("clean")


def test_rar_has_a_line_of_ascii_for_each_view(export):
    codes, said = write_codes(), export("rar")
    assert "codebook_size=1024" in said and "image_seq_len=6" in said and "num_classes=4" in said
    assert "aren't from" not in said
    rows = list(map(json.loads, Path("x/part-00000.jsonl").read_text("ascii").splitlines()))
    assert [row["tokens"] for row in rows] == codes
    assert [row["class_id"] for row in rows] == [0, 0, 3, 3, 1, 1]
    assert (rows[5]["key"], rows[5]["caption"], rows[5]["tokens_"]) == ("2", "猫\n\u2028", "mine")


@pytest.mark.parametrize(
    ("write", "remedy"),
    [
        (write_for_repa, "--model=maskgit"),
        (lambda: write_codes(labels="abc"), "--classes=FILE"),
        (lambda: write_codes(labels=(0, 1, None)), "label != null"),
        (lambda: write_codes(labels=(0, 1, -1)), "label >= 0"),  # RAR would take it for its mask token.
    ],
)
def test_what_rar_would_misread_is_refused(export, write, remedy):
    write()
    assert remedy in export("rar", exit=2)
    assert not os.path.exists("x")


def test_every_export_of_tokens_holds_a_codebook_of_262144(export):
    codes = write_codes(MASKGIT | {"codebook_size": 262144}, dtype=np.uint32)
    formats = ("parquet", "webdataset", "hdf5", "npy", "hub", "rar")
    said = {format: export(format, "--row_per_view", output=format) for format in formats}
    samples = webdataset.WebDataset("webdataset/part-00000.tar", shardshuffle=False).decode()
    found = {
        "parquet": pyarrow.parquet.read_table("parquet")["encoding"].to_pylist(),
        "webdataset": [sample["indices.npy"] for sample in samples],
        "hdf5": h5py.File("hdf5/part-00000.h5")["indice"],
        "npy": [np.load(f"npy/imagenet32_codes/{n}.npy") for n in range(6)],
        "hub": pyarrow.parquet.read_table("hub/data")["image_codes"].to_pylist(),
        "rar": [json.loads(line)["tokens"] for line in Path("rar/part-00000.jsonl").read_text().splitlines()],
    }
    for format in formats:
        assert np.reshape(found[format], (6, -1)).tolist() == codes, format
        assert format == "hub" or "262144" in said[format]
    assert all("16384 is a code" in said[format] for format in ("parquet", "webdataset", "hdf5"))
