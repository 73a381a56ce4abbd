"""Completes a dataset once every unit has its receipt: the TFDS metadata, then the manifest."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxenc.errors import UnitError
from jaxenc.format import digests, index, manifest, records
from jaxenc.job import receipts
from jaxenc.job.claim import require_claim
from jaxenc.job.constants import FOLDER as CONSTANTS
from jaxenc.job.constants import Listing
from jaxenc.job.finished import FinishedUnits, is_unusable, totals
from jaxenc.job.plan import Plan
from jaxenc.job.receipts import Receipt
from jaxenc.storage.store import Store

_SHARD_FACTS = ("unit", "input", "read", "written", "filtered", "skipped", "bytes", "xxh128", "skips", "lost")


def summarize(plan: Plan, finished: Iterable[Receipt]) -> dict[str, Any]:
    """The counts; also `buckets`, `notes`, `ignored` and what was reused, where there are any."""
    ordered = sorted(finished)
    summary: dict[str, Any] = dict(totals(ordered))
    counts, notes = collections.Counter[int](), dict[str, dict[str, Any]]()
    reused, reused_fields, ignored = 0, collections.Counter[str](), collections.Counter[str]()
    for text, shards in collections.Counter(receipt.tallies for receipt in ordered).items():
        tallies = json.loads(text)
        counts.update({bucket: count * shards for bucket, count in tallies.get("buckets", ())})
        reused += tallies.get("reused", 0) * shards
        reused_fields.update(
            {name: count * shards for name, count in tallies.get("reused_fields", {}).items()}
        )
        ignored.update({name: count * shards for name, count in tallies.get("ignored", {}).items()})
        for name, note in tallies.get("notes", {}).items():
            notes.setdefault(name, note | {"count": 0})["count"] += note["count"] * shards
    if plan.reused:
        summary |= {"reused": reused, "reused_fields": dict(reused_fields)}
    if plan.buckets:
        summary["buckets"] = [{"size": list(size), "count": counts[i]} for i, size in enumerate(plan.buckets)]
    if ignored:
        summary["ignored"] = dict(ignored.most_common())
    return summary | ({"notes": notes} if notes else {})


def describe_dataset(
    plan: Plan, finished: Mapping[int, Receipt], constants: Listing | None = None
) -> dict[str, Any]:
    """The manifest of the finished units. It holds no time and no host, so reruns give the same one."""
    ordered = [finished[unit] for unit in sorted(finished)]
    schema = records.Schema()
    for receipt in ordered:
        schema.update(json.loads(receipt.fields))
    return manifest.header(plan.format_version) | {
        "fingerprint": plan.fingerprint,
        "job": dataclasses.asdict(plan.job),
        **plan.described,
        "environments": [json.loads(text) for text in sorted({receipt.environment for receipt in ordered})],
        **summarize(plan, ordered),
        "fields": schema.fields,
        "classes": plan.classes,
        **({"constants": constants} if constants else {}),
        "shards": [_describe_shard(plan, receipt) for receipt in ordered],
    }


def _describe_shard(plan: Plan, receipt: Receipt) -> dict[str, Any]:
    entry = {"file": plan.shard_name(receipt.unit), **{name: getattr(receipt, name) for name in _SHARD_FACTS}}
    entry |= {name: file for name in ("index", "digests") if (file := getattr(receipt, name))}
    if plan.buckets:
        counts = dict(json.loads(receipt.tallies)["buckets"])
        entry["buckets"] = [counts.get(bucket, 0) for bucket in range(len(plan.buckets))]
    return entry


def complete(
    store: Store, plan: Plan, finished: FinishedUnits, constants: Listing | None = None, *, tidy: bool = False
) -> None:
    """Writes what is missing or wrong of the metadata. Workers that do this at once write the same bytes."""
    if len(finished.receipts) != len(plan.units):
        raise UnitError(f"only {len(finished.receipts):,} of {len(plan.units):,} shards have a receipt")
    document = describe_dataset(plan, finished.receipts, constants)
    if is_unusable(document):
        raise UnitError(
            f"no sample was usable: {document['skipped']} were skipped and {document['filtered']} filtered. "
            f"The samples have {', '.join((*plan.layout.images, *plan.layout.sidecars))}; "
            "`jaxenc status --skipped` gives the reasons"
        )
    data = json.dumps(document, indent=1).encode()
    is_new = store.read(manifest.MANIFEST) != data
    require_claim(store, plan)
    if plan.job.command == "encode" and (is_new or not tfds_agrees(store, document)):
        for name, content in _tfds_metadata(document).items():
            store.write(name, content)
    if is_new or tidy:
        listed = {shard.get(name) for shard in document["shards"] for name in ("skips", "index", "digests")}
        listed |= {entry["file"] for entry in (constants or {}).values()}
        for folder in (receipts.SKIPPED, index.FOLDER, digests.FOLDER, CONSTANTS):
            for name in {f"{folder}/{name}" for name in store.names(folder)} - listed:
                store.remove(name)  # It is of an attempt that didn't stand.
    if is_new:
        store.write(manifest.MANIFEST, data)
    store.remove(receipts.DRAFTS, folder=True)


def tfds_agrees(store: Store, document: dict[str, Any]) -> bool:
    """Whether the two files that TFDS reads describe this dataset."""
    wanted = {name: json.loads(content) for name, content in _tfds_metadata(document).items()}
    try:
        return all(json.loads(store.read(name) or b"") == content for name, content in wanted.items())
    except (ValueError, RecursionError):
        return False


def _tfds_metadata(document: dict[str, Any]) -> dict[str, bytes]:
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
    return {
        "features.json": json.dumps(described, indent=1, sort_keys=True).encode(),
        "dataset_info.json": json.dumps(info, indent=1).encode(),
    }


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
    if np.dtype(field["dtype"]).kind == "c" or "longest_list" in field:
        return None
    return features.Tensor(shape=tuple(field["shape"]), dtype=np.dtype(field["dtype"]).type, encoding="bytes")
