"""The commands that read pictures: encode, convert, preview and train."""

import os

from jaxenc.cli import display
from jaxenc.job.runner import run_job
from jaxenc.job.settings import ConvertSettings, EncodeSettings
from jaxenc.training.settings import TrainSettings

# One config can describe a whole job, and serve each of its commands.
SHARES_CONFIGS_WITH = {"convert": (EncodeSettings,)}


def start_backend(*, needs_devices: bool = True) -> None:
    if needs_devices:
        from jaxenc.models.backend import prepare_backend

        prepare_backend()
    else:  # Orbax starts a backend, which mustn't take the accelerators from a job that uses them.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


def encode(settings: EncodeSettings) -> int:
    start_backend(needs_devices=settings.encoding.model != "pixels")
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
