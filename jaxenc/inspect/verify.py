"""Reads every record of a dataset, and holds each shard against the manifest and its receipt."""

import dataclasses
import io
import os
from typing import Any, NamedTuple

from jaxenc import progress
from jaxenc.dataset.fields import job_settings
from jaxenc.errors import RequestError, StorageError, UnitError, describe
from jaxenc.format import digests, index, records, shards
from jaxenc.format.manifest import MANIFEST
from jaxenc.job import receipts
from jaxenc.job.completion import describe_dataset, tfds_agrees
from jaxenc.job.constants import read_constants
from jaxenc.job.finished import FinishedUnits
from jaxenc.job.manifest_checks import checked_dataset
from jaxenc.job.plan import Plan, read_plan
from jaxenc.machine import usable_cores
from jaxenc.storage import streams
from jaxenc.storage.store import Store, checksum
from jaxenc.threads import ordered_map

_DESCRIPTION = (
    "fingerprint model written filtered skipped fields classes buckets notes ignored constants text_model "
    "job format_version environments sources reused reused_fields imported"
).split()


class Damage(NamedTuple):
    shard: dict[str, Any]
    """Its entry in the manifest."""
    problem: str
    beside: str | None = None
    """The damaged skip list, index or digests, where the shard itself is sound."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    dataset: dict[str, Any]
    damaged: list[Damage]
    inconsistencies: list[str]
    """What is wrong with the files that describe the shards."""
    plan: Plan | None
    """Without it the job can't be resumed, so nothing can be redone."""


def verify(store: Store) -> Verdict:
    plan = read_plan(store)
    dataset, inconsistencies = _described(store, plan) if plan else (checked_dataset(store), [])
    listed, damaged = dataset["shards"], []
    has_clips = job_settings(dataset).get("clips") is not None
    owners = {shard["xxh128"]: shard["file"] for shard in listed}
    found = ordered_map(
        lambda shard: _damage(store, shard, owners, has_clips), listed, min(8, usable_cores())
    )
    for done, damage in enumerate(found, 1):
        if damage:
            damaged.append(damage)
        progress.phase(
            "verifying", done / len(listed), f"{done:,}/{len(listed):,} shards, {len(damaged):,} damaged"
        )
    inconsistencies += [
        f"the manifest says {dataset[name]} were {name}, and its shards {total}"
        for name in ("written", "filtered", "skipped")
        if (total := sum(shard[name] for shard in listed)) != dataset[name]
    ]
    if dataset["complete"] and dataset["job"]["command"] == "encode" and not tfds_agrees(store, dataset):
        inconsistencies.append("dataset_info.json or features.json, which TFDS reads, is missing or wrong")
    for name, entry in dataset.get("constants", {}).items():
        if checksum(io.BytesIO(store.read(entry["file"]) or b"")) != entry["xxh128"]:
            inconsistencies.append(
                f"{store.path(entry['file'])}, which holds {name}, is missing or has changed"
            )
    return Verdict(dataset, damaged, inconsistencies, plan)


