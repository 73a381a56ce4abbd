"""An ordered, bounded, parallel map."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], threads: int, *, depth: int = 4
) -> Generator[R, None, None]:
    """Yields `function(item)` in order, at most `depth` items ahead for each thread.

    If `items` raises, the results for the items before come first.
    """
    remaining = iter(items)
    if threads <= 1:
        yield from map(function, remaining)
        return
    pending: collections.deque[Future[R]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    failure = None
    try:
        while True:
            try:
                item = next(remaining)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            pending.append(pool.submit(function, item))
            while pending and (len(pending) >= depth * threads or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if failure:
            raise failure
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """If `items` raises, the items before come first."""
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
