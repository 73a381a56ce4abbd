"""Dataclass fields that carry their own help, so that a setting is declared once.

`jaxenc.cli` turns each such field into a flag of the same name. Supported types: `str`, `int`,
`float`, `bool`, a `Literal` of strings, `tuple[str, ...]`, and any of these `| None`.
"""

import dataclasses
from typing import Any


def option(default: Any, help: str, *, commas: bool = True) -> Any:
    """A field that a flag sets. A list flag may be repeated; with `commas`, `a,b` is two items."""
    return dataclasses.field(default=default, metadata={"help": help, "commas": commas})


def required(help: str) -> Any:
    """A field whose flag must be given. Declare its dataclass `kw_only`."""
    return dataclasses.field(metadata={"help": help, "commas": False})
