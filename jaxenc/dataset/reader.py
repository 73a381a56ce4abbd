"""`open_dataset`: random access to an encoded dataset. Opening one reads JSON, and runs nothing."""

import bisect
import collections
import contextlib
import functools
import io
import itertools
import operator
import os
import resource
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np

from jaxenc.dataset.checks import trusted_model
from jaxenc.dataset.slices import Records
from jaxenc.errors import RequestError, StorageError, UnitError
from jaxenc.format import records, shards
from jaxenc.format.index import ROW, key_hash, read_index
from jaxenc.job.manifest_checks import checked_dataset
from jaxenc.storage import streams
from jaxenc.storage.store import Store, checksum

if TYPE_CHECKING:
    from jaxenc.dataset.statistics import LatentStatistics
    from jaxenc.models.tokenizer import Tokenizer

_INDEXED_RECORDS = 8_000_000  # An open shard holds its index in memory.
_REMEMBERED_KEYS = 8_000_000  # At 8 bytes each. Every search reads the rest again.
_WINDOW_BYTES = 1 << 30
_VERIFY = "`jaxenc verify` checks the whole dataset"


def open_dataset(path: str | os.PathLike[str], *, allow_unfinished: bool = False) -> "Dataset":
    """Opens the output of `jaxenc encode`, in a folder or a bucket.

    With `allow_unfinished`, a job that is still running gives the shards it has finished so far.
    """
    store = Store(path)
    manifest = checked_dataset(store)
    if manifest["job"] and manifest["job"]["command"] != "encode":
        raise RequestError(
            f"{store.url} holds converted samples, not codes; give it to `jaxenc encode` as --input"
        )
    if not manifest["complete"] and not allow_unfinished:
        raise RequestError(f"{describe_unfinished(store.url, manifest)}, or pass allow_unfinished=True")
    # Shards are opened later, perhaps after the program has changed its folder.
    return Dataset(Store(os.path.abspath(store.url)) if store.is_local else store, manifest)


def describe_unfinished(url: str, manifest: dict[str, Any]) -> str:
    done = f"{len(manifest['shards'])} of {manifest['units'] or 'its'} shards"
    return f"{url} is unfinished: it has {done}. Run its job again to finish it"


