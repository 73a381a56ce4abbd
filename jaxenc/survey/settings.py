"""The flags that say what to read, and how."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from jaxenc import progress
from jaxenc.errors import RequestError, SampleError
from jaxenc.fetch import templates
from jaxenc.fetch.download import Downloads
from jaxenc.options import changed_from_default, option, require_at_least, required
from jaxenc.sources.base import Context, Input
from jaxenc.sources.formats import NAMED_FORMATS
from jaxenc.sources.join_settings import Joins
from jaxenc.sources.sample import MEDIA, Sample
from jaxenc.storage import locations
from jaxenc.storage.streams import Access
from jaxenc.survey import splits
from jaxenc.survey.classes import read_list
from jaxenc.survey.inputs import expand
from jaxenc.transforms import video, where
from jaxenc.transforms.fields import FieldView
from jaxenc.transforms.image import Decoding
from jaxenc.transforms.layout import Layout
from jaxenc.transforms.where import Condition
from jaxenc.transforms.where import parse as parse_condition

_STORED_AS_GIVEN = (
    "input_split labels where limit shard_size image_fields mask_fields text_encoding name_encoding".split()
)
_parsed = functools.lru_cache(1)(where.parse)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputSettings:
    input: tuple[str, ...] = required(
        "A path, folder, glob, {a..b} range, gs://, s3://, hf:// or http(s):// URL, or pipe:COMMAND. "
        "May be repeated."
    )
    input_format: str | None = option(None, f"One of {', '.join(NAMED_FORMATS)}. By default it is detected.")
    input_split: str | None = option(
        None,
        "The split to read: the folder val/, the files train-*.parquet, a dataset's own; or `all`.",
    )
    labels: Literal["folder", "shard"] | None = option(
        None, "The label is the picture's folder, inside an archive too; or the name of its archive."
    )
    classes: str | None = option(None, "A file of the class names, one a line, in the order of their labels.")
    where: str | None = option(None, "Keep the samples for which this holds: 'a < 1 and b != null'.")
    limit: int | None = option(None, "Take only the first N inputs, counted before filtering.")
    shard_size: int | None = option(
        None,
        "Inputs to a shard. By default 1,000 for folders and zips, 10,000 for tables, and a tar up to 4 GiB.",
    )
    image_fields: tuple[str, ...] = option((), "The members or columns to encode. By default all pictures.")
    mask_fields: tuple[str, ...] = option((), "The members or columns that are segmentation masks.")
    reference_fields: tuple[str, ...] = option(
        (), "Pictures that needn't line up with the sample's own. Each gets the bucket nearest its own shape."
    )
    pixel_fields: tuple[str, ...] = option(
        (),
        "Pictures to store as NAME_pixels. One is also encoded only if it is the sample's only picture, or "
        "--image_fields names it.",
    )
    path_template: str | None = option(None, "Builds a picture's path from a row: 'images/{id:06d}.jpg'.")
    text_encoding: str | None = option(
        None, "The encoding of all the input's text, such as utf-16 or cp1252. By default UTF-8."
    )
    name_encoding: str | None = option(
        None, "The encoding of a zip's unmarked names, such as cp437 or cp932. By default UTF-8."
    )
    joins: Joins = dataclasses.field(default_factory=Joins)
    access: Access = dataclasses.field(default_factory=Access)
    downloads: Downloads = dataclasses.field(default_factory=Downloads)
    divide: Callable[[Sample], Iterator[Sample]] | None = None
    encoded_field: str | None = None
    """No flags: `encode` sets these two, from --clip_times and --encoded_field."""

    def __post_init__(self) -> None:
        require_at_least(1, limit=self.limit, shard_size=self.shard_size)
        self.names_used()
        for flag in ("reference_fields", "pixel_fields"):
            if both := {*map(str.lower, getattr(self, flag))} & {*map(str.lower, self.mask_fields)}:
                raise RequestError(f"{min(both)} is in both --mask_fields and --{flag}; name it in one")
        for flag in ("text_encoding", "name_encoding"):
            try:
                "a".encode(getattr(self, flag) or "utf-8")
            except (LookupError, ValueError):
                raise RequestError(f"--{flag}={getattr(self, flag)}: there is no such encoding") from None

    @property
    def all_splits(self) -> bool:
        return (self.input_split or "").lower() == "all"

    @property
    def split(self) -> str | None:
        """The one split that was chosen."""
        return None if self.all_splits else self.input_split

    def condition(self) -> Condition | None:
        return parse_condition(self.where) if self.where else None

    def names_used(self) -> dict[str, str]:
        """The field names that flags depend on, each with its flag."""
        condition = self.condition()
        names = dict.fromkeys(sorted(condition.names) if condition else (), "where")
        in_template = templates.template_names(self.path_template) if self.path_template else ()
        return names | dict.fromkeys(in_template, "path_template")

    def identity(self) -> dict[str, Any]:
        """What decides the output, by flag name."""
        settings = {name: getattr(self, name) for name in _STORED_AS_GIVEN}
        settings |= changed_from_default(self, "reference_fields", "pixel_fields")
        settings["path_template"] = self.path_template and templates.stored_template(self.path_template)
        if self.classes is not None:
            digest = hashlib.sha256("\n".join(self.listed_classes).encode()).hexdigest()[:16]
            settings["classes"] = f"a list of {len(self.listed_classes)} (hash {digest})"
        return settings | {"download_max_bytes": self.downloads.download_max_bytes} | self.joins.identity()

    def find_inputs(self, log: Callable[[str], None]) -> list[Input]:
        with progress.reported(log, "finding the input's files"):
            inputs = expand(self.input, self.input_format, log)
        return splits.choose_inputs(inputs, self.split, log) if self.split and inputs else inputs

    def other_splits(self, chosen: Sequence[Input]) -> list[Input]:
        """The inputs that `--input_split` left out."""
        if not self.split or not any(input.split for input in chosen):
            return []
        taken, every = {input.url for input in chosen}, expand(self.input, self.input_format)
        named = zip(every, splits.of_inputs(every, self.split), strict=True)
        return [input for input, split in named if split and input.url not in taken]

    @functools.cached_property
    def listed_classes(self) -> tuple[str, ...]:
        if self.classes is None:
            return ()
        url = locations.normalise(self.classes)
        return read_list(url, self.text_encoding, self.access.read_timeout)

    def context(
        self, layout: Layout | None = None, classes: Sequence[str] = (), *, salvage: bool = False
    ) -> Context:
        fields = (*layout.images, *layout.masks) if layout else (*self.image_fields, *self.mask_fields)
        fields += (*self.reference_fields, *self.pixel_fields)
        measured = layout.measured if layout else ()
        return Context(
            access=self.access,
            shard_size=self.shard_size,
            split=self.split,
            all_splits=self.all_splits,
            text_encoding=self.text_encoding,
            name_encoding=self.name_encoding,
            fields=frozenset(fields),
            references=frozenset(map(str.lower, self.reference_fields)),
            encoded_field=self.encoded_field,
            sidecars=frozenset(layout.sidecars) if layout else None,
            classes=tuple(classes),
            joins=self.joins,
            salvage=salvage,
            is_filtered=functools.partial(is_filtered, self.where, measured, self.text_encoding)
            if self.where
            else None,
            divide=self.divide,
            labels=self.labels,
            listed_classes=self.listed_classes,
        )


def is_filtered(expression: str, measured: tuple[str, ...], encoding: str | None, sample: Sample) -> bool:
    """False where that is in doubt. `measured` are the names that stand for the clip's own size."""
    if sample.problem:
        return False
    condition, view = _parsed(expression), FieldView(sample, encoding)
    with contextlib.suppress(SampleError):
        if not condition.may_hold(view.lookup, measured):
            return True
        media = [data for name, data in sample.members.items() if name.rpartition(".")[2] in MEDIA]
        if measured and len(media) == 1:
            width, height = video.first_frame(media[0], Decoding.max_pixels).size
            own = {name: width if name.endswith("width") else height for name in measured}
            return not condition.holds(lambda name: own[name] if name in own else view.lookup(name))
    return False
