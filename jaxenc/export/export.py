"""What every format is given: the export's settings and folder, and what its rows' fields are."""

import functools
import io
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxenc.dataset.fields import job_settings, label_field, safe_names
from jaxenc.dataset.reader import Dataset
from jaxenc.errors import RequestError
from jaxenc.export.caption_lists import CAPTION
from jaxenc.export.folder import MARKER
from jaxenc.export.formats import ExportSettings
from jaxenc.export.rows import RowReader, Rows
from jaxenc.format import records
from jaxenc.format.specs import PICTURE_ROLES, TOKEN, specs_of
from jaxenc.sources.encoded import text_field
from jaxenc.sources.sample import MASK_NAMES
from jaxenc.storage import failures
from jaxenc.storage.store import Store

_GROUP_BYTES, _GROUP_ROWS = 16 << 20, 10_000


class Export:
    def __init__(self, settings: ExportSettings, reader: RowReader, dataset: Dataset) -> None:
        self.settings, self.store, self.reader = settings, Store(settings.output), reader
        self.manifest = manifest = reader.manifest
        """Describes the rows, as if they were a dataset's records."""
        self.count = reader.count
        self.dataset = dataset
        """For a check that the manifest can't answer."""
        self.model: dict[str, Any] = manifest["model"]
        self.fields: dict[str, dict[str, Any]] = manifest["fields"]
        self.renamed = _renamed(settings.rename, self.fields)
        """The names that the user chose for fields."""
        self.views = math.prod(self.model["view_shape"])
        """In each row."""
        self.specs = specs_of(manifest)
        self.arrays = [name for name, field in self.fields.items() if name in self.specs or "role" in field]
        """The fields with a spec, and masks of several dtypes, which have none."""
        self.pictures = {name: spec for name, spec in self.specs.items() if spec.role in PICTURE_ROLES}
        """The fields of codes, moments or pixels."""
        self.label = "label" if self.fields.get("label", {}).get("type") == "int" else None
        """`label`, unless that is a word, a score or a mask."""
        embeddings = {
            TOKEN in s.axes: name for name, s in reversed(self.specs.items()) if s.role == "embedding"
        }
        self.embedding = embeddings.get(True) if manifest.get("text_model") else None
        """The text model's output for each token, whatever it was renamed to."""
        self.pooled = embeddings.get(False)
        self.text = text_field(manifest)
        """The name of the captions' field, which the rows may lack."""
        self.has_caption_axis = any(CAPTION in self.specs[name].axes for name in embeddings.values())
        """Whether each row has a list of captions, and an embedding of each: see `caption_lists`."""

    @property
    def was_begun(self) -> bool:
        """If so, the dataset has passed `check` before, or else the folder will be refused as another's."""
        with failures.denial_is_a_request_error():
            return self.store.read(MARKER) is not None

    @property
    def main_codes(self) -> str | None:
        """The field that a trainer takes for the picture. Pairs have none, and keep their names."""
        names = [
            name for name, it in self.pictures.items() if name != self.segmentation and not it.is_reference
        ]
        if len(names) == 1:
            return names[0]
        return next((name for name in ("video_codes", "image_codes") if name in names), None)

    @property
    def segmentation(self) -> str | None:
        """The one mask, whether it was kept as class ids or encoded as a picture. A float map is none."""
        names = [name for name in self.pictures if name.removesuffix("_codes") in MASK_NAMES]
        names += (
            name
            for name, field in self.fields.items()
            if field.get("role") == "mask" and not field.get("dtype", "").startswith("float")
        )
        return names[0] if len(names) == 1 else None

    @functools.cached_property
    def class_fields(self) -> list[str]:
        """The field whose numbers the manifest's classes name. Where `--rename` leaves a doubt, two."""
        renamed = label_field(self.fields, job_settings(self.manifest))
        names = dict.fromkeys((renamed or "label", "label")) if self.manifest["classes"] else {}
        return [name for name in names if self.fields.get(name, {}).get("type") == "int"]

    @functools.cached_property
    def padding(self) -> dict[str, Any]:
        """How the text model's pipeline pads `embedding`: its `length`, and whether it `pads_with_zeros`."""
        return next(field for field in self.manifest["text_model"]["fields"].values() if field["length"])

    def padded_embedding(self, record: dict[str, Any]) -> np.ndarray:
        tokens, axes = record[self.embedding or ""], self.specs[self.embedding or ""].axes
        lacking = self.padding["length"] - tokens.shape[axes.index(TOKEN)]
        return np.pad(tokens, [(0, lacking if axis == TOKEN else 0) for axis in axes])

    def absent(self, name: str) -> int:
        """The rows of the whole export that lack a field."""
        return int(self.manifest["written"] - self.fields[name]["count"])

    def names(
        self, usual: Mapping[str | None, str], *, reserved: Collection[str] = (), verbatim: bool = False
    ) -> dict[str, str]:
        """Each field's exported name: the user's, else the trainer's, else its own. All differ.

        Unless `verbatim`, they are fit to be part of a file name.
        """
        chosen = {
            name: new
            for name, new in usual.items()
            if name and name in self.fields and new not in self.renamed.values()
        }
        chosen |= self.renamed
        taken = {*chosen.values(), *reserved}
        if verbatim:
            chosen |= {name: name for name in self.fields if name not in chosen and name not in taken}
        chosen |= safe_names((name for name in self.fields if name not in chosen), {*taken, *chosen.values()})
        return {name: chosen[name] for name in self.fields}

    def widened(self, name: str, array: np.ndarray, dtype: type) -> np.ndarray:
        """Codes and class ids as the trainer's integer type; other arrays as they are."""
        is_index = name in self.pictures and self.pictures[name].role == "codes"
        is_mask = self.fields[name].get("role") == "mask" and np.can_cast(array.dtype, dtype)
        return array.astype(dtype) if is_index or is_mask else array

    def require_floats(self, name: str, values: list[Any]) -> None:
        """A field of floats may also hold whole numbers too long for one."""
        is_float = self.fields.get(name, {}).get("type") == "float"
        if is_float and (whole := [value for value in values if isinstance(value, int)]):
            raise RequestError(
                f"{name} holds floats, and also {whole[0]}, which a column of floats would round; "
                "--format=webdataset and --format=npy keep it"
            )

    def put(self, name: str, data: bytes) -> None:
        """Writes one row's own file. A million syncs would take hours, so a rerun redoes the rows' file."""
        if not self.store.is_local:
            self.store.write(name, data)
            return
        os.makedirs(os.path.dirname(self.store.path(name)), exist_ok=True)
        with open(self.store.path(name), "wb") as file:
            file.write(data)

    def groups(self, rows: Rows) -> Iterator[list[dict[str, Any]]]:
        """The rows' fields, a few megabytes at a time, however their sizes vary.

        Each is a row group in parquet, and the Hub's viewer refuses one of over 300 MB.
        """
        group, size = [], 0
        for _, fields in rows:
            group.append(fields)
            size += sum(map(_written_bytes, fields.values()))
            if size >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
                yield group
                group, size = [], 0
        if group:
            yield group


def _written_bytes(value: Any) -> int:
    """Roughly. Small numbers may be widened to 32 bits."""
    if isinstance(value, np.ndarray):
        return value.size * max(4, value.itemsize)
    if isinstance(value, dict | list):
        return len(json_text(value))
    return len(value) if isinstance(value, str | bytes) else 8


def _renamed(items: Iterable[str], fields: Collection[str]) -> dict[str, str]:
    renamed: dict[str, str] = {}
    for item in items:
        old, _, new = (side.strip() for side in item.rpartition("="))
        is_taken = new.lower() in map(str.lower, renamed.values())
        if not old or is_taken or not re.fullmatch(r"\w[\w-]{0,47}", new):
            raise RequestError(
                f"--rename={item}: give FIELD=NAME, with a name of its own in letters and digits"
            )
        if old not in fields:
            raise RequestError(f"--rename: the dataset has no field {old!r}, only {', '.join(fields)}")
        renamed[old] = new
    return renamed


def json_text(value: Any) -> str:
    """Half of a surrogate pair, which JSON allows and UTF-8 doesn't, stays escaped."""
    return records.to_json(value).text.encode(errors="backslashreplace").decode()


def npy_bytes(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()
