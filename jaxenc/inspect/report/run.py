"""`jaxenc report`: one HTML file about a dataset. It needs no network and runs no script."""

import dataclasses
from typing import Any

from jaxenc import progress
from jaxenc.dataset.reader import Dataset, open_any_output
from jaxenc.errors import RequestError, describe
from jaxenc.inspect import record_text, tiles
from jaxenc.inspect.files import OutputFile
from jaxenc.inspect.report import charts, page, sections
from jaxenc.inspect.report import settings as job_settings
from jaxenc.inspect.report.page import Markup, Section, tag
from jaxenc.inspect.report.sampling import RecordSample, group_skips
from jaxenc.job.status import read_status
from jaxenc.options import option, require_at_least, required
from jaxenc.storage import failures
from jaxenc.wording import counted

_SHOWN_FRAMES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportSettings:
    input: str = required("The output folder of a job, finished or not.")
    output: str = required("The HTML file to write.")
    samples: int = option(16, "How many records to decode and show: a quarter first, the rest at random.")
    chart_records: int = option(10_000, "The most records that are read for the charts.")
    seed: int = option(0, "Decides which records are shown and charted.")
    model: str | None = option(None, "If the dataset's own model has moved.")
    model_config: str | None = option(None, "The model's config file, if it isn't beside the weights.")

    def __post_init__(self) -> None:
        require_at_least(0, samples=self.samples, seed=self.seed)
        require_at_least(1, chart_records=self.chart_records)
        if not self.output.lower().endswith((".html", ".htm")):
            raise RequestError(f"--output={self.output}: give a file name that ends in .html")


def report(settings: ReportSettings, log: progress.Log) -> bool:
    """Returns whether everything could be read. If not, the report covers the rest."""
    with failures.denial_is_a_request_error():
        dataset = open_any_output(settings.input)
        file = OutputFile(settings.output, f"--output={settings.output}")
    manifest, store = dataset.manifest, dataset.files.store
    sample, tallies = (
        RecordSample(dataset.files, settings.chart_records, settings.seed),
        charts.Tallies(manifest),
    )
    progress.follow(lambda: progress.Status("reading records", tallies.records / (len(sample.numbers) or 1)))
    for _, record in sample.read(sample.numbers):
        tallies.add(record)
    progress.phase("reading skips")
    skips = group_skips(store, manifest, settings.seed)
    failed = [] if manifest["complete"] else read_status(store)["failures"]
    warnings = list(sections.job_warnings(store.url, manifest, failed))
    records = _records_section(dataset, sample, settings, warnings)
    damage, coverage = [*sample.damage.values(), *skips.damage], sample.describe(tallies.records)
    body = [
        sections.overview(manifest, [*damage, *warnings]),
        charts.charts(manifest, tallies, coverage),
        sections.skipped(manifest, skips),
        records,
        sections.fields(manifest),
        job_settings.section(manifest),
    ]
    file.write(page.document(store.url.rpartition("/")[2] or store.url, body))
    for kind, lines in (("warning", warnings), ("damaged", damage)):
        for line in lines:
            log(f"{kind}: {line.rstrip('.')}.")
    log(f"Wrote {settings.output}. {coverage}")
    return not damage


def _records_section(
    dataset: Dataset, sample: RecordSample, settings: ReportSettings, warnings: list[str]
) -> Section:
    """The records are decoded if the model can be had. What goes wrong is added to `warnings`."""
    numbers, tokenizer = sample.to_show(settings.samples), None
    if numbers and dataset.manifest["model"]:
        progress.phase("loading the model")
        try:
            tokenizer = dataset.tokenizer(settings.model, config=settings.model_config)
        except Exception as error:  # A moved file, no network, a busy device: the rest is still of use.
            warnings.append(f"No picture is decoded, since the model can't be loaded: {describe(error)}")
    elif settings.model or settings.model_config:
        warnings.append("--model and --model_config had no effect: there is nothing to decode")
    cards: list[Markup] = []
    for number, record in sample.read(numbers):
        progress.phase("decoding", len(cards) / len(numbers))
        specs, shown = tiles.specs_in(record, dataset.manifest), []
        views = list(tiles.encoded_views(record, specs))
        try:
            for view in views:
                if tokenizer:
                    shown += tiles.frame_tiles(view, view.decoded(tokenizer), _SHOWN_FRAMES // len(views))
        except Exception as error:
            warnings.append(f"Record {number} can't be decoded: {describe(error)}")
        cards.append(_card(number, record, [*shown, *tiles.unencoded_tiles(record, specs)], dataset.manifest))
    note = f"{len(cards):,} of {counted(len(dataset), 'record')}"
    if 0 < len(cards) < len(dataset):
        note += ": the first few, and then a seeded random sample"
    return Section("Records", [tag("p", f"{note}."), tag("div", *cards, class_="cards")])


def _card(number: int, record: dict[str, Any], shown: list[tiles.Tile], manifest: dict[str, Any]) -> Markup:
    values = {name: record_text.shareable(value) for name, value in record.items() if name != "key"}
    return tag(
        "div",
        tag("h3", tag("span", f"#{number} ", class_="quiet"), tag("bdi", record["key"])),
        tag("div", *(page.figure(*tile) for tile in shown), class_="pictures"),
        page.table(record_text.field_texts(values, manifest).items()),
        class_="card wide" if len(shown) > 2 else "card",
    )
