"""The `Job`: all that decides the output, but for the inputs' bytes. Paths, hosts and batch sizes don't."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from jaxenc.options import differences
from jaxenc.transforms.geometry import Geometry
from jaxenc.transforms.image import Decoding
from jaxenc.transforms.video import Clips

RULES = 3
"""Raised by each release that writes other records for the same settings. Formats 1 and 2 state none."""

CHECKED_APART = ("text_field", "text_dtype")
"""Reuse compares the text itself and the stored type, not these settings."""

GIVEN_FRAMES = "frames (as given)"
"""Giving --frames makes animations clips, so its default value differs from its absence."""

_PICTURE_DEFAULTS: dict[str, Any] = {
    field.name: json.loads(json.dumps(field.default))
    for part in (Geometry, Clips, Decoding)
    for field in dataclasses.fields(part)
    if field.name not in ("record_geometry", "max_pixels", "alpha_mask")
} | {"reference_fields": [], GIVEN_FRAMES: None, "encoded_field": None}


@dataclasses.dataclass(frozen=True)
class Job:
    command: str
    settings: dict[str, Any]
    """Plain JSON, by flag name; also `weights_hash` and `rules`. The model's defaults are filled in."""

    @classmethod
    def of(cls, command: str, settings: dict[str, Any]) -> "Job":
        return cls(command, as_stored(settings))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(dataclasses.asdict(self), sort_keys=True).encode()).hexdigest()

    @property
    def is_rewrite(self) -> bool:
        """Its `command` is `encode`, as readers expect, and its settings those that made its records."""
        return "rewrite" in self.settings

    @property
    def rules(self) -> int:
        """Those of the release that began it."""
        return int(self.settings.get("rewrite", self.settings).get("rules", 0))

    def makes_pictures_as(self, earlier: "Job") -> bool:
        """Whether `--reuse` could copy that job's codes."""
        then, now = (
            [
                job.command,
                cutting_settings(job.settings),
                *map(job.settings.get, ("weights_hash", "pixel_range", "precision")),
            ]
            for job in (earlier, self)
        )
        return then == now

    def differences(self, earlier: "Job") -> list[str]:
        if self.command != earlier.command:
            return [f"it was made by `{earlier.command}`, not `{self.command}`"]
        if self.is_rewrite != earlier.is_rewrite:
            then, now = ("rewrite" if job.is_rewrite else "encode" for job in (earlier, self))
            return [f"it was made by `{then}`, not `{now}`"]
        if self.is_rewrite and (found := differences(earlier.settings["rewrite"], self.settings["rewrite"])):
            return found
        return differences(earlier.settings, self.settings)


def as_stored(value: Any) -> Any:
    """As it comes back from JSON."""
    return json.loads(json.dumps(value))


def cutting_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a job's settings that decide the pixels which a picture is cut to, less the defaults."""
    defaults = _PICTURE_DEFAULTS
    if settings.get("crop") == "random" or settings.get("flip"):
        defaults = defaults | {"seed": None}
    return {name: value for name, value in settings.items() if value != defaults.get(name, value)}


def signature(settings: Mapping[str, Any]) -> str:
    """Datasets store it in their digests."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
