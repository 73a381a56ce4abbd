"""A job on its first samples, through the job's own loader and steps. It and `timing` know the pipeline."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxenc.dataset.fields import caption_field
from jaxenc.errors import RequestError, UnitError
from jaxenc.format import lists, records
from jaxenc.format.notes import Note
from jaxenc.format.specs import TIME, VIEW, Spec, stored_bytes
from jaxenc.inspect import tiles
from jaxenc.inspect.preview.timing import Startup, TimedSteps
from jaxenc.job import capacity
from jaxenc.job.encode import EncodeRequest
from jaxenc.job.plan import Plan
from jaxenc.job.settings import EncodeSettings
from jaxenc.machine import usable_cores
from jaxenc.models.encoders.pictures import PictureEncoder
from jaxenc.pipeline.chunks import Chunk, StepKey, TaskItems
from jaxenc.pipeline.item import Skip, UnitEnd
from jaxenc.pipeline.read import Reader, Tally
from jaxenc.pipeline.record import Record
from jaxenc.pipeline.run import Work, load
from jaxenc.progress import Log, phase
from jaxenc.storage import locations
from jaxenc.threads import in_parallel

PICTURES = 0
"""The number of the encoder of pictures."""

_MAX_UNITS = 8
_MOST_KINDS = 4  # The decoder is compiled for each shape.
_BUCKET_SAMPLES, _BUCKET_SECONDS = 256, 10
_COUNTING_SECONDS = 5
_RECORD_OVERHEAD, _SHARD_OVERHEAD, _LEAST_SHARD = 90, 96 << 10, 128 << 10  # ArrayRecord's, in bytes.


class Picture(NamedTuple):
    """One view of a sample's still or clip."""

    field: str
    view: int | None
    key: StepKey
    items: np.ndarray
    """The pixels of the step's items: a still, some frames, or a causal model's whole padded clip."""
    frames: np.ndarray
    """`[frames, H, W, 3]`, without padding."""
    is_clip: bool

    @property
    def is_whole_clip(self) -> bool:
        return self.items.ndim == 5

    @property
    def kind(self) -> tuple[str, tuple[int, ...]]:
        """Its field, and the shape of each of its `items`."""
        return self.field, self.items.shape[1:]


class KeptSample(NamedTuple):
    values: dict[str, Any]
    """The record's fields, but for what the encoders add."""
    masks: dict[str, Spec]
    pictures: list[Picture]

    @property
    def cost(self) -> int:
        """What it counts for towards `--samples`: the frames, in all views, of its largest picture."""
        frames = collections.Counter[str]()
        for picture in self.pictures:
            frames[picture.field] += len(picture.frames)
        return max(frames.values())


class SampleKind(NamedTuple):
    """Samples of one kind have the same pictures and masks, in the same shapes."""

    pictures: tuple[tuple[str, tuple[int, ...]], ...]
    masks: tuple[str, ...]


class Estimate(NamedTuple):
    input_rate: float
    device_rate: float | None
    """Images a second, through all the encoders."""
    inputs: int | None
    """In the whole job. If that can't be told, the time and the size are those of a million."""
    seconds: float
    """Without the start-up."""
    size: float
    startup: Startup
    """Loading the models, planning and compiling."""


