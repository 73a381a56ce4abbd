"""Ctrl-C and SIGTERM, which mean the same: stop soon, and lose nothing that is finished."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)


def interrupt_on_stop() -> None:
    """Either signal raises KeyboardInterrupt."""
    if threading.current_thread() is threading.main_thread():
        for number in _STOPS:
            signal.signal(number, signal.default_int_handler)
        sys.unraisablehook = _interrupt_again


def _interrupt_again(unraisable: Any) -> None:
    """Python drops an exception in a finalizer or a garbage collector's callback, of which JAX has one."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM])
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)


@contextlib.contextmanager
def noting_stop() -> Iterator[list[int]]:
    """Within, the first signal only lands in the list. A second Ctrl-C raises KeyboardInterrupt."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, note) for number in _STOPS} if is_main else {}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
