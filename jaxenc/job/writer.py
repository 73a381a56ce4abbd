"""Writes each unit's records to a staged shard, and publishes it in the background when the unit ends."""

import collections
import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from jaxenc.errors import UnitError, describe
from jaxenc.format import records, shards
from jaxenc.job import receipts
from jaxenc.job.batching import Encoded
from jaxenc.job.lane import Ending, Skip
from jaxenc.job.plan import Plan
from jaxenc.job.receipts import Receipt
from jaxenc.job.settings import ConvertSettings
from jaxenc.storage import locations
from jaxenc.storage.scratch import Scratch
from jaxenc.storage.store import Store

_PUBLISHERS = 4


@dataclasses.dataclass(frozen=True)
class Failure:
    unit: int
    input: str
    reason: str


class _Shard:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.file = store.stage()
        self.writer = shards.open_writer(self.file.path)
        self.skips: Scratch | None = None
        self.signatures: collections.Counter[records.Signature] = collections.Counter()
        self.filtered = self.skipped = self.unexpected = 0
        self.first_loss = ""
        self.roles: dict[str, str] = {}

    def add(self, encoded: Encoded) -> None:
        chunk, codes, finite = encoded
        data = codes.reshape(len(codes), -1).view("uint8") if codes is not None else None
        all_finite = finite is None or finite.all()
        at, skips = 0, []
        for sample in chunk.samples:
            if isinstance(sample, Skip):
                skips.append(sample)
                continue
            pieces, start = list[bytes | memoryview]([sample.record]), at
            for name, count in sample.slots:
                part = data[at : at + count].data  # type: ignore[index]
                pieces += (records.tensor_prefix(name, part.nbytes), part)
                self.roles[name] = "codes"
                at += count
            for name in sample.masks:
                self.roles[name] = "mask"
            if all_finite or finite[start:at].all():  # type: ignore[index]
                self.writer.write(b"".join(pieces))
                self.signatures[sample.signature] += 1
            else:
                skips.append(Skip(sample.key, "the model gave non-finite values; try --precision=exact"))
        self.filtered += chunk.filtered
        if skips:
            self._note(skips)

    def _note(self, skips: list[Skip]) -> None:
        self.skips = self.skips or self._store.stage()
        with open(self.skips.path, "a", encoding="ascii") as file:
            for key, reason, expected in skips:
                file.write(json.dumps({"key": key, "reason": locations.redact(reason)}) + "\n")
                self.unexpected += not expected
                if not expected and not self.first_loss:
                    self.first_loss = f"{key}: {reason}"
        self.skipped += len(skips)

    def schema(self) -> str:
        schema = records.Schema()
        for signature, count in self.signatures.items():
            schema.add(signature, count)
        for name in self.roles.keys() & schema.fields.keys():
            schema.fields[name]["role"] = self.roles[name]
        return json.dumps(schema.fields, separators=(",", ":"))

    def discard(self) -> None:
        with contextlib.suppress(RuntimeError):
            self.writer.close()
        self.remove_files()

    def remove_files(self) -> None:
        for staged in (self.file, self.skips):
            if staged:
                staged.close()


class Writer:
    """A bad input fails its unit, through `on_failure`. A failing output raises UnitError: all would fail."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        settings: ConvertSettings,
        environment: str,
        on_receipt: Callable[[Receipt], None],
        on_failure: Callable[[Failure], None],
    ) -> None:
        self._store, self._plan, self._settings, self._environment = store, plan, settings, environment
        self._on_receipt, self._on_failure = on_receipt, on_failure
        self._open: dict[int, _Shard] = {}
        self._pool = ThreadPoolExecutor(_PUBLISHERS, "jaxenc-publish")
        self._publishing: collections.deque[tuple[Future[None], _Shard]] = collections.deque()
        self._closed = threading.Event()

    def add(self, encoded: Encoded) -> None:
        unit, ending = encoded.chunk.unit, encoded.chunk.ending
        if self._closed.is_set():
            return
        try:
            if unit not in self._open:
                self._open[unit] = _Shard(self._store)
            self._open[unit].add(encoded)
        except (OSError, RuntimeError) as error:
            raise self._cannot_write(unit, error) from error
        if ending:
            self._end(unit, self._open.pop(unit), ending)
        # Staged shards take disk space, so only a few may wait.
        while self._publishing and (self._publishing[0][0].done() or len(self._publishing) > 2 * _PUBLISHERS):
            self._publishing[0][0].result()
            self._publishing.popleft()

    def _end(self, unit: int, shard: _Shard, ending: Ending) -> None:
        tried = shard.signatures.total() + shard.unexpected
        failure = None
        if ending.failure and not self._settings.skip_bad_shards:
            failure = f"{ending.failure} (--skip_bad_shards keeps what can be read)"
        elif shard.unexpected > self._settings.max_loss * tried:
            failure = (
                f"{shard.unexpected} of {tried} samples were lost, the first being {shard.first_loss} "
                "(--max_loss=1 accepts any loss)"
            )
        if failure:
            shard.discard()
            self._on_failure(Failure(unit, ending.input, failure))
        else:
            self._publishing.append((self._pool.submit(self._publish, unit, shard, ending), shard))

    def _publish(self, unit: int, shard: _Shard, ending: Ending) -> None:
        receipt = Receipt(
            unit=unit,
            input=ending.input,
            read=ending.read,
            written=shard.signatures.total(),
            filtered=shard.filtered,
            skipped=shard.skipped,
            bytes=0,
            xxh128="",
            skips=None,
            lost=ending.failure and locations.redact(ending.failure),
            stamp=ending.stamp,
            digest=ending.digest,
            fields=shard.schema(),
            environment=self._environment,
        )
        name, skips = self._plan.shard_name(unit), shard.skips.path if shard.skips else None
        try:
            shard.writer.close()  # A full disk may show only here.
            shards.open_reader(shard.file.path, receipt.written)
            for attempt in range(0 if self._store.is_local else self._settings.reading.access.retries):
                with contextlib.suppress(UnitError, OSError):
                    return self._on_receipt(
                        receipts.publish(self._store, name, shard.file.path, skips, receipt)
                    )
                time.sleep(2**attempt)
            self._on_receipt(receipts.publish(self._store, name, shard.file.path, skips, receipt))
        except (OSError, RuntimeError, UnitError) as error:
            raise self._cannot_write(unit, error) from error
        finally:
            shard.remove_files()

    def _cannot_write(self, unit: int, error: Exception) -> UnitError:
        return UnitError(f"can't write {self._store.path(self._plan.shard_name(unit))}: {describe(error)}")

    def finish(self) -> None:
        """Waits for every shard that is being published."""
        for future, _ in list(self._publishing):
            future.result()

    def close(self, patience: float) -> None:
        """Gives the shards that have ended `patience` seconds to be published, and drops the rest."""
        self._closed.set()
        deadline = time.monotonic() + patience
        for future, shard in list(self._publishing):
            with contextlib.suppress(Exception):
                future.result(max(0.0, deadline - time.monotonic()))
            shard.remove_files()
        for shard in list(self._open.values()):
            shard.remove_files()
        self._pool.shutdown(wait=False, cancel_futures=True)
