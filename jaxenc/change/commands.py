"""The jobs that may start from an earlier dataset."""

import functools

from jaxenc.change.reuse.request import ReusingRequest
from jaxenc.change.rewrite.request import request_of
from jaxenc.change.rewrite.settings import RewriteSettings
from jaxenc.job.encode import CallerCode, EncodeRequest
from jaxenc.job.imports import ImportRequest
from jaxenc.job.runner import Outcome, run_job
from jaxenc.job.settings import EncodeSettings
from jaxenc.job.worker import Reporter


def run_encode(settings: EncodeSettings, reporter: Reporter, code: CallerCode | None = None) -> Outcome:
    of_pictures = EncodeRequest if settings.reuse is None else ReusingRequest
    kind = of_pictures if settings.encoded_field is None else ImportRequest
    return run_job(settings, reporter, functools.partial(kind.of, settings, reporter.log, code))


def run_rewrite(settings: RewriteSettings, reporter: Reporter) -> Outcome:
    return run_job(settings.as_job(), reporter, functools.partial(request_of, settings, reporter.log))
