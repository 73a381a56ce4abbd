"""`encode --reuse`: opens the old dataset, holds its settings against the job's, and says what is copied."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc import progress
from jaxenc.change.reuse import earlier_rules
from jaxenc.change.reuse.copies import Reuse
from jaxenc.change.reuse.maker import ReusingMaker
from jaxenc.change.reuse.old_dataset import OldDataset
from jaxenc.errors import RequestError
from jaxenc.fetch.download import Downloads
from jaxenc.format.specs import specs_of
from jaxenc.job.constants import read_constant_arrays
from jaxenc.job.encode import EncodeRequest
from jaxenc.job.fingerprint import Job, cutting_settings, signature
from jaxenc.job.manifest_checks import encoded_dataset
from jaxenc.job.plan import Plan
from jaxenc.job.sizes import blank_sample
from jaxenc.options import differences
from jaxenc.pipeline.run import Work
from jaxenc.sources.encoded import dataset_id, source_entry
from jaxenc.storage import failures
from jaxenc.storage.store import Store
from jaxenc.transforms.image import Decoding
from jaxenc.wording import counted

_LIMITS = {"max_pixels": Decoding.max_pixels, "download_max_bytes": Downloads.download_max_bytes}


class ReusingRequest(EncodeRequest):
    """The old dataset is opened only when there is work to do."""

    @property
    def needs_every_encoder(self) -> bool:
        return False

    def make_plan(self) -> Plan:
        sources, _ = (
            [source_entry(self._store, self._manifest, "reuse")],
            self._dtypes,
        )  # Warns before planning.
        plan = super().make_plan()
        return dataclasses.replace(plan, described=plan.described | {"sources": sources})

    def work(self, plan: Plan, numbers: Sequence[int]) -> Work:
        """Builds this host's table of the old records, unless it has one."""
        self._require_planned(plan)
        fresh, reading, then = self._maker(plan), self.settings.reading, self._manifest["job"]["settings"]
        if not self._has_digests:
            return self._work(plan, numbers, fresh, fresh.identify)
        dtypes, dataset = self._dtypes, OldDataset(self._store, self._manifest["shards"], reading.access)
        with progress.reported(self.log, f"indexing {self._store.url}") as report:
            report.noun = "shard"
            lacking = [dataset.shards[number] for number in dataset.index(report).facts["without_digests"]]
        if lost := [one for one in lacking if one["written"]]:
            self.log(
                f"warning: --reuse can't use {counted(len(lost), 'shard')} of {self._store.url}, such as "
                f"{lost[0]['file']}: their digests are missing, damaged or empty."
            )
        reuse = Reuse(
            dataset,
            self.signatures,
            dtypes,
            needs_geometry=self.encoding.geometry.record_geometry,
            retries_gone=reading.downloads.retry_urls,
            units=len(plan.units),
            earlier_cut=None if "rules" in then else signature(earlier_rules.cutting(then)),
        )
        maker = ReusingMaker(**vars(fresh), reuse=reuse)
        return self._work(plan, numbers, maker, maker.identify, maker.copy_downloads)

    def given_constants(self) -> dict[str, np.ndarray] | None:
        """The old dataset's own, so that a text model which nothing else needs isn't compiled."""
        wanted = [output for _, task in self.constants for output in task.outputs]
        arrays, job = read_constant_arrays(self._store, self._manifest), Job(**self._manifest["job"])
        if job.is_rewrite and job.settings.get("store_dtype"):  # They may have been cast from 16 bits.
            return None
        if arrays is None or not all(number in self._dtypes for number, _ in self.constants):
            return None
        if [(array.dtype.name, array.shape) for array in arrays.values()] != [spec[:2] for _, spec in wanted]:
            return None
        return {name: array for (name, _), array in zip(wanted, arrays.values(), strict=True)}

    @functools.cached_property
    def _store(self) -> Store:
        store = Store(self.settings.reuse or "")
        if os.path.realpath(store.url) == os.path.realpath(Store(self.settings.output).url):
            raise RequestError(
                "--reuse and --output are one folder. A dataset never changes, so give a new --output"
            )
        return store

    @functools.cached_property
    def _manifest(self) -> dict[str, Any]:
        store = self._store
        try:
            with failures.denial_is_a_request_error():
                manifest = encoded_dataset(store)
        except RequestError as error:
            raise RequestError(f"--reuse: {error}") from None
        if not manifest["complete"]:
            shards = counted(len(manifest["shards"]), "shard")
            self.log(f"{store.url} is unfinished, so --reuse has only its {shards}.")
        return manifest

    @property
    def _has_digests(self) -> bool:
        return any("digests" in shard for shard in self._manifest["shards"])

    def _require_planned(self, plan: Plan) -> None:
        """The work that remains must copy from what the finished shards copied from."""
        job, found = f"the job in {self.settings.output}", dataset_id(self._manifest)
        if not plan.reused:
            raise RequestError(
                f"{job} was begun without --reuse, so leave that out. {self._to_keep_the_shards}"
            )
        if plan.reused["id"] != found:
            raise RequestError(
                f"{job} was begun with --reuse={plan.reused['name']}, and {self._store.url} holds other "
                f"records than that did. {self._to_keep_the_shards}"
            )

    @functools.cached_property
    def _dtypes(self) -> dict[int, str]:
        """By number, the encoders whose outputs can be copied, with their types. It says why others can't."""
        if not self._has_digests:
            self.log(
                f"warning: nothing can be reused from {self._store.url}: it has no digests of its records."
            )
            return {}
        if "rules" not in self._manifest["job"]["settings"]:
            self.log(f"An earlier version of jaxenc made {self._store.url}. {earlier_rules.TAKEN}.")
        dtypes, reasons = {}, {}
        for number, encoder in enumerate(self.encoders):
            spec = encoder.prepare(blank_sample(self.encoding, are_clips=[True], frames=1))[0].outputs[0][1]
            if found := self._obstacles(number, spec.role, spec.dtype):
                reasons[encoder.name] = "; ".join(found)
            else:
                dtypes[number] = spec.dtype
        if not dtypes:
            self.log(
                f"warning: nothing can be reused from {self._store.url}: {next(iter(reasons.values()))}."
            )
        for name, reason in reasons.items() if dtypes else ():
            level = "warning: " if name == self.encoders[0].name else ""
            self.log(f"{level}--reuse has nothing for {name}: {reason}.")
        return dtypes

    def _obstacles(self, number: int, role: str, dtype: str) -> list[str]:
        encoder, then, now = (
            self.encoders[number],
            self._manifest["job"]["settings"],
            self.identity_of(number),
        )
        if all(then.get(name) is None for name in encoder.identity):
            return ["the old dataset was made without it"]
        found = differences({name: then.get(name) for name in now}, now)
        if found := found + (_other_cutting(then, self.job.settings) if encoder.reads_pictures else []):
            return found
        stored = {spec.dtype for spec in specs_of(self._manifest).values() if spec.role == role}
        if stored and dtype not in stored:
            return differences({"store_dtype": min(stored)}, {"store_dtype": dtype})
        return [] if "rules" in then else earlier_rules.distrust(self._manifest, encoder)


def _other_cutting(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    if "rules" not in then:  # Only its sRGB pictures are taken.
        then = {**then, "to_srgb": now["to_srgb"]}
    found = differences(cutting_settings(then), cutting_settings(now))
    for name, default in _LIMITS.items():  # A higher limit only lets more in.
        old = then.get(name, default)
        found += differences({name: old}, {name: now[name]}) if now[name] < old else []
    if then.get("transform") != now.get("transform"):
        found.append("only one of the two jobs has a transform")
    return found
