"""Arrays that a dataset holds once, beside its shards, such as the empty caption's embedding."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxenc.format import floats, index
from jaxenc.format.manifest import PROGRESS
from jaxenc.job import sealed
from jaxenc.job.plan import Plan
from jaxenc.storage.store import Store, checksum

FOLDER = "constants"
_RECEIPT = f"{PROGRESS}/constants.json"

Listing = dict[str, dict[str, str]]
"""By field, the `file` and its `xxh128`; and the `dtype`, if the file holds it widened."""


def read_constants(store: Store, plan: Plan) -> Listing | None:
    """None unless they are this job's, and all there and sound."""
    document = sealed.parse(store.read(_RECEIPT), mark="plan")
    if not document or document.get("plan") != plan.id:
        return None
    listing: Listing = document["constants"]
    found = ((store.read(entry["file"]), entry["xxh128"]) for entry in listing.values())
    return listing if all(checksum(io.BytesIO(data or b"")) == stated for data, stated in found) else None


def write_constants(store: Store, plan: Plan, arrays: Mapping[str, np.ndarray]) -> None:
    listing = {}
    for number, (name, array) in enumerate(arrays.items()):
        data = index.to_bytes(stored := floats.widened(array))
        xxh128 = checksum(io.BytesIO(data))
        listing[name] = {"file": f"{FOLDER}/{number}-{xxh128[:8]}.npy", "xxh128": xxh128}
        listing[name] |= {} if stored is array else {"dtype": array.dtype.name}
        store.write(listing[name]["file"], data)
    if read_constants(store, plan) is None:  # Or another worker's, which may differ by rounding, stand.
        store.write_json(_RECEIPT, sealed.seal({"plan": plan.id, "constants": listing}))


def read_constant_arrays(store: Store, manifest: dict[str, Any]) -> dict[str, np.ndarray] | None:
    """Those of another dataset, by field. None if any is missing or damaged."""
    arrays = {}
    for name, entry in manifest.get("constants", {}).items():
        data = store.read(entry["file"]) or b""
        if checksum(io.BytesIO(data)) != entry["xxh128"]:
            return None
        arrays[name] = index.constant_of(data, entry)
    return arrays
