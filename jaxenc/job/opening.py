"""Starts a job in an output folder, or takes it up again: the checks that keep two jobs from mixing."""

import contextlib
import uuid
from collections.abc import Callable

from jaxenc.errors import RequestError, UnitError, describe
from jaxenc.format.manifest import PROGRESS, read_manifest
from jaxenc.job.plan import Plan
from jaxenc.job.progress import Progress
from jaxenc.pipeline.input_settings import InputSettings
from jaxenc.pipeline.read import Reader, Tally
from jaxenc.sources.base import Input, file_stamps
from jaxenc.sources.formats import FORMATS
from jaxenc.storage.store import Store

_HARMLESS = {".DS_Store", "lost+found", ".gitkeep", ".gitignore"}


def require_usable(store: Store) -> None:
    """The output must be new, empty or a job's own, and writable. This leaves nothing behind."""
    try:
        if (
            not store.names(PROGRESS)
            and (names := sorted(set(store.names()) - _HARMLESS))
            and PROGRESS not in names
        ):
            finished = read_manifest(store)
            what = (
                f"a finished dataset without its {PROGRESS} folder"
                if finished
                else f"other files ({names[0]})"
            )
            raise RequestError(f"{store.url} already holds {what}; choose an empty or new --output")
        if not store.is_local:
            probe = f"{PROGRESS}/probe-{uuid.uuid4().hex}"
            store.write(probe, b"jaxenc")
            store.remove(probe)
    except (UnitError, OSError) as error:
        raise RequestError(f"can't write to {store.url}: {describe(error)}") from None
    store.require_writable()


def require_unchanged(
    store: Store,
    plan: Plan,
    progress: Progress,
    inputs: list[Input],
    reading: InputSettings,
    log: Callable[[str], None],
) -> None:
    """Refuses to go on if an input that is already encoded now holds other samples.

    Only inputs whose stamps have changed are read. One that has been deleted is taken on trust.
    """
    reader = Reader(inputs, reading.context(plan.layout, plan.classes, salvage=True))
    units = {index: plan.units[index] for index in progress.finished}
    files = [index for index, unit in units.items() if FORMATS[inputs[unit.input].format].extensions]
    stamps = dict(
        zip(files, file_stamps([inputs[units[i].input].url for i in files], reading.access), strict=True)
    )
    stamps |= {index: reader.source(unit).stamp(unit) for index, unit in units.items() if index not in stamps}
    doubtful = [i for i, receipt in progress.finished.items() if stamps[i] not in (None, receipt.stamp)]
    if doubtful:
        log(f"Reading {len(doubtful):,} finished shards' inputs again: they have been moved or touched.")
    for index in doubtful:
        receipt, tally, name = progress.finished[index], Tally(), inputs[units[index].input].name
        failure = None
        with contextlib.closing(reader.samples(index, units[index], tally)) as samples:
            try:
                for _ in samples:
                    pass
            except UnitError as error:
                failure = None if receipt.lost else f"it can't be read ({error})"
        count = receipt.read
        if failure or tally != Tally(count, receipt.digest):
            other = (
                f"it held {count} samples, and now {tally.count}"
                if count != tally.count
                else "its samples differ"
            )
            was = f" (then {receipt.input})" if name != receipt.input else ""
            raise RequestError(
                f"the input {name}{was} has changed since it went into {store.path(plan.shard_name(index))}: "
                f"{failure or other}. Restore it, or choose another --output"
            )
        progress.finished[index] = receipt._replace(stamp=stamps[index])
