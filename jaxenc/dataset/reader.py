"""`open_dataset`: random access to an encoded dataset. Opening one reads JSON, and runs nothing."""

import dataclasses
import operator
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np

from jaxenc.dataset.files import DatasetFiles
from jaxenc.dataset.statistics import LatentStatistics, latent_statistics
from jaxenc.errors import RequestError
from jaxenc.format.floats import widened
from jaxenc.format.index import key_hash
from jaxenc.job.manifest_checks import checked_dataset
from jaxenc.storage import locations
from jaxenc.storage.store import Store

if TYPE_CHECKING:
    from jaxenc.models.tokenizer import Tokenizer

_REMEMBERED_KEYS = 8_000_000  # At 8 bytes each. Every search reads the rest again.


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
    return Dataset(DatasetFiles(Store(os.path.abspath(store.url)) if store.is_local else store, manifest))


def open_any_output(path: str) -> "Dataset":
    """Whatever a job has written so far, `convert`'s samples included."""
    store = Store(path)
    return Dataset(DatasetFiles(store, checked_dataset(store)))


def describe_unfinished(url: str, manifest: dict[str, Any]) -> str:
    done = f"{len(manifest['shards'])} of {manifest['units'] or 'its'} shards"
    return f"{url} is unfinished: it has {done}. Run its job again to finish it"


class Dataset:
    """A sequence of records, each a dict. It is a grain data source, and a map-style PyTorch dataset.

    `dataset[3]` is a record, `dataset[2:5]` a sequence of them, and `dataset["cat"]` the one with that key.
    Every record has every field: absent text is `""`, and anything else absent is None.
    It may be shared by threads, pickled and forked.
    """

    def __init__(self, files: DatasetFiles) -> None:
        self.manifest = files.manifest
        """The settings, model, fields, classes, counts and shards: see docs/format.md."""
        self.files = files
        """For jaxenc's own use, as `numbers_of` is."""
        self._key_hashes: dict[int, np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.files,)

    def __repr__(self) -> str:
        """grain compares this when it restores an iterator, so it names the records and not the path."""
        return f"jaxenc.Dataset({len(self)} records, job {str(self.manifest.get('fingerprint'))[:12]})"

    def __len__(self) -> int:
        return self.files.count

    @overload
    def __getitem__(self, index: SupportsIndex | str) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: slice) -> "Records": ...

    def __getitem__(self, index: SupportsIndex | str | slice) -> "dict[str, Any] | Records":
        if isinstance(index, slice):
            return Records(self, range(len(self))[index])
        if isinstance(index, str):
            numbers = self.numbers_of(index)
            if len(numbers) > 1:
                raise KeyError(f"{len(numbers):,} records have the key {index!r}; find() gives them all")
            if not numbers:
                raise KeyError(f"no record has the key {index!r}")
            index = numbers[0]
        index, count = operator.index(index), self.files.count
        if not -count <= index < count:
            raise IndexError(f"there is no record {index}: the dataset has {count}")
        return self.files.record(index % count)

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """PyTorch's `DataLoader` asks this for a batch's records, and can't collate NumPy's bfloat16."""
        return [{name: widened(value) for name, value in self[number].items()} for number in numbers]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for shard in range(len(self.files.shards)):
            yield from self.files.records_of(shard)

    def __contains__(self, key: object) -> bool:
        """Whether a record has this key."""
        return bool(self.numbers_of(key)) if isinstance(key, str) else any(one == key for one in self)

    def find(self, key: str) -> list[dict[str, Any]]:
        """Every record with this key, in order: keys may repeat."""
        if not isinstance(key, str):
            raise TypeError(f"a key is text, not {type(key).__name__}")
        return [self[number] for number in self.numbers_of(key)]

    @property
    def constants(self) -> dict[str, np.ndarray]:
        """By field, what a text model gives for the empty caption."""
        return self.files.constants

    def latent_statistics(self, field: str | None = None, *, records: int | None = None) -> LatentStatistics:
        """Each channel's `mean` and `std` over the unscaled latents of one field, by default of all.

        It reads a fixed sample of `records` records: by default up to 10,000, or about 1 GiB of large ones.
        `records=len(dataset)` reads all. Every host and every copy of the dataset takes the same sample.
        """
        return latent_statistics(self.files, field, records)

    def tokenizer(
        self, model: str | os.PathLike[str] | None = None, *, config: str | None = None
    ) -> "Tokenizer":
        """The tokenizer that made the codes. Give `model` if it has moved; its weights must be the same."""
        from jaxenc.models.tokenizer import load_tokenizer

        made = self.manifest["model"]
        if made is None:
            raise RequestError(f"the job in {self.files.store.url} hasn't started, so it names no model")
        if config is None and os.path.isabs(made["config"] or "") and "://" not in made["config"]:
            config = made["config"] if os.path.isfile(made["config"]) else None
        tokenizer = load_tokenizer(
            model or trusted_model(made["name"], "model"),
            made["pixel_range"],
            made["precision"] or "auto",
            config=config,
        )
        if tokenizer.weights_hash != made["weights_hash"]:
            raise RequestError(
                f"{tokenizer.name} isn't the model that made {self.files.store.url}: its weights' hash is "
                f"{tokenizer.weights_hash[:12]}, not {made['weights_hash'][:12]}"
            )
        return tokenizer.normalized_as(made)

    def numbers_of(self, key: str) -> list[int]:
        wanted, starts = np.uint64(key_hash(key)), self.files.starts
        found: list[int] = []
        for shard, first in enumerate(starts[:-1]):
            hashes = self._key_hashes.get(shard)
            if hashes is None:
                hashes = self._hash_keys(shard)
                if starts[shard + 1] <= _REMEMBERED_KEYS:
                    self._key_hashes[shard] = hashes
            found += (first + np.flatnonzero(hashes == wanted)).tolist()
        return [number for number in found if self[number]["key"] == key]  # Hashes may collide.

    def _hash_keys(self, shard: int) -> np.ndarray:
        if self.files.shards[shard].get("index"):
            return self.files.index(shard)["key"].copy()
        return np.fromiter((key_hash(record["key"]) for record in self.files.records_of(shard)), np.uint64)


@dataclasses.dataclass(frozen=True)
class Records(Sequence[dict[str, Any]]):
    """Some of a dataset's records. Each is read when it is asked for, so a slice takes no memory."""

    dataset: Dataset
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Records(self.dataset, self.numbers[index])
        return self.dataset[self.numbers[index]]


def trusted_model(name: str, flag: str) -> str:
    """Datasets get shared, so a manifest may name a preset, a Hub id or a local path, but no server."""
    from jaxenc.models.loading.presets import preset_at

    again = f"as the model (--{flag} on the command line)"
    if "://" in name.removeprefix("hf://") or locations.scheme(name) == "pipe":
        if preset_at(name) is None:
            raise RequestError(
                f"the dataset was made with {name}; if you trust that address, give it {again}"
            )
        return name
    path = os.path.expanduser(name)
    if (os.path.isabs(path) or os.path.lexists(path)) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise RequestError(f"the dataset was made with {name}, which isn't here; give its new place {again}")
    return name
