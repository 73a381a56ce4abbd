"""The sections of a report that come from the manifest and the skip lists."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxenc.dataset.reader import describe_unfinished
from jaxenc.inspect import record_text
from jaxenc.inspect.report import page
from jaxenc.inspect.report.page import Section, tag
from jaxenc.inspect.report.sampling import Skips
from jaxenc.wording import byte_size, counted

_MOST_REASONS, _MOST_WARNINGS = 30, 20
_COUNTS = ("written", "filtered", "skipped", "reused")

Manifest = dict[str, Any]


def job_warnings(url: str, manifest: Manifest, failures: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if not manifest["complete"]:
        yield describe_unfinished(url, manifest)
    yield from (f"{failure['input']} failed: {failure['reason']}" for failure in failures)
    lost = (shard for shard in manifest["shards"] if shard.get("lost"))
    yield from (f"Only part of {shard['input']} could be read: {shard['lost']}" for shard in lost)


def overview(manifest: Manifest, warnings: Sequence[str]) -> Section:
    counts = {name: f"{manifest[name]:,}" for name in _COUNTS if isinstance(manifest.get(name), int)}
    shards, _, noun = counted(len(manifest["shards"]), "shard").partition(" ")
    counts[noun] = shards
    counts["on disk"] = byte_size(sum(shard["bytes"] for shard in manifest["shards"]))
    shown = [f"{warning.rstrip('.')}." for warning in warnings[:_MOST_WARNINGS]]
    if len(warnings) > len(shown):
        shown.append(f"And {len(warnings) - len(shown):,} more.")
    shown += record_text.note_lines(manifest)
    figures = (tag("div", tag("b", count), name) for name, count in counts.items())
    parts = [tag("p", _contents(manifest)), tag("div", *figures, class_="counts")]
    return Section("Overview", [*parts, *(tag("p", line, class_="warning") for line in shown)])


def _contents(manifest: Manifest) -> str:
    if not manifest["job"]:
        return "The job has no plan yet."
    if not (model := manifest["model"]):
        return "Undecoded samples, packed by jaxenc convert."
    kind = {"vq": "Codes", "kl": "Latent moments"}.get(model["kind"], "Pixels")
    text = (
        f", and text embeddings from {manifest['text_model']['name']}" if manifest.get("text_model") else ""
    )
    return f"{kind} from the model {model['name']}{text}."


def skipped(manifest: Manifest, skips: Skips) -> Section:
    total = manifest["skipped"]
    if not total:
        return Section("Skips", [tag("p", "No sample was skipped.")])
    note = f"Skipped: {counted(total, 'sample')}."
    if skips.read < total:
        note += f" The counts below are of a sample of {skips.read:,} of them."
    kinds = sorted(skips.kinds.items(), key=lambda item: -item[1].count)
    shown, rest = kinds[:_MOST_REASONS], sum(kind.count for _, kind in kinds[_MOST_REASONS:])
    counts = [(name, kind.count) for name, kind in shown] + ([("rarer reasons", rest)] if rest else [])
    examples = page.table((one for _, kind in shown for one in kind.examples), ("Key", "Input", "Reason"))
    parts = [tag("p", f"{note} jaxenc status --skipped lists them all."), page.bar_chart(counts, skips.read)]
    return Section("Skips", [*parts, tag("p", tag("b", "Examples")), examples])


def fields(manifest: Manifest) -> Section:
    rows = (
        (
            name,
            record_text.field_type(field),
            ", ".join(filter(None, field.get("axes", ()))),
            f"{field['count']:,}",
        )
        for name, field in manifest["fields"].items()
    )
    return Section("Fields", [page.table(rows, ("Field", "Type", "Axes", "Records"))])
