"""`--reuse`: opens the old dataset, holds its settings against the job's, and says what can be copied."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.format.specs import specs_of
from jaxenc.job.constants import read_constant_arrays
from jaxenc.job.fingerprint import Job, cutting_settings
from jaxenc.job.manifest_checks import encoded_dataset
from jaxenc.job.plan import DamagedPlan, Plan, read_plan
from jaxenc.job.progress import Progress
from jaxenc.job.request import Request
from jaxenc.options import differences
from jaxenc.pipeline.reuse.copies import Reuse
from jaxenc.pipeline.reuse.old_dataset import OldDataset
from jaxenc.pipeline.reuse.release_1 import Release1
from jaxenc.pipeline.run import Work
from jaxenc.sources import progress
from jaxenc.sources.base import Context
from jaxenc.sources.encoded import dataset_id, source_entry
from jaxenc.storage import failures
from jaxenc.storage.store import Store
from jaxenc.transforms.download import Downloads
from jaxenc.transforms.fields import Fields
from jaxenc.transforms.image import Decoding
from jaxenc.wording import counted

Log = Callable[[str], None]

_LIMITS = {"max_pixels": Decoding.max_pixels, "download_max_bytes": Downloads.download_max_bytes}


class Old(NamedTuple):
    store: Store
    manifest: dict[str, Any]
    dtypes: dict[int, str]
    """By number, the job's encoders whose outputs it has, with their types."""


def open_old(request: Request, log: Log) -> Old | None:
    """Says which of the job's encoders must start afresh, and why. Raises RequestError."""
    if request.reuse is None:
        return None
    store, output = Store(request.reuse), Store(request.settings.output)
    if os.path.realpath(store.url) == os.path.realpath(output.url):
        raise RequestError(
            "--reuse and --output are one folder. A dataset never changes, so give a new --output"
        )
    try:
        with failures.denial_is_a_request_error():
            manifest = encoded_dataset(store)
    except RequestError as error:
        raise RequestError(f"--reuse: {error}") from None
    if not manifest["complete"]:
        log(
            f"{store.url} is unfinished, so --reuse has only its {counted(len(manifest['shards']), 'shard')}."
        )
    then, stored = manifest["job"]["settings"], {(it.role, it.dtype) for it in specs_of(manifest).values()}
    dtypes, reasons = {}, {}
    for number, (encoder, spec) in enumerate(zip(request.encoders, request.first_outputs(), strict=True)):
        now = request.identity_of(number)
        found = differences({name: then.get(name) for name in now}, now)
        if all(then.get(name) is None for name in encoder.identity):
            found = ["the old dataset was made without it"]
        elif encoder.reads_pictures:
            found += _other_cutting(then, request.job)
        old_dtypes = {dtype for role, dtype in stored if role == spec.role}
        if not found and old_dtypes and spec.dtype not in old_dtypes:
            found = differences({"store_dtype": min(old_dtypes)}, {"store_dtype": spec.dtype})
        if found:
            reasons[encoder.name] = "; ".join(found)
        else:
            dtypes[number] = spec.dtype
    if not dtypes:
        log(f"warning: nothing can be reused from {store.url}: {next(iter(reasons.values()))}.")
    for name, reason in reasons.items() if dtypes else ():
        level = "warning: " if name == request.encoders[0].name else ""
        log(f"{level}--reuse has nothing for {name}: {reason}.")
    return Old(store, manifest, dtypes)


def _other_cutting(then: Mapping[str, Any], job: Job) -> list[str]:
    found = differences(cutting_settings(then), cutting_settings(job.settings))
    for name, default in _LIMITS.items():  # A higher limit only lets more in.
        old, new = then.get(name, default), job.settings.get(name, default)
        found += differences({name: old}, {name: new}) if new < old else []
    if then.get("transform") != job.settings.get("transform"):
        found.append("only one of the two jobs has a transform")
    return found


def described(old: Old | None) -> dict[str, Any]:
    """Entries for the manifest."""
    return {"sources": [source_entry(old.store, old.manifest, "reuse")]} if old else {}


