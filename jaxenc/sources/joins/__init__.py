"""`--join`: fields that come from other files than the input's own."""

import dataclasses
import os
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxenc.errors import RequestError
from jaxenc.options import option
from jaxenc.storage import locations

if TYPE_CHECKING:
    from jaxenc.sources.base import Source

JOINED = "joined"
"""Marks a cell whose picture a join added to a table's row, beside the row's own."""


class Spec(NamedTuple):
    field: str | None
    """The field that a folder's files become; None for a table."""
    url: str


@dataclasses.dataclass(frozen=True)
class Joins:
    join: tuple[str, ...] = option(
        (),
        "TABLE adds or replaces fields by key or file name. NAME=FOLDER adds the file with the sample's key, "
        "as the field NAME. May be repeated.",
        commas=False,
    )

    def __post_init__(self) -> None:
        fields = [spec.field for spec in self.specs() if spec.field]
        if len(set(fields)) < len(fields) or "key" in fields:
            raise RequestError("--join: give each folder a name of its own, other than `key`")

    def specs(self) -> list[Spec]:
        return list(map(_parse, self.join))

    def identity(self) -> dict[str, Any]:
        """What goes into the job's fingerprint, by flag name. The files may move, as inputs may."""
        forms = [f"{spec.field}=FOLDER" if spec.field else "TABLE" for spec in self.specs()]
        return {"join": forms} if forms else {}


def _parse(given: str) -> Spec:
    named = re.fullmatch(r"([\w-]+)=(.*)", given, re.S)
    field, path = named.groups() if named and not os.path.isfile(given) else (None, given)
    url = locations.normalise(path)
    if not url.strip():
        raise RequestError(f"--join={given}: give TABLE or NAME=FOLDER")
    if locations.scheme(url) == "pipe":
        raise RequestError("--join can't read a pipe, since it must notice when the table changes")
    return Spec(field, url if locations.scheme(url) else os.path.abspath(url))


def joined(source: "Source") -> "Source":
    """`source`, with the fields of `source.context.joins` added to its samples."""
    if not source.context.joins.join:
        return source
    from jaxenc.sources.joins.source import Joined  # It imports `base`, which imports this module.

    return Joined(source)
