"""`rewrite` as a job: its flags, and the request that they make of the inputs' manifests."""

import dataclasses
import difflib
import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.format.specs import stored_bytes
from jaxenc.job import exclusions, merge
from jaxenc.job.constants import read_constant_arrays
from jaxenc.job.fingerprint import Job
from jaxenc.job.merge import Part
from jaxenc.job.plan import Plan
from jaxenc.job.request import Request, plain
from jaxenc.job.rewrite_text import TextChange
from jaxenc.job.settings import ConvertSettings, Encoding, Hosts
from jaxenc.models.text.settings import TextSettings
from jaxenc.options import option, required
from jaxenc.pipeline.input_settings import InputSettings
from jaxenc.pipeline.rewrite import FLOAT_ROLES, Rewriter, Stored
from jaxenc.pipeline.run import Work
from jaxenc.sources import progress
from jaxenc.sources.base import Input
from jaxenc.sources.encoded import Encoded, dataset_id, source_entry, stored_name
from jaxenc.sources.joins import Joins
from jaxenc.sources.joins.join import caption_column
from jaxenc.sources.joins.source import joined_fields
from jaxenc.storage.streams import Access
from jaxenc.transforms.fields import Fields
from jaxenc.transforms.layout import Layout
from jaxenc.transforms.pictures import GEOMETRY_FIELDS
from jaxenc.transforms.video import Timing

Log = Callable[[str], None]

