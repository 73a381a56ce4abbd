"""Dataclass fields that carry their own help, so that a setting is declared once.

`jaxenc.cli` turns each such field into a flag of the same name. Supported types: `str`, `int`,
`float`, `bool`, a `Literal` of strings, `tuple[str, ...]`, and any of these `| None`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxenc.errors import RequestError


def option(default: Any, help: str, *, commas: bool = True) -> Any:
    """A field that a flag sets. A list flag may be repeated; with `commas`, `a,b` is two items."""
    return dataclasses.field(default=default, metadata={"help": help, "commas": commas})


def required(help: str) -> Any:
    """A field whose flag must be given. Declare its dataclass `kw_only`."""
    return dataclasses.field(metadata={"help": help, "commas": False})


def changed_from_default(settings: Any, *names: str) -> dict[str, Any]:
    """Those of a dataclass's options `names`, by default all, that don't have their default value."""
    fields = (field for field in dataclasses.fields(settings) if field.name in names or not names)
    return {f.name: getattr(settings, f.name) for f in fields if getattr(settings, f.name) != f.default}


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How stored settings differ from today's, in words. A name that one side lacks wasn't set there."""
    found = []
    for name in {**now, **then}:
        old, new = then.get(name), now.get(name)
        if old != new and name == "weights_hash":
            found.append(f"--model had other weights (hash {str(old)[:12]}, now {str(new)[:12]})")
        elif old != new:
            found.append(f"--{name} was {_shown(old)}, and is now {_shown(new)}")
    return found


def _shown(value: Any) -> str:
    if value is None or value in ([], {}):
        return "not set"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def require_at_least(least: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not value >= least:
            raise RequestError(f"--{name}={value}: it must be at least {least}")
