"""The plan: the job, its units and its layout. Whoever starts first freezes it, and all follow it."""

import dataclasses
import functools
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.format import manifest, shards
from jaxenc.job import receipts
from jaxenc.job.settings import Job
from jaxenc.sources.base import Input, Unit
from jaxenc.storage.store import Store
from jaxenc.transforms.layout import Layout

_PLAN = f"{manifest.PROGRESS}/plan.json"


@dataclasses.dataclass(frozen=True)
class Plan:
    job: Job
    model: dict[str, Any] | None
    """What is needed to read the codes, and to find the tokenizer again."""
    inputs: list[tuple[str, str]]
    """The name and format of each."""
    units: list[Unit]
    layout: Layout
    classes: list[str]

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.job.fingerprint

    def shard_name(self, unit: int) -> str:
        return shards.shard_name(unit, len(self.units))

    def freeze(self, store: Store) -> "Plan":
        """Stores this plan, unless another worker was quicker. Returns the one that stands."""
        document = manifest.HEADER | {
            "job": dataclasses.asdict(self.job),
            "model": self.model,
            "layout": dataclasses.asdict(self.layout),
            "classes": self.classes,
            "inputs": self.inputs,
            "units": [[u.input, u.start, u.stop, u.size, u.limit, u.notes] for u in self.units],
        }
        if store.write_json(_PLAN, document, replace=False):
            return self
        return read_plan(store) or self

    def require_same(self, job: Job, inputs: list[Input], store: Store) -> None:
        """Inputs may move or be renamed. Their bytes are compared later, where they are already encoded."""
        differences = job.differences(self.job)
        if len(inputs) != len(self.inputs):
            names, earlier = {input.name for input in inputs}, {name for name, _ in self.inputs}
            which = [
                f"{what}: {min(some)}"
                for what, some in (("new", names - earlier), ("gone", earlier - names))
                if some
            ]
            differences.append(
                f"--input named {len(self.inputs)} inputs, and now {len(inputs)} "
                f"({', '.join(which) or 'repeats'})"
            )
        else:
            changed = (
                f"the input {name} was read as {format}, and {input.name} is {input.format}"
                for input, (name, format) in zip(inputs, self.inputs, strict=True)
                if input.format != format
            )
            differences += filter(None, [next(changed, None)])
        if differences:
            advice = "Go back to its settings to resume it, or choose another --output"
            if not store.names(receipts.RECEIPTS):
                advice += ". It has finished no shard, so deleting the folder loses nothing"
            raise RequestError(f"{store.url} holds a different job: {'; '.join(differences)}. {advice}")


def read_plan(store: Store) -> Plan | None:
    document = store.read_json(_PLAN)
    if document is None:
        return None
    manifest.check_version(document, store)
    layout: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in document["layout"].items()
    }
    return Plan(
        job=Job(**document["job"]),
        model=document["model"],
        inputs=[(name, format) for name, format in document["inputs"]],
        units=[Unit(*row) for row in document["units"]],
        layout=Layout(**layout),
        classes=document["classes"],
    )