class TrialJob:
    def __init__(self, settings: EncodeSettings, wanted: int, log: Log) -> None:
        """Loads the models, and reads the first samples: about `wanted` pictures of each kind."""
        phase("loading the model")
        started, cpu_started = time.perf_counter(), time.process_time()
        self._request = request = EncodeRequest.of(settings, log)
        # Waiting for a download doesn't count, since the job will find the model in the cache.
        self._starting = min(time.perf_counter() - started, time.process_time() - cpu_started)
        phase("planning")
        started = time.perf_counter()
        self._loader_workers, self._log, self._plan = settings.loader_workers, log, request.make_plan()
        self._starting += time.perf_counter() - started
        self._work, encoder = (
            request.work(self._plan, range(len(self._plan.units))),
            request.encoders[PICTURES],
        )
        assert isinstance(encoder, PictureEncoder)
        self._encoder, self.tokenizer, self.buckets = encoder, encoder.tokenizer, self._plan.buckets
        self.summaries = [encoder.summary for encoder in request.encoders]
        phase("reading")
        self.samples = FirstSamples(wanted, encoder)
        self.samples.read(
            self._work, is_filtered=bool(settings.reading.where), has_buckets=bool(self.buckets)
        )
        _require_usable(self.samples)
        self.caption_field = caption_field(self.samples.schema.fields, request.job.settings)
        self._steps = TimedSteps(request)

    def encode(self, pictures: Sequence[Picture]) -> list[np.ndarray]:
        """What the job's step gives for each picture's items. Those of one step share their batches."""
        found: dict[int, np.ndarray] = {}
        for key in dict.fromkeys(picture.key for picture in pictures):
            items = {n: self._encoder.items_of(one.items) for n, one in enumerate(pictures) if one.key == key}
            encoded = self._steps.run(key, np.concatenate(list(items.values())))
            found |= zip(items, np.split(encoded, np.cumsum(list(map(len, items.values())))), strict=False)
        return [self._encoder.results_for(one.items, found[n]) for n, one in enumerate(pictures)]

    def estimate(self) -> Estimate:
        samples, plan = self.samples, self._plan
        device_seconds, compiling = self._steps.seconds_for(samples.item_counts, samples.first_items)
        needs = self._request.estimate(plan, range(len(plan.units)))
        workers, threads, _, _ = capacity.fit(
            needs,
            len(plan.units),
            1 << 50,
            self._loader_workers,
            model_on_cpu=self._steps.on_cpu,
            log=self._log,
        )
        # Decoding spreads over the cores, and waiting over the worker processes.
        processes, waiting = max(1, workers), max(0.0, samples.seconds - samples.cpu_seconds)
        input_seconds = samples.cpu_seconds / min(usable_cores(), processes * threads) + waiting / processes
        inputs = _count_inputs(plan, self._work)
        scale, shards = (inputs or 1_000_000) / samples.inputs, len(plan.units) if inputs else 0
        return Estimate(
            input_rate=samples.images / input_seconds,
            device_rate=samples.images / device_seconds if device_seconds else None,
            inputs=inputs,
            seconds=scale * max(input_seconds, device_seconds),
            size=max(scale * samples.stored_bytes + shards * _SHARD_OVERHEAD, shards * _LEAST_SHARD),
            startup=compiling.plus(self._starting, self._starting),
        )


