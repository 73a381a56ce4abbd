"""Runs the pipeline over some units in a thread, so that this one can always report, checkpoint and stop."""

import contextlib
import dataclasses
import importlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from jaxenc import threads
from jaxenc.errors import UnitError, describe
from jaxenc.job import capacity, devices, signals
from jaxenc.job.claim import FolderTaken, require_claim
from jaxenc.job.cluster import Cluster
from jaxenc.job.constants import read_constants, write_constants
from jaxenc.job.finished import FinishedUnits
from jaxenc.job.heartbeat import BEAT_SECONDS, beat
from jaxenc.job.ledger import JobLedger
from jaxenc.job.plan import Plan
from jaxenc.job.request import Request
from jaxenc.pipeline.background_compiler import BackgroundCompiler
from jaxenc.pipeline.batching import Batcher, CompiledStep
from jaxenc.pipeline.chunks import Chunk, StepKey
from jaxenc.pipeline.loader import Loader
from jaxenc.pipeline.meter import Meter
from jaxenc.pipeline.run import Work, encode_and_write
from jaxenc.pipeline.shard import encode_alone
from jaxenc.pipeline.writer import Tolerance, Writer
from jaxenc.storage.store import Store

_CHECKPOINT_SECONDS = 120
_PROFILE_SECONDS = 30
_PATIENCE = 10.0  # Seconds that finished shards get to be published after a stop.


class Reporter(Protocol):
    def log(self, message: str) -> None: ...

    def update(self, meter: Meter) -> None: ...


class Worker:
    def __init__(self, request: Request, store: Store, cluster: Cluster, reporter: Reporter) -> None:
        self._request, self._store, self._cluster, self._reporter = request, store, cluster, reporter
        hosts = request.settings.hosts
        self.place = (hosts.worker_index or cluster.index, hosts.worker_count or cluster.count)
        self.device = devices.device_kind() if request.uses_devices else None
        self.meter = Meter(0)
        self._is_pod = hosts.mesh == "pod" and request.uses_devices

    def run(self, plan: Plan, finished: FinishedUnits, units: list[int]) -> None:
        """Adds each finished unit to `progress`, and each failed one to the meter."""
        lacks_constants = self._request.has_constants and read_constants(self._store, plan) is None
        lacks_constants = lacks_constants and self._cluster.index == 0
        if not units and not lacks_constants and not self._is_pod:
            return
        work = self._request.work(plan, units)
        # These take seconds: better now than after a signal, or on the meter's time.
        for slow in ("orbax.checkpoint", "tensorflow_datasets.proto"):
            importlib.import_module(slow)
        self.meter, state = Meter(len(units)), "stopped"
        try:
            self._run(plan, finished, work, lacks_constants)
            state = "failed" if self.meter.failures else "done"
        finally:
            self.meter.stopped = time.monotonic()
            if units and self.checkpoint(plan, finished):
                beat(self._store, self.place, state, self.meter)

    def _run(self, plan: Plan, finished: FinishedUnits, work: Work, lacks_constants: bool) -> None:
        request, store, log = self._request, self._store, self._reporter.log
        settings = request.settings
        size, free = request.estimate(plan, [number for number, _ in work.units]), capacity.free_bytes(store)
        fit = capacity.fit(
            size, len(work.units), free, settings.loader_workers, model_on_cpu=self.device == "cpu", log=log
        )
        retries = settings.reading.access.retries
        ledger = JobLedger(store, plan, finished, self.meter, log, device=self.device, retries=retries)
        tolerance = Tolerance(settings.max_loss, settings.skip_bad_shards)
        writer = Writer(store, ledger, tolerance, request.overflow_reasons, fit.backlog)
        errors: list[BaseException] = []

        def pipeline() -> None:
            try:
                with self._compiler() as compile:
                    self._pipeline(plan, loader, writer, compile, lacks_constants)
            except BaseException as error:
                errors.append(error)

        with signals.noting_stop() as stop:
            loader = Loader(dataclasses.replace(work, threads=fit.threads, budget=fit.budget), fit.processes)
            thread = threads.in_background("pipeline", pipeline)
            try:
                self._watch(thread, stop, plan, finished)
                if errors:
                    raise errors[0]
            except BaseException as error:
                self._cluster.give_up(error)
                raise
            finally:
                loader.close()
                thread.join(1.0)
                writer.close(_PATIENCE)

    @contextlib.contextmanager
    def _compiler(self) -> Iterator[Callable[[StepKey], CompiledStep]]:
        from jaxenc.pipeline.step import Devices

        steps = Devices(self._request.encoders, pod=self._is_pod)
        with contextlib.closing(BackgroundCompiler(steps, self.meter.compiling)) as compiler:
            yield compiler

    def _pipeline(
        self,
        plan: Plan,
        chunks: Iterable[Chunk | None],
        writer: Writer,
        compile: Callable[[StepKey], CompiledStep],
        lacks_constants: bool,
    ) -> None:
        request, meter = self._request, self.meter
        batcher = Batcher(request.encoders, compile, self._cluster if self._is_pod else None)
        if meter.units and request.needs_every_encoder:
            batcher.warm_up()
        if lacks_constants:
            arrays = request.given_constants() or encode_alone(
                request.constants, batcher, request.overflow_reasons
            )
            write_constants(self._store, plan, arrays)
        with contextlib.ExitStack() as trace:
            if request.settings.profile:
                chunks = self._traced(chunks, trace, request.settings.profile)
            encode_and_write(chunks, request.encoders, batcher, writer, meter)
        batcher.follow_the_others()

    def _traced(
        self, chunks: Iterable[Chunk | None], trace: contextlib.ExitStack, folder: str
    ) -> Iterable[Chunk | None]:
        import jax

        trace.enter_context(jax.profiler.trace(folder))
        for chunk in chunks:
            if self.meter.elapsed > _PROFILE_SECONDS:
                trace.close()
            yield chunk

    def _watch(self, thread: threading.Thread, stop: list[int], plan: Plan, finished: FinishedUnits) -> None:
        started = time.monotonic()
        next_beat, next_checkpoint = 0.0, started + 10
        while thread.is_alive():
            if stop:
                raise KeyboardInterrupt
            if trouble := self._cluster.trouble():
                raise trouble
            now = time.monotonic()
            if now >= next_beat:
                if not self._owns_the_folder(plan):
                    raise FolderTaken(self._store)
                beat(self._store, self.place, "running", self.meter)
                next_beat = now + (BEAT_SECONDS if now - started > BEAT_SECONDS else 2)
            if now >= next_checkpoint:
                self.checkpoint(plan, finished)
                next_checkpoint = now + _CHECKPOINT_SECONDS
            self._reporter.update(self.meter)
            thread.join(0.5)

    def _owns_the_folder(self, plan: Plan) -> bool:
        """True unless it is certain that it doesn't. Publishing a shard asks for proof."""
        try:
            require_claim(self._store, plan)
        except (UnitError, OSError) as error:
            return not isinstance(error, FolderTaken)
        return True

    def checkpoint(self, plan: Plan, finished: FinishedUnits) -> bool:
        """False if the folder is no longer this job's."""
        if not self._owns_the_folder(plan):
            return False
        try:
            finished.save()
        except Exception as error:  # The receipts hold all that it would.
            self._reporter.log(f"warning: couldn't save a progress checkpoint: {describe(error)}")
        return True
