"""Which members and columns are the pictures. The survey settles it, and the plan freezes it."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image

from jaxenc.errors import SampleError
from jaxenc.fetch import cells
from jaxenc.sources.join_settings import JOINED
from jaxenc.sources.sample import (
    CAPTION_NAMES,
    CLIPS,
    MASK_NAMES,
    MEDIA,
    PICTURES,
    REFERENCE_NAMES,
    Sample,
    file_exists,
    sniff,
)
from jaxenc.storage import locations

TEMPLATE = "path_template"
"""The column that stands for the path which `--path_template` builds."""

_MAP_FILES = ("npy", "pfm")


class MediaField(NamedTuple):
    """A picture, clip or mask of a sample."""

    name: str
    source: str
    """The member or column."""
    is_column: bool = False
    is_reference: bool = False
    """Whether it is cut by its own shape, and needn't line up with the sample's other pictures."""
    is_encoded: bool = True
    """False for a control picture, which is stored only as pixels."""

    @property
    def is_own(self) -> bool:
        """Whether it is one of the pictures that the sample is of."""
        return self.is_encoded and not self.is_reference

    @property
    def extension(self) -> str:
        return "" if self.is_column else self.source.rpartition(".")[2]

    def answers_to(self, names: Iterable[str]) -> bool:
        own = (self.name.lower(), self.source.lower())
        return any(name.lower() in own for name in names)


class Roles(NamedTuple):
    images: tuple[MediaField, ...]
    """Those that are encoded, with any references last."""
    masks: tuple[MediaField, ...]
    controls: tuple[MediaField, ...] = ()
    """Those that are stored only as pixels."""

    @property
    def fields(self) -> tuple[MediaField, ...]:
        return *self.images, *self.controls, *self.masks


@dataclasses.dataclass(frozen=True)
class Layout:
    images: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    """The pictures without which a sample is skipped. One that most samples lack is optional."""
    masks: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    """The columns that hold or point to any of those."""
    several: bool = False
    """Whether samples have several pictures, whose codes then carry their names."""
    sidecars: tuple[str, ...] = ()
    """The other members that were seen."""
    measured: tuple[str, ...] = ()
    """The names in `--where` that stand for the picture's own size."""
    references: tuple[str, ...] = ()
    pixels: tuple[str, ...] = ()
    """The names in `--reference_fields` and `--pixel_fields`."""

    @functools.cached_property
    def has_pairs(self) -> bool:
        """Whether samples have several pictures of their own."""
        own = [name for name in self.images if not MediaField(name, name).answers_to(self.references)]
        return self.several and len(own) > 1

    def with_role(self, picture: MediaField) -> MediaField:
        is_control = picture.answers_to(self.pixels) and not picture.answers_to(self.images)
        return picture._replace(is_reference=picture.answers_to(self.references), is_encoded=not is_control)

    def roles(self, sample: Sample) -> Roles:
        """Raises SampleError if the sample lacks a picture that it needs."""
        return _roles(self, tuple(sample.members), self._columns_of(sample))

    def _columns_of(self, sample: Sample) -> tuple[str, ...]:
        if not sample.columns or member_fields(tuple(sample.members), ()):
            return ()
        known = [name for name in self.columns if name in sample.columns]
        if not known and not self.required:  # A later table that names its columns otherwise.
            known = media_columns([sample])
        return tuple(name for name in known if not cells.is_empty(sample.columns[name]))


@functools.lru_cache(1024)
def member_fields(members: tuple[str, ...], masks: tuple[str, ...]) -> tuple[MediaField, ...]:
    bare = [member for member in members if member in PICTURES and member not in masks]
    fields = []
    for member in members:
        middle, _, extension = member.rpartition(".")
        if extension in MEDIA or (extension in _MAP_FILES and (middle or extension) in masks):
            plain = "video" if extension in CLIPS else "image" if bare == [member] else extension
            fields.append(MediaField(middle or plain, member))
    return tuple(fields)


def media_fields(
    members: tuple[str, ...], columns: Iterable[str], masks: tuple[str, ...]
) -> list[MediaField]:
    return [*member_fields(members, masks), *(MediaField(name, name, True) for name in columns)]


@functools.lru_cache(1024)
def _roles(layout: Layout, members: tuple[str, ...], columns: tuple[str, ...]) -> Roles:
    fields = media_fields(members, columns, layout.masks)
    named = (*layout.images, *layout.references, *layout.pixels)
    masks = [
        s for s in fields if s.answers_to(layout.masks) or (is_mask(s, fields) and not s.answers_to(named))
    ]
    pictures = [layout.with_role(field) for field in fields if field not in masks]
    controls = [field for field in pictures if not field.is_encoded]
    others = [field for field in pictures if field.is_encoded]
    images = [field for field in others if field.answers_to(layout.images)]
    if not layout.several:
        # The sample's only picture, and its only clip, whatever they are called.
        ranked = images + (others if set(layout.required).isdisjoint(layout.images) else [])
        images = list({field.extension in CLIPS: field for field in reversed(ranked)}.values())[::-1]
    missing = [name for name in layout.required if not any(it.answers_to([name]) for it in images + controls)]
    if missing or not any(field.is_own for field in images):
        has = f"; it has {', '.join(members)}" if members else ""
        raise SampleError(f"the sample has no {', '.join(missing) or 'picture'}{has}")
    return Roles(tuple(sorted(images, key=lambda field: field.is_reference)), tuple(masks), tuple(controls))


def is_mask(field: MediaField, fields: Sequence[MediaField]) -> bool:
    name = field.name.lower()
    is_alone = len(fields) == 1 and (field.is_column or name != "mask")  # `k.mask.png` has lost its picture.
    return not is_alone and (name in MASK_NAMES or name.endswith("_mask"))


def media_columns(samples: Sequence[Sample]) -> list[str]:
    """Columns that hold pictures come before those with paths, and those before the likeliest URL."""
    names = list(dict.fromkeys(name for sample in samples for name in sample.columns))
    joined, held, paths, urls, absent = (list[str]() for _ in range(5))
    for name in names:
        if name.lower() in CAPTION_NAMES:
            continue
        for sample in samples:
            cell = sample.columns.get(name)
            path = cells.reference(cell)
            if isinstance(cell, dict) and cell.get(JOINED) is True:
                joined.append(name)
            elif isinstance(cell, Image.Image) or sniff((cells.embedded(cell) or b"")[:16]):
                held.append(name)
            elif path and locations.scheme(path) == "http":
                if (
                    _rank(name) < len(REFERENCE_NAMES)
                    or cells.extension(path) in MEDIA
                    or "url" in name.lower()
                ):
                    urls.append(name)
            elif path and name in sample.fetched:
                paths.append(name)
            elif path and (cells.extension(path) in MEDIA or _rank(name) < len(REFERENCE_NAMES)):
                (paths if _is_there(path, sample) else absent).append(name)
    fetched = [name for name in names if any(name in sample.fetched for sample in samples)]
    named = [name for name in names if _rank(name) < len(REFERENCE_NAMES) and name not in joined]
    chosen = [*held, *fetched] or paths or sorted(urls or absent or named, key=_rank)[:1]
    return [name for name in names if name in chosen or name in joined]


def _rank(name: str) -> int:
    plain = name.lower().replace(" ", "_")
    return REFERENCE_NAMES.index(plain) if plain in REFERENCE_NAMES else len(REFERENCE_NAMES)


def _is_there(path: str, sample: Sample) -> bool:
    try:
        return file_exists(cells.locate(path, sample.base), sample.name_encoding)
    except SampleError:
        return False
