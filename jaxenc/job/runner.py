"""A job from its request to its manifest: find the plan, work on what remains, and complete the dataset."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from jaxenc import progress
from jaxenc.errors import RequestError, UnitError
from jaxenc.format.manifest import read_manifest
from jaxenc.format.shards import is_shard_name
from jaxenc.job import capacity, completion, devices, output, resume
from jaxenc.job.claim import require_claim, write_claim
from jaxenc.job.cluster import Cluster, join
from jaxenc.job.constants import read_constants
from jaxenc.job.convert import ConvertRequest
from jaxenc.job.finished import FinishedUnits
from jaxenc.job.heartbeat import beat
from jaxenc.job.plan import Plan, read_plan
from jaxenc.job.request import Request
from jaxenc.job.settings import ConvertSettings
from jaxenc.job.worker import Reporter, Worker
from jaxenc.pipeline.meter import Failure, Meter
from jaxenc.storage import failures
from jaxenc.storage.store import Store


@dataclasses.dataclass(frozen=True)
class Outcome:
    complete: bool
    """Whether the whole dataset is finished."""
    remaining: int
    """Unfinished units in this worker's share, or in the whole job under `jax.distributed`."""
    summary: dict[str, Any]
    """Of the finished units: see `completion.summarize`."""
    meter: Meter
    on_cpu: bool
    is_rewrite: bool


def run_job(settings: ConvertSettings, reporter: Reporter, make_request: Callable[[], Request]) -> Outcome:
    """Raises RequestError before anything is written, UnitError or KeyboardInterrupt at any time."""
    with join(settings.hosts) as cluster:
        store = Store(settings.output)
        if cluster.index == 0:
            output.require_usable(store)
        return _Run(make_request(), store, cluster, reporter).to_the_end()


def run_convert(settings: ConvertSettings, reporter: Reporter) -> Outcome:
    return run_job(settings, reporter, lambda: ConvertRequest.of(settings, reporter.log))


