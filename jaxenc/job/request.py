"""What a job is asked to do, resolved: its inputs are found, and its encoders are loaded."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc.format.specs import stored_bytes
from jaxenc.job.fingerprint import Job, stored_settings
from jaxenc.job.plan import Plan
from jaxenc.job.settings import ConvertSettings, EncodeSettings, Encoding
from jaxenc.job.survey import survey
from jaxenc.models.encoder import CutSample, Encoder, Picture, Task
from jaxenc.pipeline import clip_digests
from jaxenc.pipeline.record import RecordMaker, renamed, source_name
from jaxenc.pipeline.run import Work
from jaxenc.sources.base import Input
from jaxenc.transforms.custom import Transform
from jaxenc.transforms.pictures import Cutter

Log = Callable[[str], None]

_TYPICAL_CAPTION = (
    "a photograph of a small house beside a lake, with mountains behind it in the evening light"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallerCode:
    """What only `jaxenc.encode` can give a job."""

    rows: Input | None = None
    transform: Transform | None = None
    features: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Request:
    settings: ConvertSettings
    inputs: list[Input]
    encoding: Encoding
    """With the defaults that depend on the model filled in."""
    encoders: Sequence[Encoder]
    """A conversion has none."""
    job: Job
    transform: Transform | None = None

    @classmethod
    def of(
        cls, settings: ConvertSettings, inputs: list[Input], log: Log, code: CallerCode | None = None
    ) -> "Request":
        code, identity = code or CallerCode(), settings.reading.identity()
        if not isinstance(settings, EncodeSettings):
            return cls(settings, inputs, Encoding(model=""), (), Job("convert", _plain(identity)))
        encoding, encoders = settings.encoding.load(log, code.features)
        for encoder in encoders:
            identity |= encoder.identity
        for part in (encoding.geometry, encoding.clips, encoding.fields, encoding.decoding):
            identity |= stored_settings(part)
        identity |= {"seed": encoding.seed, **code.identity}
        if encoding.store_dtype:
            identity["store_dtype"] = encoding.store_dtype
        return cls(settings, inputs, encoding, encoders, Job("encode", _plain(identity)), code.transform)

    @property
    def uses_devices(self) -> bool:
        return any(encoder.runs_on_device for encoder in self.encoders)

    @property
    def overflow_reasons(self) -> list[str]:
        return [encoder.overflow_reason for encoder in self.encoders]

    @property
    def constants(self) -> list[tuple[int, Task]]:
        tasks = ((number, task) for number, encoder in enumerate(self.encoders) for task in encoder.constants)
        return [(number, renamed(task, self.encoding.fields)) for number, task in tasks]

    def make_plan(self, log: Log) -> Plan:
        """Raises UnitError if nothing could be read, and RequestError if what was read won't do."""
        geometry, fields = self.encoding.geometry, self.encoding.fields
        needed = {source_name(name, fields): flag for name, flag in self.encoding.text.names_used().items()}
        reading, clips = self.settings.reading, self.encoding.clips
        clips.check_inputs({input.format for input in self.inputs}, log)
        found = survey(
            self.settings.reading,
            self.inputs,
            fields if self.encoders else None,
            log,
            needed=({} if self.transform else needed) | dict.fromkeys(clips.clip_times, "clip_times"),
        )
        units = found.units
        if reading.where or clips.clip_times:
            units = clip_digests.with_notes(units, self.inputs, reading.where, found.measured)
        return Plan(
            self.job,
            {"model": None}
            | {name: entry for one in self.encoders for name, entry in one.description.items()},
            [(input.name, input.format) for input in self.inputs],
            units,
            found.layout,
            found.classes,
            measured=found.measured,
            buckets=geometry.sizes if geometry.buckets else None,
            format_version=max(
                [2 if geometry.record_geometry else 1, *(encoder.format_version for encoder in self.encoders)]
            ),
            sample_bytes=found.sample_bytes,
            kept_bytes=found.kept_bytes,
        )

    def other_statistics(self, plan: Plan) -> list[str]:
        """The names of those that differ from the plan's."""
        then, now = (
            plan.described["model"] or {},
            self.encoders[0].description["model"] if self.encoders else {},
        )
        names = (
            name for name in {**then, **now} if name in ("scale", "shift") or name.startswith("latents_")
        )
        return [name for name in names if _plain({name: now.get(name)}) != {name: then.get(name)}]

    def work(self, plan: Plan, indices: Sequence[int]) -> Work:
        reading, encoding = self.settings.reading, self.encoding
        maker = RecordMaker(
            layout=plan.layout,
            condition=reading.condition(),
            measured=plan.measured,
            path_template=reading.path_template,
            text_encoding=reading.text_encoding,
            downloads=reading.downloads,
            retries=reading.access.retries,
            cutter=Cutter(
                encoding.geometry,
                encoding.decoding,
                encoding.clips,
                encoding.seed,
                square_pixels=not plan.is_from_release_1,
            ),
            fields=encoding.fields,
            encoders=[encoder.prepare for encoder in self.encoders],
            transform=self.transform,
        )
        context = reading.context(plan.layout, plan.classes, salvage=self.settings.skip_bad_shards)
        units = [(index, plan.units[index]) for index in indices]
        return Work(units, dict(enumerate(self.inputs)), context, maker).only(units)

    def encoded_bytes(self, plan: Plan) -> int:
        """What the encoders add to a typical record."""
        if not self.encoders:
            return 0
        geometry = self.encoding.geometry
        frame = np.broadcast_to(np.uint8(0), (*max(geometry.sizes, key=lambda size: size[0] * size[1]), 3))
        pictures = []
        for name in plan.layout.images:
            frames = [frame] * (self.encoding.clips.frame_count if name.startswith("video") else 1)
            views = [frames] * int(np.prod(geometry.view_shape))
            pictures.append(Picture(name, views, bool(geometry.view_shape), name.startswith("video")))
        sample = CutSample(pictures if plan.layout.several else pictures[:1], lambda _: _TYPICAL_CAPTION, [])
        tasks = (task for encoder in self.encoders for task in encoder.prepare(sample))
        return sum(stored_bytes(spec) for task in tasks for _, spec in task.outputs)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings))  # type: ignore[no-any-return]
