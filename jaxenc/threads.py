"""Ordered, bounded, parallel maps."""

import collections
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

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


def ordered_flat_map(
    function: Callable[[T], Iterable[R]],
    items: Iterable[T],
    threads: int,
    *,
    cost: Callable[[T], int],
    budget: int,
) -> Generator[R, None, None]:
    """Yields all that `function(item)` yields, item by item in order.

    The items under way cost no more than `budget` together; one that costs more runs alone. Each call runs
    at most two results ahead of its reader, so one item may give any number of them.
    """
    if threads <= 1:
        for results in map(function, items):
            yield from results
        return
    pending: collections.deque[tuple[_Results, int]] = collections.deque()
    pool, closed = ThreadPoolExecutor(threads, "jaxenc-prepare"), threading.Event()

    def is_over(extra: int) -> bool:
        return len(pending) >= 2 * threads or extra + sum(held for _, held in pending) > budget

    try:
        for item in items:
            price = cost(item)
            while pending and is_over(price):
                yield from pending.popleft()[0]
            pending.append((_Results(closed), price))
            pool.submit(pending[-1][0].fill, function, item)
            del item  # Or it would be held while the next is read.
            while pending and (is_over(1) or pending[0][0].is_complete):
                yield from pending.popleft()[0]
        while pending:
            yield from pending.popleft()[0]
    finally:
        closed.set()
        pool.shutdown(wait=False, cancel_futures=True)


class _Results:
    """What one call yields, on its way from the thread that makes it."""

    def __init__(self, closed: threading.Event) -> None:
        self._queue: queue.SimpleQueue[list[Any] | BaseException | None] = queue.SimpleQueue()
        self._room, self._closed, self.is_complete = threading.Semaphore(2), closed, False

    def fill(self, function: Callable[[T], Iterable[Any]], item: T) -> None:
        try:
            for result in function(item):
                while not self._room.acquire(timeout=0.2):
                    if self._closed.is_set():
                        return
                self._queue.put([result])
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)
        self.is_complete = True

    def __iter__(self) -> Iterator[Any]:
        while (boxed := self._queue.get()) is not None:
            if isinstance(boxed, BaseException):
                raise boxed
            self._room.release()
            yield boxed.pop()
