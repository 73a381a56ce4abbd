"""A sample's captions: one or a list, split by `--caption_lines` and rewritten by `--caption_template`."""

import dataclasses
import functools
import math
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxenc.errors import RequestError, SampleError
from jaxenc.format.notes import Note
from jaxenc.transforms.fields import FieldView

ONE, ALL = "caption", "captions"
"""COCO and joins give both fields: the first caption, and the list."""
_SEPARATORS = string.whitespace + ","

Parts = list[tuple[str, str | None]]
"""Each piece of a template's text, with the name in the braces after it."""


def captions_in(value: Any, field: str) -> str | list[str] | None:
    """A field's value as text. A list loses its empty entries, with which tables fill it up."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        texts = (_as_text(entry, f"an entry of {field}") for entry in value)
        return [text for text in texts if text and not text.isspace()]
    return _as_text(value, field)


def _as_text(value: Any, what: str) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise SampleError(f"{what} is not UTF-8 text, so it can't go in a caption") from None
    if not isinstance(value, str | int | float):
        raise SampleError(f"{what} is a {type(value).__name__}, and only text can go in a caption")
    # JSON can hold half of a surrogate pair, which is no character.
    return str(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@functools.cache
def template_parts(template: str) -> Parts:
    advice = "Braces take a field's name and nothing else, as in {caption}; write {{ and }} for braces"
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError:
        raise RequestError(f"--caption_template={template} has a stray brace. {advice}") from None
    for _, name, spec, conversion in parts:
        if name is not None and (spec or conversion or re.search(r"^\d*$|[.\[\]]", name)):
            raise RequestError(f"--caption_template={template}: {advice}")
    return [(text, name) for text, name, _, _ in parts]


def template_names(template: str | None) -> list[str]:
    return [name for _, name in template_parts(template or "") if name]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Captions:
    """Fields are named as the sample has them."""

    field: str
    lines: bool = False
    template: str | None = None
    classes: Sequence[str] = ()
    label: str = "label"
    """The field whose numbers `classes` name."""

    def rewritten(self, view: FieldView) -> FieldView:
        changes = self.changes(view)
        return view.replaced(changes) if changes else view

    def changes(self, view: FieldView) -> dict[str, Any]:
        """The fields to store anew, so that the record holds the very captions that are embedded."""
        field, value = view.field_name(self.field) or self.field, view.lookup(self.field)
        old = captions_in(value, self.field)
        if old is None and field == ALL:  # A join gives no list to a sample that has one row.
            first = view.lookup(ONE)
            old = None if first is None else captions_in(first if isinstance(first, list) else [first], ONE)
        new = old
        if self.lines and old is not None:
            lines = (line.strip() for text in _listed(old) for line in text.splitlines())
            new = [line for line in lines if line]
        if self.template is not None:
            new = self._filled(view, new)
        if new is None or (isinstance(new, str) and self.template is None):
            return {}
        changes: dict[str, Any] = {field: new}
        if field == ALL and old and new and view.lookup(ONE) == _listed(old)[0] != _listed(new)[0]:
            changes[ONE] = _listed(new)[0]
        return changes

    def caption_names(self, view: FieldView) -> set[str]:
        """The template's names for the caption that it rewrites. Without any, it replaces the caption."""
        field = view.field_name(self.field) or self.field
        names = template_names(self.template)
        return {name for name in names if name == ONE or (view.field_name(name) or name) == field}

    def _filled(self, view: FieldView, captions: str | list[str] | None) -> str | list[str]:
        parts, own = template_parts(self.template or ""), self.caption_names(view)
        values = {name: self._text_of(view, name) for _, name in parts if name and name not in own}
        texts = [text for text in _listed(captions or []) if text.strip()] if own else []
        if own and not texts:
            message = f"there is no {self.field}, so the caption is the rest of --caption_template"
            view.sample.notes.append(Note("missing_captions", message))
            parts = _without(own, parts)
        filled = [
            "".join(text + (values.get(name, caption) if name else "") for text, name in parts)
            for caption in texts or [""]
        ]
        return filled if self.lines or isinstance(captions, list) else filled[0]

    def _text_of(self, view: FieldView, name: str) -> str:
        value = view.lookup(name)
        if view.field_name(name) == self.label and type(value) is int and self.classes:
            value = self.classes[value] if 0 <= value < len(self.classes) else None
        value = value.item() if isinstance(value, np.generic) else value
        if not (text := _as_text(value, name)):
            raise SampleError(f"it has no {name}, which --caption_template needs")
        return text


def _without(names: set[str], parts: Parts) -> Parts:
    """Each name goes with the commas and spaces before it, or after it if it comes first."""
    kept: Parts = []
    for text, name in parts:
        text = text if kept else text.lstrip(_SEPARATORS)
        if name in names:
            text, name = text.rstrip(_SEPARATORS), None
        if text or name:
            kept.append((text, name))
    return kept


def _listed(captions: str | list[str]) -> list[str]:
    return captions if isinstance(captions, list) else [captions]
