"""Completes a dataset once every unit has its receipt: the TFDS metadata, then the manifest."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxenc.errors import UnitError
from jaxenc.format import manifest, records
from jaxenc.job import receipts
from jaxenc.job.plan import Plan
from jaxenc.job.progress import Progress, totals
from jaxenc.job.receipts import Receipt
from jaxenc.storage.store import Store

_SHARD_FACTS = ("unit", "input", "read", "written", "filtered", "skipped", "bytes", "xxh128", "skips", "lost")


def describe_dataset(plan: Plan, finished: Mapping[int, Receipt]) -> dict[str, Any]:
    """The manifest of the finished units. It holds no time and no host, so reruns give the same one."""
    ordered = [finished[unit] for unit in sorted(finished)]
    schema = records.Schema()
    for receipt in ordered:
        schema.update(json.loads(receipt.fields))
    return manifest.HEADER | {
        "fingerprint": plan.fingerprint,
        "job": dataclasses.asdict(plan.job),
        "model": plan.model,
        "environments": [json.loads(text) for text in sorted({receipt.environment for receipt in ordered})],
        **totals(ordered),
        "fields": schema.fields,
        "classes": plan.classes,
        "shards": [
            {"file": plan.shard_name(receipt.unit), **{name: getattr(receipt, name) for name in _SHARD_FACTS}}
            for receipt in ordered
        ],
    }


def reopen_missing(store: Store, plan: Plan, progress: Progress) -> list[str]:
    """Finds finished shards that have since been deleted or cut, and has them done again."""
    sizes = store.sizes() if progress.finished else {}
    named = ((unit, plan.shard_name(unit), receipt) for unit, receipt in progress.finished.items())
    missing = [(unit, name) for unit, name, receipt in named if sizes.get(name) != receipt.bytes]
    if missing:
        receipts.reopen(store, missing)
        for unit, _ in missing:
            del progress.finished[unit]
    return [name for _, name in missing]


def all_finished(store: Store, plan: Plan) -> bool:
    """Stops at the first folder of receipts with a gap, which for most workers is the first it lists."""
    folders = receipts.folders_of(range(len(plan.units)))
    return all(len(receipts.finished_among(store, units)) == len(units) for units in reversed(folders))


def _is_unusable(counts: Mapping[str, Any]) -> bool:
    return not counts["written"] and bool(counts["skipped"] or not counts["filtered"])


def reopen_unusable(store: Store, plan: Plan, progress: Progress) -> None:
    """A job that ended with no usable sample starts over, since the cause may have been mended."""
    if progress.remaining() or totals(progress.finished.values())["written"] or not all_finished(store, plan):
        return
    if _is_unusable(totals(Progress(store, plan).load().finished.values())):
        receipts.reopen(store, [(unit, plan.shard_name(unit)) for unit in range(len(plan.units))])
        progress.finished.clear()


def complete(store: Store, plan: Plan, progress: Progress) -> dict[str, Any]:
    """`progress` must cover the whole plan. Workers that do this at once write the same bytes."""
    if missing := reopen_missing(store, plan, progress):
        raise UnitError(f"{store.path(missing[0])} has gone or changed since it was written")
    document = describe_dataset(plan, progress.finished)
    if _is_unusable(document):
        raise UnitError(
            f"no sample was usable: {document['skipped']} were skipped and {document['filtered']} filtered. "
            f"The samples have {', '.join((*plan.layout.images, *plan.layout.sidecars))}; "
            "`jaxenc status --skipped` gives the reasons"
        )
    if plan.job.command == "encode":
        _write_tfds_metadata(store, document)
    listed = {shard["skips"] for shard in document["shards"]}
    for name in store.names(receipts.SKIPPED):  # Those of attempts that didn't stand.
        if f"{receipts.SKIPPED}/{name}" not in listed:
            store.remove(f"{receipts.SKIPPED}/{name}")
    store.write(manifest.MANIFEST, json.dumps(document, indent=1).encode())
    return document


def _write_tfds_metadata(store: Store, document: dict[str, Any]) -> None:
    from tensorflow_datasets import features

    declared = {name: _feature(field, document["written"]) for name, field in document["fields"].items()}
    # TFDS takes a slash for nesting.
    declared = {name: feature for name, feature in declared.items() if feature and "/" not in name}
    split = {
        "name": "train",
        "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
        "numBytes": str(sum(shard["bytes"] for shard in document["shards"])),
        "shardLengths": [str(shard["written"]) for shard in document["shards"]],
    }
    info = {"name": "jaxenc", "version": "1.0.0", "fileFormat": "array_record", "splits": [split]}
    described = features.FeaturesDict(declared or {"key": features.Text()}).to_json()
    store.write("features.json", json.dumps(described, indent=1, sort_keys=True).encode())
    store.write("dataset_info.json", json.dumps(info, indent=1).encode())


def _feature(field: dict[str, Any], records_in_all: int) -> Any:
    """None for what TFDS couldn't read from every record: it is stored all the same."""
    from tensorflow_datasets import features

    kind, optional = field["type"], field["count"] < records_in_all
    if kind in ("text", "json", "bytes"):
        return features.Text(optional=optional)
    if kind in ("int", "float", "bool"):
        dtype = {"int": np.int64, "float": np.float32, "bool": np.bool_}[kind]
        return features.Scalar(dtype=dtype, optional=optional)
    if kind != "tensor" or optional or field["shape"].count(None) > 1 or 0 in field["shape"]:
        return None
    if np.dtype(field["dtype"]).kind == "c":
        return None
    return features.Tensor(shape=tuple(field["shape"]), dtype=np.dtype(field["dtype"]).type, encoding="bytes")
