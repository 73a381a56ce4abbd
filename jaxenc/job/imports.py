"""The request of `encode --encoded_field`, whose samples bring their codes and have no picture."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, Self

from jaxenc import progress
from jaxenc.errors import RequestError, SampleError
from jaxenc.format.specs import Spec
from jaxenc.job import sizes
from jaxenc.job.encode import CallerCode, EncodeRequest
from jaxenc.job.fingerprint import RULES, Job
from jaxenc.job.plan import Plan, RecordSize
from jaxenc.job.settings import EncodeSettings
from jaxenc.options import changed_from_default
from jaxenc.pipeline.importer import Importer, NoCodes, UncroppedFields
from jaxenc.pipeline.item import Item, OpenUnit
from jaxenc.pipeline.run import Work
from jaxenc.progress import Log
from jaxenc.sources.exports import Exported, exported
from jaxenc.sources.formats import kind_of
from jaxenc.sources.sample import Sample
from jaxenc.sources.tables.hdf5 import Hdf5Reading
from jaxenc.storage import failures
from jaxenc.survey.survey import Survey
from jaxenc.transforms.codes import Codes


@dataclasses.dataclass(kw_only=True)
class ImportRequest(EncodeRequest):
    """Its only encoder is the text model, if any. The tokenizer just says what the codes must look like."""

    fields: UncroppedFields
    model: dict[str, Any]
    """The manifest's entry."""
    still: Spec
    """Of what the model gives for a still."""

    @classmethod
    def of(cls, settings: EncodeSettings, log: Log, code: CallerCode | None = None) -> Self:
        code = code or CallerCode()
        if code.transform or code.features or code.host_features:
            raise RequestError(
                "a transform and features need pictures, and with encoded_field there are none"
            )
        with failures.denial_is_a_request_error():
            inputs = [code.rows] if code.rows else settings.reading.find_inputs(log)
        progress.phase("loading the model")
        encoding, (pictures, *encoders) = settings.encoding.load(log)
        progress.phase("planning")
        still = pictures.prepare(sizes.blank_sample(encoding, [False]))[0].outputs[0][1]
        if settings.moments_layout and still.role != "moments":
            raise RequestError(f"--moments_layout is for a KL model, and {pictures.name} gives codes")
        if settings.reuse:
            log("warning: --reuse has no effect with --encoded_field, since no picture is encoded.")
        # Nobody knows how the pictures were cut, or at what precision they were encoded.
        identity = {"rules": RULES, **settings.reading.identity(), **pictures.identity, "precision": None}
        identity |= changed_from_default(settings, "encoded_field", "moments_layout")
        identity |= changed_from_default(encoding.geometry, "resolution", "buckets", "views")
        identity |= changed_from_default(settings.encoding.clips, "frames", "short_clips")
        for encoder in encoders:
            identity |= encoder.identity
        identity |= dataclasses.asdict(encoding.fields) | encoding.text.caption_settings
        identity |= {"store_dtype": encoding.store_dtype, **code.identity}
        return cls(
            settings=settings,
            inputs=inputs,
            job=Job.of("encode", identity),
            log=log,
            encoders=encoders,
            fields=UncroppedFields(**dataclasses.asdict(encoding.fields)),
            encoding=encoding,
            code=code,
            model=pictures.description["model"] | {"precision": None},
            still=still,
        )

    @property
    def model_entry(self) -> dict[str, Any]:
        return self.model

    @property
    def _field(self) -> str:
        return self.settings.encoded_field or ""

    def make_plan(self) -> Plan:
        geometry, found = self.encoding.geometry, self._survey({self._field: "encoded_field"})
        if found.layout.measured:
            raise RequestError(
                f"--where: {found.layout.measured[0]} needs a picture, and there are only codes"
            )
        is_whole = not all(map(kind_of, self.settings.reading.input))
        if export := exported(self.inputs, self._field, is_whole=is_whole):
            self._require_fit(export)
        views = list(geometry.view_shape or ([export.views] if export and export.views else []))
        described = {"model": self.model | {"view_shape": views}, "imported": self._imported(found, export)}
        found = found._replace(classes=found.classes or list(export.classes if export else ()))
        buckets = geometry.sizes if geometry.buckets else None
        plan = self._plan(found, described | self._described(), RecordSize(0), buckets)
        size = RecordSize.of(self._first_sizes(plan, found.samples) or [found.sample_bytes])
        return dataclasses.replace(plan, record_size=size._replace(least=0))

    def _imported(self, found: Survey, export: Exported | None) -> dict[str, Any]:
        """The manifest's entry: how the field is read, by the flags and by what the files state."""
        stated = {
            isinstance(it.details, Hdf5Reading) and it.details.has_clips for it in found.units if it.size
        }
        if len(stated) > 1:
            raise RequestError(
                "some of the inputs have a start_index_list of clips, and some don't; import them apart"
            )
        is_clip = any((self.settings.encoding.clips.frames, *stated, export and export.is_clip))
        layout = export.moments_layout if export else self.settings.moments_layout
        return {
            "field": self._field,
            "clips": is_clip,
            "moments_layout": layout if self.still.role == "moments" else None,
            "json_fields": list(export.json_fields if export else ()),
        }

    def _require_fit(self, export: Exported) -> None:
        """A flat list may have the right length under the wrong flags."""
        geometry, stride, frames = (
            self.encoding.geometry,
            self.model["stride"],
            self.settings.encoding.clips.frames,
        )
        sizes = ",".join(f"{rows * stride}x{columns * stride}" for rows, columns in sorted(export.grids))
        if export.weights_hash != self.model["weights_hash"]:
            problem = f"--model has other weights than made it (hash {str(export.weights_hash)[:12]})"
        elif export.pixel_range != self.model["pixel_range"]:
            problem = f"it needs --pixel_range={export.pixel_range}"
        elif not export.grids <= {*self._grids}:
            problem = f"it needs --{'buckets' if len(export.grids) > 1 else 'resolution'}={sizes}"
        elif geometry.view_shape not in ((), (export.views,)):
            problem = f"its rows have {export.views or 'no axis of'} views, so leave out --views"
        elif frames is not None and not export.is_clip:
            problem = "it holds stills, so leave out --frames"
        elif self.settings.moments_layout not in (None, export.moments_layout):
            problem = f"its layout is {export.moments_layout}, so leave out --moments_layout"
        elif kept := [name for name in export.computed if self.fields.is_kept(name)]:
            problem = (
                f"only --encoded_field is read back as what it was. Give --drop={','.join(kept)}; "
                "--text_model makes embeddings again"
            )
        else:
            return
        raise RequestError(f"the input is an export of jaxenc's, and {problem}")

    def _first_sizes(self, plan: Plan, samples: Sequence[Sample]) -> list[int]:
        """Makes the first samples' records. If none can be made, the request itself is wrong."""
        importer, found, failure = self._importer(plan), list[int](), None
        for item in self._selection(plan).filter(Item(OpenUnit(0), sample) for sample in samples):
            try:
                if item.sample:
                    record = importer.record(item.sample)
                    found.append(len(record.data) + sizes.task_bytes(task for _, task in record.tasks))
            except SampleError as error:
                if item.sample and not isinstance(error, NoCodes):
                    failure = failure or f"In {item.sample.key}, {error}"
        if failure and not found:
            raise RequestError(
                f"--encoded_field={self._field}: none of the first samples can be stored. {failure}"
            )
        return found

    def work(self, plan: Plan, numbers: Sequence[int]) -> Work:
        work = self._work(plan, numbers, self._importer(plan))
        return dataclasses.replace(work, stages=[self._selection(plan).filter])

    @property
    def _grids(self) -> tuple[tuple[int, int], ...]:
        stride = self.model["stride"]
        return tuple((height // stride, width // stride) for height, width in self.encoding.geometry.sizes)

    @property
    def _frames(self) -> range:
        """How many a clip may have stored. Without --frames, the file has said where each clip ends."""
        clips = self.settings.encoding.clips
        if clips.frames is None:
            return range(1, sys.maxsize)
        full = 1 + (clips.frames - 1) // self.model.get("time_stride", 1)
        return range(1 if clips.short_clips == "keep" else full, full + 1)

    def _importer(self, plan: Plan) -> Importer:
        imported = plan.described["imported"]
        codes = Codes(
            field=self._field,
            dtype=self.still.dtype,
            codebook_size=self.model["codebook_size"],
            channels=self.still.shape[-1] if self.still.role == "moments" else 0,
            grids=self._grids,
            views=sum(plan.described["model"]["view_shape"]),
            frames=self._frames if imported["clips"] else None,
            layout=imported["moments_layout"],
        )
        return Importer(
            codes=codes,
            sizes=self.encoding.geometry.sizes,
            fields=self.fields,
            json_fields=imported["json_fields"],
            text_encoding=self.settings.reading.text_encoding,
            encoders=[encoder.prepare for encoder in self.encoders],
            captions=self.encoding.captions(plan.classes),
            signatures=self.signatures,
        )
