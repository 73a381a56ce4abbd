"""Made-up datasets for musubi-tuner and sd-scripts, and readers of their exports."""

import json
import os
import shlex
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
from made_up import write_dataset

SD, SDXL = {"scale": 0.18215}, {"scale": 0.13025}
SD3, FLUX1 = {"scale": 1.5305, "shift": 0.0609}, {"scale": 0.3611, "shift": 0.1159}
WAN = {"causal": True, "time_stride": 4, "latents_mean": [1, 2], "latents_std": [2, 4]}
FLUX2 = {"latents_mean": list(range(8)), "latents_std": list(range(1, 9)), "latents_patch": [2, 2]}
STILL = ("height", "width", "channel")


def moments(*shape, seed=0, log_variance=-30):
    """Of two channels, and by default without noise."""
    mean = np.random.default_rng(seed).standard_normal((*shape, 2), np.float32)
    return np.concatenate([mean, np.full_like(mean, log_variance)], -1)


def text(*shape, dtype=np.float16):
    return np.random.default_rng(1).random(shape).astype(dtype)


def dataset(pipeline, model, *rows, roles=None, folder="in", length=6, text_model=None, **entries):
    """Each row changes a captioned still of 32x48, and None drops a field. Returns the records."""
    usual = {"key": "a", "caption": "a cat", "image_moments": moments(4, 6)}
    usual |= {"original_size": np.array([100, 300], np.int32)}
    known = {"image_moments": ("moments", *STILL), "video_moments": ("moments", "time", *STILL)}
    known |= {"original_size": ("geometry", ""), "caption_pooled": ("embedding", "channel")}
    known |= {"caption_embedding": ("embedding", "token", "channel")} | (roles or {})
    if pipeline:
        usual |= {"caption_embedding": text(length, 5), "caption_pooled": text(3)}
        fields = {"caption_embedding": {"length": length, "pads_with_zeros": False, "needs_mask": False}}
        entries["text_model"] = {"name": os.path.abspath("text"), "pipeline": pipeline, "fields": fields}
        entries["text_model"] |= {"widths": [2, 3]} | (text_model or {})
    rows = [{name: it for name, it in (usual | row).items() if it is not None} for row in rows or [{}]]
    present = {name: role for name, role in known.items() if any(name in row for row in rows)}
    write_dataset(folder, rows, 4, present, model={"kind": "kl", "stride": 8} | model, **entries)
    return rows


def amend(change):
    manifest = json.loads(Path("in/manifest.json").read_text())
    change(manifest)
    Path("in/manifest.json").write_text(json.dumps(manifest))


def files(folder="x"):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def config(folder="x"):
    return tomllib.loads(Path(folder, "dataset.toml").read_text())


def printed_flags(said):
    return shlex.split(next(line for line in said.splitlines() if "--dataset_config" in line))


def cached(name):
    (path,) = Path("x").glob(f"*/{name}")
    if path.suffix == ".npz":
        return dict(np.load(path))
    dtypes = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
    tensors = safetensors.deserialize(path.read_bytes())
    return {name: np.frombuffer(it["data"], dtypes[it["dtype"]]).reshape(it["shape"]) for name, it in tensors}


def assert_holds(name, wanted):
    got = cached(name)
    assert got.keys() == wanted.keys()
    for key, array in wanted.items():
        assert (got[key].dtype, got[key].shape) == (array.dtype, array.shape), key
        np.testing.assert_allclose(got[key].astype(float), array.astype(float), atol=1e-5, err_msg=key)


def first(array):
    """The mean, with its channels first."""
    return np.moveaxis(array[..., :2], -1, 0)


def clip(frames=3, **more):
    return {"image_moments": None, "video_moments": moments(frames, 4, 6), **more}


I2V_ROLES = {"first_frame_moments": ("first_frame", "time", *STILL), "clip": ("feature", "time", "", "")}


def listed():
    """Each picture's metadata, with its dataset's and subset's settings."""
    return [
        json.loads(line) | {"resolution": each["resolution"]} | subset
        for each in config()["datasets"]
        for subset in each["subsets"]
        for line in Path(subset["metadata_file"]).read_bytes().splitlines()
    ]
