"""A job's first samples, read as the job reads them, and counted."""

import collections
import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxenc.dataset import movie
from jaxenc.format import records
from jaxenc.format.notes import Note
from jaxenc.format.specs import TIME, VIEW, stored_bytes
from jaxenc.pipeline.chunks import Chunk, Skip, Slot, StepKey
from jaxenc.pipeline.read import UnitEnd
from jaxenc.pipeline.record import Record
from jaxenc.pipeline.run import Work, load

PICTURES = 0
"""The number of the encoder of pictures."""

_MAX_UNITS = 8
_BUCKET_SAMPLES, _BUCKET_SECONDS = 256, 10
_RECORD_OVERHEAD = 90  # ArrayRecord's, in bytes.


class Item(NamedTuple):
    """What an encoder's step is given: a still, a frame, a caption, or a causal model's whole clip."""

    array: np.ndarray
    frames: int | None = None
    """Of a whole clip, those that aren't padding."""


class Clip(NamedTuple):
    frames: np.ndarray
    fps: float | None


class FirstSamples:
    def __init__(self, wanted: int, time_stride: int) -> None:
        """It keeps about `wanted` pictures of each shape."""
        self._wanted, self._time_stride = wanted, time_stride
        self.written = self.filtered = self.images = self.stored_bytes = 0
        self.skips: list[Skip] = []
        self.failures: list[UnitEnd] = []
        self.schema = records.Schema()
        self.field_bytes = collections.Counter[str]()
        self.buckets = collections.Counter[int]()
        self.notes: dict[Note, list[str]] = {}
        """The keys of the records that have each."""
        self.item_counts = collections.Counter[StepKey]()
        self.items: dict[StepKey, list[Item]] = {}
        self.first_clip: Clip | None = None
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
            if self.images >= self._wanted and not is_counting:
                break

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
        enough = {key for key, items in self.items.items() if frame_count(items) >= self._wanted}
        taken = collections.Counter[StepKey]()
        for sample in chunk.samples:
            if isinstance(sample, Skip):
                self.skips.append(sample)
                continue
            record, slots = sample
            values = records.parse(record.data, parse_json=False)
            self._count(record, slots, values)
            for slot in slots:
                arrays = chunk.items[slot.key][taken[slot.key] : taken[slot.key] + slot.count]
                taken[slot.key] += slot.count
                items = list(map(Item, arrays))
                if slot.key.encoder == PICTURES:
                    items = self._pictures(slot, arrays, values)
                    self.images += frame_count(items)
                if slot.key not in enough:
                    self.items.setdefault(slot.key, []).extend(items)
        self.item_counts += taken

    def _count(self, record: Record, slots: Sequence[Slot], values: dict[str, Any]) -> None:
        encoded = {name: stored_bytes(spec) for slot in slots for name, spec in slot.outputs}
        self.written += 1
        self.schema.add(record.signature, 1)
        self.buckets[record.bucket] += 1
        self.stored_bytes += len(record.data) + _RECORD_OVERHEAD + sum(encoded.values())
        self.field_bytes.update({name: _size_of(value) for name, value in values.items()} | encoded)
        for note in dict.fromkeys(record.notes):
            self.notes.setdefault(note, []).append(record.key)

    def _pictures(self, slot: Slot, arrays: np.ndarray, values: dict[str, Any]) -> list[Item]:
        ((_, spec),) = slot.outputs
        sizes = dict(zip(spec.axes, spec.shape, strict=True))
        if TIME not in sizes:
            return list(map(Item, arrays))
        frames = 1 + (sizes[TIME] - 1) * self._time_stride
        views = arrays.reshape(sizes.get(VIEW, 1), -1, *arrays.shape[-3:])
        if self.first_clip is None:
            self.first_clip = Clip(views[0, :frames], movie.rate_of(values))
        is_whole = len(arrays) < len(views) * frames
        return [Item(array, frames if is_whole else None) for array in arrays]


def frame_count(items: Sequence[Item]) -> int:
    return sum(item.frames or 1 for item in items)


def _size_of(value: Any) -> int:
    if isinstance(value, records.Json):
        value = value.text
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return len(value)
    return value.nbytes if isinstance(value, np.ndarray) else 8
