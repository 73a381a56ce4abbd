"""What a job is asked to do, resolved: its inputs are found, and its encoders are loaded."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc.job import capacity
from jaxenc.job.fingerprint import Job
from jaxenc.job.finished import FinishedUnits
from jaxenc.job.plan import Plan
from jaxenc.job.settings import ConvertSettings
from jaxenc.models.encoders.protocol import Encoder, Task
from jaxenc.pipeline.record import renamed
from jaxenc.pipeline.run import Work
from jaxenc.progress import Log
from jaxenc.sources.base import Input
from jaxenc.storage.store import Store
from jaxenc.transforms.fields import Fields


@dataclasses.dataclass(kw_only=True)
class Request(abc.ABC):
    """The runner and the worker know a job by this alone."""

    settings: ConvertSettings
    inputs: list[Input]
    job: Job
    log: Log
    encoders: Sequence[Encoder] = ()
    fields: Fields = dataclasses.field(default_factory=Fields)

    @abc.abstractmethod
    def make_plan(self) -> Plan:
        """Raises UnitError if nothing could be read, and RequestError if what was read won't do."""

    @abc.abstractmethod
    def work(self, plan: Plan, numbers: Sequence[int]) -> Work:
        """What a loader needs for those of the plan's units."""

    def require_same(self, store: Store, plan: Plan, finished: FinishedUnits) -> None:  # noqa: B027
        """Refuses to go on if something has changed that neither the `Job` nor an input's stamp shows."""

    def estimate(self, plan: Plan, numbers: Iterable[int]) -> capacity.Estimate:
        """The size of those of the plan's units. It is remembered, since it may ask a server for sizes."""
        if (asked := (plan.id, tuple(numbers))) not in self._estimates:
            self._estimates[asked] = capacity.estimate(plan, self.inputs, asked[1])
        return self._estimates[asked]

    @functools.cached_property
    def _estimates(self) -> dict[tuple[str, tuple[int, ...]], capacity.Estimate]:
        return {}

    @property
    def needs_every_encoder(self) -> bool:
        """If so, they are compiled before the first sample comes."""
        return False

    @property
    def uses_devices(self) -> bool:
        return any(encoder.runs_on_device for encoder in self.encoders)

    @property
    def overflow_reasons(self) -> list[str]:
        return [encoder.overflow_reason for encoder in self.encoders]

    @property
    def constants(self) -> list[tuple[int, Task]]:
        """What the dataset holds once, each after its encoder's number."""
        tasks = (renamed(encoder.constants, self.fields) for encoder in self.encoders)
        return [(number, task) for number, some in enumerate(tasks) for task in some]

    @property
    def has_constants(self) -> bool:
        return bool(self.constants)

    def given_constants(self) -> dict[str, np.ndarray] | None:
        """None if they must be computed."""
        return None

    def _numbered_inputs(self, plan: Plan, numbers: Sequence[int]) -> tuple[list[Any], dict[int, Input]]:
        """The first two fields of a `Work`."""
        units = [(number, plan.units[number]) for number in numbers]
        return units, {unit.input: self.inputs[unit.input] for _, unit in units}


def with_new_names(text_model: dict[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """The manifest's entry of that name, after --rename."""
    fields = {new_names.get(name, name): it for name, it in text_model["fields"].items()}
    return text_model | {"fields": fields}
