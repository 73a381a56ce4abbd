"""The output of a `pipe:` command as a file whose end is only reached if the command succeeded."""

import io
import os
import selectors
import shutil
import subprocess
import tempfile
from typing import Any

from jaxenc.errors import UnitError
from jaxenc.storage.locations import PIPE_SAID

# The command runs in a process group of its own, beside a guard that waits on our end of stdin.
# However we go, SIGKILL included, that closes, and the guard takes the whole group down.
_GUARDED = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


class Pipe(io.RawIOBase):
    def __init__(self, command: str, timeout: float) -> None:
        bash = shutil.which("bash")
        shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
        self._timeout = timeout
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - Closed with this file.
        process: Any = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDED, "sh", *shell, "-c", command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            start_new_session=True,
        )
        self._process = process
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._process.stdout, selectors.EVENT_READ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._selector.select(self._timeout):
            raise self._failure(f"printed nothing for {self._timeout:g} s (see --read_timeout)")
        count: int = self._process.stdout.readinto(buffer)
        if not count:
            try:
                status = self._process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise self._failure("closed its output but didn't exit") from None
            if status:
                raise self._failure(f"exited with status {status}")
        return count

    def _failure(self, what: str) -> UnitError:
        size = os.fstat(self._errors.fileno()).st_size
        said = os.pread(self._errors.fileno(), 500, max(0, size - 500)).decode(errors="replace").strip()
        return UnitError(f"the command {what}." + (PIPE_SAID + said if said else ""))

    def close(self) -> None:
        if not self.closed and hasattr(self, "_selector"):
            self._selector.close()
            self._process.stdin.close()
            self._process.stdout.close()
            self._process.wait()
            self._errors.close()
        super().close()