class FirstSamples:
    def __init__(self, wanted: int, encoder: PictureEncoder) -> None:
        """It keeps about `wanted` pictures of each kind."""
        self._wanted, self._encoder = wanted, encoder
        self.written = self.filtered = self.images = self.stored_bytes = 0
        self.skips: list[Skip] = []
        self.failures: list[UnitEnd] = []
        self.schema = records.Schema()
        self.field_bytes = collections.Counter[str]()
        self.buckets = collections.Counter[int]()
        self.notes: dict[Note, list[str]] = {}
        """The keys of the records that have each."""
        self.item_counts = collections.Counter[StepKey]()
        self.first_items: dict[StepKey, np.ndarray] = {}
        self.kind_counts = collections.Counter[SampleKind]()
        self.kept: dict[SampleKind, list[KeptSample]] = {}
        self.first_clip: KeptSample | None = None
        self._cost = 0
        self.seconds = self.cpu_seconds = 0.0
        """Spent in the loader."""

    @property
    def inputs(self) -> int:
        return self.written + self.filtered + len(self.skips)

    def read(self, work: Work, *, is_filtered: bool, has_buckets: bool) -> None:
        """With buckets it reads on for a few seconds, to count them."""
        limit = max(self._wanted * (64 if is_filtered else 4), _BUCKET_SAMPLES if has_buckets else 0)
        units = [
            (number, dataclasses.replace(unit, limit=min(unit.limit or limit, limit)))
            for number, unit in work.units[:_MAX_UNITS]
        ]
        records.serialize({})  # Its import would be taken for the loader's time.
        for chunk in self._timed(iter(load(work.only(units)))):
            self._add(chunk)
            is_counting = has_buckets and self.written < _BUCKET_SAMPLES and self.seconds < _BUCKET_SECONDS
            if self._cost >= self._wanted and not is_counting:
                break

    def chosen(self) -> list[KeptSample]:
        """Samples that cost about what is wanted, shared among the commonest kinds, the commonest self."""
        wanted = self._wanted
        kinds: list[SampleKind] = []
        seen: set[str] = set()
        for kind, _ in self.kind_counts.most_common():
            fields = {*(field for field, _ in kind.pictures), *kind.masks}
            if len(kinds) < min(_MOST_KINDS, wanted) or not fields <= seen:  # Every field is tried.
                kinds.append(kind)
                seen |= fields
        chosen = {}
        for left, kind in reversed(list(enumerate(kinds, 1))):  # What a rare kind lacks, the others make up.
            samples, share = self.kept[kind], max(1, wanted // left)
            count = -(-share // samples[0].cost)
            chosen[kind] = samples[:: max(1, len(samples) // count)][:count]
            wanted -= min(share, _cost_of(chosen[kind]))
        return [sample for kind in kinds for sample in chosen[kind]]

    def _timed(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        while True:
            started, cpu_started = time.perf_counter(), time.process_time()
            chunk = next(chunks, None)
            self.seconds += time.perf_counter() - started
            self.cpu_seconds += time.process_time() - cpu_started
            if chunk is None:
                return
            yield chunk

    def _add(self, chunk: Chunk) -> None:
        self.filtered += chunk.filtered
        if chunk.end and chunk.end.failure:
            self.failures.append(chunk.end)
        enough = {kind for kind, kept in self.kept.items() if _cost_of(kept) >= self._wanted}
        taken = collections.Counter[StepKey]()
        for sample in chunk.samples:
            if isinstance(sample, Skip):
                self.skips.append(sample)
                continue
            record, tasks = sample
            self._count(record, tasks)
            pictures: list[Picture] = []
            for task in tasks:
                arrays = chunk.items[task.key][taken[task.key] : taken[task.key] + task.count]
                taken[task.key] += task.count
                self.first_items.setdefault(task.key, arrays[:1])
                if task.key.encoder == PICTURES:
                    pictures += self._views(task, arrays)
            masks = {name: spec for name, spec in record.specs if spec.role == "mask"}
            self._keep(KeptSample(records.parse(record.data), masks, pictures), enough)
        self.item_counts += taken

    def _keep(self, sample: KeptSample, enough: set[SampleKind]) -> None:
        shapes = dict.fromkeys(picture.kind for picture in sample.pictures)
        kind = SampleKind(tuple(shapes), tuple(sample.masks))
        self.kind_counts[kind] += 1
        self.images += sum(len(picture.frames) for picture in sample.pictures)
        self._cost += sample.cost
        if kind not in enough:
            self.kept.setdefault(kind, []).append(sample)
        if self.first_clip is None and any(picture.is_clip for picture in sample.pictures):
            self.first_clip = sample

    def _count(self, record: Record, tasks: Sequence[TaskItems]) -> None:
        values = records.parse(record.data, parse_json=False)
        encoded = collections.Counter[str]()
        for task in tasks:
            encoded.update({lists.field_of(name): stored_bytes(spec) for name, spec in task.outputs})
        self.written += 1
        self.schema.add(record.signature, 1)
        self.buckets[record.bucket] += 1
        self.stored_bytes += len(record.data) + _RECORD_OVERHEAD + sum(encoded.values())
        self.field_bytes.update({name: _size_of(value) for name, value in values.items()} | encoded)
        for note in dict.fromkeys(record.notes):
            self.notes.setdefault(note, []).append(record.key)

    def _views(self, task: TaskItems, arrays: np.ndarray) -> Iterator[Picture]:
        ((field, spec),) = task.outputs
        sizes = dict(zip(spec.axes, spec.shape, strict=True))
        count = 1 + (sizes.get(TIME, 1) - 1) * self._encoder.tokenizer.time_stride
        for number, items in enumerate(np.split(self._encoder.pixels_of(arrays), sizes.get(VIEW, 1))):
            frames, view = items.reshape(-1, *items.shape[-3:])[:count], number if VIEW in sizes else None
            yield Picture(tiles.picture_name(field), view, task.key, items, frames, TIME in sizes)


def _require_usable(samples: FirstSamples) -> None:
    if samples.written:
        return
    if samples.failures:
        raise UnitError(f"{samples.failures[0].input} failed: {samples.failures[0].failure}")
    counts = f"{samples.filtered} filtered, {len(samples.skips)} skipped."
    if samples.skips:
        counts += f" The first: {samples.skips[0].key}: {samples.skips[0].reason}"
    raise RequestError(f"none of the first samples is usable: {counts}")


def _count_inputs(plan: Plan, work: Work) -> int | None:
    """Tars don't say how many samples they hold: the first is counted, and the rest go by their sizes."""
    unknown = [(index, unit) for index, unit in work.units if unit.size is None]
    count = sum(unit.size or 0 for unit in plan.units)
    if not unknown:
        return count
    spread = unknown[:: 1 + len(unknown) // 100]
    sizes = in_parallel(locations.size_of, [work.inputs[unit.input].url for _, unit in spread])
    deadline, first, passed = time.monotonic() + _COUNTING_SECONDS, 0.0, 0
    try:
        with contextlib.closing(Reader(work.inputs, work.context).samples(*unknown[0], Tally())) as samples:
            for sample in samples:
                first, passed = first + 1, passed + sample.weight_in_tar()
                if time.monotonic() > deadline:
                    first *= (sizes[0] or 0) / passed
                    break
    except UnitError:
        return None
    known = [size for size in sizes if size]
    relative = sum(known) / len(known) / sizes[0] if sizes[0] else 1
    return count + round(first * len(unknown) * relative) if first else None


def _cost_of(samples: Sequence[KeptSample]) -> int:
    return sum(sample.cost for sample in samples)


def _size_of(value: Any) -> int:
    if isinstance(value, records.Json):
        value = value.text
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return len(value)
    return value.nbytes if isinstance(value, np.ndarray) else 8
