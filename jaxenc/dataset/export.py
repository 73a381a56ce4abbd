"""Writes a dataset in a format that existing trainers read. A new format is a file and a row here."""

import dataclasses
import importlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from jaxenc.dataset.checks import safe_names
from jaxenc.dataset.exports.part import Part, npy_bytes
from jaxenc.dataset.order import Shuffle, Stream
from jaxenc.dataset.reader import describe_unfinished, open_dataset
from jaxenc.dataset.shapes import varies_in_size
from jaxenc.errors import RequestError
from jaxenc.format.specs import specs_of
from jaxenc.options import differences, option, require_at_least, required
from jaxenc.storage import failures, locations
from jaxenc.storage.store import Store

_MARKER = ".jaxenc-export.json"  # Hidden, so that clients which read a whole folder pass over it.
_CONSTANTS = ".constants"  # Hidden too.
_LOCAL_FACTS = ("name", "config")  # Of a model: they may be paths on the machine that encoded.
_RECORDS_A_READ = 16


class Format(NamedTuple):
    """The module of the same name in `exports` has `write(part, path)`."""

    extension: str
    rows_per_file: int | None
    takes_buckets: bool
    """Whether its pictures may differ in size."""


FORMATS = {
    "parquet": Format("parquet", 100_000, takes_buckets=True),
    "webdataset": Format("tar", 10_000, takes_buckets=True),
    "hdf5": Format("h5", None, takes_buckets=False),
    "npy": Format("jsonl", 10_000, takes_buckets=False),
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
    store, format = Store(settings.output), FORMATS[settings.format]
    manifest, count = dataset.manifest, len(dataset)
    if not manifest["complete"]:
        raise RequestError(describe_unfinished(settings.input, manifest))
    if not count:
        raise RequestError(f"{settings.input} holds no records")
    if not format.takes_buckets and any(varies_in_size(spec) for spec in specs_of(manifest).values()):
        able = " or ".join(name for name, other in FORMATS.items() if other.takes_buckets)
        raise RequestError(
            f"--format={settings.format} holds pictures of one size, and {settings.input} has several "
            f"buckets; choose {able}, or encode without --buckets"
        )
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
    stream = Stream(
        dataset, Shuffle(dataset, settings.seed, 0, count) if settings.shuffle else None, 0, count, count
    )
    starts = range(0, count, rows)
    try:
        with failures.denial_is_a_request_error():
            _claim(store, asked, _description(manifest))
        stems = safe_names(dataset.constants, taken=renamed.values()) | renamed
        for field in dataset.constants:
            name = f"{_CONSTANTS}/{stems[field]}.npy"
            store.write(name, npy_bytes(dataset.constants[field]))
            log(f"{name}: the empty caption's {field}")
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


def _description(manifest: dict[str, Any]) -> dict[str, object]:
    """What a trainer needs besides the records, such as the latents' normalisation."""
    described: dict[str, object] = {
        name: manifest[name] for name in ("fields", "classes", "buckets") if name in manifest
    }
    for model in ("model", "text_model"):
        if manifest.get(model):
            described[model] = {k: v for k, v in manifest[model].items() if k not in _LOCAL_FACTS}
    return described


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
        store.write_json(_MARKER, asked | notes)
    elif changed := differences(_unflagged(earlier, asked), _unflagged(asked, asked)):
        cause = (
            "of another dataset" if earlier.get("dataset") != asked["dataset"] else f"in which {changed[0]}"
        )
        raise RequestError(f"{store.url} holds an export {cause}; choose a new --output")


def _unflagged(marker: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name.removeprefix("--"): marker.get(name) for name in names}
