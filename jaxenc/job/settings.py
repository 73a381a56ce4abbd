"""What `encode` and `convert` can be asked."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxenc.errors import RequestError
from jaxenc.format.floats import StoreDtype
from jaxenc.models.encoders.features import FeatureEncoder
from jaxenc.models.encoders.first_frame import FirstFrameEncoder
from jaxenc.models.encoders.host_features import HostFeatureEncoder
from jaxenc.models.encoders.pictures import PictureEncoder
from jaxenc.models.encoders.protocol import Encoder
from jaxenc.models.text.settings import TextSettings
from jaxenc.models.tokenizer import load_tokenizer
from jaxenc.options import changed_from_default, option, require_at_least, required
from jaxenc.pipeline.record import source_name
from jaxenc.progress import Log
from jaxenc.sources.exports import with_usual_names
from jaxenc.survey.settings import InputSettings
from jaxenc.transforms.captions import Captions
from jaxenc.transforms.codes import MomentsLayout
from jaxenc.transforms.fields import Fields
from jaxenc.transforms.geometry import Geometry
from jaxenc.transforms.image import Decoding
from jaxenc.transforms.video import Clips
from jaxenc.transforms.video.stretch_lists import StretchLists

_PICTURE_FIELDS = ("image_fields", "mask_fields", "reference_fields", "pixel_fields", "path_template")
_DESCRIBE_CODES = ("resolution", "buckets", "views", "frames", "short_clips")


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
    precision: Literal["auto", "exact", "balanced", "fast"] = option(
        "auto",
        "auto: the faster of exact and balanced on this chip. fast can put latents several percent off.",
    )
    batch_size: int | None = option(None, "Images for each device in one step. The default suits the chip.")
    store_dtype: StoreDtype | None = option(  # noqa: RUF009
        None,
        "By default float32 for moments, and float16 for embeddings and features; bfloat16 for "
        "a language model's states before its final norm.",
    )
    first_frame: bool = option(
        False, "Add first_frame_moments, for Wan's image-to-video: of the clip with its later frames grey."
    )
    seed: int = option(0, "Decides random crops and flips.")
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    geometry: Geometry = dataclasses.field(default_factory=Geometry)
    clips: Clips = dataclasses.field(default_factory=Clips)
    fields: Fields = dataclasses.field(default_factory=Fields)
    text: TextSettings = dataclasses.field(default_factory=TextSettings)

    def __post_init__(self) -> None:
        require_at_least(1, batch_size=self.batch_size)
        if self.text.caption_lines and self.fields.byt5_length and self.text.text_field == "caption":
            raise RequestError("--byt5_length takes one caption a record, so leave out --caption_lines")

    def captions(self, classes: Sequence[str]) -> Captions | None:
        return self.text.captions(source_name(self.text.text_field, self.fields), classes)

    @property
    def needs_devices(self) -> bool:
        return self.model != "pixels" or self.text.text_model is not None

    def load(
        self,
        log: Log = lambda _: None,
        features: Mapping[str, Any] | None = None,
        host_features: Mapping[str, Any] | None = None,
        *,
        text_weights: bool = True,
    ) -> tuple["Encoding", list[Encoder]]:
        """These settings with the model's defaults filled in, and the encoders, the tokenizer's first."""
        tokenizer = load_tokenizer(self.model, self.pixel_range, self.precision, config=self.model_config)
        geometry, shared = self.geometry.resolved(tokenizer.resolution), {"batch_size": self.batch_size}
        pictures = PictureEncoder(
            tokenizer,
            geometry.sizes,
            view_shape=geometry.view_shape,
            store_dtype=self.store_dtype,
            config=self.model_config,
            frames=self.clips.frames,
            **shared,
        )
        encoders: list[Encoder] = [pictures]
        if self.first_frame:
            encoders.append(FirstFrameEncoder(pictures))
        if self.text.text_model:
            from jaxenc.models.encoders.text import load_text_encoder

            encoders.append(
                load_text_encoder(
                    self.text, precision=self.precision, store_dtype=self.store_dtype, weights=text_weights
                )
            )
        for kind, functions in ((FeatureEncoder, features), (HostFeatureEncoder, host_features)):
            for name, function in (functions or {}).items():
                encoders.append(kind(name, function, geometry.sizes, store_dtype=self.store_dtype, **shared))
        store_dtype = self.store_dtype
        if len(encoders) == 1 + self.first_frame and (
            tokenizer.role != "moments" or store_dtype == "float32"
        ):
            if store_dtype and tokenizer.role != "moments":
                log(f"warning: --store_dtype has no effect, since {tokenizer.name} gives integers.")
            store_dtype = None
        if self.geometry.resolution and not geometry.resolution:
            log("warning: --resolution has no effect, since --buckets lists the sizes.")
        if geometry.buckets == ("auto",):
            log(f"Buckets: {', '.join(f'{height}x{width}' for height, width in geometry.sizes)}.")
        clips = dataclasses.replace(self.clips, frames=pictures.frames)
        return dataclasses.replace(self, geometry=geometry, clips=clips, store_dtype=store_dtype), encoders


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertSettings:
    reading: InputSettings
    output: str = required("The folder or gs:// path to write. Give it again to resume.")
    max_loss: float = option(0.5, "A shard fails if more than this share of its samples is skipped.")
    skip_bad_shards: bool = option(False, "Keep what can be read of a damaged input, and count it as done.")
    allow_low_disk: bool = option(False, "Start even if the output, by its estimate, won't fit on the disk.")
    loader_workers: int | None = option(
        None, "Loader processes, each with one shard open; 0 loads in threads. By default as needed."
    )
    profile: str | None = option(None, "Write a JAX trace of the job's first 30 s to this folder.")
    hosts: Hosts = dataclasses.field(default_factory=Hosts)

    def __post_init__(self) -> None:
        require_at_least(0, loader_workers=self.loader_workers)
        if not 0 <= self.max_loss <= 1:
            raise RequestError(f"--max_loss={self.max_loss}: give a share from 0 to 1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodeSettings(ConvertSettings):
    encoding: Encoding
    reuse: str | None = option(
        None, "An earlier dataset. What it holds for the same pictures and captions is copied, not computed."
    )
    encoded_field: str | None = option(
        None,
        "The field that already holds --model's codes or moments, flat or as a grid. No picture is read.",
    )
    moments_layout: MomentsLayout | None = option(  # noqa: RUF009
        None,
        "For --encoded_field, where the moments' shape leaves it open. The first two hold the mean and the "
        "log-variance; edm2 holds the mean and the deviation, channels first.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoded_field is not None:
            self._require_no_picture_flags()
            names = functools.partial(with_usual_names, self.reading.text_encoding)
            reading = dataclasses.replace(self.reading, encoded_field=self.encoded_field, divide=names)
            object.__setattr__(self, "reading", reading)
        elif self.moments_layout:
            raise RequestError("--moments_layout goes only with --encoded_field")
        if times := self.encoding.clips.clip_times:
            text_field = source_name(self.encoding.text.text_field, self.encoding.fields)
            divide = StretchLists(times, text_field, self.reading.text_encoding)
            object.__setattr__(self, "reading", dataclasses.replace(self.reading, divide=divide))
        downloads = self.reading.downloads
        if downloads.retry_urls and not self.reuse and not downloads.download_cache:
            raise RequestError("--retry_urls has no effect without --reuse or --download_cache")

    def _require_no_picture_flags(self) -> None:
        if not self.encoded_field:
            raise RequestError("--encoded_field is empty; give the name of the field that holds the codes")
        encoding = self.encoding
        given = changed_from_default(self.reading, *_PICTURE_FIELDS)
        given |= changed_from_default(encoding, "first_frame", "seed")
        for part in (encoding.geometry, encoding.decoding, encoding.clips):
            given |= changed_from_default(part)
        flags = [f"--{name}" for name in given if name not in _DESCRIBE_CODES]
        flags += ["--short_clips=pad"] * (encoding.clips.short_clips == "pad")
        flags += ["--model=pixels"] * (encoding.model == "pixels")
        if flags:
            raise RequestError(f"with --encoded_field there is no picture, so leave out {', '.join(flags)}")
