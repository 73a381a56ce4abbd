"""Fetches remote pictures many at a time, ahead of their decoding."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from jaxenc.sources.sample import Sample
from jaxenc.threads import ordered_map
from jaxenc.transforms import fetch
from jaxenc.transforms.download import Downloads

T = TypeVar("T")


def prefetched(
    items: Iterable[T],
    references: Callable[[Sample], list[fetch.Reference]],
    downloads: Downloads,
    retries: int,
) -> Generator[T, None, None]:
    """`items` in their order. Each `Sample` has its remote references in `fetched`, or else has an `error`.

    Local files are left for the thread that decodes them. Anything that isn't a sample passes through.
    """

    def attempt(item: T) -> T:
        if isinstance(item, Sample):
            try:
                fetch.fetch_all(item, references(item), downloads, retries)
            except Exception as error:
                item.error = error
        return item

    yield from ordered_map(attempt, items, downloads.download_threads, depth=16)
