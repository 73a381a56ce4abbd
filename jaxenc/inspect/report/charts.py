"""A report's charts, and what they count over a sample of records."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxenc.dataset.fields import caption_field, job_settings, label_field
from jaxenc.dataset.statistics import LatentStatistics, LatentSums
from jaxenc.format.lists import is_array_list
from jaxenc.format.specs import PICTURE_ROLES, TIME, TOKEN
from jaxenc.inspect import record_text, tiles
from jaxenc.inspect.report import page
from jaxenc.inspect.report.page import Markup, Section, tag
from jaxenc.wording import counted

_MOST_BARS, _MOST_COLUMNS, _LABEL_LENGTH = 30, 50, 200
_TOKENS_A_CODE = 5  # At that many, even use leaves under 1% of the codes unseen.


class Tallies:
    def __init__(self, manifest: dict[str, Any]) -> None:
        self._manifest, settings = manifest, job_settings(manifest)
        self.records = 0
        self.caption_field = caption_field(manifest["fields"], settings)
        self.caption_lengths: list[int] = []
        """In characters."""
        self.label_field = label_field(manifest["fields"], settings)
        self.labels = collections.Counter[str]()
        self.lengths: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
        """By field and axis: a clip's frames, and an embedding's tokens."""
        self.code_counts: dict[str, np.ndarray] = {}
        self.latents: dict[str, LatentSums] = collections.defaultdict(LatentSums)

    def add(self, record: dict[str, Any]) -> None:
        self.records += 1
        if self.caption_field:
            caption = record[self.caption_field]
            captions = caption or [None] if isinstance(caption, list) else [caption]
            self.caption_lengths += (0 if it is None else len(record_text.described(it)) for it in captions)
        for name, field in self._manifest["fields"].items():
            if is_array_list(record.get(name)) and TOKEN in field["axes"]:
                self.lengths[name, TOKEN] += map(len, record[name])
        if self.label_field:
            self.labels[self._class_of(record[self.label_field])] += 1
        for name, spec in tiles.specs_in(record, self._manifest).items():
            for axis, length in zip(spec.axes, spec.shape, strict=True):
                if axis == TOKEN or (axis == TIME and spec.role in PICTURE_ROLES):
                    self.lengths[name, axis].append(length)
            if spec.role == "moments":
                self.latents[name].add(record[name])
            elif spec.role == "codes":
                self._add_codes(name, record[name])

    def _class_of(self, label: Any) -> str:
        if label is None or (isinstance(label, str) and not label):
            return "(no label)"
        name = record_text.class_name(label, self._manifest["classes"])
        if name is not None:
            return f"{label}: {name}"
        return record_text.described(record_text.shareable(label))[:_LABEL_LENGTH]

    def _add_codes(self, name: str, codes: np.ndarray) -> None:
        counts = self.code_counts.get(name, np.zeros(0, np.int64))
        size = max(self._manifest["model"].get("codebook_size") or 0, int(codes.max()) + 1)
        if len(counts) < size:
            counts = self.code_counts[name] = np.pad(counts, (0, size - len(counts)))
        np.add.at(counts, codes.ravel(), 1)


def charts(manifest: dict[str, Any], tallies: Tallies, coverage: str) -> Section:
    cards = [*_buckets(manifest), *_classes(manifest, tallies)]
    if lengths := tallies.caption_lengths:
        empty = f" Empty or absent: {lengths.count(0):,}."
        cards.append(_histogram(f"Caption lengths: {tallies.caption_field}", lengths, "characters", empty))
    for (name, axis), lengths in tallies.lengths.items():
        if min(lengths) < max(lengths):
            cards.append(
                _histogram(f"Lengths: {name}", lengths, "tokens" if axis == TOKEN else "stored frames")
            )
    cards += (_codebook_use(name, counts) for name, counts in tallies.code_counts.items())
    cards += (
        _latent_statistics(name, sums.result(tallies.records)) for name, sums in tallies.latents.items()
    )
    return Section("Charts", [tag("p", coverage), tag("div", *cards, class_="cards")])


def _card(title: str, note: str, chart: Markup) -> Markup:
    return tag("div", tag("h3", title), tag("p", note, class_="quiet"), chart, class_="card")


def _buckets(manifest: dict[str, Any]) -> Iterator[Markup]:
    listed = sorted(manifest.get("buckets") or (), key=lambda bucket: bucket["size"][1] / bucket["size"][0])
    if used := [("{}x{}".format(*bucket["size"]), bucket["count"]) for bucket in listed if bucket["count"]]:
        note = f"{len(used):,} of {len(listed):,} are used. Height x width. These counts are of all records."
        yield _card("Buckets", note, page.bar_chart(used, manifest["written"]))


def _classes(manifest: dict[str, Any], tallies: Tallies) -> Iterator[Markup]:
    if not (counts := tallies.labels.most_common()):
        return
    note = f"{counted(len(counts), 'value')} seen."
    if manifest["classes"]:
        note += f" The dataset names {counted(len(manifest['classes']), 'class', 'classes')}."
    if len(counts) > _MOST_BARS:
        note += " Below are all of them by rank, then the commonest and the rarest."
        ranks = _ranked(np.array([count for _, count in counts]), "records")
        chart = tag("div", ranks, page.bar_chart([*counts[:10], *counts[-5:]], tallies.records))
    else:
        chart = page.bar_chart(counts, tallies.records)
    yield _card(f"Classes: {tallies.label_field}", note, chart)


def _histogram(title: str, values: Sequence[int], unit: str, more: str = "") -> Markup:
    """The last column also holds the longest hundredth, which would otherwise squeeze the rest."""
    least, most, usual = min(values), max(values), math.ceil(np.percentile(values, 99))
    step = -(-(usual - least + 1) // _MOST_COLUMNS)
    counts = np.bincount((np.minimum(values, usual) - least) // step)
    starts = [least + number * step for number in range(len(counts))]
    ends = [*(start - 1 for start in starts[1:]), most]
    columns = [
        (f"{start:,} to {end:,} {unit}: {counted(count, 'record')}", count)
        for start, end, count in zip(starts, ends, counts.tolist(), strict=True)
    ]
    note = f"From {least:,} to {most:,} {unit}; the median is {np.median(values):g}.{more}"
    right = f"{usual:,} or more" if usual < most else f"{most:,}"
    return _card(title, note, page.column_chart(columns, f"{least:,}", right))


def _ranked(counts: np.ndarray, unit: str) -> Markup:
    """Counts from the largest to the smallest, several to a column."""
    columns, first = [], 1
    for part in np.array_split(np.sort(counts)[::-1], min(len(counts), _MOST_COLUMNS)):
        mean = float(part.mean())
        columns.append((f"ranks {first:,} to {first + len(part) - 1:,}: {mean:,.1f} {unit} each", mean))
        first += len(part)
    return page.column_chart(columns, f"commonest: {counts.max():,} {unit}", f"rarest: {counts.min():,}")


def _codebook_use(name: str, counts: np.ndarray) -> Markup:
    """Only the codes that occur are drawn: of a large codebook they may be too few to fill one column."""
    used, tokens = counts[counts > 0], int(counts.sum())
    shares = used / tokens
    note = (
        f"{len(used):,} of {len(counts):,} codes ({100 * len(used) / len(counts):.3g}%) occur in "
        f"{counted(tokens, 'token')}, and are ranked below. "
        f"The perplexity is {np.exp(-shares @ np.log(shares)):,.0f}."
    )
    if tokens < _TOKENS_A_CODE * len(counts):
        note += " With so few tokens for this codebook, codes are absent by chance."
    return _card(f"Codebook use: {name}", note, _ranked(used, "uses"))


def _latent_statistics(name: str, latents: LatentStatistics) -> Markup:
    mean, std = latents.mean, latents.std
    least = (mean - std).min()
    span = (mean + std).max() - least or 1
    rows = (
        (f"channel {number}", page.bar((m - s - least) / span, (m + s - least) / span), f"{m:.4g} ± {s:.4g}")
        for number, (m, s) in enumerate(zip(mean, std, strict=True))
    )
    overall = math.sqrt(np.mean(std**2) + np.var(mean))
    note = (
        "The mean and the deviation of sampled latents, before any scaling. "
        f"Over all channels: {mean.mean():.4g} ± {overall:.4g}."
    )
    return _card(f"Latent statistics: {name}", note, page.table(rows, class_="bars"))