def require_same(old: Old | None, plan: Plan, request: Request, log: Log) -> None:
    """The work that remains must copy from what the finished shards copied from."""
    planned = next((one for one in plan.described.get("sources", ()) if one["use"] == "reuse"), None)
    output = request.settings.output
    advice = f"To keep its finished shards in any case, give --reuse={output} with a new --output"
    if old and not planned:
        raise RequestError(f"the job in {output} was begun without --reuse, so leave that out. {advice}")
    if planned and old and planned["id"] != dataset_id(old.manifest):
        raise RequestError(
            f"the job in {output} was begun with --reuse={planned['name']}, and {old.store.url} holds other "
            f"records than that did. {advice}"
        )
    if planned and not old:
        if request.signatures.is_random:
            raise RequestError(
                f"the job in {output} takes its random crops from --reuse={planned['name']}, so give that "
                f"again. {advice}"
            )
        log(f"warning: this job was begun with --reuse={planned['name']}; now all the rest is computed.")


def with_reuse(work: Work, old: Old, plan: Plan, request: Request, log: Log) -> Work:
    """Builds this host's table of the old records, unless it has one."""
    reading, manifest = request.settings.reading, old.manifest
    dataset = OldDataset(old.store, manifest["shards"], reading.access)
    with progress.reported(log, f"indexing {old.store.url}") as report:
        report.noun = "shard"
        lacking = [dataset.shards[number] for number in dataset.index(report).facts["without_digests"]]
    release_1 = _release_1(old, dataset, request) if any("digests" not in one for one in lacking) else None
    if release_1:
        log(
            f"Release 1 made {old.store.url}, and kept no digest of each record. Its shards are reused whole "
            "where their input is unchanged, and not at all where a table points to local files."
        )
    if lost := [one for one in lacking if one["written"] and ("digests" in one or not release_1)]:
        log(
            f"warning: --reuse can't use {counted(len(lost), 'shard')} of {old.store.url}, such as "
            f"{lost[0]['file']}: their digests are missing, damaged or empty."
        )
    reuse = Reuse(
        dataset,
        request.signatures,
        old.dtypes,
        needs_geometry=request.encoding.geometry.record_geometry,
        retries_gone=reading.downloads.retry_urls,
        units=len(plan.units),
    )
    return dataclasses.replace(work, maker=dataclasses.replace(work.maker, reuse=reuse), release_1=release_1)  # type: ignore[type-var]


def _release_1(old: Old, dataset: OldDataset, request: Request) -> Release1 | None:
    """None without the job's progress folder, where the digests of its units are."""
    try:
        plan = read_plan(old.store)
    except DamagedPlan:
        return None
    if plan is None or not plan.is_from_release_1:
        return None
    finished, settings = Progress(old.store, plan).load().finished, plan.job.settings
    shards = {
        (receipt.read, receipt.digest): number
        for number, shard in enumerate(dataset.shards)
        if "digests" not in shard
        and (receipt := finished.get(shard["unit"]))
        and receipt.xxh128 == shard["xxh128"]
    }
    reading = request.settings.reading
    context = Context(
        access=reading.access,
        shard_size=settings["shard_size"],
        split=settings["input_split"],
        text_encoding=settings["text_encoding"],
        fields=frozenset((*plan.layout.images, *plan.layout.masks)),
        sidecars=frozenset(plan.layout.sidecars),
        classes=tuple(plan.classes),
    )
    # The stored template is redacted, and a secret in it is part of the address.
    is_same_template = reading.identity()["path_template"] == settings["path_template"]
    return Release1(
        dataset=dataset,
        inputs=plan.inputs,
        units=plan.units,
        shards=shards,
        context=context,
        layout=plan.layout,
        path_template=reading.path_template if is_same_template else settings["path_template"],
        new_names=Fields(rename=tuple(settings["rename"])).new_names,
        specs=specs_of(old.manifest),
        size=request.encoding.geometry.sizes[0],
        signatures=request.signatures,
    )


def copied_constants(old: Old, request: Request) -> dict[str, np.ndarray] | None:
    """The old dataset's own, so that a text model which nothing else needs isn't compiled."""
    wanted = [output for _, task in request.constants for output in task.outputs]
    arrays = read_constant_arrays(old.store, old.manifest)
    job = Job(**old.manifest["job"])
    if job.is_rewrite and job.settings.get("store_dtype") == "float32":  # They may have been float16 before.
        return None
    if arrays is None or not all(number in old.dtypes for number, _ in request.constants):
        return None
    if [(array.dtype.name, array.shape) for array in arrays.values()] != [spec[:2] for _, spec in wanted]:
        return None
    return {name: array for (name, _), array in zip(wanted, arrays.values(), strict=True)}