class _Run:
    def __init__(self, request: Request, store: Store, cluster: Cluster, reporter: Reporter) -> None:
        self._request, self._store, self._cluster, self._log = request, store, cluster, reporter.log
        self._worker = Worker(request, store, cluster, reporter)

    def to_the_end(self) -> Outcome:
        cluster, worker = self._cluster, self._worker
        try:
            plan, finished, remaining = self._open()
            worker.run(plan, finished, remaining[cluster.index :: cluster.count])
            progress.phase("finishing", share=1.0)
            cluster.gather("done", True)
            verdict = cluster.broadcast(
                "verdict", cluster.index == 0 and self._close(plan, finished, remaining)
            )
        finally:
            self._store.sweep()
        return Outcome(
            **verdict,
            meter=worker.meter,
            on_cpu=worker.device == "cpu",
            is_rewrite=plan.job.is_rewrite,
        )

    def _open(self) -> tuple[Plan, FinishedUnits, list[int]]:
        """The plan, and the units that remain for this worker or its cluster.

        Hosts that each looked at what is left, at different moments, would omit some. So process 0
        looks for all; an independent worker's share is of the whole plan, finished or not.
        """
        store, request = self._store, self._request
        if self._cluster.index == 0:
            plan = output.open_plan(store, request.job, request.inputs, self._make_plan)
            finished, remaining = self._resume(plan)
        remaining = self._cluster.broadcast("remaining", self._cluster.index == 0 and remaining)
        if self._cluster.index:
            shared = read_plan(store)
            if shared is None:
                raise RequestError(
                    f"this host doesn't see the plan in {store.url}; all hosts must share --output"
                )
            plan, finished = shared, FinishedUnits(store, shared)
            output.require_same(store, plan, request.job, request.inputs)
        self._announce(plan, finished, remaining)
        return plan, finished, remaining

    def _make_plan(self) -> Plan:
        try:
            with failures.denial_is_a_request_error():
                plan = self._request.make_plan()
        except UnitError as error:  # There is no plan to show for it, but `status` should say what happened.
            failed = Meter(0, failures=[Failure(0, "the input", str(error))])
            beat(self._store, self._worker.place, "failed", failed)
            raise
        if not any(map(is_shard_name, self._store.names())):  # Or it is a lost plan, made anew.
            self._require_room(plan, self._span(plan))
        return plan

    def _require_room(self, plan: Plan, units: Iterable[int]) -> str | None:
        """Returns a shortage that is no reason to refuse."""
        problem, is_sure = capacity.shortage(self._request.estimate(plan, units), self._store)
        if is_sure and not self._request.settings.allow_low_disk:
            raise RequestError(f"{problem}. --allow_low_disk starts the job all the same")
        return problem

    def _span(self, plan: Plan) -> range:
        """This worker's share of the units."""
        index, count = self._worker.place if self._request.settings.hosts.worker_count else (0, 1)
        return range(len(plan.units) * index // count, len(plan.units) * (index + 1) // count)

    def _resume(self, plan: Plan) -> tuple[FinishedUnits, list[int]]:
        store, settings = self._store, self._request.settings
        finished = FinishedUnits(store, plan, self._span(plan)).restore()
        self._request.require_same(store, plan, finished)
        resume.reopen_unusable(store, plan, finished)
        to_repair = []
        # Or each of many workers would list a whole bucket folder.
        if (settings.hosts.worker_count or 1) == 1 or store.is_local:
            to_repair = resume.reopen_missing(store, plan, finished, self._log)
        resume.require_unchanged(store, plan, finished, self._request.inputs, settings.reading, self._log)
        remaining = sorted([*finished.remaining(), *to_repair])
        store.sweep()  # First, so that what a killed job had staged counts as free.
        if remaining:
            if problem := self._require_room(plan, remaining):
                self._log(f"warning: {problem}.")
            write_claim(store, plan)
        return finished, remaining

    def _announce(self, plan: Plan, finished: FinishedUnits, remaining: list[int]) -> None:
        for encoder in self._request.encoders:
            self._log(f"{encoder.summary}.")
        for line in devices.describe_devices() if self._request.uses_devices else ():
            self._log(line)
        formats = " and ".join(dict.fromkeys(format for _, format in plan.inputs))
        share = f"; this worker's: {len(finished.span):,}" if len(finished.span) < len(plan.units) else ""
        self._log(f"Input format: {formats}. Shards: {len(plan.units):,}{share}; to do: {len(remaining):,}.")
        if remaining and self._cluster.index == 0:
            self._log(f"Estimated size of those: {self._request.estimate(plan, remaining).describe()}.")

    def _close(self, plan: Plan, finished: FinishedUnits, attempted: list[int]) -> dict[str, Any]:
        """Whoever finds every unit finished completes the dataset."""
        store, complete, unrestored = self._store, False, set[int]()
        if attempted:
            require_claim(store, plan)
            finished.load()
        is_shared = len(finished.span) < len(plan.units)
        if not finished.remaining() and (not is_shared or resume.all_listed(store, plan)):
            finished = FinishedUnits(store, plan).load() if is_shared else finished
            to_repair = (
                resume.reopen_missing(store, plan, finished, self._log) if is_shared or attempted else []
            )
            orphans = sorted({*finished.remaining(), *(set(to_repair) - set(attempted))})
            if orphans and self._cluster.count == 1:
                # Their workers took them for finished, and may never be run again.
                self._worker.run(plan, finished, orphans)
                attempted = [*attempted, *orphans]
            unrestored = {unit for unit in to_repair if resume.lacks_shard(store, plan, finished, unit)}
            if complete := not (finished.remaining() or unrestored):
                self._complete(plan, finished, has_worked=bool(attempted), is_checked=not is_shared)
        self._worker.checkpoint(plan, finished)
        summary = completion.summarize(plan, finished.receipts.values())
        remaining = len({*finished.remaining(), *unrestored})
        return {"complete": complete, "remaining": remaining, "summary": summary}

    def _complete(self, plan: Plan, finished: FinishedUnits, *, has_worked: bool, is_checked: bool) -> None:
        """Other workers may have been given other inputs, and an input may have changed during the run."""
        store, request = self._store, self._request
        if has_worked or (not is_checked and not _has_manifest(store)):
            try:
                resume.require_unchanged(
                    store, plan, finished, request.inputs, request.settings.reading, self._log
                )
            except RequestError as error:
                raise UnitError(str(error)) if has_worked else error from None
        constants = read_constants(store, plan) if request.has_constants else {}
        if constants is None:
            raise UnitError(f"{store.path('constants')} has gone or changed since it was written")
        completion.complete(store, plan, finished, constants, tidy=has_worked)


def _has_manifest(store: Store) -> bool:
    try:
        return read_manifest(store) is not None
    except RequestError:
        return False
