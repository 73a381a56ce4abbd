"""Reads every record of a dataset, and holds each shard against the manifest and its receipt."""

import dataclasses
from typing import Any

from jaxenc import records, shards
from jaxenc.errors import RequestError, UnitError, describe
from jaxenc.job import receipts
from jaxenc.job.plan import read_plan
from jaxenc.job.status import read_dataset
from jaxenc.manifest import PROGRESS
from jaxenc.storage import streams
from jaxenc.storage.store import Store
from jaxenc.threads import ordered_map, usable_cores


@dataclasses.dataclass(frozen=True)
class Verdict:
    dataset: dict[str, Any]
    damaged: list[tuple[dict[str, Any], str]]
    """Each damaged shard's entry in the manifest, and what is wrong with it."""
    inconsistencies: list[str]
    """What is wrong with the files that describe the whole."""


def verify(store: Store) -> Verdict:
    dataset, has_receipts = read_dataset(store), read_plan(store) is not None
    listed = dataset["shards"]
    problems = ordered_map(lambda shard: _problem(store, shard, has_receipts), listed, min(8, usable_cores()))
    damaged = [(shard, problem) for shard, problem in zip(listed, problems, strict=True) if problem]
    inconsistencies = [
        f"the manifest says {dataset[name]} were {name}, and its shards {total}"
        for name in ("written", "filtered", "skipped")
        if (total := sum(shard[name] for shard in listed)) != dataset[name]
    ]
    if dataset["complete"] and dataset["job"]["command"] == "encode":
        try:
            lengths = store.read_json("dataset_info.json")["splits"][0]["shardLengths"]
            readable = store.read_json("features.json") and lengths == [str(s["written"]) for s in listed]
        except (RequestError, LookupError, TypeError):
            readable = False
        if not readable:
            inconsistencies.append(
                "the TFDS metadata (dataset_info.json, features.json) doesn't match the shards"
            )
    return Verdict(dataset, damaged, inconsistencies)


def _problem(store: Store, shard: dict[str, Any], has_receipts: bool) -> str | None:
    if shard["read"] != shard["written"] + shard["filtered"] + shard["skipped"]:
        return f"its input held {shard['read']} samples, which its counts don't add up to"
    if has_receipts:
        receipt = receipts.read_receipt(store, shard["unit"])
        if receipt is None or any(getattr(receipt, name) != shard[name] for name in shard if name != "file"):
            return "its receipt is missing, or says otherwise than the manifest"
    listed = (store.read(shard["skips"]) or b"").count(b"\n") if shard["skips"] else 0
    if listed != shard["skipped"]:
        return f"its skip list has {listed} entries, not {shard['skipped']}"
    try:
        with streams.local_path(store.path(shard["file"]), streams.Access()) as path:
            if receipts.file_checksum(path) != shard["sha256"]:
                return "its checksum differs from the one on file"
            for record in shards.read_all(path, shard["written"]):
                records.parse(record)
    except FileNotFoundError:
        return "it is missing"
    except (UnitError, ValueError, LookupError) as error:
        return describe(error)
    return None


def mark_for_redo(store: Store, verdict: Verdict) -> None:
    """The job's next run does the damaged shards again, and writes the metadata anew."""
    plan = read_plan(store)
    if plan is None:
        raise RequestError(
            f"{store.url} has no {PROGRESS} folder, so its job can't be resumed to redo shards"
        )
    receipts.reopen(store, [(shard["unit"], plan.shard_name(shard["unit"])) for shard, _ in verdict.damaged])
    for shard, _ in verdict.damaged:
        if str(shard["skips"]).removeprefix(f"{receipts.SKIPPED}/") in store.names(receipts.SKIPPED):
            store.remove(shard["skips"])
