"""One unit's shard while it is written on local disk, with its skip list, its index and its counts."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxenc.errors import UnitError
from jaxenc.format import digests, index, records, shards
from jaxenc.format.notes import Note
from jaxenc.format.specs import Spec, stored_bytes
from jaxenc.models.encoder import Task
from jaxenc.pipeline.batching import Batcher, Encoded
from jaxenc.pipeline.chunks import Skip, chunk_of
from jaxenc.pipeline.record import Record
from jaxenc.storage import locations
from jaxenc.storage.scratch import Scratch
from jaxenc.storage.store import Store

_KINDS_OF_REASON = 1000
_PARTICULARS = re.compile(r"b?['\"].*|\S+\.\w{2,4}\b|\d+x\d+")  # Quotations, file names and sizes.


def completed(
    encoded: Encoded, overflow_reasons: Sequence[str]
) -> Iterator[tuple[Record, list[tuple[str, Spec, memoryview]]] | Skip]:
    """Each record with the bytes of its encoders' outputs, or a skip."""
    chunk, results = encoded
    rows = {
        key: [(np.ascontiguousarray(out).data.cast("B"), out[0].nbytes) for out in result.outputs]
        for key, result in results.items()
    }
    suspect = {key: r.finite for key, r in results.items() if r.finite is not None and not r.finite.all()}
    taken = dict.fromkeys(results, 0)
    for sample in chunk.samples:
        if isinstance(sample, Skip):
            yield sample
            continue
        (record, slots), fields, failure = sample, [], None
        for key, count, outputs in slots:
            at = taken[key]
            taken[key] = at + count
            if suspect and key in suspect and not suspect[key][at : at + count].all():
                failure = overflow_reasons[key.encoder]
            for (name, spec), (data, each) in zip(outputs, rows[key], strict=True):
                size = stored_bytes(spec)
                if size > count * each:
                    raise AssertionError(f"{name} was to have {size} bytes, and its step gave {count * each}")
                if size == count * each or count == 1:
                    fields.append((name, spec, data[at * each : at * each + size]))
                else:  # Each item's result ends in padding.
                    kept = (data[row * each : row * each + size // count] for row in range(at, at + count))
                    fields.append((name, spec, memoryview(b"".join(kept))))
        yield Skip(record.key, failure) if failure else (record, fields)


def encode_alone(
    tasks: Sequence[tuple[int, Task]], batcher: Batcher, overflow_reasons: Sequence[str]
) -> dict[str, np.ndarray]:
    """The outputs of tasks that belong to no sample, by field."""
    (encoded,) = batcher.encode([chunk_of([Record("", b"", (), tasks)])])
    (result,) = completed(encoded, overflow_reasons)
    if isinstance(result, Skip):
        raise UnitError(f"can't compute {tasks[0][1].outputs[0][0]} for an empty input: {result.reason}")
    return {name: np.frombuffer(data, spec.dtype).reshape(spec.shape) for name, spec, data in result[1]}


class OpenShard:
    def __init__(self, store: Store, on_note: Callable[[Note, str], None]) -> None:
        self._store, self._on_note = store, on_note
        self.file = store.stage()
        self._writer = shards.open_writer(self.file.path)
        self.skips: Scratch | None = None
        self.filtered = self.skipped = self.unexpected = self.further = 0
        self.first_loss = ""
        self.files: int | None = None
        """The sum of its records' `files_stamp`s."""
        self._signatures: collections.Counter[records.Signature] = collections.Counter()
        self._specs: dict[str, Spec] = {}
        self._index, self._digests = index.Builder(), digests.Builder()
        self._last_key: str | None = None
        self._reused: collections.Counter[tuple[tuple[int, str], ...]] = collections.Counter()
        self._notes: dict[str, dict[str, Any]] = {}
        self._reasons: collections.Counter[str] = collections.Counter()

    @property
    def written(self) -> int:
        return len(self._index)

    def add(self, encoded: Encoded, overflow_reasons: Sequence[str]) -> None:
        skips = []
        for sample in completed(encoded, overflow_reasons):
            if isinstance(sample, Skip):
                skips.append(sample)
                if sample.key == self._last_key:
                    self._digests.continue_last()
                continue
            record, fields = sample
            pieces: list[bytes | memoryview] = [record.data]
            for name, _, data in fields:
                pieces += (records.tensor_prefix(name, len(data)), data)
            if record.is_further and record.key == self._last_key:
                self._digests.continue_last()
            self._write([*pieces, record.tail], record)
            self._signatures[record.signature] += 1
            self._specs.update(record.specs)
            self._index.add(record.key, record.bucket)
            self.further += record.is_further
            if record.files_stamp is not None and not record.is_further:
                self.files = ((self.files or 0) + record.files_stamp) % 2**63
            if record.reused:
                self._reused[record.reused] += 1
            if record.notes:
                self._count_notes(record)
        self.filtered += encoded.chunk.filtered
        if skips:
            self._list_skips(skips)

    def _write(self, pieces: list[Any], record: Record) -> None:
        whole = b"".join(pieces)
        if isinstance(pieces[0], bytearray):  # A large record, of which ArrayRecord makes one more copy.
            pieces[0].clear()
        self._writer.write(whole)
        if record.digest:
            self._digests.add(record.digest, record.form, whole)
            self._last_key = record.key

    def _count_notes(self, record: Record) -> None:
        for note in {note.name: note for note in record.notes}.values():
            if note.name not in self._notes:
                self._notes[note.name] = {"count": 0, "message": note.message, "first_key": record.key}
                self._on_note(note, record.key)
            self._notes[note.name]["count"] += 1

    def _list_skips(self, skips: list[Skip]) -> None:
        self.skips = self.skips or self._store.stage()
        with open(self.skips.path, "a", encoding="ascii") as file:
            for key, reason, expected, gone in skips:
                if gone:
                    self._digests.add_gone(gone, reason)
                file.write(json.dumps({"key": key, "reason": locations.redact(reason)}) + "\n")
                self.unexpected += not expected
                if not expected and not self.first_loss:
                    self.first_loss = f"{key}: {reason}"
                kind = _PARTICULARS.sub("...", reason)
                if kind in self._reasons or len(self._reasons) < _KINDS_OF_REASON:
                    self._reasons[kind] += 1
        self.skipped += len(skips)

    def reasons(self) -> str:
        """The commonest reasons for its skips, with their counts."""
        common = self._reasons.most_common(5)
        others = self.skipped - sum(count for _, count in common)
        listed = [f"{count:,} x {reason}" for reason, count in common]
        return "; ".join([*listed, f"{others:,} x other reasons"] if others else listed)

    def schema(self) -> dict[str, Any]:
        schema = records.Schema()
        for signature, count in self._signatures.items():
            schema.add(signature, count)
        for name, spec in self._specs.items():
            if schema.fields[name]["type"] == "tensor":
                schema.fields[name] |= spec.to_field()
        return schema.fields

    @functools.cached_property
    def index_rows(self) -> np.ndarray:
        return self._index.rows()

    def digests(self, samples: bytes) -> bytes:
        return self._digests.to_bytes(self.index_rows["key"], samples)

    def tallies(self) -> dict[str, Any]:
        buckets, counts = np.unique(self.index_rows["bucket"], return_counts=True)
        tallies = {"buckets": np.stack([buckets, counts], axis=1).tolist(), "notes": self._notes}
        if self._reused:
            fields = collections.Counter[str]()
            for copied, count in self._reused.items():
                fields.update({name: count for _, name in copied})
            reused = sum(count for copied, count in self._reused.items() if copied[0][0] == 0)
            tallies |= {"reused": reused, "reused_fields": fields}
        return tallies

    def close(self) -> None:
        """A full disk may show only here."""
        self._writer.close()
        shards.open_reader(self.file.path, self.written)

    def discard(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._writer.close()
        self.remove_files()

    def remove_files(self) -> None:
        for staged in (self.file, self.skips):
            if staged:
                staged.close()
