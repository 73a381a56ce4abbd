"""Keeps a closed stdout or stderr, or a reader that has left (`| head`), from changing an exit code."""

import errno
import io
import os
import sys
from typing import Any, TextIO

_READER_LEFT = (errno.EPIPE, errno.ECONNRESET, errno.EBADF)


class _Output(io.FileIO):
    """Once nobody reads it, its descriptor becomes /dev/null, for libraries and new child processes too."""

    was_terminal = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            has_hung_up = error.errno == errno.EIO and self.was_terminal
            if error.errno in _READER_LEFT or has_hung_up:
                _point_at_null(self.fileno())
            elif self.fileno() == 1:
                raise  # A result that was cut short, as by a full disk, must not pass for a whole one.
            return len(data)


def protect() -> None:
    """Replaces `sys.stdout` and `sys.stderr`. Call it before any file is opened."""
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # The next file to be opened would get this number, and what is printed with it.
            _point_at_null(descriptor)
    sys.stdout, sys.stderr = _text_stream(1, sys.stdout), _text_stream(2, sys.stderr)


def _point_at_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)


def _text_stream(descriptor: int, original: TextIO | None) -> TextIO:
    output = _Output(descriptor, "w", closefd=False)
    output.was_terminal = output.isatty()
    is_unbuffered = getattr(original, "write_through", False)  # `python -u`
    return io.TextIOWrapper(
        io.BufferedWriter(output),
        encoding=original.encoding if original else "utf-8",
        errors="backslashreplace",
        line_buffering=descriptor == 2 or output.was_terminal or is_unbuffered,
    )
