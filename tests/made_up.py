"""Writes a dataset from given values, so that a test of the reader needs no model."""

import io
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from making import npy

from jaxenc.format import index, records, shards
from jaxenc.format.specs import Spec
from jaxenc.storage.store import checksum

SIZES = [(2, 6), (4, 4), (8, 8), (6, 2), (2, 2)]
MODEL = {
    **{"name": "pixels", "config": None, "kind": "vq", "weights_hash": "1", "pixel_range": "signed"},
    **{"stride": 2, "scale": None, "shift": None, "frame_shape": [1, 1], "view_shape": []},
}


def _put(folder, prefix, data):
    digest = checksum(io.BytesIO(data))
    name = f"{prefix}-{digest[:8]}.npy"
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(data)
    return {"file": name, "xxh128": digest}


def write_dataset(folder, rows, each, roles, *, buckets=None, model=None, constants=None, **entries):
    """`roles` gives the role and axes of each array. `buckets` gives each row's position in `SIZES`."""
    folder, schema, listed = Path(folder), records.Schema(), []
    folder.mkdir()
    starts = range(0, len(rows), each)
    for number, start in enumerate(starts):
        name, some = shards.shard_name(number, len(starts)), rows[start : start + each]
        writer = shards.open_writer(str(folder / name))
        for row in some:
            stored, signature = records.serialize(row)
            writer.write(stored)
            schema.add(signature, 1)
        writer.close()
        table = np.zeros(len(some), index.ROW)
        table["key"] = [index.key_hash(row["key"]) for row in some]
        counts = {"read": len(some), "written": len(some), "filtered": 0, "skipped": 0}
        shard = {"file": name, "unit": number, "bytes": 1 << 17, "skips": None, "xxh128": name, **counts}
        if buckets is not None:
            table["bucket"] = buckets[start : start + each]
            shard["buckets"] = np.bincount(table["bucket"], minlength=len(SIZES)).tolist()
        listed.append(shard | {"index": _put(folder, f"index/{number}", index.to_bytes(table))["file"]})
    for name, (role, *axes) in roles.items():
        schema.fields[name] |= Spec("", (), tuple(axes), role).to_field()
    if buckets is not None:
        entries["buckets"] = [{"size": size, "count": list(buckets).count(n)} for n, size in enumerate(SIZES)]
    if constants:
        entries["constants"] = {name: _put(folder, "constants/0", npy(v)) for name, v in constants.items()}
    manifest = {"format": "jaxenc", "format_version": 1, "job": {"command": "encode"}, "classes": []}
    manifest |= {"model": MODEL | (model or {}), "fields": schema.fields, "shards": listed}
    manifest |= {"written": len(rows), "filtered": 0, "skipped": 0, **entries}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def write_bucketed(folder, buckets, each, first=0, **entries):
    """A record's key and codes are its number."""
    rows = [
        {"key": str(n), "image_codes": np.full(np.array(SIZES[bucket]) // 2, n, np.uint16)}
        for n, bucket in enumerate(buckets, first)
    ]
    entries["model"] = {"frame_shape": [None, None]} | entries.get("model", {})
    roles = {"image_codes": ("codes", "height", "width")}
    return write_dataset(folder, rows, each, roles, buckets=buckets, **entries)


def latent_rows(count=5, side=(4, 6), *, views=0, frames=0, dtype=np.float32, log_variance=None):
    """Labelled, captioned moments of four channels."""
    rng, rows = np.random.default_rng(0), []
    for n in range(count):
        moments = rng.standard_normal((*filter(None, (views, frames)), *side, 8)).astype(dtype)
        if log_variance is not None:
            moments[..., 4:] = log_variance
        rows.append({"key": str(n), "caption": f"caption {n}", "label": n % 3, "image_moments": moments})
        if views:
            rows[-1]["flipped"] = np.arange(views) == 1
    return rows


def write_latents(folder, rows, *, pipeline=False, padded=False, model=None, **entries):
    """Returns the rows. A `pipeline`, or None for a bare encoder, adds embeddings of up to six tokens."""
    views, rank = np.shape(rows[0].get("flipped")), rows[0]["image_moments"].ndim
    axes = ["view"] * len(views) + ["time"] * (rank - len(views) - 3) + ["height", "width", "channel"]
    roles = {"image_moments": ("moments", *axes)} | ({"flipped": ("geometry", "view")} if views else {})
    if pipeline is not False:
        rng = np.random.default_rng(1)
        rows = [
            row
            | {"caption_embedding": rng.random((1 + n % 4 if padded else 6, 3)).astype(np.float16)}
            | {"caption_pooled": rng.random(2).astype(np.float16)}
            for n, row in enumerate(rows)
        ]
        roles |= {
            "caption_embedding": ("embedding", "token", "channel"),
            "caption_pooled": ("embedding", "channel"),
        }
        fields = {"caption_embedding": {"length": 6, "pads_with_zeros": padded, "needs_mask": False}}
        entries["text_model"] = {"name": "org/text", "pipeline": pipeline, "fields": fields}
        entries["constants"] = {"caption_embedding": rows[0]["caption_embedding"]}
    usual = {"name": "sd-vae-ft-mse", "kind": "kl", "stride": 8, "scale": 0.18215, "view_shape": list(views)}
    write_dataset(folder, rows, 4, roles, model=usual | (model or {}), **entries)
    return rows


def write_stacked_text(folder):
    """Lists of captions, and bfloat16 embeddings `[tokens, layers, width]` too large for float16."""
    rows = [
        row
        | {"caption": [f"one {n}", f"two {n}"]}
        | {"caption_embedding": (np.arange((1 + n) * 24).reshape(-1, 2, 12) * 1e5).astype(ml_dtypes.bfloat16)}
        for n, row in enumerate(latent_rows(3))
    ]
    roles = {
        "image_moments": ("moments", "height", "width", "channel"),
        "caption_embedding": ("embedding", "token", "layer", "channel"),
    }
    fields = {"caption_embedding": {"length": 4, "pads_with_zeros": True, "needs_mask": True}}
    text_model = {"name": "org/text", "pipeline": "Wan", "fields": fields}
    write_dataset(folder, rows, 2, roles, model={"kind": "kl", "scale": 1.0}, text_model=text_model)
    return rows
