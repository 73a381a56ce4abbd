"""A dataset's files: its shards, their indexes and its constants."""

import bisect
import collections
import contextlib
import functools
import io
import itertools
import os
import resource
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxenc.errors import StorageError, UnitError
from jaxenc.format import records, shards
from jaxenc.format.index import ROW, ROW_WITH_REFERENCES, constant_of, read_index
from jaxenc.storage import streams
from jaxenc.storage.store import Store, checksum

_INDEXED_RECORDS = 8_000_000  # An open shard holds its index in memory.
_WINDOW_BYTES = 1 << 30
_VERIFY = "`jaxenc verify` checks the whole dataset"


class DatasetFiles:
    """A record has a number in the dataset, and a row in its shard. Any failure to read is an OSError.

    It may be shared by threads, pickled and forked.
    """

    def __init__(self, store: Store, manifest: dict[str, Any]) -> None:
        self.store, self.manifest = store, manifest
        self.shards: list[dict[str, Any]] = manifest["shards"]
        self.starts = [0, *itertools.accumulate(shard["written"] for shard in self.shards)]
        """The number of each shard's first record, and last the count."""
        self.count = self.starts[-1]
        self.record_bytes = max(1, sum(shard["bytes"] for shard in self.shards) // (self.count or 1))
        """On average."""
        largest = max((shard["bytes"] for shard in self.shards), default=0)
        self.window = None if store.is_local else min(max(4, _WINDOW_BYTES // (largest or 1)), 32)
        """How many remote shards are mixed at a time. Each open one is a whole copy on local disk."""
        self._start_array = np.array(self.starts, np.int64)
        fields = manifest["fields"]
        self._absent = {name: "" if field["type"] == "text" else None for name, field in fields.items()}
        self._floats = [name for name, field in fields.items() if field["type"] == "float"]
        self._forget_open_shards()

    def _forget_open_shards(self) -> None:
        # A quarter of the process's limit leaves room for a second dataset, and for all else.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        share = 4096 if limit == resource.RLIM_INFINITY else min(limit // 4, 4096)
        indexed = max(8, _INDEXED_RECORDS * len(self.starts) // (self.count or 1))
        self.max_open = 2 * self.window if self.window else max(1, min(share, indexed))
        self._readers: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._lock, self._process = threading.Lock(), os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetFiles, (self.store, self.manifest)

    def shard_of(self, number: int) -> int:
        return bisect.bisect_right(self.starts, number) - 1

    def record(self, number: int) -> dict[str, Any]:
        shard = self.shard_of(number)
        return self.parse(self.read_rows(shard, [number - self.starts[shard]])[0])

    def records_of(self, shard: int) -> Iterator[dict[str, Any]]:
        try:
            with self._local_path(shard) as path:
                yield from map(self.parse, shards.read_all(path, self.shards[shard]["written"]))
        except (UnitError, FileNotFoundError) as error:
            raise self.unreadable(shard, error) from None

    def parse(self, stored: bytes) -> dict[str, Any]:
        record: dict[str, Any] = self._absent | records.parse(stored)
        for name in self._floats:  # JSON's 1 beside its 0.5. An id that a float would round stays an int.
            if type(record[name]) is int and float(record[name]) == record[name]:
                record[name] = float(record[name])
        return record

    def read(self, numbers: Sequence[int]) -> list[bytes]:
        """Unparsed records. Each shard is visited once, in the order in which `numbers` reach them."""
        asked = np.array(numbers, np.int64)
        holders = self._start_array.searchsorted(asked, "right") - 1
        shard_of, rows = holders.tolist(), collections.defaultdict(list)
        for shard, row in zip(shard_of, (asked - self._start_array[holders]).tolist(), strict=True):
            rows[shard].append(row)
        found = {shard: iter(self.read_rows(shard, wanted)) for shard, wanted in rows.items()}
        return [next(found[shard]) for shard in shard_of]

    def read_rows(self, shard: int, rows: list[int]) -> list[bytes]:
        if self._process != os.getpid():
            self._forget_open_shards()
        with self._lock:
            try:
                read = self._reader(shard).read
                # In one list, each row takes five times as long; and a range of one beats a list of one.
                stored = [read(row, row + 1)[0] for row in rows]
                if not all(stored):  # Past a file's new end, ArrayRecord gives empty records and no error.
                    raise UnitError("the file was cut short while it was open")
                return stored
            except (UnitError, RuntimeError, FileNotFoundError) as error:
                self._readers.pop(shard, None)  # After a failure it would fail for sound records too.
                raise self.unreadable(shard, error) from None

    def index(self, shard: int) -> np.ndarray:
        """Each row's `key` hash and `bucket`."""
        listed = self.shards[shard]
        if not listed["written"]:
            return np.zeros(0, ROW)
        rows = read_index(self.store, listed["index"])
        if rows.dtype not in (ROW, ROW_WITH_REFERENCES) or rows.shape != (listed["written"],):
            raise OSError(
                f"{self.store.path(listed['index'])} isn't the index of {listed['file']}. {_VERIFY}"
            )
        return rows

    @functools.cached_property
    def constants(self) -> dict[str, np.ndarray]:
        found = {}
        for name, entry in self.manifest.get("constants", {}).items():
            data = self.store.read(entry["file"])
            if data is None or checksum(io.BytesIO(data)) != entry["xxh128"]:
                raise OSError(f"{self.store.path(entry['file'])} is missing or damaged. {_VERIFY}")
            found[name] = constant_of(data, entry)
        return found

    def unreadable(self, shard: int, error: Exception) -> OSError:
        if isinstance(error, StorageError):  # It says nothing of the shard, and names the file itself.
            return OSError(str(error))
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        return OSError(f"{self.store.path(self.shards[shard]['file'])}: {cause}. {_VERIFY}")

    def _reader(self, shard: int) -> Any:
        if shard not in self._readers:
            if len(self._readers) >= self.max_open:
                self._readers.popitem(last=False)[1].close()
            with self._local_path(shard) as path:
                self._readers[shard] = shards.open_reader(path, self.shards[shard]["written"])
        self._readers.move_to_end(shard)
        return self._readers[shard]

    def _local_path(self, shard: int) -> contextlib.AbstractContextManager[str]:
        return streams.local_path(self.store.path(self.shards[shard]["file"]), streams.Access())
