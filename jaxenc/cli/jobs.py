"""The commands that run jobs: encode, convert, rewrite and train."""

import functools
import itertools
import re
import shlex
from collections.abc import Callable
from typing import Any

from jaxenc.change.commands import run_encode, run_rewrite
from jaxenc.change.rewrite.settings import RewriteSettings
from jaxenc.cli import display
from jaxenc.cli.backend import start_backend
from jaxenc.errors import OtherJob, RequestError
from jaxenc.fetch.templates import may_hold_a_token
from jaxenc.job.runner import Outcome, run_convert
from jaxenc.job.settings import ConvertSettings, EncodeSettings
from jaxenc.storage import locations
from jaxenc.storage.redaction import bare_address, redact
from jaxenc.storage.store import Store
from jaxenc.training.settings import TrainSettings

# One config can describe a whole job, and serve each of its commands.
SHARES_CONFIGS_WITH = {"convert": (EncodeSettings,)}


def encode(settings: EncodeSettings, given: dict[str, Any]) -> int:
    start_backend(needs_devices=settings.encoding.needs_devices)
    advice = "To make a new dataset, computing only what this one can't give:\n  "
    try:
        outcome = _run(functools.partial(run_encode, settings), settings.output, "encoding")
    except OtherJob as error:
        if settings.encoded_field:  # --reuse would spare it nothing.
            raise
        raise RequestError(f"{error}.\n{advice}{_reuse_command(given)}") from None
    return int(outcome.remaining > 0)


def convert(settings: ConvertSettings) -> int:
    start_backend(needs_devices=False)
    return int(_run(functools.partial(run_convert, settings), settings.output, "converting").remaining > 0)


def rewrite(settings: RewriteSettings) -> int:
    start_backend(needs_devices=settings.text.text_model is not None)
    return int(_run(functools.partial(run_rewrite, settings), settings.output, "rewriting").remaining > 0)


def _run(job: Callable[[display.Display], Outcome], output: str, activity: str) -> Outcome:
    shown = display.Display(activity)
    try:
        outcome = job(shown)
    finally:
        shown.close()
    for line in display.summary(outcome, output):
        display.say(line)
    return outcome


def train(settings: TrainSettings) -> int:
    start_backend()
    from jaxenc.training import trainer

    trainer.train(settings, display.say)
    return 0


def _reuse_command(given: dict[str, Any]) -> str:
    """The command that makes a new dataset from a changed input, for a user whose rerun was refused.

    `given` are the refused command's flags, a config's included. Secrets in them aren't repeated.
    """
    old = given["output"].rstrip("/")
    words = ["jaxenc", "encode"]
    for name, value in (given | {"output": _next_output(old), "reuse": old}).items():
        for item in value if isinstance(value, tuple) else [value]:
            is_hidden = name == "path_template" and may_hold_a_token(item)
            hide = bare_address if locations.scheme(str(item)) == "http" else redact
            shown = shlex.quote("THE_SAME" if is_hidden else hide(str(item)))
            words.append(f"--{name}" if item is True else f"--{name}={shown}")
    return " ".join(words)


def _next_output(old: str) -> str:
    """`codes-2`, then `codes-3`: the first that holds nothing."""
    numbered = re.fullmatch(r"(.*[^/])-(\d)", old)
    stem, first = (numbered[1], int(numbered[2]) + 1) if numbered else (old, 2)
    names = (f"{stem}-{number}" for number in itertools.count(first))
    return next(name for name in names if _is_free(Store(name)))


def _is_free(store: Store) -> bool:
    return locations.local_status(store.url) is None if store.is_local else not store.names()
