"""An ordered, bounded, parallel map."""

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], threads: int, *, group: int = 1, depth: int = 4
) -> Generator[R, None, None]:
    """Yields `function(item)` in order, at most `depth` groups of items ahead for each thread.

    If `items` raises, the results for the items before come first.
    """
    if threads <= 1:
        yield from map(function, items)
        return
    pending: collections.deque[Future[list[R]]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    remaining, failure = iter(items), None
    try:
        while failure is None:
            some: list[T] = []
            try:
                some.extend(itertools.islice(remaining, group))
            except Exception as error:
                failure = error
            if not some:
                break
            pending.append(pool.submit(list, map(function, some)))
            while pending and (len(pending) >= depth * threads or pending[0].done()):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
        if failure:
            raise failure
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
