"""An encoded dataset as the input of `rewrite`: each record is a sample."""

import bisect
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from jaxenc.errors import RequestError, UnitError
from jaxenc.format import digests, records, shards
from jaxenc.format.manifest import read_manifest
from jaxenc.sources.base import Source, Unit, even_pieces
from jaxenc.sources.sample import CAPTION_NAMES, Sample
from jaxenc.storage import streams
from jaxenc.storage.store import Store, checksum


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class StoredSample(Sample):
    """A record. Its `columns` are the fields by which a join may name it."""

    record: bytes
    """Empty if it is damaged."""
    made_from: digests.Digest
    form: digests.Form
    is_excluded: bool = False

    def picture_files(self) -> Sequence[str]:
        return self.form.files

    def weight(self) -> int:
        return Sample.weight(self) + len(self.record)


def dataset_id(manifest: dict[str, Any]) -> str:
    """Of its records, wherever it lies."""
    parts = [manifest["fingerprint"], [shard["xxh128"] for shard in manifest["shards"]]]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def source_entry(store: Store, manifest: dict[str, Any], use: str) -> dict[str, str]:
    """For the `sources` of a dataset that is made from this one."""
    name = os.path.abspath(store.url) if store.is_local else store.url
    return {"name": name, "id": dataset_id(manifest), "use": use}


def renames(manifest: dict[str, Any]) -> dict[str, str]:
    """What `--rename` has made of each field's first name."""
    pairs = (item.replace(":", "=").split("=") for item in _settings(manifest).get("rename", ()))
    return {old.strip(): new.strip() for old, new in pairs}


def text_field(manifest: dict[str, Any]) -> str:
    """The field of the captions. `encode` also finds it by a column's name, or by the one before --rename."""
    entry, new, fields = manifest.get("text_model") or {}, renames(manifest), manifest["fields"]
    given: str = entry.get("text_field") or _settings(manifest).get("text_field", "caption")
    usual = "caption" if given.lower() in (*CAPTION_NAMES, "txt") else given
    names = (given, new.get(given, given), new.get(usual, usual))
    spelled = (field for name in names for field in fields if field.lower() == name.lower())
    return given if given in fields else next(spelled, given)


def _settings(manifest: dict[str, Any]) -> dict[str, Any]:
    return dict((manifest["job"] or {}).get("settings", {}))


def plain_cells(values: dict[str, Any]) -> dict[str, Any]:
    """The fields by which a join may name a record."""
    return {name: it for name, it in values.items() if name != "key" and isinstance(it, str | int | float)}


class Encoded(Source):
    """A unit is a range of records: a shard's, or `--shard_size` of them."""

    _open: tuple[int, Any, bool, digests.Digests | None] | None = None

    @functools.cached_property
    def _manifest(self) -> dict[str, Any]:
        if (manifest := read_manifest(Store(self.input.url))) is None:
            raise RequestError(f"{self.input.url} has lost its manifest")
        return manifest

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(shard["written"] for shard in self._manifest["shards"])]

    def split(self, index: int) -> list[Unit]:
        self.classes, size = self._manifest["classes"], self.context.shard_size
        ranges = even_pieces(self._starts[-1], size) if size else itertools.pairwise(self._starts)
        return [Unit(index, start, stop, size=stop - start) for start, stop in ranges]

    def stamp(self, unit: Unit) -> str | None:
        return self._id

    @functools.cached_property
    def _id(self) -> str:
        return dataset_id(self._manifest)

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        for number in range(bisect.bisect_right(self._starts, unit.start) - 1, len(self._starts) - 1):
            first, last = self._starts[number : number + 2]
            if first >= unit.stop:
                return
            if positions := range(max(unit.start, first) - first, min(unit.stop, last) - first):
                yield from self._samples(number, positions)

    def _samples(self, number: int, positions: range) -> Iterator[Sample]:
        reader, is_sound, digested = self._shard(number)
        name, origin = (self._manifest["shards"][number][fact] for fact in ("file", "input"))
        if not is_sound and not self.context.salvage:
            self._open = None
            raise UnitError(f"{name} is damaged: its checksum differs from the manifest's")
        for position in positions:
            entry, stored = digested and digested.entry(position), b""
            form = entry.form if entry else digests.Form()
            form = form._replace(input=form.input or origin)
            made_from = entry.digest if entry else digests.Digest()
            with contextlib.suppress(RuntimeError):
                stored = reader.read([position])[0]
            if not stored or (entry and xxh3_64_intdigest(stored) != entry.checksum):
                if is_sound:
                    self._open = None
                    raise UnitError(f"{name} changed while it was being read")
                if not stored:  # After a failure it would fail for sound records too.
                    self._open = None
                    reader = self._shard(number)[0]
                key, problem = f"record {position} of {name}", "the record is damaged"
                yield StoredSample(key, problem=problem, record=b"", made_from=made_from, form=form)
                continue
            values = records.parse(stored, parse_json=False)
            sample = StoredSample(values["key"], record=stored, made_from=made_from, form=form)
            sample.columns = plain_cells(values)
            yield self._relabelled(sample)

    def _shard(self, number: int) -> tuple[Any, bool, digests.Digests | None]:
        """Its reader, whether its checksum holds, and its digests. The last stays open for the next unit."""
        if self._open is None or self._open[0] != number:
            store, shard = Store(self.input.url), self._manifest["shards"][number]
            with streams.local_path(store.path(shard["file"]), self.context.access) as path:
                with open(path, "rb") as file:
                    is_sound = checksum(file) == shard["xxh128"]
                reader = shards.open_reader(path, shard["written"])
            self._open = number, reader, is_sound, digests.read_digests(store, shard)
        return self._open[1:]

    @functools.cached_property
    def _labels(self) -> dict[int, int | None]:
        """Empty unless merging or --classes has renumbered this dataset's classes."""
        own = self._manifest["classes"]
        if own == list(self.context.classes[: len(own)]):
            return {}
        return {label: self.context.label_of(name) for label, name in enumerate(own)}

    def _relabelled(self, sample: Sample) -> Sample:
        name = renames(self._manifest).get("label", "label") if self._labels else ""
        if (label := sample.columns.get(name)) in self._labels:
            sample.columns[name] = self._labels[label]
            if self._labels[label] is None:
                sample.problem = f"its class, number {label}, isn't in --classes"
        return sample
