"""A field that holds a list of arrays: an embedding for each of a record's captions.

Each array is a feature of its own, `jaxenc/list/INDEX/FIELD`, so a step's result is appended like any other.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

PREFIX = "jaxenc/list/"


def element_name(field: str, index: int) -> str:
    return f"{PREFIX}{index}/{field}"


def place_of(name: str) -> tuple[str, int | None]:
    """The field that a feature belongs to, and its index if it is in a list."""
    if not name.startswith(PREFIX):
        return name, None
    index, _, field = name.removeprefix(PREFIX).partition("/")
    return field, int(index)


def field_of(name: str) -> str:
    return place_of(name)[0]


def renamed(name: str, new_names: Mapping[str, str]) -> str:
    """A feature's name, given the fields' new ones."""
    field, index = place_of(name)
    field = new_names.get(field, field)
    return field if index is None else element_name(field, index)


def is_array_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)


def gathered(elements: Mapping[str, np.ndarray]) -> dict[str, list[np.ndarray]]:
    """From features to fields."""
    fields: dict[str, list[np.ndarray]] = {}
    for name in sorted(elements, key=place_of):
        fields.setdefault(field_of(name), []).append(elements[name])
    return fields


def spread(values: Mapping[str, Any], fields: Iterable[str]) -> dict[str, Any]:
    """`values`, with a feature for each array of those `fields` that hold a list."""
    features = dict(values)
    for field in fields:
        if is_array_list(values.get(field)):
            features |= {element_name(field, index): it for index, it in enumerate(features.pop(field))}
    return features


def by_caption(outputs: Sequence[Any]) -> list[np.ndarray]:
    """The arrays of one encoder's fields, in the order of its tasks: all the first caption's come first."""
    if outputs and is_array_list(outputs[0]):
        return [array for arrays in zip(*outputs, strict=True) for array in arrays]
    return list(outputs)
