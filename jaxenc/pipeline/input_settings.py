"""The flags that say what to read, and how."""

import codecs
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.options import changed_from_default, option, require_at_least, required
from jaxenc.sources.base import Context, Input
from jaxenc.sources.inputs import expand
from jaxenc.sources.joins import Joins
from jaxenc.storage import locations
from jaxenc.storage.streams import Access
from jaxenc.transforms import fetch
from jaxenc.transforms.download import Downloads
from jaxenc.transforms.layout import Layout
from jaxenc.transforms.where import Condition
from jaxenc.transforms.where import parse as parse_condition

_IN_EVERY_FINGERPRINT = "input_split where limit shard_size image_fields mask_fields text_encoding".split()


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSettings:
    input: tuple[str, ...] = required(
        "A path, folder, glob, {a..b} range, gs://, s3://, hf:// or http(s):// URL, or pipe:COMMAND. "
        "May be repeated."
    )
    input_format: str | None = option(
        None, "webdataset, parquet, csv, tsv, jsonl, folder, tfds or converted. By default it is detected."
    )
    input_split: str | None = option(None, "The split of a TFDS input. By default train, or the only one.")
    where: str | None = option(None, "Keep the samples for which this holds: 'a < 1 and b != null'.")
    limit: int | None = option(None, "Take only the first N inputs, counted before filtering.")
    shard_size: int | None = option(
        None, "Inputs to a shard. By default 1,000 for folders and 10,000 for tables; a tar is one shard."
    )
    image_fields: tuple[str, ...] = option((), "The members or columns to encode. By default all pictures.")
    mask_fields: tuple[str, ...] = option((), "The members or columns that are segmentation masks.")
    path_template: str | None = option(None, "Builds a picture's path from a row: 'images/{id:06d}.jpg'.")
    text_encoding: str | None = option(None, "The encoding of text that isn't Unicode, such as shift_jis.")
    joins: Joins = dataclasses.field(default_factory=Joins)
    access: Access = dataclasses.field(default_factory=Access)
    downloads: Downloads = dataclasses.field(default_factory=Downloads)

    def __post_init__(self) -> None:
        require_at_least(1, limit=self.limit, shard_size=self.shard_size)
        self.names_used()
        try:
            codecs.encode("", self.text_encoding or "utf-8").decode(self.text_encoding or "utf-8")
        except (LookupError, TypeError, AttributeError):
            raise RequestError(f"--text_encoding={self.text_encoding}: there is no such encoding") from None

    def condition(self) -> Condition | None:
        return parse_condition(self.where) if self.where else None

    def names_used(self) -> dict[str, str]:
        """The field names that flags depend on, each with its flag."""
        condition = self.condition()
        names = dict.fromkeys(sorted(condition.names) if condition else (), "where")
        in_template = fetch.template_names(self.path_template) if self.path_template else ()
        return names | dict.fromkeys(in_template, "path_template")

    def identity(self) -> dict[str, Any]:
        """What decides the output, by flag name. A flag added after release 1 appears only when it is set."""
        settings = {name: getattr(self, name) for name in _IN_EVERY_FINGERPRINT}
        settings["path_template"] = self.path_template and locations.redact(self.path_template)
        return settings | changed_from_default(self.downloads, "download_max_bytes") | self.joins.identity()

    def find_inputs(self, log: Callable[[str], None]) -> list[Input]:
        return expand(self.input, self.input_format)

    def context(
        self, layout: Layout | None = None, classes: Sequence[str] = (), *, salvage: bool = False
    ) -> Context:
        fields = (*layout.images, *layout.masks) if layout else (*self.image_fields, *self.mask_fields)
        return Context(
            access=self.access,
            shard_size=self.shard_size,
            split=self.input_split,
            text_encoding=self.text_encoding,
            fields=frozenset(fields),
            sidecars=frozenset(layout.sidecars) if layout else None,
            classes=tuple(classes),
            joins=self.joins,
            salvage=salvage,
        )
