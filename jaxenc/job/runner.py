"""The resumable loop of `encode` and `convert`.

A sample's way: a `Source` reads it and the `Preparer` filters, decodes and cuts it, both in a `Lane` of
the `Loader`; the `Batcher` packs its frames for the `MeshStep`; the `Writer` joins its codes to its
record, and publishes the shard and the receipt when the unit ends.
"""

import contextlib
import dataclasses
import importlib
import importlib.metadata
import json
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

from jaxenc.errors import RequestError, UnitError, describe
from jaxenc.format.manifest import MANIFEST
from jaxenc.job import batching, finishing, opening, signals, tuning
from jaxenc.job.cluster import Cluster, join
from jaxenc.job.lane import Lane
from jaxenc.job.meter import BEAT_SECONDS, Meter, beat
from jaxenc.job.plan import Plan, read_plan
from jaxenc.job.planning import codes_of, make_plan
from jaxenc.job.progress import Progress, totals
from jaxenc.job.receipts import DRAFTS, Receipt
from jaxenc.job.settings import ConvertSettings, EncodeSettings, Job
from jaxenc.job.writer import Failure, Writer
from jaxenc.storage.store import Store
from jaxenc.version import __version__

_CHECKPOINT_SECONDS = 120
_PROFILE_SECONDS = 30
_PATIENCE = 10.0  # Seconds that finished shards get to be published after a stop.


class Reporter(Protocol):
    def log(self, message: str) -> None: ...

    def update(self, meter: Meter) -> None: ...


@dataclasses.dataclass(frozen=True)
class Outcome:
    complete: bool
    """Whether the whole dataset is finished."""
    remaining: int
    """Unfinished units in this worker's share, or in the whole job under `jax.distributed`."""
    counts: dict[str, int]
    meter: Meter
    on_cpu: bool


def run_job(settings: ConvertSettings, reporter: Reporter) -> Outcome:
    """Raises RequestError before anything is written, UnitError or KeyboardInterrupt at any time."""
    with join(settings.hosts) as cluster:
        run = _Run(settings, cluster, reporter)
        try:
            return run.to_the_end()
        finally:
            run.store.sweep()


