"""Which units are finished. Receipts say so; Orbax checkpoints spare reading them one by one.

Each run of each worker writes a checkpoint of its own, named by the range of units it may cover,
and removes those that it has absorbed. Losing a checkpoint loses nothing but time.
"""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterable
from typing import Any

from jaxenc.job import receipts
from jaxenc.job.plan import Plan
from jaxenc.job.receipts import CHECKPOINTS, Receipt
from jaxenc.storage.locations import in_parallel
from jaxenc.storage.store import Store

_ITEM, _FILE = "progress", "progress.json"
_COUNTS = ("written", "filtered", "skipped")


def totals(finished: Iterable[Receipt]) -> dict[str, int]:
    rows = [(receipt.written, receipt.filtered, receipt.skipped) for receipt in finished]
    return {name: sum(row[i] for row in rows) for i, name in enumerate(_COUNTS)}


class Progress:
    """The finished units within `span`, as far as they have been loaded or added."""

    def __init__(self, store: Store, plan: Plan, span: range | None = None) -> None:
        self._store, self._plan = store, plan
        self.span = range(len(plan.units)) if span is None else span
        self.finished: dict[int, Receipt] = {}
        self._name = f"{self.span.start}-{self.span.stop}-{uuid.uuid4().hex[:12]}"
        self._absorbed: set[str] = set()
        self._step = 0
        self._saved: dict[int, Receipt] = {}
        self._as_found: dict[int, Receipt] = {}

    def load(self) -> "Progress":
        """Reads plain JSON, so it starts no JAX backend."""
        store, span = self._store, self.span
        listings = in_parallel(lambda units: receipts.finished_among(store, units), receipts.folders_of(span))
        listed = {unit for listing in listings for unit in listing}
        checkpointed: dict[int, Receipt] = {}
        names = [name for name in store.names(CHECKPOINTS) if name != self._name and _overlap(name, span)]
        # A few at a time, since one may hold the whole job.
        for copies in in_parallel(self._read_checkpoint, names, threads=2 if store.is_local else 8):
            checkpointed.update(copies)
        self._absorbed.update(name for name in names if _overlap(name, span) == "inside")
        known = checkpointed | self.finished
        journal = sorted(listed - known.keys())
        read = in_parallel(
            lambda unit: receipts.read_receipt(store, unit), journal, threads=1 if store.is_local else 32
        )
        known |= {receipt.unit: receipt for receipt in read if receipt}
        self.finished = {unit: known[unit] for unit in sorted(listed) if unit in known}
        if len(names) == 1 and not self._saved and checkpointed == self.finished:
            self._as_found = checkpointed
        return self

    def _read_checkpoint(self, name: str) -> dict[int, Receipt]:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Half written, or damaged.
            step = max(int(step) for step in self._store.names(f"{CHECKPOINTS}/{name}") if step.isdigit())
            document = json.loads(self._store.read(f"{CHECKPOINTS}/{name}/{step}/{_ITEM}/{_FILE}") or b"")
            if document["fingerprint"] == self._plan.fingerprint:
                texts = document["texts"]
                rows = (row for row in document["finished"] if row[0] in self.span)
                return {row[0]: Receipt._make((*row[:-2], texts[row[-2]], texts[row[-1]])) for row in rows}
        return {}

    def remaining(self) -> list[int]:
        return [unit for unit in self.span if unit not in self.finished]

    def save(self) -> None:
        """Writes a checkpoint if there is anything new. Other threads may add receipts meanwhile."""
        finished = dict(self.finished)
        if finished == self._as_found and not self._step:
            return
        if finished != self._saved:
            texts: dict[str, int] = {}
            rows = [
                [*receipt[:-2], *(texts.setdefault(text, len(texts)) for text in receipt[-2:])]
                for receipt in finished.values()
            ]
            plan = {"units": len(self._plan.units), "span": [self.span.start, self.span.stop]}
            document = {
                "fingerprint": self._plan.fingerprint,
                "plan": plan,
                "totals": totals(finished.values()),
            }
            self._write(document | {"texts": list(texts), "finished": rows})
            self._saved = finished
        while self._absorbed:
            self._store.remove(f"{CHECKPOINTS}/{self._absorbed.pop()}", folder=True)

    def _write(self, document: dict[str, Any]) -> None:
        """Orbax writes to local disk and we publish that: on a bucket it would make some 60 requests."""
        self._step += 1
        folder = f"{CHECKPOINTS}/{self._name}"
        with self._store.stage(folder=True) as staged:
            _save_with_orbax(os.path.abspath(staged.path), self._step, document)
            self._store.publish_folder(os.path.join(staged.path, str(self._step)), f"{folder}/{self._step}")
        if self._step > 1:
            self._store.remove(f"{folder}/{self._step - 1}", folder=True)


def _overlap(name: str, span: range) -> str | None:
    found = re.fullmatch(r"(\d+)-(\d+)-\w+", name)
    if not found or int(found[1]) >= span.stop or int(found[2]) <= span.start:
        return None
    return "inside" if span.start <= int(found[1]) and int(found[2]) <= span.stop else "partly"


def _save_with_orbax(folder: str, step: int, document: dict[str, Any]) -> None:
    import jax
    import orbax.checkpoint as ocp

    # This process saves alone. Unless the handler is told so too, only process 0 would write anything.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}, barrier_sync_key_prefix=uuid.uuid4().hex
    )
    options = ocp.CheckpointManagerOptions(
        create=False, enable_async_checkpointing=False, multiprocessing_options=alone
    )
    handler = ocp.JsonCheckpointHandler(filename=_FILE, multiprocessing_options=alone)
    with ocp.CheckpointManager(folder, options=options, item_handlers={_ITEM: handler}) as manager:
        manager.save(step, args=ocp.args.Composite(**{_ITEM: ocp.args.JsonSave(document)}))
