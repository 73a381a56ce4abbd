"""The plan: the job, its units and its layout. Whoever starts first freezes it, and all follow it."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxenc.errors import RequestError
from jaxenc.format import manifest, shards
from jaxenc.job import sealed
from jaxenc.job.fingerprint import Job
from jaxenc.sources.base import Unit
from jaxenc.sources.formats import FORMATS
from jaxenc.storage.store import Store
from jaxenc.survey.split_checks import OneSplit
from jaxenc.transforms.layout import Layout

PLAN = f"{manifest.PROGRESS}/plan.json"


class DamagedPlan(RequestError):
    def __init__(self, store: Store) -> None:
        super().__init__(
            f"{store.path(PLAN)} is damaged. Run the job's command again: it rebuilds the plan if it can "
            "prove that the finished shards are that job's, and changes nothing otherwise"
        )


class RecordSize(NamedTuple):
    """The bytes that a sample adds to the output, on average. Both are estimates."""

    typical: int
    least: int = 0
    """What the average is hardly below. It is 0 where nothing is sure, as with a filter."""

    @classmethod
    def of(cls, sizes: Sequence[int]) -> "RecordSize":
        """From the first samples. A few large ones may be untypical, so `least` is the lower quartile."""
        if not sizes:
            return cls(0)
        mean = sum(sizes) // len(sizes)
        return cls(mean, min(mean, sorted(sizes)[(len(sizes) - 1) // 4]))


@dataclasses.dataclass(frozen=True)
class Plan:
    job: Job
    described: dict[str, Any]
    """Entries for the manifest: `model`, and those of other encoders."""
    inputs: list[tuple[str, str]]
    """The name and format of each."""
    units: list[Unit]
    layout: Layout
    classes: list[str]
    buckets: list[tuple[int, int]] | None = None
    format_version: int = manifest.FORMAT_VERSION
    sample_bytes: int = 50_000
    """The mean size of the first samples in a tar."""
    record_size: RecordSize = RecordSize(1000)  # noqa: RUF009 - It is a tuple.
    one_split: OneSplit = OneSplit()  # noqa: RUF009 - It is a tuple.
    stored_id: str | None = None
    is_named_by_receipts: bool = True
    """False in format 1."""

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.job.fingerprint

    @functools.cached_property
    def id(self) -> str:
        """Every receipt names it. The same job on the same input gets the same id, wherever they lie."""
        return self.stored_id or _id_of(self._document)

    @property
    def reused(self) -> dict[str, str] | None:
        """The `name` and `id` of the dataset that its job was begun with as --reuse."""
        return next((one for one in self.described.get("sources", ()) if one["use"] == "reuse"), None)

    def shard_name(self, unit: int) -> str:
        return shards.shard_name(unit, len(self.units))

    @functools.cached_property
    def _document(self) -> dict[str, Any]:
        return {
            "job": dataclasses.asdict(self.job),
            "model": self.described.get("model"),
            "described": {name: entry for name, entry in self.described.items() if name != "model"},
            "layout": dataclasses.asdict(self.layout),
            "classes": self.classes,
            "one_split": self.one_split,
            "buckets": self.buckets,
            "estimates": [self.sample_bytes, *self.record_size],
            "inputs": self.inputs,
            "units": [unit.to_json() for unit in self.units],
        }

    def freeze(self, store: Store, *, replace: bool = False) -> "Plan":
        """Stores this plan, unless another worker was quicker. Returns the one that stands."""
        document = (
            manifest.header(self.format_version) | {"id": self.id} | json.loads(json.dumps(self._document))
        )
        if store.write_json(PLAN, sealed.seal(document), replace=replace):
            return self
        return read_plan(store) or self


def _id_of(document: dict[str, Any]) -> str:
    """Receipts of format 2 may name a plan of format 1 by this, so its parts stay as they are."""
    parts = [document.get(name) for name in ("job", "layout", "classes", "measured", "units")]
    parts.append([format for _, format in document["inputs"]])
    parts += (source["id"] for source in document.get("described", {}).get("sources", ()))
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def read_plan(store: Store) -> Plan | None:
    """Raises DamagedPlan."""
    data = store.read(PLAN)
    if data is None:
        return None
    document = sealed.parse(data, mark="id")
    if document is None or document.get("format") != "jaxenc":
        raise DamagedPlan(store)
    manifest.check_version(document, store)
    try:
        return _from_document(document)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise DamagedPlan(store) from None


def _unit(stored: Any, document: dict[str, Any]) -> Unit:
    if document["format_version"] < 3:  # Such a job is never resumed, so its units are only counted.
        return Unit(*stored[:5])
    _, format = document["inputs"][stored["input"]]
    return Unit.from_json(stored, FORMATS[format].source.details_type)


def _from_document(document: dict[str, Any]) -> Plan:
    layout: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in document["layout"].items()
    }
    buckets = document.get("buckets")
    sample_bytes, *record_size = document.get("estimates", (Plan.sample_bytes, *Plan.record_size))
    return Plan(
        Job(**document["job"]),
        {"model": document["model"], **document.get("described", {})},
        [(name, format) for name, format in document["inputs"]],
        [_unit(stored, document) for stored in document["units"]],
        Layout(**layout),
        document["classes"],
        buckets and [(height, width) for height, width in buckets],
        document.get("dataset_version", document["format_version"]),
        sample_bytes,
        RecordSize(*record_size),
        OneSplit(*document.get("one_split", ())),
        stored_id=document.get("id") or _id_of(document),
        is_named_by_receipts="id" in document,
    )
