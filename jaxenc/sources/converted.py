"""The shards that `convert` wrote. Each is one unit, as it was then."""

import functools
from collections.abc import Generator, Iterable
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.format import shards
from jaxenc.format.manifest import read_manifest
from jaxenc.sources.base import Source, Unit
from jaxenc.sources.sample import Sample
from jaxenc.storage import locations, streams
from jaxenc.storage.store import Store


class Converted(Source):
    @functools.cached_property
    def _manifest(self) -> dict[str, Any]:
        manifest = read_manifest(Store(self.input.url))
        if manifest is None:
            raise RequestError(
                f"{self.input.url} isn't a finished conversion; run `convert` again to finish it"
            )
        if manifest["job"]["command"] != "convert":
            raise RequestError(
                f"{self.input.url} is already encoded. Give the original pictures as --input, and this as "
                "--reuse; or change it with `jaxenc rewrite`"
            )
        return manifest

    def split(self, index: int) -> list[Unit]:
        self.classes = self._manifest["classes"]
        return [
            Unit(index, i, i + 1, size=shard["written"]) for i, shard in enumerate(self._manifest["shards"])
        ]

    def archive_names(self) -> Iterable[str]:
        return {sample.shard for unit in self.split(0) for sample in self.read(unit)}

    def stamp(self, unit: Unit) -> str | None:
        listed = self._manifest["shards"]
        return str(listed[unit.start]["xxh128"]) if unit.start < len(listed) else "absent"

    def read(self, unit: Unit) -> Generator[Sample, None, None]:
        shard = self._manifest["shards"][unit.start]
        with streams.local_path(locations.join(self.input.url, shard["file"]), self.context.access) as path:
            yield from map(Sample.from_record, shards.read_all(path, shard["written"]))