_NOT_INHERITED = ("where", "limit", "shard_size", "join", "keep", "drop")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewriteSettings:
    input: tuple[str, ...] = required("An encoded dataset. Repeat it to merge datasets of one tokenizer.")
    output: str = required("The new dataset's folder or gs:// path. Give it again to resume.")
    exclude: str | None = option(None, "A file of keys, one a line, whose records are left out.")
    where: str | None = option(None, "Keep the records for which this holds: 'a < 1 and b != null'.")
    joins: Joins = dataclasses.field(default_factory=Joins)
    keep: tuple[str, ...] = option((), "Keep only these fields, besides the key and those that jaxenc made.")
    drop: tuple[str, ...] = option((), "Drop these fields.")
    rename: tuple[str, ...] = option((), "OLD=NEW, for a field.")
    text: TextSettings = dataclasses.field(default_factory=TextSettings)
    precision: Literal["auto", "exact", "fast"] = option("auto", "For --text_model. auto: exact on a CPU.")
    store_dtype: Literal["float32", "float16"] | None = option(
        None, "For moments, embeddings and features. By default they keep theirs."
    )
    shard_size: int | None = option(None, "The most records in a shard. By default, one for each old shard.")
    text_encoding: str | None = option(None, "That of --join and --exclude, if it isn't Unicode.")
    # The pictures may be gone, so no record is given up unasked.
    max_loss: float = option(0.0, "A shard fails if more than this share of its records is skipped.")
    skip_bad_shards: bool = option(False, "Keep what can be read of a damaged shard, and count it as done.")
    loader_workers: int | None = option(None, "Loader processes; 0 loads in threads. By default as needed.")
    access: Access = dataclasses.field(default_factory=Access)
    hosts: Hosts = dataclasses.field(default_factory=Hosts)

    def __post_init__(self) -> None:
        self.as_job()
        if self.precision != "auto" and not self.text.text_model:
            raise RequestError("--precision has no effect without --text_model")

    def as_job(self) -> ConvertSettings:
        shared = ("input", "where", "shard_size", "text_encoding", "joins", "access")
        return ConvertSettings(
            reading=InputSettings(**{name: getattr(self, name) for name in shared}),
            output=self.output,
            max_loss=1.0 if self.skip_bad_shards else self.max_loss,
            skip_bad_shards=self.skip_bad_shards,
            loader_workers=self.loader_workers,
            hosts=self.hosts,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewriteRequest(Request):
    parts: Sequence[Part]
    rewriter: Rewriter
    entries: dict[str, Any]
    """For the manifest."""
    classes: list[str]
    carried: dict[str, np.ndarray]
    """The constants that come from the inputs."""

    @property
    def has_constants(self) -> bool:
        return bool(self.constants or self.carried)

    @property
    def given_constants(self) -> dict[str, np.ndarray] | None:
        return self.carried or None

    def make_plan(self, log: Log) -> Plan:
        context = self.settings.reading.context()
        units = [
            unit for number, one in enumerate(self.inputs) for unit in Encoded(one, context).split(number)
        ]
        manifests = [part.manifest for part in self.parts]
        size = sum(shard["bytes"] for one in manifests for shard in one["shards"])
        each = size // max(1, sum(one["written"] for one in manifests))
        is_new = self.rewriter.buckets or self.encoders or self.rewriter.store_dtype == "float16"
        return Plan(
            self.job,
            self.entries,
            [(input.name, input.format) for input in self.inputs],
            units,
            Layout(),
            self.classes,
            buckets=list(self.rewriter.buckets) or None,
            format_version=max(2 if is_new else 1, *(one["format_version"] for one in manifests)),
            sample_bytes=each,
            kept_bytes=each,
        )

    def other_statistics(self, plan: Plan) -> list[str]:
        return []

    def work(self, plan: Plan, indices: Sequence[int]) -> Work:
        context = self.settings.reading.context(
            plan.layout, plan.classes, salvage=self.settings.skip_bad_shards
        )
        units = [(index, plan.units[index]) for index in indices]
        return Work(units, dict(enumerate(self.inputs)), context, self.rewriter).only(units)

    def encoded_bytes(self, plan: Plan) -> int:
        return sum(stored_bytes(spec) for _, task in self.constants for _, spec in task.outputs)


def request_of(settings: RewriteSettings, log: Log) -> RewriteRequest:
    """Raises RequestError for whatever the manifests and the joined files show to be wrong."""
    job_settings, parts = settings.as_job(), merge.open_parts(settings.input)
    reading, fields = (
        job_settings.reading,
        Fields(keep=settings.keep, drop=settings.drop, rename=settings.rename),
    )
    sources = [source_entry(*part, "rewrite") for part in parts]
    inputs = [Input(source["name"], "encoded", source["name"]) for source in sources]
    model, buckets = merge.merged_model(parts, log), merge.merged_buckets(parts, log)
    classes = merge.merged_classes(parts, fields.is_kept, log)
    with progress.reported(log, "indexing the joined files"):
        joined = joined_fields(reading.context(classes=classes))
    every = [_names(part, joined) for part in parts]
    _require_known(settings, fields, {name for names in every for name in names})
    stored = [_stored(part) for part in parts]
    kept = [_kept(part, one, names, fields) for part, one, names in zip(parts, stored, every, strict=True)]
    text = TextChange.of(settings.text, settings.precision, settings.store_dtype, fields, parts, log)
    text.require_no_stale_embedding(parts, kept, every)
    kept = [text.without_replaced(one, names) for one, names in zip(stored, kept, strict=True)]
    merge.require_alike_fields(list(zip(parts, kept, strict=True)), casts=bool(settings.store_dtype), log=log)
    floats = [spec for part in parts for spec in part.specs.values() if spec.role in FLOAT_ROLES]
    store_dtype = settings.store_dtype if floats or text.encoders else None
    if settings.store_dtype and not store_dtype:
        log(
            "warning: --store_dtype has no effect, since the records hold no moments, embeddings or features."
        )
    with progress.reported(log, "reading the records' keys"):
        lines = (
            exclusions.read_keys(settings.exclude, settings.text_encoding, reading.access)
            if settings.exclude is not None
            else None
        )
        excluded = (
            frozenset[str]() if lines is None else exclusions.matched(lines, parts, reading.access, log)
        )
        exclusions.warn_of_shared_keys(parts, reading.access, log)

    identity = {name: value for name, value in parts[0].settings.items() if name not in _NOT_INHERITED}
    identity = text.settings(identity, parts, kept) | {"rename": _composed(parts[0], fields)}
    identity |= {"store_dtype": store_dtype} if store_dtype else {}
    identity["rewrite"] = {
        "input": [dataset_id(part.manifest) for part in parts],
        "exclude": None if lines is None else exclusions.identity(frozenset(lines)),
        # It may quote what is being taken down.
        "where": settings.where
        and f"a condition (hash {hashlib.sha256(settings.where.encode(errors='replace')).hexdigest()[:16]})",
        **{
            name: getattr(settings, name)
            for name in ("keep", "drop", "rename", "shard_size", "text_encoding")
        },
        **settings.joins.identity(),
    }
    rewriter = Rewriter(
        inputs={
            input.name: one._replace(same_text_model=text.is_that_of(part))
            for input, one, part in zip(inputs, stored, parts, strict=True)
        },
        excluded=excluded,
        condition=reading.condition(),
        text_encoding=settings.text_encoding,
        fields=fields,
        store_dtype=store_dtype,
        buckets=buckets or (),
        stride=model["stride"],
        embed=text.encoders[0].prepare if text.encoders else None,
        text_signature=text.signature,
    )
    return RewriteRequest(
        job_settings,
        inputs,
        Encoding(model="", fields=fields, text=settings.text),
        text.encoders,
        Job("encode", plain(identity)),
        parts=parts,
        rewriter=rewriter,
        entries={"model": model, **text.described(parts, kept), "sources": sources},
        classes=classes,
        carried=_carried(parts, kept, store_dtype),
    )


def _names(part: Part, joined: Collection[str]) -> dict[str, bool]:
    """The fields that its records will have, each with whether a join gives it."""
    fields = part.manifest["fields"]
    caption = caption_column({name: it for name, it in fields.items() if it["type"] == "text"}) or "caption"
    given = [caption if name == "caption" else name for name in joined]
    if clash := sorted(part.specs.keys() & given):
        raise RequestError(f"--join would replace {clash[0]}, which came from the pictures")
    return dict.fromkeys(["key", *fields], False) | dict.fromkeys(given, True)


def _require_known(settings: RewriteSettings, fields: Fields, known: set[str]) -> None:
    """The manifests list every field, so a name that they lack is a mistake."""
    new = set(fields.new_names.values())
    outputs = {
        f"{settings.text.text_field}_{end}" for end in ("embedding", "pooled") if settings.text.text_model
    }
    named = [("keep", fields.keep, new), ("drop", fields.drop, new), ("rename", fields.new_names, outputs)]
    for flag, names, others in named:
        for name in names:
            if name not in known | others:
                _refuse_name(flag, name, known)
    spelled = {name.lower() for name in known}
    for name, flag in (settings.as_job().reading.names_used() | settings.text.names_used()).items():
        # Any name may be a key of `metadata`.
        if not {name.lower(), name.lower().partition(".")[0], "metadata"} & spelled and name not in new:
            _refuse_name(flag, name, known)


def _refuse_name(flag: str, name: str, known: set[str]) -> None:
    near = difflib.get_close_matches(name, known, 1)
    hint = f"did you mean {near[0]!r}?" if near else f"they have {', '.join(sorted(known)[:50])}"
    raise RequestError(f"--{flag}: the records have no field {name!r}; {hint}")


def _stored(part: Part) -> Stored:
    manifest, settings = part.manifest, part.settings
    own = [*GEOMETRY_FIELDS] if settings.get("record_geometry") else []
    own += Timing._fields if settings.keys() & {"fps", "clips", "clip_times", "input_fps"} else ()
    ids, length = stored_name(manifest, "input_ids"), settings.get("byt5_length")
    return Stored(
        specs=part.specs,
        own=frozenset(
            [name for name, spec in part.specs.items() if spec.role != "mask"]
            + [stored_name(manifest, name) for name in own]
            + ([ids] if length else [])
        ),
        text_field=(manifest.get("text_model") or {}).get("text_field"),
        same_text_model=False,
        byt5=(_byt5_caption(part), ids, length) if length else None,
    )


def _byt5_caption(part: Part) -> str:
    """As `Fields.select` chose it: the field that was renamed to `caption`, or else the caption."""
    return "caption" if "caption" in part.manifest["fields"] else stored_name(part.manifest, "caption")


def _kept(part: Part, stored: Stored, names: Collection[str], fields: Fields) -> dict[str, str]:
    """The new name of each field that stays."""
    kept = {name: fields.new_names.get(name, name) for name in names if stored.keeps(name, fields)}
    taken = list(kept.values())
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise RequestError(
            f"--rename: {part.store.url} already has a field {twice[0]!r}; rename or drop that too"
        )
    return kept


def _composed(part: Part, fields: Fields) -> list[str]:
    """From the names that the fields had when they were encoded to those that they have now."""
    first = Fields(rename=tuple(part.settings.get("rename", ()))).new_names
    later = {
        old: new for old, new in fields.new_names.items() if old not in first.values() and old not in first
    }
    names = {old: fields.new_names.get(new, new) for old, new in first.items()} | later
    return [f"{old}={new}" for old, new in names.items()]


def _carried(
    parts: Sequence[Part], kept: Sequence[dict[str, str]], dtype: str | None
) -> dict[str, np.ndarray]:
    for (store, manifest), names in zip(parts, kept, strict=True):
        if wanted := [name for name in manifest.get("constants", {}) if name in names]:
            if (arrays := read_constant_arrays(store, manifest)) is None:
                raise RequestError(
                    f"{store.path('constants')} is damaged; give --text_model to compute it anew"
                )
            return {names[name]: arrays[name].astype(dtype or arrays[name].dtype) for name in wanted}
    return {}
