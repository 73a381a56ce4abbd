"""Datasets get shared, so nothing that a manifest says is trusted to be a file name, or even well formed."""

import os
import re
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.format.specs import specs_of
from jaxenc.job.status import read_dataset
from jaxenc.storage.store import Store
from jaxenc.wording import counted

_SHARD = re.compile(r"jaxenc-train\.array_record-\d+-of-\d+")
_SKIPS = re.compile(r"skipped/\d+-[0-9a-f]+\.jsonl")
_CONSTANT = re.compile(r"constants/[\w-]+\.npy")
_COUNTS = ("written", "filtered", "skipped")


def checked_dataset(store: Store) -> dict[str, Any]:
    """`read_dataset`, refusing what would lead a reader astray."""
    if store.is_local and not os.path.isdir(store.url):
        found = "is a file" if os.path.exists(store.url) else "doesn't exist"
        raise RequestError(f"{store.url} {found}; give the folder that `jaxenc encode` wrote")
    try:
        dataset = read_dataset(store)
        fault = _fault(dataset)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        fault = f"is malformed ({error!r})"
    if fault:
        raise RequestError(f"{store.url} is damaged: its manifest {fault}")
    if dataset["complete"] and (fault := _missing_shards(dataset["shards"])):
        raise RequestError(
            f"{store.url} is damaged: its manifest {fault}. Run its job's command again to complete it"
        )
    return dataset


def encoded_dataset(store: Store) -> dict[str, Any]:
    """For a job that reads another's records. That one may be unfinished."""
    dataset = checked_dataset(store)
    if dataset["job"] is None:
        raise RequestError(f"the job in {store.url} hasn't started, so it holds no records")
    if dataset["job"]["command"] != "encode":
        raise RequestError(f"{store.url} holds converted samples, not codes")
    return dataset


def _fault(dataset: dict[str, Any]) -> str | None:
    numbers = [dataset[name] for name in _COUNTS]
    for shard in dataset["shards"]:
        if not _SHARD.fullmatch(shard["file"]):
            return f"names the shard {shard['file']!r}"
        if shard["skips"] is not None and not _SKIPS.fullmatch(shard["skips"]):
            return f"names the skip list {shard['skips']!r}"
        numbers += (shard[name] for name in (*_COUNTS, "unit", "read", "bytes"))
    numbers += (field["count"] for field in dataset["fields"].values())
    for constant in dataset.get("constants", {}).values():
        if not _CONSTANT.fullmatch(constant["file"]):
            return f"names the constant {constant['file']!r}"
    buckets = dataset.get("buckets") or []
    numbers += (number for bucket in buckets for number in (bucket["count"], *bucket["size"]))
    if dataset["job"] and dataset["job"]["command"] == "encode":
        model = dataset["model"]
        sides = [side for side in model["frame_shape"] if side is not None or not buckets]
        numbers += (model["stride"], *sides, *model["view_shape"])
        specs_of(dataset)
    wrong = [number for number in numbers if not isinstance(number, int) or number < 0]
    return f"has {wrong[0]!r} for a number" if wrong else None


def _missing_shards(listed: list[dict[str, Any]]) -> str | None:
    """A shard's name ends in `-I-of-N`, so the names say whether the list is whole."""
    for position, shard in enumerate(listed):
        number, _, count = shard["file"].split("-")[-3:]
        if int(count) != len(listed):
            return f"lists {len(listed):,} of {counted(int(count), 'shard')}"
        if int(number) != position:
            return f"lists {shard['file']} in place of shard {position}"
    return None
