"""Writes a dataset in a format that existing trainers read. A new format is a file and a row here."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Literal, NamedTuple

from jaxenc.dataset.exports.part import Part
from jaxenc.dataset.reader import open_dataset
from jaxenc.errors import RequestError
from jaxenc.job.settings import require_at_least
from jaxenc.options import option, required
from jaxenc.storage import locations
from jaxenc.storage.store import Store

_MARKER = ".jaxenc-export.json"  # Hidden, so that clients which read a whole folder pass over it.


class Format(NamedTuple):
    """The module of the same name in `exports` has `write(part, path)`."""

    extension: str
    rows_per_file: int | None


FORMATS = {
    "parquet": Format("parquet", 100_000),
    "webdataset": Format("tar", 10_000),
    "hdf5": Format("h5", None),
    "npy": Format("jsonl", 10_000),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSettings:
    input: str = required("An encoded dataset.")
    output: str = required("The folder or gs:// path to write. Give it again to resume.")
    format: Literal["parquet", "webdataset", "hdf5", "npy"] = required("The format to write.")
    rows_per_file: int | None = option(None, "By default 100,000 for parquet, 10,000 for tars, all for HDF5.")
    shuffle: bool = option(False, "Mix the records, as a dataset sorted by class needs.")
    seed: int = option(0, "Decides the order that --shuffle gives.")

    def __post_init__(self) -> None:
        require_at_least(1, rows_per_file=self.rows_per_file)


def export(settings: ExportSettings, log: Callable[[str], None]) -> int:
    """Each file appears whole, and a rerun passes over those that have. Returns the number of records."""
    try:
        module = importlib.import_module(f"jaxenc.dataset.exports.{settings.format}")
    except ImportError as error:
        raise RequestError(
            f"--format={settings.format} needs {error.name}: install jaxenc with its [all] extra"
        ) from None
    dataset, store, format = open_dataset(settings.input), Store(settings.output), FORMATS[settings.format]
    if not len(dataset):
        raise RequestError(f"{settings.input} holds no records")
    rows = settings.rows_per_file or format.rows_per_file or len(dataset)
    identity = locations.short_hash([shard["sha256"] for shard in dataset.manifest["shards"]])
    seed = settings.seed if settings.shuffle else None
    _claim(
        store, {"dataset": identity, "format": settings.format, "rows_per_file": rows, "shuffle seed": seed}
    )
    order: Callable[[int], int] = int
    if seed is not None:
        from jaxenc.dataset.order import Shuffle

        shuffle = Shuffle(dataset, seed, 0, len(dataset))
        order = lambda position: shuffle.record(0, position)  # noqa: E731
    starts, done = range(0, len(dataset), rows), set(store.names())
    try:
        for index, start in enumerate(starts):
            name, numbers = (
                f"part-{index:05d}.{format.extension}",
                range(start, min(start + rows, len(dataset))),
            )
            if name not in done:
                with store.stage() as staged:
                    records = (dataset[order(number)] for number in numbers)
                    module.write(Part(dataset.manifest, numbers, records, store), staged.path)
                    store.publish(staged.path, name)
                log(f"{name}: {index + 1:,} of {len(starts):,}")
    finally:
        store.sweep()
    return len(dataset)


def _claim(store: Store, asked: dict[str, object]) -> None:
    earlier = store.read_json(_MARKER)
    if earlier is None:
        if others := sorted(name for name in store.names() if not name.startswith(".")):
            raise RequestError(
                f"{store.url} already holds other files ({others[0]}); choose an empty or new --output"
            )
        store.write_json(_MARKER, asked)
    elif changed := [name for name in asked if earlier.get(name) != asked[name]]:
        raise RequestError(
            f"{store.url} holds an export with another {' and '.join(changed)}; choose a new --output"
        )
