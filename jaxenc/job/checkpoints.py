"""A JSON document in an Orbax checkpoint. Orbax works on local disk: a bucket would cost 60 requests."""

import json
import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

from jaxenc.storage.store import Store

_ITEM, _FILE = "progress", "progress.json"
_FILES = (f"{_ITEM}/{_FILE}", "_CHECKPOINT_METADATA", "commit_success.txt")


def save(store: Store, folder: str, step: int, document: dict[str, Any]) -> None:
    import orbax.checkpoint as ocp

    with store.stage(folder=True) as staged:
        with _manager(staged.path) as manager:
            manager.save(step, args=ocp.args.Composite(**{_ITEM: ocp.args.JsonSave(document)}))
        store.publish_folder(os.path.join(staged.path, str(step)), f"{folder}/{step}")


def restore(store: Store, folder: str) -> Any:
    """The latest step's document, through Orbax. None if it is half written or damaged."""
    import orbax.checkpoint as ocp

    step = _latest_step(store, folder)
    files = {name: store.read(f"{folder}/{step}/{name}") for name in _FILES} if step is not None else {}
    if not files.get(f"{_ITEM}/{_FILE}"):
        return None
    with tempfile.TemporaryDirectory(prefix="jaxenc-") as copy:
        os.makedirs(os.path.join(copy, str(step), _ITEM))
        for name, data in files.items():
            if data is not None:
                Path(copy, str(step), name).write_bytes(data)
        try:
            with _manager(copy) as manager:
                return manager.restore(step, args=ocp.args.Composite(**{_ITEM: ocp.args.JsonRestore()}))[
                    _ITEM
                ]
        except Exception:  # Orbax has many ways to say so, and the receipts hold all that it would.
            return None


def peek(store: Store, folder: str) -> Any:
    """The same, as plain JSON. Orbax starts a JAX backend, which a reader of progress must not."""
    step = _latest_step(store, folder)
    try:
        return json.loads(store.read(f"{folder}/{step}/{_ITEM}/{_FILE}") or b"")
    except (ValueError, RecursionError):
        return None


def _latest_step(store: Store, folder: str) -> int | None:
    return max((int(step) for step in store.names(folder) if step.isdigit()), default=None)


def _manager(folder: str) -> Any:
    import jax
    import orbax.checkpoint as ocp

    # This process works alone. Unless the handler is told so too, only process 0 would write anything.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}, barrier_sync_key_prefix=uuid.uuid4().hex
    )
    options = ocp.CheckpointManagerOptions(
        create=False, enable_async_checkpointing=False, multiprocessing_options=alone
    )
    handler = ocp.JsonCheckpointHandler(filename=_FILE, multiprocessing_options=alone)
    return ocp.CheckpointManager(os.path.abspath(folder), options=options, item_handlers={_ITEM: handler})
