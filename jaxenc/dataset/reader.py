"""`open_dataset`: random access to an encoded dataset. Opening one reads JSON, and runs nothing."""

import bisect
import collections
import contextlib
import itertools
import operator
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxenc import records, shards
from jaxenc.errors import RequestError, UnitError
from jaxenc.job.status import read_dataset
from jaxenc.storage import locations, streams
from jaxenc.storage.store import Store

if TYPE_CHECKING:
    from jaxenc.models.tokenizer import Tokenizer

_OPEN_LOCAL = 128
_OPEN_REMOTE = 8  # Each is a whole copy on local disk.


def open_dataset(path: str | os.PathLike[str], *, allow_unfinished: bool = False) -> "Dataset":
    """Opens the output of `jaxenc encode`, in a folder or a bucket.

    With `allow_unfinished`, a job that is still running gives the shards it has finished so far.
    """
    store = Store(path)
    manifest = read_dataset(store)
    if not manifest["complete"] and not allow_unfinished:
        raise RequestError(
            f"{store.url} is unfinished: {len(manifest['shards'])} of {manifest['units'] or 'its'} shards. "
            "Run its job again to finish it, or ask for allow_unfinished"
        )
    if manifest["job"] and manifest["job"]["command"] != "encode":
        raise RequestError(
            f"{store.url} holds converted samples, not codes; give it to `jaxenc encode` as --input"
        )
    return Dataset(store, manifest)


class Dataset:
    """A sequence of records, each a dict. It is a grain data source, and a map-style PyTorch dataset.

    Every record has every field: absent text is `""`, and anything else absent is None.
    It may be shared by threads, pickled and forked.
    """

    def __init__(self, store: Store, manifest: dict[str, Any]) -> None:
        self.manifest = manifest
        """The settings, model, fields, classes, counts and shards: see docs/format.md."""
        self._store = store
        self._ends = list(itertools.accumulate(shard["written"] for shard in manifest["shards"]))
        fields = manifest["fields"]
        self._absent = {name: "" if field["type"] == "text" else None for name, field in fields.items()}
        self._floats = [name for name, field in fields.items() if field["type"] == "float"]
        self._forget_files()

    def _forget_files(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._readers: collections.OrderedDict[int, Any] = collections.OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._store, self.manifest)

    def __repr__(self) -> str:
        """grain compares this when it restores an iterator, so it names the records and not the path."""
        return f"jaxenc.Dataset({len(self)} records, job {str(self.manifest.get('fingerprint'))[:12]})"

    def __len__(self) -> int:
        return self._ends[-1] if self._ends else 0

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"record {index} of {len(self)}")
        index %= len(self)
        number = bisect.bisect_right(self._ends, index)
        if self._process != os.getpid():
            self._forget_files()
        try:
            with self._lock:
                (record,) = self._reader(number).read([index - (self._ends[number - 1] if number else 0)])
        except (UnitError, RuntimeError) as error:
            raise self._damaged(number, error) from None
        return self._fill(records.parse(record))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for number in range(len(self._ends)):
            yield from map(self._fill, map(records.parse, self._records_of(number)))

    def tokenizer(
        self, model: str | os.PathLike[str] | None = None, *, config: str | None = None
    ) -> "Tokenizer":
        """The tokenizer that made the codes. Give `model` if it has moved; its weights must be the same."""
        from jaxenc.models.tokenizer import load_tokenizer

        made = self.manifest["model"]
        if model is None and locations.scheme(made["name"]):
            raise RequestError(
                f"the codes were made with {made['name']}; to download that, give it as the model"
            )
        if model is None and os.path.isabs(made["name"]) and not os.path.exists(made["name"]):
            raise RequestError(
                f"the codes were made with {made['name']}, which isn't here; give its new place as the model"
            )
        config = config or (made["config"] if model is None else None)
        tokenizer = load_tokenizer(model or made["name"], made["pixel_range"], config=config)
        if tokenizer.weights_hash != made["weights_hash"]:
            raise RequestError(
                f"{tokenizer.name} isn't the model that made {self._store.url}: its weights' hash is "
                f"{tokenizer.weights_hash[:12]}, not {made['weights_hash'][:12]}"
            )
        return tokenizer

    def _fill(self, values: dict[str, Any]) -> dict[str, Any]:
        record: dict[str, Any] = self._absent | values
        for name in self._floats:  # JSON's 1 beside its 0.5.
            if type(record[name]) is int:
                record[name] = float(record[name])
        return record

    def _local_path(self, number: int) -> contextlib.AbstractContextManager[str]:
        name = self.manifest["shards"][number]["file"]
        if "/" in name:
            raise RequestError(f"{self._store.url} is damaged: its manifest names the shard {name!r}")
        return streams.local_path(self._store.path(name), streams.Access())

    def _reader(self, number: int) -> Any:
        if number not in self._readers:
            if len(self._readers) >= (_OPEN_LOCAL if self._store.is_local else _OPEN_REMOTE):
                self._readers.popitem(last=False)[1].close()
            with self._local_path(number) as path:
                self._readers[number] = shards.open_reader(path, self.manifest["shards"][number]["written"])
        self._readers.move_to_end(number)
        return self._readers[number]

    def _records_of(self, number: int) -> Iterator[bytes]:
        try:
            with self._local_path(number) as path:
                yield from shards.read_all(path, self.manifest["shards"][number]["written"])
        except UnitError as error:
            raise self._damaged(number, error) from None

    def _damaged(self, number: int, error: Exception) -> OSError:
        path = self._store.path(self.manifest["shards"][number]["file"])
        return OSError(f"{path}: {error}. `jaxenc verify` checks the whole dataset")
