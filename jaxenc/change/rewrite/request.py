"""The request that `rewrite`'s flags make of its inputs."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc import progress
from jaxenc.change.rewrite import merge, text
from jaxenc.change.rewrite.original import Original
from jaxenc.change.rewrite.rewriter import FLOAT_ROLES, Rewriter
from jaxenc.change.rewrite.settings import RewriteSettings
from jaxenc.errors import RequestError, SampleError, UnitError
from jaxenc.format import floats
from jaxenc.job.constants import read_constant_arrays
from jaxenc.job.fingerprint import RULES, Job
from jaxenc.job.plan import Plan, RecordSize
from jaxenc.job.request import Request
from jaxenc.job.sizes import task_bytes
from jaxenc.models.text.settings import CAPTION_FLAGS
from jaxenc.pipeline.record import source_name
from jaxenc.pipeline.run import Work
from jaxenc.progress import Log
from jaxenc.sources.base import Context, Input, Unit
from jaxenc.sources.encoded import Encoded
from jaxenc.sources.joins.join import Exclusions
from jaxenc.sources.joins.source import joined_fields
from jaxenc.sources.reader import Reader, Tally
from jaxenc.storage.locations import short_hash
from jaxenc.storage.store import Store
from jaxenc.survey import matching
from jaxenc.survey.first_samples import name_hint
from jaxenc.transforms.layout import Layout

_OF_ONE_RUN = ("where", "limit", "shard_size", "join", "match_by", "match_prefix", "keep", "drop", "classes")
_INPUTS_MEASURED, _RECORDS_MEASURED = 4, 32


@dataclasses.dataclass(kw_only=True)
class RewriteRequest(Request):
    rewriter: Rewriter
    may_filter: bool
    entries: dict[str, Any]
    """For the manifest."""
    context: Context
    carried: dict[str, np.ndarray]
    """The constants that come from the inputs."""

    @property
    def has_constants(self) -> bool:
        return bool(self.constants or self.carried)

    def given_constants(self) -> dict[str, np.ndarray] | None:
        return self.carried or None

    def make_plan(self) -> Plan:
        sources = [Encoded(one, self.context) for one in self.inputs]
        units = [unit for number, source in enumerate(sources) for unit in source.split(number)]
        with progress.reported(self.log, "matching the records' names") as report:
            context = dataclasses.replace(self.context, progress=report)
            units = matching.with_rules(self.inputs, units, context)
        size = self._record_size(units)
        return Plan(
            self.job,
            self.entries,
            [(input.name, input.format) for input in self.inputs],
            units,
            Layout(),
            list(self.context.classes),
            buckets=list(self.rewriter.buckets) or None,
            record_size=size._replace(least=0) if self.may_filter else size,
        )

    def _record_size(self, units: Sequence[Unit]) -> RecordSize:
        """If arrays come, go or are cast, it rewrites the first records of some inputs to find out."""
        rewriter, sizes = self.rewriter, list[int]()
        originals = rewriter.inputs.values()
        each = sum(it.bytes for it in originals) // sum(it.manifest["written"] for it in originals)
        if not (rewriter.embed or rewriter.store_dtype or self.fields.keep or self.fields.drop):
            return RecordSize(each, each)
        reader = Reader(self.inputs, self.context)
        first_units = {unit.input: unit for unit in reversed(units) if unit.size}
        for unit in list(first_units.values())[-_INPUTS_MEASURED:]:
            # The job itself reports what is damaged.
            with contextlib.suppress(UnitError), contextlib.closing(reader.samples(0, unit, Tally())) as some:
                for sample in itertools.islice(some, _RECORDS_MEASURED):
                    with contextlib.suppress(SampleError):
                        if record := rewriter.rewritten(sample):
                            sizes.append(len(record.data) + task_bytes(task for _, task in record.tasks))
        return RecordSize.of(sizes) if sizes else RecordSize(each)

    def work(self, plan: Plan, numbers: Sequence[int]) -> Work:
        context = dataclasses.replace(self.context, classes=tuple(plan.classes))
        return Work(*self._numbered_inputs(plan, numbers), context, (), self.rewriter)


def request_of(settings: RewriteSettings, log: Log) -> RewriteRequest:
    """Raises RequestError for whatever the manifests and the joined files show to be wrong."""
    job_settings, originals = settings.as_job(), merge.open_originals(settings.input)
    if settings.text.caption_lines and any(
        it.settings.get("byt5_length") and it.stored_name("input_ids") in it.fields.keys() - settings.drop
        for it in originals
    ):
        raise RequestError("ByT5 ids are of one caption a record, so --caption_lines needs them in --drop")
    reading, store_dtype = job_settings.reading, settings.store_dtype
    model, buckets = merge.merged_model(originals), merge.merged_buckets(originals, log)
    sources = merge.merged_sources(originals, log)
    classes = list(reading.listed_classes) or merge.merged_classes(originals, log)
    context = dataclasses.replace(
        reading.context(Layout(), classes, salvage=settings.skip_bad_shards),
        stored_fields=frozenset(name for original in originals for name in original.fields),
    )
    with progress.reported(log, "indexing the joined files"):
        joined = joined_fields(context)
    _require_known(settings, {"key", *(context.stored_fields or ()), *joined})
    for original in originals:
        original.choose_fields(joined, settings.fields)
    if settings.text.text_model:
        embeddings = text.computed_anew(settings, originals, log)
    else:
        embeddings = text.carried_over(settings, originals, joined)
    merge.require_alike_fields(originals, casts=bool(store_dtype), log=log)
    merge.require_alike_labels(originals, classes)
    has_floats = any(spec.role in FLOAT_ROLES for it in originals for spec in it.specs.values())
    if store_dtype and not embeddings.encoder and not has_floats:
        log("warning: --store_dtype has no effect, since there are no moments, embeddings or features.")
        store_dtype = None
    left_out = (*_OF_ONE_RUN, *text.TEXT_SETTINGS, *CAPTION_FLAGS)
    identity = {name: value for name, value in originals[0].settings.items() if name not in left_out}
    identity |= {**embeddings.settings, **merge.merged_naming(originals, settings.fields.new_names)}
    identity |= {"store_dtype": store_dtype} if store_dtype else {}
    identity |= _caption_settings(settings, originals, identity)
    identity["rewrite"] = {"rules": RULES} | _identity(settings, originals, context)
    caption_field, label = (
        source_name(settings.text.text_field, settings.fields),
        originals[0].stored_name("label"),
    )
    rewriter = Rewriter(
        inputs={original.source["name"]: original for original in originals},
        condition=reading.condition(),
        text_encoding=settings.text_encoding,
        fields=settings.fields,
        store_dtype=store_dtype,
        buckets=buckets,
        stride=model["stride"],
        embed=embeddings.encoder.prepare if embeddings.encoder else None,
        captions=settings.text.captions(caption_field, classes, label),
        text_signature=embeddings.signature,
    )
    return RewriteRequest(
        settings=job_settings,
        inputs=[Input(name, "encoded", name) for name in rewriter.inputs],
        job=Job.of("encode", identity),
        log=log,
        encoders=[embeddings.encoder] if embeddings.encoder else [],
        fields=settings.fields,
        may_filter=bool(settings.joins.excluded or settings.where),
        rewriter=rewriter,
        entries={"model": model, **embeddings.entries, "sources": sources},
        context=context,
        carried=_carried(originals, store_dtype),
    )


def _caption_settings(
    settings: RewriteSettings, originals: Sequence[Original], identity: Mapping[str, Any]
) -> dict[str, Any]:
    """What the captions have last been through: what all the inputs' have, unless it is given anew."""
    first, *others = (it.settings for it in originals)
    shared = {
        name: first[name]
        for name in CAPTION_FLAGS
        if name in first and all(first[name] == it.get(name) for it in others)
    }
    found = shared | settings.text.caption_settings
    if "text_field" in identity:  # That of the embeddings stands.
        return found | {"text_field": identity["text_field"]}
    field = originals[0].text_field
    return {"text_field": originals[0].kept.get(field, field)} | found if found else {}


