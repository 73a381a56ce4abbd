"""The commands that show what a job makes: preview, decode, report and show."""

import time

from jaxenc.cli import display, progress
from jaxenc.cli.backend import start_backend
from jaxenc.dataset.reader import describe_unfinished
from jaxenc.inspect import decode as decoding
from jaxenc.inspect import show as showing
from jaxenc.inspect.preview import run as previewing
from jaxenc.inspect.report import run as reporting


def preview(settings: previewing.PreviewSettings) -> int:
    started = time.perf_counter()
    start_backend(needs_devices=settings.encoding.needs_devices)
    lines = previewing.preview(settings, display.say, time.perf_counter() - started)
    progress.close()
    print(progress.printable("\n".join(lines)))
    return 0


def decode(settings: decoding.DecodeSettings) -> int:
    start_backend()
    display.say(decoding.decode(settings, display.say))
    return 0


def report(settings: reporting.ReportSettings) -> int:
    start_backend(needs_devices=settings.samples > 0)
    return 0 if reporting.report(settings, display.say) else 1


def show(settings: showing.ShowSettings) -> int:
    manifest, records = showing.chosen_records(settings)
    if not manifest["complete"]:
        unfinished = describe_unfinished(settings.input, manifest)
        display.say(f"warning: {unfinished}. Until then, records' numbers may change.")
    for number, record in records:
        print(showing.as_json(number, record) if settings.json else showing.as_text(number, record, manifest))
    return 0
