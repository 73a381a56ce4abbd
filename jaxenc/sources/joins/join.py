"""What a joined table and a joined folder share: finding a sample's partner, and replacing its fields."""

import abc
import itertools
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh32_intdigest

from jaxenc import text
from jaxenc.errors import SampleError
from jaxenc.format.notes import Note
from jaxenc.sources.base import Context
from jaxenc.sources.joins import JOINED, Spec, keys
from jaxenc.sources.sample import CAPTION_NAMES, MEDIA, REFERENCE_NAMES, File, Sample, read_file
from jaxenc.sources.tables.disk_index import Index
from jaxenc.sources.tables.header import points_to_media
from jaxenc.storage import locations
from jaxenc.wording import counted

_BARE_MEMBERS = {"caption": "txt", "label": "cls", "metadata": "json"}


class Join(abc.ABC):
    def __init__(self, spec: Spec, number: int, context: Context, places: Sequence[str] = ()) -> None:
        self.spec, self.context, self._places = spec, context, places
        self.name = text.from_file_name(posixpath.basename(locations.public_name(spec.url).rstrip("/")))
        self._suffix = f"_{number + 1}" if number else ""
        self._is_rewrite = context.stored_fields is not None
        self._stamp: str | None = None

    @abc.abstractmethod
    def stamp(self) -> str:
        """Changes whenever what this join gives may have."""

    @abc.abstractmethod
    def _open_index(self, stamp: str) -> Index: ...

    @abc.abstractmethod
    def _apply(self, sample: Sample, match: keys.Match, extension: str) -> None:
        """`extension` is that of the sample's own name, if it has one."""

    @abc.abstractmethod
    def field_names(self) -> list[str]:
        """For `rewrite`: those that it gives, as far as its first entries tell."""

    def gives_label(self) -> bool:
        return self.spec.field == "label"

    def refresh(self) -> None:
        """Opens the index of the files as they are now."""
        if (stamp := self.stamp()) != self._stamp:
            self.index = self._open_index(stamp)
            self._stamp = stamp
            self._taken_by = np.zeros(
                self.index.facts["entries"] + 1, np.uint16
            )  # Untouched pages cost nothing.
            column = self.index.facts.get("key_column")
            where = f" in its column {column!r}" if column else ""
            size = counted(self.index.facts["keys"], "key")
            self.found = self.note(
                "joined", f"found a partner in {self.name}, which has {size}{where}", warn=False
            )

    def note(self, name: str, message: str, *, warn: bool = True) -> Note:
        return Note(name + self._suffix, message, warn)

    def keys_of(self, sample: Sample) -> list[object]:
        """What a sample may be known by: its key, and in a table its picture's path or URL."""
        cells = {name: it.get("path") if isinstance(it, dict) else it for name, it in sample.columns.items()}
        texts = {name.lower(): it for name, it in cells.items() if isinstance(it, str) and len(it) < 2000}
        named = [it for name, it in texts.items() if name.replace(" ", "_") in REFERENCE_NAMES]
        others = (it for name, it in texts.items() if name not in CAPTION_NAMES and points_to_media(it))
        return [sample.key, *(named or itertools.islice(others, 0 if sample.members else 1))]

    def find(self, sample: Sample) -> tuple[keys.Match, str, str] | None:
        """The partner, and the key and extension by which it was found."""
        for key, extension in map(keys.split_key, self.keys_of(sample)):
            if key and (match := keys.find(self.index, key, self._places, exactly=self._is_rewrite)):
                return match, key, extension
        return None

    def add_to(self, sample: Sample) -> None:
        try:
            if (found := self.find(sample)) is None:
                if not self._is_rewrite:  # There a table usually lists only the records that change.
                    sample.notes.append(self.note("no_partner", f"found no partner in {self.name}"))
                return
            match, key, extension = found
            sample.notes.append(self.found)
            if not match.is_exact:
                sample.notes += self._notes_on_a_partial_match(match, key)
            self._apply(sample, match, extension)
        except SampleError as error:
            sample.problem = f"in {self.name}, {error}"

    def _notes_on_a_partial_match(self, match: keys.Match, key: str) -> list[Note]:
        notes = [self.note("joined_by_name", f"matched {self.name} by the end of a path", warn=False)]
        if match.is_doubtful:
            message = (
                f"took partners from different folders of {self.name}, none of them named as the input is"
            )
            notes.append(self.note("partners_elsewhere", f"{message}; check that they belong together"))
        mark = 1 + xxh32_intdigest(key.encode()) % 65535
        if self._taken_by[match.number] not in (0, mark):
            message = f"share their partner in {self.name} with a sample of the same name in another folder"
            notes.append(self.note("shared_partners", f"{message}; if that is wrong, give it whole paths"))
        else:
            self._taken_by[match.number] = mark
        return notes


def remove_field(sample: Sample, name: str) -> None:
    """Takes out whatever member or column would be the field `name`."""
    column = name
    if name == "caption":
        column = caption_column(sample.columns) or name
    elif name == "label":
        column = next((it for it in sample.columns if it.lower() == name), name)
    sample.columns.pop(column, None)
    sample.fetched.pop(column, None)
    for member in list(sample.members):
        if member.rpartition(".")[0] == name or member == _BARE_MEMBERS.get(name):
            del sample.members[member]


def caption_column(row: dict[str, Any]) -> str | None:
    return next((column for name in CAPTION_NAMES for column in row if column.lower() == name), None)


def add_file(sample: Sample, name: str, extension: str, data: bytes | File) -> None:
    """A table's row has its pictures in cells, and any other sample in members."""
    is_row = not any(member.rpartition(".")[2] in MEDIA for member in sample.members)
    remove_field(sample, name)
    if is_row and extension in MEDIA:
        sample.columns[name] = {
            "bytes": read_file(data.url) if isinstance(data, File) else data,
            JOINED: True,
        }
    else:
        sample.members[f"{name}.{extension}"] = data
