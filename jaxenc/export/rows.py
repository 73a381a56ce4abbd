"""An export's rows: the dataset's records in some order, or each view of each record."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxenc.dataset.fields import fields_with_views, job_settings, largest_shape, without_axis
from jaxenc.dataset.files import DatasetFiles
from jaxenc.dataset.stream import PlainStream, Split
from jaxenc.errors import UnitError
from jaxenc.export.caption_lists import CaptionLists
from jaxenc.format.digests import read_digests
from jaxenc.format.floats import widened
from jaxenc.format.specs import VIEW, specs_of
from jaxenc.storage.redaction import value_without_secrets

Rows = Iterator[tuple[int, dict[str, Any]]]
"""Each row's number in the export, and its fields."""

_RECORDS_A_READ = 16


class RowReader:
    """bfloat16 becomes float32, which loses nothing: .npy, Arrow and HDF5 have no such type."""

    def __init__(self, files: DatasetFiles, seed: int | None, *, per_view: bool) -> None:
        """Without a `seed`, the records keep their order."""
        self._files, self._is_shuffled, self._per_view = files, seed is not None, per_view
        self._views = files.manifest["model"]["view_shape"][0] if per_view else 1
        self.count = files.count * self._views
        self._stream = PlainStream(files, Split(_RECORDS_A_READ), seed, self._views)
        self._inputs = functools.lru_cache(files.max_open)(self._read_inputs)
        self._captions = CaptionLists(files.manifest)
        fields = self._captions.fields
        self._with_views = fields_with_views(files.manifest)
        self._view_field = "view"
        while self._view_field.lower() in map(str.lower, fields):
            self._view_field += "_"
        fields = fields | {
            n: f | {"dtype": "float32"} for n, f in fields.items() if f.get("dtype") == "bfloat16"
        }
        manifest = files.manifest | {"fields": fields}
        self.manifest: dict[str, Any] = self._one_view_manifest(manifest) if per_view else manifest
        """As if the rows were a dataset's records."""

    def read(self, rows: range) -> Rows:
        if self._is_shuffled or not self._per_view:
            # One pass over the dataset for each view, so that a picture and its mirror end up far apart.
            for row, (number, record) in zip(rows, self._records(rows), strict=True):
                yield row, self._view(record, (row // self._files.count + number) % self._views)
        else:
            for number, record in self._records(
                range(rows.start // self._views, -(-rows.stop // self._views))
            ):
                for view in range(self._views):
                    if (row := number * self._views + view) in rows:
                        yield row, self._view(record, view)

    def input_of(self, row: int) -> str:
        """The name of the input that the row's picture was encoded from, before any rewrite."""
        batch, place = divmod(row if self._is_shuffled else row // self._views, _RECORDS_A_READ)
        number = self._stream.record_numbers(batch)[1][place]
        shard = self._files.shard_of(number)
        names, forms = self._inputs(shard)
        return names[forms[number - self._files.starts[shard]]]

    def _read_inputs(self, shard: int) -> tuple[list[str], np.ndarray]:
        """Names, and each record's position among them. A rewritten shard may mix several inputs."""
        listed = self._files.shards[shard]
        if "rewrite" not in job_settings(self._files.manifest):
            return [listed.get("input", "")], np.zeros(listed["written"], np.uint8)
        if (digests := read_digests(self._files.store, listed)) is None:
            raise self._files.unreadable(shard, UnitError(f"its {listed['digests']} is missing or damaged"))
        return [form.input or listed["input"] for form in digests.forms], digests.rows["form"].copy()

    def _records(self, positions: range) -> Iterator[tuple[int, dict[str, Any]]]:
        """The records at these positions of the stream, each after its number in the dataset."""
        for batch in range(positions.start // _RECORDS_A_READ, -(-positions.stop // _RECORDS_A_READ)):
            numbers, records = self._stream.record_numbers(batch)[1], self._stream.read(batch)[1]
            for position, number, stored in zip(itertools.count(batch * _RECORDS_A_READ), numbers, records):
                if position in positions:
                    record = value_without_secrets(self._files.parse(stored))  # Formats 1 and 2 hold them.
                    yield number, self._captions.row({name: widened(it) for name, it in record.items()})

    def _view(self, record: dict[str, Any], view: int) -> dict[str, Any]:
        if not self._per_view:
            return record
        row = record | {self._view_field: view}
        for name in self._with_views:
            if record[name] is not None:
                is_flag = self.manifest["fields"][name]["type"] == "bool"
                row[name] = bool(record[name][view]) if is_flag else record[name][view, ...]
        return row

    def _one_view_manifest(self, manifest: dict[str, Any]) -> dict[str, Any]:
        fields = {name: f | {"count": f["count"] * self._views} for name, f in manifest["fields"].items()}
        for name, spec in specs_of(manifest).items():
            if name in self._with_views:
                field, one = fields[name], without_axis(spec, VIEW)
                field |= {"shape": one.shape, "largest": largest_shape(spec, field), "axes": one.axes}
                if one[:4] == ("bool", (), (), "geometry"):  # `flipped`, as a dataset without views has it.
                    fields[name] = {"type": "bool", "count": field["count"]}
        fields[self._view_field] = {"type": "int", "count": self.count}
        changed = {"fields": fields, "written": self.count, "model": manifest["model"] | {"view_shape": []}}
        if manifest.get("buckets"):
            changed["buckets"] = [b | {"count": b["count"] * self._views} for b in manifest["buckets"]]
        return manifest | changed
