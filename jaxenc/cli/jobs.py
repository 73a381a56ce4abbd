"""The commands that read pictures: encode, convert, preview and train."""

from jaxenc.cli import display
from jaxenc.cli.backend import start_backend
from jaxenc.cli.preview_report import preview_lines
from jaxenc.dataset.preview import PreviewSettings
from jaxenc.dataset.preview import preview as try_job
from jaxenc.job.runner import run_job
from jaxenc.job.settings import ConvertSettings, EncodeSettings
from jaxenc.training.settings import TrainSettings

# One config can describe a whole job, and serve each of its commands.
SHARES_CONFIGS_WITH = {"convert": (EncodeSettings,)}


def encode(settings: EncodeSettings) -> int:
    start_backend(needs_devices=settings.encoding.needs_devices)
    return _run(settings)


def convert(settings: ConvertSettings) -> int:
    start_backend(needs_devices=False)
    return _run(settings)


def _run(settings: ConvertSettings) -> int:
    shown = display.Display()
    try:
        outcome = run_job(settings, shown)
    finally:
        shown.close()
    for line in display.summary(outcome, settings.output):
        display.say(line)
    return int(outcome.remaining > 0)


def train(settings: TrainSettings) -> int:
    start_backend()
    from jaxenc.training import trainer

    trainer.train(settings, display.say)
    return 0


def preview(settings: PreviewSettings) -> int:
    start_backend(needs_devices=settings.encoding.needs_devices)
    print("\n".join(preview_lines(try_job(settings, display.say), settings.grid)))
    return 0