def _described(store: Store, plan: Plan) -> tuple[dict[str, Any], list[str]]:
    """Shards are held against their receipts, so that a damaged manifest can't condemn a sound one."""
    found = (receipts.read_receipt(store, plan, unit) for unit in FinishedUnits(store, plan).load().receipts)
    issued = describe_dataset(
        plan, {receipt.unit: receipt for receipt in found if receipt}, read_constants(store, plan)
    )
    issued |= {"complete": False, "units": len(plan.units)}
    if store.read(MANIFEST) is None:
        return issued, []
    try:
        stated = checked_dataset(store)
    except RequestError as error:
        return issued, [f"{store.path(MANIFEST)} can't be read: {error}"]
    if not stated["complete"]:
        return issued, [f"{store.path(MANIFEST)} can't be read"]
    by_unit, faults = {shard["unit"]: shard for shard in issued["shards"]}, []
    for shard in stated["shards"]:
        receipt = by_unit.setdefault(shard["unit"], shard)
        if receipt is shard:
            faults.append(f"{store.path(shard['file'])}: its receipt is missing or unreadable")
        elif differing := [name for name in shard if shard[name] != receipt.get(name, shard[name])]:
            faults.append(f"{store.path(shard['file'])}: manifest and receipt differ in {differing[0]}")
    differing = [name for name in _DESCRIPTION if stated.get(name) != issued.get(name)]
    if [shard["unit"] for shard in stated["shards"]] != list(range(len(plan.units))):
        differing.append("its list of shards")
    if differing and not faults:
        faults.append(f"{store.path(MANIFEST)} differs from the job's receipts in {', '.join(differing)}")
    listed = [by_unit[unit] for unit in sorted(by_unit)]
    totals = {name: sum(shard[name] for shard in listed) for name in ("written", "filtered", "skipped")}
    return issued | totals | {"complete": True, "shards": listed}, faults


def _damage(store: Store, shard: dict[str, Any], owners: dict[str, str], has_clips: bool) -> Damage | None:
    """Only proof counts. A failing disk or network raises, since --redo removes what is named."""
    outcomes = shard["written"] + shard["filtered"] + shard["skipped"]
    if outcomes < shard["read"] or (outcomes > shard["read"] and not has_clips):
        return Damage(shard, f"its input held {shard['read']} samples, which its counts don't add up to")
    if problem := _shard_problem(store, shard, owners):
        return Damage(shard, problem)
    skips = (store.read(shard["skips"]) or b"") if shard["skips"] else b""
    if (entries := skips.count(b"\n")) != shard["skipped"]:
        return Damage(shard, f"its skip list has {entries} entries, not {shard['skipped']}", shard["skips"])
    if skips and not shard["skips"].endswith(f"-{checksum(io.BytesIO(skips))[:8]}.jsonl"):
        return Damage(shard, f"its skip list, {shard['skips']}, has changed", shard["skips"])
    for kind, fault in (("index", "is missing or has changed"), ("digests", "are missing or have changed")):
        if (name := shard.get(kind)) and not index.is_sound(name, store.read(name)):
            return Damage(shard, f"its {kind}, {name}, {fault}", name)
    return None


def _shard_problem(store: Store, shard: dict[str, Any], owners: dict[str, str]) -> str | None:
    url = store.path(shard["file"])
    try:
        with streams.local_path(url, streams.Access()) as path:
            size, found = os.path.getsize(path), receipts.file_checksum(path)
            if found == shard["xxh128"]:
                for record in shards.read_all(path, shard["written"]):
                    records.parse(record)
                return None
    except FileNotFoundError:
        return "it is missing"
    except (UnitError, ValueError, LookupError) as error:  # Nothing has shown that its bytes are at fault.
        raise StorageError(f"{url} can't be checked: {describe(error)}") from error
    if found in owners:
        return f"it holds the bytes of {owners[found]}"
    if size != shard["bytes"]:
        return f"it has {size:,} bytes, not {shard['bytes']:,}"
    return "its checksum differs from the one on file"


def mark_for_redo(store: Store, verdict: Verdict) -> None:
    """Removes the damaged files. The job's next run makes them again, and writes the metadata anew."""
    assert verdict.plan is not None
    units = [damage.shard["unit"] for damage in verdict.damaged if not damage.beside]
    if not receipts.finished_manifest(store, verdict.plan):
        receipts.reopen(store, units)
    store.remove(receipts.CHECKPOINTS, folder=True)  # Their copy of a damaged receipt would hide its loss.
    for unit in units:
        store.remove(verdict.plan.shard_name(unit))
    for folder in (receipts.SKIPPED, index.FOLDER, digests.FOLDER):
        present = {f"{folder}/{name}" for name in store.names(folder)}
        for name in present.intersection(damage.beside for damage in verdict.damaged):
            store.remove(name)
