"""Builds and runs `gcloud compute tpus` commands. No local shell ever sees one."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from jaxenc.errors import RequestError, UnitError
from jaxenc.tpu.settings import Address

# The API's answers that a retry won't change. No capacity and no quota may pass, so they aren't here.
_REFUSALS = re.compile(r"INVALID_ARGUMENT|PERMISSION_DENIED|NOT_FOUND|UNAUTHENTICATED|gcloud auth login")
_BAD_USAGE = 2


class Result(NamedTuple):
    status: int
    output: str
    errors: str

    @property
    def complaint(self) -> str:
        _, error, after = self.errors.partition("ERROR: ")
        return " ".join((after if error else self.errors).split())[-800:] or f"status {self.status}"

    def raise_if_failed(self, what: str) -> None:
        """Only for calls to the API: the status and the words of `ssh` are the remote command's."""
        if self.status:
            is_wrong = self.status == _BAD_USAGE or _REFUSALS.search(self.errors)
            raise (RequestError if is_wrong else UnitError)(f"gcloud couldn't {what}: {self.complaint}")


def command(address: Address, *words: str) -> list[str]:
    return ["gcloud", "compute", "tpus", *words, *address.flags, "--quiet"]


def run(words: Sequence[str], timeout: float | None, *, folder: str | None = None) -> Result:
    try:
        # A session of its own, so that the ssh processes under it can be ended with it.
        process = subprocess.Popen(
            words,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except FileNotFoundError:
        raise RequestError("gcloud isn't on the PATH; install the Google Cloud CLI and log in") from None
    except OSError as error:  # This machine is short of memory or descriptors, which may pass.
        return Result(1, "", f"gcloud couldn't be started: {error}")
    with process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                return Result(1, "", f"no answer in {timeout} s")
            raise
    return Result(process.returncode, output, errors)
