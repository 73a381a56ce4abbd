"""An ordered, bounded, parallel map."""

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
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
    groups = _in_groups(items, group)
    if threads <= 1:
        for some in groups:
            yield from map(function, some)
        return
    pending: collections.deque[Future[list[R]]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    failure = None
    try:
        while True:
            try:
                some = next(groups)
            except StopIteration:
                break
            except Exception as error:
                failure = error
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


def _in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while True:
        some: list[T] = []
        try:
            some.extend(itertools.islice(remaining, size))
        except Exception:
            yield some
            raise
        if not some:
            return
        yield some