class _Run:
    def __init__(self, settings: ConvertSettings, cluster: Cluster, reporter: Reporter) -> None:
        self.settings, self.cluster, self.reporter = settings, cluster, reporter
        hosts, self.store = settings.hosts, Store(settings.output)
        self.worker = (hosts.worker_index or cluster.index, hosts.worker_count or cluster.count)
        self.inputs = settings.reading.find_inputs(reporter.log)
        if cluster.index == 0:
            opening.require_usable(self.store)
        self.encoding, self.tokenizer, self.codes = None, None, None
        if isinstance(settings, EncodeSettings):
            self.encoding, self.tokenizer = settings.encoding.load()
            self.codes = codes_of(self.tokenizer, *self.encoding.geometry.size)
        self.device = _device_kind() if self.tokenizer and self.tokenizer.autoencoder else None

    def to_the_end(self) -> Outcome:
        plan, progress, units = self._open()
        meter = Meter(len(units))
        state = "stopped"
        try:
            if units or self.settings.hosts.mesh == "pod":
                self._work(plan, progress, units, meter)
            state = "failed" if meter.failures else "done"
        finally:
            meter.stopped = time.monotonic()
            if units:
                self._checkpoint(progress)
                beat(self.store, self.worker, state, meter)
        self.cluster.gather("done", True)
        verdict = self.cluster.broadcast("verdict", self.cluster.index == 0 and self._close(plan, progress))
        return Outcome(**verdict, meter=meter, on_cpu=self.device == "cpu")

    def _open(self) -> tuple[Plan, Progress, list[int]]:
        """The plan, and this worker's units.

        Hosts that each looked at what is left, at different moments, would omit some. So process 0
        looks for all; an independent worker's share is of the whole plan, finished or not.
        """
        store, reading, log = self.store, self.settings.reading, self.reporter.log
        job = Job.of(reading, self.encoding, self.tokenizer)
        remaining = None
        if self.cluster.index == 0:
            plan = read_plan(store) or self._make_plan().freeze(store)
            plan.require_same(job, self.inputs, store)
            index, count = self.worker if self.settings.hosts.worker_count else (0, 1)
            span = range(len(plan.units) * index // count, len(plan.units) * (index + 1) // count)
            progress = Progress(store, plan, span).load()
            finishing.reopen_unusable(store, plan, progress)
            opening.require_unchanged(store, plan, progress, self.inputs, reading, log)
            for name in (
                finishing.reopen_missing(store, plan, progress) if count == 1 or store.is_local else ()
            ):
                log(f"{name} is missing or has the wrong size, so it is done again.")
            store.sweep()
            remaining = progress.remaining()
        remaining = self.cluster.broadcast("remaining", remaining)
        if self.cluster.index:
            shared = read_plan(store)
            if shared is None:
                raise RequestError(
                    f"this host doesn't see the plan in {store.url}; all hosts must share --output"
                )
            plan, progress = shared, Progress(store, shared)
            plan.require_same(job, self.inputs, store)
        self._announce(plan, progress, remaining)
        return plan, progress, remaining[self.cluster.index :: self.cluster.count]

    def _make_plan(self) -> Plan:
        try:
            return make_plan(
                self.settings.reading, self.inputs, self.encoding, self.tokenizer, self.reporter.log
            )
        except UnitError as error:  # There is no plan to show for it, but `status` should say what happened.
            beat(self.store, self.worker, "failed", Meter(0, failures=[Failure(0, "the input", str(error))]))
            raise

    def _announce(self, plan: Plan, progress: Progress, remaining: list[int]) -> None:
        if self.tokenizer and self.encoding:
            model = self.tokenizer
            how = f", pixel range {model.pixel_range}, {model.precision} precision, on {self.device}"
            self.reporter.log(
                f"Model {model.name} at {self.encoding.geometry.resolution}{how * bool(self.device)}."
            )
        formats = " and ".join(dict.fromkeys(format for _, format in plan.inputs))
        share = f", of which {len(progress.span):,} are this worker's" * (
            len(progress.span) < len(plan.units)
        )
        self.reporter.log(
            f"Reading {formats}. Shards: {len(plan.units):,}{share}; to do: {len(remaining):,}."
        )

    def _work(self, plan: Plan, progress: Progress, units: list[int], meter: Meter) -> None:
        """The pipeline runs in a thread, so that this one can always report, checkpoint and stop."""
        from jaxenc.job.loader import Loader

        # These take seconds: better now than after a signal, or on the meter's time.
        for slow in ("orbax.checkpoint", "tensorflow_datasets.proto"):
            importlib.import_module(slow)
        settings, reporter = self.settings, self.reporter

        def on_receipt(receipt: Receipt) -> None:
            progress.finished[receipt.unit] = receipt
            if receipt.lost:
                reporter.log(f"warning: kept only what could be read of {receipt.input}: {receipt.lost}")

        def on_failure(failure: Failure) -> None:
            meter.failures.append(failure)
            reporter.log(f"{failure.input} failed: {failure.reason}")

        lane = Lane.of(
            plan,
            units,
            self.inputs,
            settings.reading,
            self.encoding,
            self.codes,
            salvage=settings.skip_bad_shards,
        )
        workers, threads = tuning.loader_size(
            lane, settings.loader_workers, model_on_cpu=self.device == "cpu"
        )
        writer = Writer(self.store, plan, settings, _environment(self.device), on_receipt, on_failure)
        errors: list[BaseException] = []

        def pipeline() -> None:
            try:
                self._pipeline(iter(loader), writer, meter)
            except BaseException as error:
                errors.append(error)

        with signals.noting_stop() as stop:
            meter.started = time.monotonic()
            loader = Loader(dataclasses.replace(lane, threads=threads), workers)
            thread = threading.Thread(target=pipeline, daemon=True, name="jaxenc-pipeline")
            thread.start()
            try:
                self._watch(thread, stop, progress, meter)
                if errors:
                    raise errors[0]
            except BaseException as error:
                self.cluster.give_up(error)
                raise
            finally:
                loader.close()
                thread.join(1.0)
                writer.close(_PATIENCE)

    def _pipeline(self, chunks: Iterator[Any], writer: Writer, meter: Meter) -> None:
        encode = batching.unchanged
        if self.device and self.tokenizer and self.encoding and self.codes:
            from jaxenc.job.mesh import MeshStep

            size, pod = self.encoding.geometry.size, self.settings.hosts.mesh == "pod"
            step = MeshStep(self.tokenizer, size, self.codes.dtype, self.encoding.batch_size, pod=pod)
            self.tokenizer = None  # The step has its own copy of the weights that it needs.
            encode = batching.Batcher(step, self.cluster if pod else None).encode
            meter.seconds["compiling"], meter.started = meter.elapsed, time.monotonic()  # type: ignore[assignment]
        with _tracing(self.settings.profile) as trace:
            for encoded in meter.timed(encode(meter.timed(chunks, "input")), "input and device"):
                writer.add(encoded)
                meter.count(encoded.chunk)
                if meter.elapsed > _PROFILE_SECONDS:
                    trace.close()
        writer.finish()

    def _watch(self, thread: threading.Thread, stop: list[int], progress: Progress, meter: Meter) -> None:
        next_beat, next_checkpoint = 0.0, time.monotonic() + 10
        while thread.is_alive():
            if stop:
                raise KeyboardInterrupt
            if trouble := self.cluster.trouble():
                raise trouble
            now = time.monotonic()
            if now >= next_beat:
                beat(self.store, self.worker, "running", meter)
                next_beat = now + (BEAT_SECONDS if meter.elapsed > BEAT_SECONDS else 2)
            if now >= next_checkpoint:
                self._checkpoint(progress)
                next_checkpoint = now + _CHECKPOINT_SECONDS
            self.reporter.update(meter)
            thread.join(0.5)

    def _checkpoint(self, progress: Progress) -> None:
        try:
            progress.save()
        except Exception as error:  # The receipts hold all that it would.
            self.reporter.log(f"warning: couldn't save a progress checkpoint: {describe(error)}")

    def _close(self, plan: Plan, progress: Progress) -> dict[str, Any]:
        """Whoever finds every unit finished completes the dataset."""
        store = self.store
        remaining = len(
            (progress.load() if self.cluster.count > 1 or progress.remaining() else progress).remaining()
        )
        complete = not remaining and (
            len(progress.span) == len(plan.units) or finishing.all_finished(store, plan)
        )
        if complete and len(progress.span) < len(plan.units):
            progress = Progress(store, plan).load()
        if complete and store.read(MANIFEST) is None:
            finishing.complete(store, plan, progress)
        if complete:
            store.remove(DRAFTS, folder=True)
        self._checkpoint(progress)
        return {"complete": complete, "remaining": remaining, "counts": totals(progress.finished.values())}


def _device_kind() -> str:
    import jax

    return str(jax.local_devices()[0].device_kind)


def _environment(device: str | None) -> str:
    versions = {
        name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "pillow", "array-record")
    }
    return json.dumps({"jaxenc": __version__, **versions, "device": device}, separators=(",", ":"))


def _tracing(folder: str | None) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    if folder:
        import jax

        stack.enter_context(jax.profiler.trace(folder))
    return stack
