"""The output of a `pipe:` command as a file whose end is only reached if the command succeeded."""

import io
import os
import selectors
import shutil
import subprocess
import tempfile
import time
from typing import Any

from jaxenc.errors import StorageError
from jaxenc.storage.redaction import PIPE_SAID

# The command runs in a process group of its own, beside a guard that waits on our end of stdin.
# However we go, SIGKILL included, that closes, and the guard takes the whole group down.
_GUARDED = 'exec 3<&0; (read _ <&3; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


class PipeReader(io.BufferedReader):
    """When its reader fails inside a `with`, a failed command takes the blame, and not the data."""

    def __init__(self, command: str, timeout: float, buffer_size: int) -> None:
        self._pipe = _Pipe(command, timeout)
        super().__init__(self._pipe, buffer_size)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, Exception) and not isinstance(error, StorageError) and not self.closed:
                self._pipe.raise_if_failing()
        finally:
            self.close()


class _Pipe(io.RawIOBase):
    def __init__(self, command: str, timeout: float) -> None:
        bash = shutil.which("bash")
        shell = [bash, "-o", "pipefail"] if bash else ["/bin/sh"]
        self._timeout, self._delivered = timeout, False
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
            if not self._delivered:
                raise self._failure("exited without any output")
        self._delivered = True
        return count

    def raise_if_failing(self) -> None:
        """Reads on a little, to see whether the command is about to exit with an error."""
        buffer, deadline = bytearray(1 << 16), time.monotonic() + 2
        for _ in range(64):
            if not self._selector.select(max(0, deadline - time.monotonic())) or not self.readinto(buffer):
                return

    def _failure(self, what: str) -> StorageError:
        size = os.fstat(self._errors.fileno()).st_size
        said = os.pread(self._errors.fileno(), 500, max(0, size - 500)).decode(errors="replace").strip()
        return StorageError(f"the command {what}." + (PIPE_SAID + said if said else ""))

    def close(self) -> None:
        if not self.closed and hasattr(self, "_selector"):
            self._selector.close()
            self._process.stdin.close()
            self._process.stdout.close()
            self._process.wait()
            self._errors.close()
        super().close()
