"""What `encode` and `convert` can be asked, and the `Job`: the part of that which decides the output."""

import dataclasses
import hashlib
import json
from typing import Any, Literal

from jaxenc.errors import RequestError
from jaxenc.models.tokenizer import Tokenizer, load_tokenizer
from jaxenc.options import changed_from_default, option, require_at_least, required
from jaxenc.pipeline.input_settings import InputSettings
from jaxenc.transforms.fields import Fields
from jaxenc.transforms.geometry import Geometry
from jaxenc.transforms.image import Decoding
from jaxenc.transforms.video import Clips


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hosts:
    worker_index: int | None = option(None, "This independent worker's number, from 0.")
    worker_count: int | None = option(None, "How many independent workers share the output.")
    distributed: bool = option(False, "Join the other hosts by JAX's cluster detection (TPU, Slurm, ...).")
    coordinator_address: str | None = option(None, "HOST:PORT of process 0, to join without detection.")
    process_count: int | None = option(None, "The number of processes that join the coordinator.")
    process_id: int | None = option(None, "This process's number among them, from 0.")
    mesh: Literal["host", "pod"] = option("host", "One mesh for each host, or all hosts in lockstep on one.")

    def __post_init__(self) -> None:
        for index, count in (("worker_index", "worker_count"), ("process_id", "process_count")):
            number, total = getattr(self, index), getattr(self, count)
            if (number is None) != (total is None) or (number is not None and not 0 <= number < total):
                raise RequestError(f"give both --{index} and --{count}, with 0 <= {index} < {count}")
        if not self.distributed and (self.coordinator_address is None) != (self.process_count is None):
            raise RequestError("--coordinator_address, --process_count and --process_id go together")
        if self.worker_count is not None and (self.joins or self.mesh == "pod"):
            raise RequestError("independent workers (--worker_count) join no cluster and share no mesh")

    @property
    def joins(self) -> bool:
        return self.distributed or self.coordinator_address is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
    model: str = required("A preset, a checkpoint file or folder, a Hub id, `tiny` or `pixels`.")
    model_config: str | None = option(None, "The model's config file, if it isn't beside the weights.")
    pixel_range: Literal["unit", "signed"] | None = option(
        None, "Pixels as 0..1 or -1..1. By default the preset's; else unit for Flax files, signed for others."
    )
    precision: Literal["auto", "exact", "fast"] = option("auto", "auto: exact on a CPU, otherwise fast.")
    batch_size: int | None = option(None, "Images for each device in one step. The default suits the chip.")
    seed: int = option(0, "Decides random crops and flips.")
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    geometry: Geometry = dataclasses.field(default_factory=Geometry)
    clips: Clips = dataclasses.field(default_factory=Clips)
    fields: Fields = dataclasses.field(default_factory=Fields)

    def __post_init__(self) -> None:
        require_at_least(1, batch_size=self.batch_size)

    def load(self) -> tuple["Encoding", Tokenizer]:
        """The tokenizer, and these settings with its resolution filled in."""
        tokenizer = load_tokenizer(self.model, self.pixel_range, self.precision, config=self.model_config)
        geometry = self.geometry.resolved(tokenizer.resolution)
        if any(side % tokenizer.stride for side in geometry.size):
            raise RequestError(
                f"--resolution={geometry.resolution}: {tokenizer.name} needs multiples of {tokenizer.stride}"
            )
        return dataclasses.replace(self, geometry=geometry), tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertSettings:
    reading: InputSettings
    output: str = required("The folder or gs:// path to write. Give it again to resume.")
    max_loss: float = option(0.5, "A shard fails if more than this share of its samples is skipped.")
    skip_bad_shards: bool = option(False, "Keep what can be read of a damaged shard, and count it as done.")
    loader_workers: int | None = option(None, "Loader processes; 0 loads in threads. By default as needed.")
    profile: str | None = option(None, "Write a JAX trace of the job's first 30 s to this folder.")
    hosts: Hosts = dataclasses.field(default_factory=Hosts)

    def __post_init__(self) -> None:
        require_at_least(0, loader_workers=self.loader_workers)
        if not 0 <= self.max_loss <= 1:
            raise RequestError(f"--max_loss={self.max_loss}: give a share from 0 to 1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodeSettings(ConvertSettings):
    encoding: Encoding


@dataclasses.dataclass(frozen=True)
class Job:
    """All that decides the output, but for the inputs' bytes. Paths, hosts and batch sizes don't."""

    command: str
    settings: dict[str, Any]
    """Plain JSON, by flag name; also `weights_hash`. The pixel range and precision are resolved."""

    @classmethod
    def of(cls, reading: InputSettings, encoding: Encoding | None, tokenizer: Tokenizer | None) -> "Job":
        settings = reading.identity()
        if encoding and tokenizer:
            settings |= {
                name: getattr(tokenizer, name) for name in ("weights_hash", "pixel_range", "precision")
            }
            for part in (encoding.geometry, encoding.clips, encoding.fields):
                settings |= dataclasses.asdict(part)
            settings |= changed_from_default(encoding.decoding)
            settings["seed"] = encoding.seed
        return cls("encode" if encoding else "convert", json.loads(json.dumps(settings)))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(dataclasses.asdict(self), sort_keys=True).encode()).hexdigest()

    def differences(self, earlier: "Job") -> list[str]:
        """In words. A setting that an older release didn't store had today's default."""
        if self.command != earlier.command:
            return [f"it was made by `{earlier.command}`, not `{self.command}`"]
        found = []
        for name in self.settings | earlier.settings:
            then, now = earlier.settings.get(name), self.settings.get(name)
            if then != now and name == "weights_hash":
                found.append(f"--model had other weights (hash {then[:12]}, now {now[:12]})")
            elif then != now:
                found.append(f"--{name} was {_shown(then)}, and is now {_shown(now)}")
        return found


def _shown(value: Any) -> str:
    return "not set" if value in (None, []) else ",".join(value) if isinstance(value, list) else str(value)
