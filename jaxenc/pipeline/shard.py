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
from jaxenc.format import digests, index, lists, records, shards
from jaxenc.format.notes import Note
from jaxenc.format.specs import Spec, stored_bytes
from jaxenc.models.encoders.protocol import Task
from jaxenc.pipeline.batching import Batcher, Encoded
from jaxenc.pipeline.chunks import TaskItems, chunk_of
from jaxenc.pipeline.item import Skip
from jaxenc.pipeline.record import Record
from jaxenc.storage.redaction import redact
from jaxenc.storage.scratch import Scratch
from jaxenc.storage.store import Store

_KINDS_OF_REASON = 1000
_PARTICULARS = re.compile(r"(?<!\w)b?['\"].*|\S+\.\w{2,4}\b|\d+x\d+")  # Quotations, file names and sizes.


def completed(encoded: Encoded, overflow_reasons: Sequence[str]) -> Iterator[tuple[Record, list[Any]] | Skip]:
    """Each record with its encoders' outputs, or a skip. Each output is a protobuf prefix, then its bytes."""
    chunk, results = encoded
    rows = {
        key: [(out.ravel().view(np.uint8).data, out[0].nbytes) for out in result.outputs]
        for key, result in results.items()
    }
    suspect = {key: r.finite for key, r in results.items() if r.finite is not None and not r.finite.all()}
    taken, last, places = {key: [0] for key in results}, None, list[Any]()
    for sample in chunk.samples:
        if isinstance(sample, Skip):
            yield sample
            continue
        (record, placed), pieces, failure = sample, list[Any](), None
        if placed is not last:  # Most records share theirs with the one before.
            last, places = (
                placed,
                [(s, taken[s.key], suspect.get(s.key), _fields(s, rows[s.key])) for s in placed],
            )
        for (key, count, _), position, finite, fields in places:
            at = position[0]
            position[0] = at + count
            if finite is not None and not finite[at : at + count].all():
                failure = overflow_reasons[key.encoder]
            for prefix, size, data, each in fields:
                if size == count * each or count == 1:
                    pieces += (prefix, data[at * each : at * each + size])
                else:  # Each item's result ends in padding.
                    kept = (data[row * each : row * each + size // count] for row in range(at, at + count))
                    pieces += (prefix, b"".join(kept))
        yield Skip(record.key, failure) if failure else (record, pieces)


def _fields(task: TaskItems, rows: list[tuple[memoryview, int]]) -> list[tuple[bytes, int, memoryview, int]]:
    """For each output: its prefix and size, all the items' results, and the size of one item's."""
    fields = []
    for (name, spec), (data, each) in zip(task.outputs, rows, strict=True):
        if (size := stored_bytes(spec)) > task.count * each:
            raise AssertionError(f"{name} was to have {size} bytes, and its step gave {task.count * each}")
        fields.append((records.tensor_prefix(name, size), size, data, each))
    return fields


def encode_alone(
    tasks: Sequence[tuple[int, Task]], batcher: Batcher, overflow_reasons: Sequence[str]
) -> dict[str, np.ndarray]:
    """The outputs of tasks that belong to no sample, by field."""
    (encoded,) = batcher.encode([chunk_of(Record("", b"", (), tasks))])
    (result,) = completed(encoded, overflow_reasons)
    if isinstance(result, Skip):
        raise UnitError(f"can't compute {tasks[0][1].outputs[0][0]} for an empty input: {result.reason}")
    outputs = zip((output for _, task in tasks for output in task.outputs), result[1][1::2], strict=True)
    return {name: np.frombuffer(data, spec.dtype).reshape(spec.shape) for (name, spec), data in outputs}


class OpenShard:
    def __init__(self, store: Store, on_note: Callable[[Note, str], None]) -> None:
        self._store, self._on_note = store, on_note
        self.file = store.stage()
        self._writer = shards.open_writer(self.file.path)
        self.skips: Scratch | None = None
        self.filtered = self.skipped = self.unexpected = self.further = 0
        self.first_loss = ""
        self.first_skips: dict[str, str] = {}
        """One key and reason for each kind of reason."""
        self.files: int | None = None
        """The sum of its records' `files_stamp`s."""
        self._signatures: dict[records.Signature, list[int]] = {}
        """Each with its count of records."""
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
        skips, signature, alike, references = [], None, [0], 0
        for sample in completed(encoded, overflow_reasons):
            if isinstance(sample, Skip):
                skips.append(sample)
                if sample.key == self._last_key:
                    self._digests.continue_last()
                continue
            record, outputs = sample
            if record.is_further and record.key == self._last_key:
                self._digests.continue_last()
            self._write(record, outputs)
            if record.signature is not signature:  # Most records share theirs with the one before.
                signature, alike = record.signature, self._signatures.setdefault(record.signature, [0])
                self._specs.update(record.specs)
                references = index.references_hash(record.specs, signature)
            alike[0] += 1
            self._index.add(record.key, record.bucket, references)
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

    def _write(self, record: Record, outputs: list[Any]) -> None:
        whole = b"".join([record.data, *outputs, record.tail])
        if isinstance(record.data, bytearray):  # A large record, of which ArrayRecord makes one more copy.
            record.data.clear()
        self._writer.write(whole)
        if record.digest:
            self._digests.add(record.digest, record.form, whole)
            self._last_key = record.key

    def _count_notes(self, record: Record) -> None:
        for note in {note.name: note for note in record.notes}.values():
            if note.name not in self._notes:
                self._notes[note.name] = {
                    "count": 0,
                    "message": redact(note.message),
                    "first_key": record.key,
                }
                self._on_note(note, record.key)
            self._notes[note.name]["count"] += 1

    def _list_skips(self, skips: list[Skip]) -> None:
        self.skips = self.skips or self._store.stage()
        with open(self.skips.path, "a", encoding="ascii") as file:
            for key, reason, expected, gone in skips:
                if gone:
                    self._digests.add_gone(gone, reason)
                file.write(json.dumps({"key": key, "reason": redact(reason)}) + "\n")
                self.unexpected += not expected
                if not expected and not self.first_loss:
                    self.first_loss = f"{key}: {reason}"
                kind = _PARTICULARS.sub("...", reason)
                if kind in self._reasons or len(self._reasons) < _KINDS_OF_REASON:
                    self._reasons[kind] += 1
                    self.first_skips.setdefault(kind, f"{key}: {reason}")
        self.skipped += len(skips)

    def reasons(self) -> str:
        """The commonest reasons for its skips, with their counts."""
        common = self._reasons.most_common(5)
        others = self.skipped - sum(count for _, count in common)
        listed = [f"{count:,} x {reason}" for reason, count in common]
        return "; ".join([*listed, f"{others:,} x other reasons"] if others else listed)

    def schema(self) -> dict[str, Any]:
        schema = records.Schema()
        for signature, (count,) in self._signatures.items():
            schema.add(signature, count)
        for feature, spec in self._specs.items():
            name = lists.field_of(feature)
            if schema.fields[name]["type"] == "tensor":
                schema.fields[name] |= spec.to_field()
            else:  # Masks of several dtypes. By the role, readers know that the first axis is the views.
                schema.fields[name]["role"] = spec.to_field()["role"]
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
