"""What each of a sample's fields is called, and how it is read."""

import copy
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxenc import text
from jaxenc.errors import SampleError
from jaxenc.format import records
from jaxenc.sources.sample import CAPTION_NAMES, File, Sample, read_file
from jaxenc.transforms.image import masks

_BARE_NAMES = {"txt": "caption", "cls": "label", "json": "metadata"}
_TEXT_FILES = {
    "txt",
    "text",
    "caption",
    "prompt",
    "url",
    "id",
    "transcript",
    "tags",
    "xml",
    "html",
    "csv",
    "md",
}


class FieldView:
    """A sample's fields by name, each read when it is first wanted."""

    def __init__(self, sample: Sample, encoding: str | None, without: Collection[str] = ()) -> None:
        self.sample, self._encoding = sample, encoding
        members = tuple(name for name in sample.members if name not in without)
        self.sources = _name_fields(members, tuple(name for name in sample.columns if name not in without))
        self.json_texts: dict[str, records.Json] = {}
        self._values: dict[str, Any] = {}

    def value(self, name: str) -> Any:
        if name not in self._values:
            source, is_member = self.sources[name]
            try:
                self._values[name] = self._member(name, source) if is_member else self._cell(name, source)
            except (ValueError, EOFError, MemoryError) as error:
                raise SampleError(f"{source} can't be read: {error}") from None
        return self._values[name]

    def replaced(self, values: Mapping[str, Any]) -> "FieldView":
        """A copy in which these fields, old or new, have these values."""
        view = copy.copy(self)
        view.sources = self.sources | {name: (name, False) for name in values if name not in self.sources}
        view.json_texts = {name: it for name, it in self.json_texts.items() if name not in values}
        view._values = {**self._values, **values}
        return view

    def lookup(self, name: str) -> Any:
        """A field, a column, `field.key` inside JSON, or a key of `metadata`. None if it is absent."""
        return self.find(name)[1]

    def find(self, name: str) -> tuple[bool, Any]:
        if name == "key":
            return True, self.sample.key
        if field := self.field_name(name):
            return True, self.value(field)
        first, _, rest = name.partition(".")
        field, path = (
            (self.field_name(first), rest) if self.field_name(first) else (self.field_name("metadata"), name)
        )
        value = as_json(self.value(field)) if field else None
        for key in [path] if isinstance(value, dict) and path in value else path.split("."):
            if not isinstance(value, dict) or key not in value:
                return False, None
            value = value[key]
        return True, value

    def field_name(self, name: str) -> str | None:
        """The field that is called so, itself or in the source."""
        if name in self.sources:
            return name
        spelled = (field for field, (source, _) in self.sources.items() if source.lower() == name.lower())
        return next(spelled, None)

    def _member(self, name: str, member: str) -> Any:
        data = self.sample.members[member]
        if isinstance(data, File):
            data = read_file(data.url)
        assert isinstance(data, bytes)
        extension = member.rpartition(".")[2]
        if extension == "npy":
            return masks.load_array(data)
        if extension not in (*_TEXT_FILES, "json", "cls"):
            return data
        content = text.decode(data, self._encoding).rstrip("\r\n")
        if extension == "cls":
            return int(content) if content.strip() else None
        if extension == "json":
            if not content.strip():
                return None
            self.json_texts[name] = records.Json(content)
            return text.parse_json(content)
        return content

    def _cell(self, name: str, column: str) -> Any:
        cell = self.sample.columns[column]
        if isinstance(cell, float) and not math.isfinite(cell):
            return None
        if name == "caption" and isinstance(cell, bytes):
            cell = text.decode(cell, self._encoding)
        if name == "caption" and isinstance(cell, str | int | float):
            return str(cell).removeprefix("\ufeff").rstrip("\r\n")
        if name == "label" and isinstance(cell, float) and cell.is_integer():
            return int(cell)  # pandas makes floats of an integer column with a gap in it.
        return cell


@functools.lru_cache(1024)
def _name_fields(members: tuple[str, ...], columns: tuple[str, ...]) -> dict[str, tuple[str, bool]]:
    """Each field's member or column, and whether it is a member."""
    named: dict[str, tuple[str, bool]] = {}

    def claim(name: str, source: str, is_member: bool) -> None:
        if name in named or name == "key":
            name = source.replace(".", "_") if is_member and "." in source else source
        while name in named or name == "key":
            name += "_"
        named[name] = (source, is_member)

    lowered = {column.lower(): column for column in reversed(columns)}
    usual = {lowered.get("label"): "label"}
    usual[next((lowered[name] for name in CAPTION_NAMES if name in lowered), None)] = "caption"
    for column in sorted(columns, key=lambda column: column not in usual):
        claim(usual.get(column, column), column, False)
    for member in sorted(members, key=lambda member: "." in member):
        middle, _, extension = member.rpartition(".")
        claim(middle or _BARE_NAMES.get(extension, extension or "file"), member, True)
    return named


def as_json(value: Any) -> Any:
    """Tables often hold JSON as text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return text.parse_json(value)
        except ValueError:
            return None
    return value
