"""The `Job`: all that decides the output, but for the inputs' bytes. Paths, hosts and batch sizes don't."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from jaxenc.options import differences
from jaxenc.transforms.geometry import Geometry
from jaxenc.transforms.image import Decoding
from jaxenc.transforms.video import Clips

RELEASE_1_SETTINGS = frozenset(
    """input_split where limit shard_size image_fields mask_fields text_encoding path_template weights_hash
    pixel_range precision resolution resize resize_filter crop flip views reduced_decode frames frame_stride
    short_clips keep drop rename json_keys raw_arrays byt5_length record_shard seed""".split()
)
"""These are always stored. A later one is stored only when it is set, so that old fingerprints hold."""

UNRECORDED_IN_RELEASE_1 = ("max_pixels", "download_max_bytes")


@dataclasses.dataclass(frozen=True)
class Job:
    command: str
    settings: dict[str, Any]
    """Plain JSON, by flag name; also `weights_hash`. Defaults that depend on the model are resolved."""

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(dataclasses.asdict(self), sort_keys=True).encode()).hexdigest()

    @property
    def is_rewrite(self) -> bool:
        """Its `command` is `encode`, as readers expect, and its settings those that made its records."""
        return "rewrite" in self.settings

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

    def differences(self, earlier: "Job", *, ignoring: Collection[str] = ()) -> list[str]:
        if self.command != earlier.command:
            return [f"it was made by `{earlier.command}`, not `{self.command}`"]
        if self.is_rewrite != earlier.is_rewrite:
            then, now = ("rewrite" if job.is_rewrite else "encode" for job in (earlier, self))
            return [f"it was made by `{then}`, not `{now}`"]
        if self.is_rewrite and (found := differences(earlier.settings["rewrite"], self.settings["rewrite"])):
            return found
        return differences(earlier.settings, {k: v for k, v in self.settings.items() if k not in ignoring})


def stored_settings(part: Any) -> dict[str, Any]:
    """The options of a settings dataclass, as they go into a job."""
    return {
        field.name: getattr(part, field.name)
        for field in dataclasses.fields(part)
        if field.name in RELEASE_1_SETTINGS or getattr(part, field.name) != field.default
    }


def cutting_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a job's settings that decide the pixels which a picture is cut to."""
    names = {field.name for part in (Geometry, Clips, Decoding) for field in dataclasses.fields(part)}
    names -= {"record_geometry", "max_pixels"}
    if settings.get("crop") == "random" or settings.get("flip"):
        names.add("seed")
    return {name: value for name, value in settings.items() if name in names}


def signature(settings: Mapping[str, Any]) -> str:
    """Datasets store it in their digests."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
