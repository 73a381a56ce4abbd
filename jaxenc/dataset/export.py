"""Writes a dataset in a format that existing trainers read. A new format is a file and a row here."""

import dataclasses
import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from jaxenc.dataset.exports.part import Part
from jaxenc.dataset.order import Shuffle, Stream
from jaxenc.dataset.reader import describe_unfinished, open_dataset
from jaxenc.errors import RequestError, UnitError, describe
from jaxenc.options import option, require_at_least, required
from jaxenc.storage import locations
from jaxenc.storage.store import Store

_MARKER = ".jaxenc-export.json"  # Hidden, so that clients which read a whole folder pass over it.
_MODEL_FACTS = ("kind", "weights_hash", "pixel_range", "stride", "codebook_size", "scale", "shift")
_RECORDS_A_READ = 16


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
    rename: tuple[str, ...] = option((), "FIELD=NAME, in place of the name that the format's trainer uses.")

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
    dataset = open_dataset(settings.input, allow_unfinished=True)
    store, format, manifest, count = (
        Store(settings.output),
        FORMATS[settings.format],
        dataset.manifest,
        len(dataset),
    )
    if not manifest["complete"]:
        raise RequestError(describe_unfinished(settings.input, manifest))
    if not count:
        raise RequestError(f"{settings.input} holds no records")
    rows, renamed = settings.rows_per_file or format.rows_per_file or count, _renamed(settings, manifest)
    asked = {
        "dataset": locations.short_hash([shard["xxh128"] for shard in manifest["shards"]]),
        "--format": settings.format,
        "--rows_per_file": rows,
        # A copy of the dataset in a bucket is shuffled in another order.
        "--shuffle or --seed": {"seed": settings.seed, "window": dataset._window}
        if settings.shuffle
        else None,
        "--rename": renamed,
    }
    model = {name: manifest["model"][name] for name in _MODEL_FACTS}
    stream = Stream(
        dataset, Shuffle(dataset, settings.seed, 0, count) if settings.shuffle else None, 0, count, count
    )
    starts = range(0, count, rows)
    try:
        _claim(store, asked, {"model": model, "fields": manifest["fields"], "classes": manifest["classes"]})
        done, digits = set(store.names()), max(5, len(str(len(starts))))
        for index, start in enumerate(starts):
            name = f"part-{index:0{digits}d}.{format.extension}"
            if name not in done:
                numbers = range(start, min(start + rows, count))
                with store.stage() as staged:
                    module.write(Part(manifest, numbers, _read(stream, numbers), store, renamed), staged.path)
                    store.publish(staged.path, name)
                log(f"{name}: {index + 1:,} of {len(starts):,}")
    finally:
        store.sweep()
    return count


def _read(stream: Stream, numbers: range) -> Iterator[dict[str, Any]]:
    for first in numbers[::_RECORDS_A_READ]:
        yield from stream.read(first, min(_RECORDS_A_READ, numbers.stop - first))


def _renamed(settings: ExportSettings, manifest: dict[str, Any]) -> dict[str, str]:
    renamed: dict[str, str] = {}
    for item in settings.rename:
        old, _, new = (part.strip() for part in item.rpartition("="))
        if (
            not old
            or not re.fullmatch(r"\w[\w-]{0,47}", new)
            or new.lower() in map(str.lower, renamed.values())
        ):
            raise RequestError(
                f"--rename={item}: give FIELD=NAME, with a name of its own in letters and digits"
            )
        if old not in manifest["fields"]:
            raise RequestError(
                f"--rename: the dataset has no field {old!r}, only {', '.join(manifest['fields'])}"
            )
        renamed[old] = new
    return renamed


def _claim(store: Store, asked: dict[str, object], notes: dict[str, object]) -> None:
    store.require_writable()
    earlier = store.read_json(_MARKER)
    if not isinstance(earlier, dict):
        if others := sorted(name for name in store.names() if not name.startswith(".")):
            raise RequestError(
                f"{store.url} already holds other files ({others[0]}); choose an empty or new --output"
            )
        try:
            store.write_json(_MARKER, asked | notes)
        except (UnitError, OSError) as error:
            raise RequestError(f"can't write to {store.url}: {describe(error)}") from None
    elif changed := [name for name in asked if earlier.get(name) != asked[name]]:
        raise RequestError(
            f"{store.url} holds an export with another {' and '.join(changed)}; choose a new --output"
        )