def _require_known(settings: RewriteSettings, known: set[str]) -> None:
    fields, text = settings.fields, settings.text
    new = set(fields.new_names.values())
    outputs = {f"{text.text_field}_{end}" for end in ("embedding", "pooled") if text.text_model}
    named = [("keep", fields.keep, new), ("drop", fields.drop, new), ("rename", fields.new_names, outputs)]
    unknown = [(flag, name) for flag, names, others in named for name in names if name not in known | others]
    spelled = {name.lower() for name in known}
    for name, flag in (settings.as_job().reading.names_used() | text.names_used()).items():
        is_new = name == text.text_field and name in new
        # Any name may be a key of `metadata`.
        if not {name.lower(), name.lower().partition(".")[0], "metadata"} & spelled and not is_new:
            unknown.append((flag, name))
    for flag, name in unknown:
        hint = name_hint(name, known, sorted(known))
        raise RequestError(f"--{flag}: the records have no field {name!r}; {hint}")


def _identity(settings: RewriteSettings, originals: Sequence[Original], context: Context) -> dict[str, Any]:
    """The condition and the list may quote what is being taken down, so only their hashes are stored."""
    identity = {"input": [it.source["id"] for it in originals], **settings.as_job().reading.identity()}
    identity |= {"keep": settings.keep, "drop": settings.drop, "rename": settings.rename}
    identity |= settings.text.caption_settings
    if settings.where:
        identity["where"] = f"a condition (hash {short_hash(settings.where)})"
    if spec := settings.joins.excluded:
        identity["exclude"] = Exclusions(spec, 0, context).identity()
    return {name: value for name, value in identity.items() if value}


def _carried(originals: Sequence[Original], dtype: str | None) -> dict[str, np.ndarray]:
    for original in originals:
        if wanted := [name for name in original.manifest.get("constants", {}) if name in original.kept]:
            store = Store(original.url)
            if (arrays := read_constant_arrays(store, original.manifest)) is None:
                raise RequestError(
                    f"{store.path('constants')} is damaged; give --text_model to compute it anew"
                )
            carried = {}
            for name in wanted:
                if (array := floats.cast(arrays[name], dtype or arrays[name].dtype.name)) is None:
                    raise RequestError(f"{name} doesn't fit in {dtype}; leave --store_dtype out")
                carried[original.kept[name]] = array
            return carried
    return {}