class Dataset:
    """A sequence of records, each a dict. It is a grain data source, and a map-style PyTorch dataset.

    `dataset[3]` is a record, `dataset[2:5]` a sequence of them, and `dataset["cat"]` the one with that key.
    Every record has every field: absent text is `""`, and anything else absent is None.
    It may be shared by threads, pickled and forked.
    """

    def __init__(self, store: Store, manifest: dict[str, Any]) -> None:
        self.manifest = manifest
        """The settings, model, fields, classes, counts and shards: see docs/format.md."""
        self._store = store
        self._starts = [0, *itertools.accumulate(shard["written"] for shard in manifest["shards"])]
        self._start_array = np.array(self._starts, np.int64)
        fields = manifest["fields"]
        self._absent = {name: "" if field["type"] == "text" else None for name, field in fields.items()}
        self._floats = [name for name, field in fields.items() if field["type"] == "float"]
        largest = max((shard["bytes"] for shard in manifest["shards"]), default=0)
        self._window = None if store.is_local else min(max(4, _WINDOW_BYTES // (largest or 1)), 32)
        """How many remote shards are mixed at a time. Each open one is a whole copy on local disk."""
        self._record_bytes = max(1, sum(shard["bytes"] for shard in manifest["shards"]) // (len(self) or 1))
        """On average."""
        self._key_hashes: dict[int, np.ndarray] = {}
        self._forget_files()

    def _forget_files(self) -> None:
        # A quarter of the process's limit leaves room for a second dataset, and for all else.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        share = 4096 if limit == resource.RLIM_INFINITY else min(limit // 4, 4096)
        indexed = max(8, _INDEXED_RECORDS * len(self._starts) // (len(self) or 1))
        self._most_open = 2 * self._window if self._window else max(1, min(share, indexed))
        self._readers: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._store, self.manifest)

    def __repr__(self) -> str:
        """grain compares this when it restores an iterator, so it names the records and not the path."""
        return f"jaxenc.Dataset({len(self)} records, job {str(self.manifest.get('fingerprint'))[:12]})"

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: SupportsIndex | str) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: slice) -> "Records": ...

    def __getitem__(self, index: SupportsIndex | str | slice) -> "dict[str, Any] | Records":
        if isinstance(index, slice):
            return Records(self, range(len(self))[index])
        if isinstance(index, str):
            numbers = self._numbers_of(index)
            if len(numbers) > 1:
                raise KeyError(f"{len(numbers):,} records have the key {index!r}; find() gives them all")
            if not numbers:
                raise KeyError(f"no record has the key {index!r}")
            index = numbers[0]
        index, count = operator.index(index), self._starts[-1]
        if not -count <= index < count:
            raise IndexError(f"there is no record {index}: the dataset has {count}")
        index %= count
        number = bisect.bisect_right(self._starts, index) - 1
        return self._parse(self._read(number, [index - self._starts[number]])[0])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for number in range(len(self.manifest["shards"])):
            yield from self._read_shard(number)

    def __contains__(self, key: object) -> bool:
        """Whether a record has this key."""
        return bool(self._numbers_of(key)) if isinstance(key, str) else any(one == key for one in self)

    def find(self, key: str) -> list[dict[str, Any]]:
        """Every record with this key, in order: keys may repeat."""
        if not isinstance(key, str):
            raise TypeError(f"a key is text, not {type(key).__name__}")
        return [self[number] for number in self._numbers_of(key)]

    @functools.cached_property
    def constants(self) -> dict[str, np.ndarray]:
        """By field, what a text model gives for the empty caption."""
        found = {}
        for name, entry in self.manifest.get("constants", {}).items():
            data = self._store.read(entry["file"])
            if data is None or checksum(io.BytesIO(data)) != entry["xxh128"]:
                raise OSError(f"{self._store.path(entry['file'])} is missing or damaged. {_VERIFY}")
            found[name] = np.load(io.BytesIO(data), allow_pickle=False)
        return found

    def latent_statistics(
        self, field: str | None = None, *, records: int | None = None
    ) -> "LatentStatistics":
        """Each channel's `mean` and `std` over the unscaled latents of one field, by default of all.

        It reads a fixed sample of `records` records: by default up to 10,000, or about 1 GiB of large ones.
        `records=len(dataset)` reads all. Every host and every copy of the dataset takes the same sample.
        """
        from jaxenc.dataset.statistics import latent_statistics

        return latent_statistics(self, field, records)

    def tokenizer(
        self, model: str | os.PathLike[str] | None = None, *, config: str | None = None
    ) -> "Tokenizer":
        """The tokenizer that made the codes. Give `model` if it has moved; its weights must be the same."""
        from jaxenc.models.tokenizer import load_tokenizer

        made = self.manifest["model"]
        if made is None:
            raise RequestError(f"the job in {self._store.url} hasn't started, so it names no model")
        if config is None and os.path.isabs(made["config"] or "") and "://" not in made["config"]:
            config = made["config"] if os.path.isfile(made["config"]) else None
        tokenizer = load_tokenizer(
            model or trusted_model(made["name"]), made["pixel_range"], made["precision"], config=config
        )
        if tokenizer.weights_hash != made["weights_hash"]:
            raise RequestError(
                f"{tokenizer.name} isn't the model that made {self._store.url}: its weights' hash is "
                f"{tokenizer.weights_hash[:12]}, not {made['weights_hash'][:12]}"
            )
        return tokenizer.normalized_as(made)

    def _numbers_of(self, key: str) -> list[int]:
        wanted = np.uint64(key_hash(key))
        found: list[int] = []
        for number, first in enumerate(self._starts[:-1]):
            hashes = self._key_hashes.get(number)
            if hashes is None:
                hashes = self._hash_keys(number)
                if self._starts[number + 1] <= _REMEMBERED_KEYS:
                    self._key_hashes[number] = hashes
            found += (first + np.flatnonzero(hashes == wanted)).tolist()
        return [number for number in found if self[number]["key"] == key]  # Hashes may collide.

    def _hash_keys(self, number: int) -> np.ndarray:
        if self.manifest["shards"][number].get("index"):
            return self._index(number)["key"].copy()
        return np.fromiter((key_hash(record["key"]) for record in self._read_shard(number)), np.uint64)

    def _index(self, number: int) -> np.ndarray:
        shard = self.manifest["shards"][number]
        if not shard["written"]:
            return np.zeros(0, ROW)
        rows = read_index(self._store, shard["index"])
        if rows.dtype != ROW or rows.shape != (shard["written"],):
            raise OSError(f"{self._store.path(shard['index'])} isn't the index of {shard['file']}. {_VERIFY}")
        return rows

    def _read_shard(self, number: int) -> Iterator[dict[str, Any]]:
        try:
            with self._local_path(number) as path:
                for stored in shards.read_all(path, self.manifest["shards"][number]["written"]):
                    yield self._parse(stored)
        except (UnitError, FileNotFoundError) as error:
            raise self._unreadable(number, error) from None

    def _parse(self, stored: bytes) -> dict[str, Any]:
        record: dict[str, Any] = self._absent | records.parse(stored)
        for name in self._floats:  # JSON's 1 beside its 0.5. An id that a float would round stays an int.
            if type(record[name]) is int and float(record[name]) == record[name]:
                record[name] = float(record[name])
        return record

    def _read_many(self, indices: Sequence[int]) -> list[bytes]:
        """Unparsed records. Each shard is visited once, in the order in which `indices` reach them."""
        asked = np.array(indices, np.int64)
        numbers = self._start_array.searchsorted(asked, "right") - 1
        shard_of, rows = numbers.tolist(), collections.defaultdict(list)
        for number, row in zip(shard_of, (asked - self._start_array[numbers]).tolist(), strict=True):
            rows[number].append(row)
        found = {number: iter(self._read(number, wanted)) for number, wanted in rows.items()}
        return [next(found[number]) for number in shard_of]

    def _read(self, number: int, rows: list[int]) -> list[bytes]:
        if self._process != os.getpid():
            self._forget_files()
        with self._lock:
            try:
                read = self._reader(number).read
                # In one list, each row takes five times as long; and a range of one beats a list of one.
                return _whole([read(row, row + 1)[0] for row in rows])
            except (UnitError, RuntimeError, FileNotFoundError) as error:
                self._readers.pop(number, None)  # After a failure it would fail for sound records too.
                raise self._unreadable(number, error) from None

    def _reader(self, number: int) -> Any:
        if number not in self._readers:
            if len(self._readers) >= self._most_open:
                self._readers.popitem(last=False)[1].close()
            with self._local_path(number) as path:
                self._readers[number] = shards.open_reader(path, self.manifest["shards"][number]["written"])
        self._readers.move_to_end(number)
        return self._readers[number]

    def _local_path(self, number: int) -> contextlib.AbstractContextManager[str]:
        return streams.local_path(self._store.path(self.manifest["shards"][number]["file"]), streams.Access())

    def _unreadable(self, number: int, error: Exception) -> OSError:
        if isinstance(error, StorageError):  # It says nothing of the shard, and names the file itself.
            return OSError(str(error))
        path = self._store.path(self.manifest["shards"][number]["file"])
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        return OSError(f"{path}: {cause}. {_VERIFY}")


def _whole(stored: list[bytes]) -> list[bytes]:
    """Past the new end of a file that was cut while open, ArrayRecord gives empty records and no error."""
    if not all(stored):
        raise UnitError("the file was cut short while it was open")
    return stored
