"""Fields that come from other files than the input's own."""

import dataclasses
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxenc.sources.base import Source


@dataclasses.dataclass(frozen=True)
class Joins:
    def identity(self) -> dict[str, Any]:
        """What goes into the job's fingerprint, by flag name."""
        return {}


def joined(source: "Source") -> "Source":
    """`source`, with the fields of `source.context.joins` added to its samples."""
    return source
