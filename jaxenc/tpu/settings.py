"""Which slice a `tpu` command is about, and how to rent it."""

import dataclasses
import re

from jaxenc.errors import RequestError
from jaxenc.options import option, required

# From the Cloud TPU page "TPU software versions", by the part of an accelerator type before its dash.
_RUNTIMES = {
    "v2": "tpu-ubuntu2204-base",
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Address:
    name: str = required("The slice's name.")
    zone: str = required("Its zone, such as europe-west4-b.")
    project: str | None = option(None, "Its Google Cloud project. By default gcloud's.")

    def __post_init__(self) -> None:
        # gcloud would read a dash as a flag, and `@`, `:` or `/` as a user, a path or another zone.
        for flag, value in (("name", self.name), ("zone", self.zone)):
            if not re.fullmatch(r"[a-zA-Z][\w-]*", value, re.ASCII):
                raise RequestError(f"--{flag}={value!r}: use a letter, then letters, digits and dashes")

    @property
    def flags(self) -> list[str]:
        """As gcloud and jaxenc both spell them."""
        return [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rental:
    accelerator_type: str | None = option(None, "Such as v5litepod-16. Needed unless the slice exists.")
    runtime_version: str | None = option(None, "The TPU software version. By default the generation's.")
    spot: bool = option(False, "Create a Spot slice, which is cheaper and may be preempted.")
    queued: bool = option(False, "Create the slice as a queued resource, and wait for capacity.")
    max_restarts: int = option(5, "Further attempts after a preemption or a failure.")

    def __post_init__(self) -> None:
        if self.max_restarts < 0:
            raise RequestError(f"--max_restarts={self.max_restarts}: it must be at least 0")
        if self.accelerator_type is not None and not self.runtime:
            raise RequestError(
                f"--accelerator_type={self.accelerator_type}: give one of {', '.join(_RUNTIMES)} with a "
                "size, as in v5litepod-16; for another generation, add --runtime_version"
            )

    @property
    def has_several_hosts(self) -> bool:
        """In every generation, a host serves sizes up to 8."""
        size = (self.accelerator_type or "").rpartition("-")[2]
        return not size.isdecimal() or int(size) > 8

    @property
    def runtime(self) -> str | None:
        found = re.fullmatch(r"(\w+)-\d+", self.accelerator_type or "")
        return self.runtime_version or (_RUNTIMES.get(found[1]) if found else None)
