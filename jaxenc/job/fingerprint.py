"""The `Job`: all that decides the output, but for the inputs' bytes. Paths, hosts and batch sizes don't."""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from typing import Any

from jaxenc.options import differences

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

    def differences(self, earlier: "Job", *, ignoring: Collection[str] = ()) -> list[str]:
        if self.command != earlier.command:
            return [f"it was made by `{earlier.command}`, not `{self.command}`"]
        return differences(earlier.settings, {k: v for k, v in self.settings.items() if k not in ignoring})


def stored_settings(part: Any) -> dict[str, Any]:
    """The options of a settings dataclass, as they go into a job."""
    return {
        field.name: getattr(part, field.name)
        for field in dataclasses.fields(part)
        if field.name in RELEASE_1_SETTINGS or getattr(part, field.name) != field.default
    }
