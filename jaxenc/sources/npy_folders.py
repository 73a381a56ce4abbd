"""LlamaGen's folders: `imagenet256_codes/0.npy` beside `imagenet256_labels/0.npy`. A number is a sample.

Each folder is a field. Our own export adds `part-*.jsonl`, with a line of further fields for each number.
"""

import functools
import io
import itertools
import re
from collections.abc import Generator, Iterable, Iterator

import numpy as np

from jaxenc.errors import RequestError, SampleError, UnitError, describe
from jaxenc.sources.base import Input, Source, Unit, even_pieces
from jaxenc.sources.sample import Sample, read_file
from jaxenc.sources.tables.lines import JsonLines
from jaxenc.sources.tables.table import Row, take_key
from jaxenc.sources.trees import REMOTE_READERS
from jaxenc.storage import locations
from jaxenc.storage.store import Store
from jaxenc.threads import ordered_map

_FOLDER = re.compile(r"imagenet\d+_(.+)")
_FILE = re.compile(r"(0|[1-9]\d{0,8})\.npy")
_PART = re.compile(r"part-\d+\.jsonl")
_SAMPLES_A_UNIT = 10_000


def are_npy_folders(names: Iterable[str]) -> bool:
    return any(_FOLDER.fullmatch(name) and name.endswith(("_codes", "_moments")) for name in names)


class NpyFolders(Source):
    _cursor: tuple[int, Iterator[Row]] | None = None

    @functools.cached_property
    def _names(self) -> list[str]:
        return sorted(Store(self.input.url).names())

    @functools.cached_property
    def _folders(self) -> dict[str, str]:
        """Each field's URL."""
        found = [match for match in map(_FOLDER.fullmatch, self._names) if match]
        folders = {match[1]: locations.join(self.input.url, match[0]) for match in found}
        if len(folders) < len(found):
            raise RequestError(
                f"{self.input.url} holds codes of several sizes; move each size's folders apart"
            )
        return {name: url for name, url in folders.items() if locations.is_folder(url)}

    def _count(self) -> int:
        if (folder := self._folders.get(self.context.encoded_field or "")) is None:
            raise RequestError(
                f"{self.input.url} holds codes, so give --encoded_field, one of {', '.join(self._folders)}"
            )
        numbers = (int(match[1]) for match in map(_FILE.fullmatch, Store(folder).names()) if match)
        return max(max(numbers, default=-1) + 1, sum(1 for _ in self._all_rows()))

    def _numbers(self, unit: Unit) -> range:
        return range(unit.start, max(unit.start, self._count()) if unit.stop is None else unit.stop)

    def split(self, index: int) -> list[Unit]:
        pieces = even_pieces(count := self._count(), self.context.shard_size or _SAMPLES_A_UNIT)
        return [
            Unit(index, start, stop if stop < count else None, size=stop - start) for start, stop in pieces
        ]

    def stamp(self, unit: Unit) -> str | None:
        if not locations.is_folder(self.input.url):
            return None
        files = [
            f"{url}/{n}.npy" for url, n in itertools.product(self._folders.values(), self._numbers(unit))
        ]
        return locations.short_hash(locations.stamps([*files, *(part.url for part in self._parts)]))

    @property
    def _parts(self) -> list[Input]:
        names = filter(_PART.fullmatch, self._names)
        return [Input(locations.join(self.input.url, name), "jsonl", name) for name in names]

    def _all_rows(self) -> Iterator[Row]:
        for part in self._parts:
            yield from JsonLines(part, self.context).all_rows(None)

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        cursor, self._cursor, numbers = self._cursor, None, self._numbers(unit)
        at, rows = cursor if cursor and cursor[0] <= unit.start else (0, self._all_rows())
        own = itertools.islice(rows, numbers.start - at, numbers.stop - at)
        absent: Row = "no part-*.jsonl has its line, so the export is unfinished" if self._parts else {}
        padded = itertools.chain(own, itertools.repeat(absent))
        numbered = zip(numbers, padded, strict=False)
        yield from ordered_map(
            self._sample, numbered, REMOTE_READERS if locations.scheme(self.input.url) else 1
        )
        self._cursor = (numbers.stop, rows)

    def _sample(self, numbered: tuple[int, Row]) -> Sample:
        number, row = numbered
        if isinstance(row, str):
            return Sample(str(number), problem=row)
        if (row := dict(row)).pop("record_number", number) != number:
            raise UnitError(f"its part-*.jsonl files lack a line before that of record {number}")
        sample = Sample(take_key(row) or str(number), columns=row)
        for name, folder in self._folders.items():
            try:
                sample.members[f"{name}.npy"] = read_file(f"{folder}/{number}.npy", look_in_zips=False)
            except SampleError as error:
                if locations.size_of(f"{folder}/{number}.npy") is not None:  # A field may be absent.
                    sample.problem = describe(error)
        if isinstance(label := sample.members.pop("labels.npy", None), bytes):
            try:
                row["label"] = np.lib.format.read_array(io.BytesIO(label), allow_pickle=False).item()
            except Exception:  # NumPy's parser of the header fails in many ways.
                sample.problem = "its label isn't a .npy file of one number"
        return sample
