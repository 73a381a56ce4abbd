"""Runs an export: checks the request, claims the folder, and writes the files that aren't there yet."""

import importlib
import math
from collections.abc import Callable, Iterator
from types import ModuleType

from jaxenc.dataset.fields import safe_names, varies_in_size
from jaxenc.dataset.reader import Dataset, describe_unfinished, open_dataset
from jaxenc.errors import RequestError
from jaxenc.export import folder
from jaxenc.export.export import Export, npy_bytes
from jaxenc.export.formats import FORMATS, ExportSettings, Format
from jaxenc.export.rows import RowReader
from jaxenc.format.floats import widened
from jaxenc.format.specs import TOKEN, specs_of
from jaxenc.storage import failures, locations

_FILE_BYTES = 500_000_000


def run_export(settings: ExportSettings, log: Callable[[str], None]) -> int:
    """Each file appears whole, and a rerun passes over those that have. Returns the number of rows."""
    module, format, dataset = _module(settings.format), FORMATS[settings.format], _opened(settings)
    has_views = bool(dataset.manifest["model"]["view_shape"])
    per_view = has_views and (settings.row_per_view or not format.takes_views)
    reader = RowReader(dataset.files, settings.seed if settings.shuffle else None, per_view=per_view)
    export = Export(settings, reader, dataset)
    messages, store = [*_flag_messages(settings, per_view), *module.check(export)], export.store
    each = settings.rows_per_file or _rows_per_file(format, export)
    # A copy of the dataset in a bucket is shuffled in another order.
    order = {"seed": settings.seed, "window": dataset.files.window} if settings.shuffle else None
    identity = [shard["xxh128"] for shard in dataset.files.shards]
    if format.reads_folder_names:
        identity += (shard.get(name) for shard in dataset.files.shards for name in ("input", "digests"))
    asked = {
        "dataset": locations.short_hash(identity),
        "--format": settings.format,
        "--rows_per_file": each,
        "--shuffle or --seed": order,
        "--rename": export.renamed,
        "--row_per_view": per_view or None,
        "--caption_list": settings.caption_list or None,
        "--seed": settings.seed if format.draws_noise else None,
    }
    request = locations.short_hash(asked, folder.meaning(export.manifest))[:8]
    files = _file_names(format, -(-export.count // each), request)
    try:
        with failures.denial_is_a_request_error():
            folder.claim(store, asked, export.manifest, files if format.reads_every_file else None)
        for message in messages:
            log(f"{message}.")
        if not format.has_fixed_fields:
            _write_constants(dataset, export, log)
        done = set(store.names(format.file_name.rpartition("/")[0]))
        is_whole = getattr(module, "is_whole", lambda *_: True)
        for index, name in enumerate(files):
            if name.rpartition("/")[2] not in done or not is_whole(export, name):
                rows = reader.read(range(export.count)[index * each : (index + 1) * each])
                with store.stage() as staged:
                    module.write(export, rows, staged.path)
                    store.publish(staged.path, name)
                log(f"{name}: {index + 1:,} of {len(files):,}")
        for message in module.finish(export, files) if hasattr(module, "finish") else ():
            log(f"{message}.")
        if format.reads_every_file:
            store.remove(folder.MARKER)
    finally:
        store.sweep()
    return export.count


def _module(format: str) -> ModuleType:
    try:
        return importlib.import_module(f"jaxenc.export.{format.replace('-', '_')}")
    except ImportError as error:
        raise RequestError(
            f"--format={format} needs {error.name}: install jaxenc with its [all] extra"
        ) from None


def _opened(settings: ExportSettings) -> Dataset:
    dataset = open_dataset(settings.input, allow_unfinished=True)
    if not dataset.manifest["complete"]:
        raise RequestError(describe_unfinished(settings.input, dataset.manifest))
    if not len(dataset):
        raise RequestError(f"{settings.input} holds no records")
    has_buckets = any(map(varies_in_size, specs_of(dataset.manifest).values()))
    if has_buckets and not FORMATS[settings.format].takes_buckets:
        able = " or ".join(name for name, other in FORMATS.items() if other.takes_buckets)
        raise RequestError(
            f"--format={settings.format} holds pictures of one size, and {settings.input} has several "
            f"buckets; choose {able}, or encode without --buckets"
        )
    return dataset


def _flag_messages(settings: ExportSettings, per_view: bool) -> Iterator[str]:
    if per_view and not settings.row_per_view:
        yield f"--format={settings.format} has no axis of views, so each view is a row of its own"
    if settings.row_per_view and not per_view:
        yield "warning: --row_per_view has no effect, since the dataset was encoded without --views"
    if settings.seed and not settings.shuffle and not FORMATS[settings.format].draws_noise:
        yield "warning: --seed has no effect without --shuffle"


def _rows_per_file(format: Format, export: Export) -> int:
    rows = format.rows_per_file or export.count
    if not format.limits_bytes:
        return rows
    shapes = {name: list(export.fields[name]["largest"]) for name in export.specs}
    if format.has_fixed_fields and (name := export.embedding):  # It is written padded.
        shapes[name][export.specs[name].axes.index(TOKEN)] = export.padding["length"]
    return max(1, min(rows, _FILE_BYTES // (4 * sum(map(math.prod, shapes.values())) or 1)))


def _file_names(format: Format, count: int, request: str) -> list[str]:
    digits = max(5, len(str(count)))
    return [
        format.file_name.format(index=f"{index:0{digits}d}", count=f"{count:0{digits}d}", request=request)
        for index in range(count)
    ]


def _write_constants(dataset: Dataset, export: Export, log: Callable[[str], None]) -> None:
    stems = safe_names(dataset.constants, taken=export.renamed.values()) | export.renamed
    for field, array in dataset.constants.items():
        name = f"{folder.CONSTANTS}/{stems[field]}.npy"
        export.store.write(name, npy_bytes(widened(array)))
        log(f"{name}: the empty caption's {field}")
