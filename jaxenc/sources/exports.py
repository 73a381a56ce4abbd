"""What trainers call a sample's label and key, and what a folder that `export` wrote says of its codes."""

import dataclasses
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxenc import text
from jaxenc.errors import RequestError
from jaxenc.format.manifest import EXPORT_MARKER
from jaxenc.format.specs import TIME, VIEW
from jaxenc.sources.base import Input
from jaxenc.sources.formats import FORMATS
from jaxenc.sources.sample import Sample
from jaxenc.storage import locations
from jaxenc.storage.store import Store
from jaxenc.wording import counted

_LABEL_NAMES = ("cls_id", "class_id")
_INNER_FOLDER = re.compile(r"data|vae-sd|imagenet\d+_\w+")
_PART = re.compile(r"(part|train)-\d+[.-]")
_TABLES = ("parquet", "hub", "hdf5")
_COMPUTED_ROLES = ("codes", "embedding", "first_frame", "rgb", "alpha")
_MAIN_NAMES = ("video_codes", "image_codes")
_TRAINERS_NAMES = {
    "parquet": "encoding",
    "webdataset": "indices",
    "hdf5": "indice video",
    "npy": "codes",
    "rar": "tokens",
}
"""For the main picture. Another field of such a name gives way, unless `--rename` chose it."""


def with_usual_names(text_encoding: str | None, sample: Sample) -> Iterator[Sample]:
    """A class id becomes the label, unless there is one. `k.key.txt` holds the key."""
    columns, members = {name.lower(): name for name in sample.columns}, sample.members
    for name in _LABEL_NAMES if "label" not in columns and "cls" not in members else ():
        if name in columns:
            sample.columns = {"label" if it == columns[name] else it: v for it, v in sample.columns.items()}
            if isinstance(label := sample.columns["label"], np.ndarray) and label.size == 1:
                sample.columns["label"] = label.item()  # HDF5's may be `[rows, 1]`.
            break
        if f"{name}.cls" in members:
            members["cls"] = members.pop(f"{name}.cls")
            break
    if isinstance(key := members.pop("key.txt", None), bytes):
        try:
            sample.key = text.decode(key, text_encoding)
        except ValueError as error:
            sample.problem = sample.problem or f"key.txt can't be read: {error}"
    yield sample


@dataclasses.dataclass(frozen=True)
class Exported:
    weights_hash: str
    pixel_range: str
    grids: frozenset[tuple[int, ...]]
    """The rows and columns that its codes have."""
    views: int
    """0 for no such axis."""
    is_clip: bool
    moments_layout: str
    classes: tuple[str, ...]
    json_fields: tuple[str, ...]
    """Those that a table holds as their JSON text."""
    computed: tuple[str, ...]
    """The other fields that a job made, where they keep their names. Read back, they would be bare lists."""


def exported(inputs: Sequence[Input], field: str, *, is_whole: bool) -> Exported | None:
    """None unless the inputs lie in exports' folders. Raises RequestError if those disagree.

    `is_whole` says that the user gave folders, and didn't choose among their files.
    """
    files = (it for it in inputs if it.url and locations.scheme(it.url) not in ("pipe", "http"))
    folders = {posixpath.dirname(it.url) if FORMATS[it.format].extensions else it.url for it in files}
    found = {_of_folder(folder, field, is_whole): folder for folder in sorted(folders)}
    if len(found) > 1:
        first, second, *_ = found.values()
        raise RequestError(
            f"{first} and {second} aren't exports of the same model, sizes and classes. Import them apart, "
            "and merge the results with `jaxenc rewrite`"
        )
    return next(iter(found), None)


def _of_folder(folder: str, field: str, is_whole: bool) -> Exported | None:
    parent, name = posixpath.split(folder)
    for store in map(Store, [folder, parent] if _INNER_FOLDER.fullmatch(name) else [folder]):
        if (marker := store.read_json(EXPORT_MARKER)) is not None:
            try:
                missing, described = _missing_parts(store, marker), _described(marker, field)
            except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
                raise RequestError(f"{store.path(EXPORT_MARKER)} is damaged ({error!r})") from None
            if missing > 0 and is_whole:
                raise RequestError(
                    f"the export in {store.url} lacks {counted(missing, 'file')}. Run that export again to "
                    "finish it; or for only the files that are there, give a pattern for them as --input"
                )
            return described
    return None


def _missing_parts(store: Store, marker: dict[str, Any]) -> int:
    rows = max((field["count"] for field in marker.get("fields", {}).values()), default=0)
    names = store.names("data" if marker["--format"] == "hub" else "")
    return int(-(-rows // marker["--rows_per_file"])) - sum(bool(_PART.match(name)) for name in names)


def _described(marker: dict[str, Any], field: str) -> Exported | None:
    if "fields" not in marker:
        return None
    model, renamed = marker["model"], marker.get("--rename") or {}
    fields = {renamed.get(name, name): it for name, it in marker["fields"].items()}
    pictures = {name: it for name, it in fields.items() if it.get("role") == "codes" and "axes" in it}
    is_main = field in {*_TRAINERS_NAMES.get(marker["--format"], "").split()} - {*renamed.values()}
    if not pictures or (field in fields.keys() - pictures.keys() and not is_main):
        return None  # An array that came with the pictures.
    targets = [name for name, it in pictures.items() if not it.get("reference")]
    main = next((name for name in (*_MAIN_NAMES, *targets) if name in targets), field)
    axes = pictures[field if field in pictures else main]["axes"]
    used = [it["size"] for it in marker.get("buckets") or () if it["count"]]
    grids = {tuple(side // model["stride"] for side in size) for size in used}
    computed = (name for name, it in fields.items() if name != field and it.get("role") in _COMPUTED_ROLES)
    is_table = marker["--format"] in _TABLES
    return Exported(
        model["weights_hash"],
        model["pixel_range"],
        frozenset(grids or {tuple(model["frame_shape"][:2])}),
        int(model["view_shape"][0]) if VIEW in axes else 0,
        TIME in axes,
        "edm2" if marker["--format"] in ("edm2", "repa") else "channels_last",
        tuple(marker["classes"]),
        tuple(name for name, it in fields.items() if is_table and it["type"] in ("json", "mixed")),
        tuple(computed) if marker["--format"] == "hub" else (),
    )
