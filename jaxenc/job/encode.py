"""The request of `encode`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from jaxenc import progress
from jaxenc.errors import OtherJob, RequestError
from jaxenc.job import changes, sizes
from jaxenc.job.convert import PictureRequest
from jaxenc.job.fingerprint import (
    CHECKED_APART,
    GIVEN_FRAMES,
    RULES,
    Job,
    as_stored,
    cutting_settings,
    signature,
)
from jaxenc.job.finished import FinishedUnits
from jaxenc.job.plan import Plan, RecordSize
from jaxenc.job.request import with_new_names
from jaxenc.job.settings import EncodeSettings, Encoding
from jaxenc.models.encoders.pictures import PictureEncoder
from jaxenc.pipeline.content import Signatures
from jaxenc.pipeline.maker import RecordMaker
from jaxenc.pipeline.record import source_name
from jaxenc.pipeline.run import Work
from jaxenc.progress import Log
from jaxenc.sources.base import Input
from jaxenc.storage import failures
from jaxenc.storage.store import Store
from jaxenc.survey.request_checks import require_pairs_in_line
from jaxenc.survey.survey import Survey, survey
from jaxenc.transforms.cutter import Cutter
from jaxenc.transforms.user_transform import Transform


@dataclasses.dataclass(frozen=True, kw_only=True)
class CallerCode:
    """What only `jaxenc.encode` can give a job."""

    rows: Input | None = None
    transform: Transform | None = None
    features: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    host_features: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(kw_only=True)
class EncodeRequest(PictureRequest):
    settings: EncodeSettings
    encoding: Encoding
    """With the defaults that depend on the model filled in."""
    code: CallerCode

    @classmethod
    def of(cls, settings: EncodeSettings, log: Log, code: CallerCode | None = None) -> Self:
        code = code or CallerCode()
        with failures.denial_is_a_request_error():
            inputs = [code.rows] if code.rows else settings.reading.find_inputs(log)
        identity = {"rules": RULES} | settings.reading.identity()
        progress.phase("loading the model")
        encoding, encoders = settings.encoding.load(log, code.features, code.host_features)
        progress.phase("planning")
        for encoder in encoders:
            identity |= encoder.identity
        for part in (encoding.geometry, encoding.clips, encoding.fields, encoding.decoding):
            identity |= dataclasses.asdict(part)
        assert isinstance(encoders[0], PictureEncoder)
        if settings.encoding.clips.frames == encoders[0].frame_count(None):
            identity[GIVEN_FRAMES] = encoding.clips.frames
        identity |= {"seed": encoding.seed, "store_dtype": encoding.store_dtype, **code.identity}
        identity |= encoding.text.caption_settings
        return cls(
            settings=settings,
            inputs=inputs,
            job=Job.of("encode", identity),
            log=log,
            encoders=encoders,
            fields=encoding.fields,
            encoding=encoding,
            code=code,
        )

    @property
    def needs_every_encoder(self) -> bool:
        return True

    def identity_of(self, encoder: int) -> dict[str, Any]:
        """The settings that decide what an encoder makes of its items."""
        names = [name for name in self.encoders[encoder].identity if name not in CHECKED_APART]
        if encoder >= len(self.encoders) - len(self.code.features) - len(self.code.host_features):
            names.append("version")
        return {name: self.job.settings.get(name) for name in names}

    @functools.cached_property
    def signatures(self) -> Signatures:
        cutting = cutting_settings(self.job.settings)
        return Signatures(
            signature(cutting | {"rules": RULES}),
            tuple(signature(self.identity_of(number)) for number in range(len(self.encoders))),
            tuple(number for number, encoder in enumerate(self.encoders) if encoder.reads_pictures),
            is_random="seed" in cutting,
        )

    def make_plan(self) -> Plan:
        geometry, clips = self.encoding.geometry, self.encoding.clips
        clips.check_inputs({input.format for input in self.inputs}, self.log)
        found = self._survey(dict.fromkeys(clips.clip_times, "clip_times"))
        if self.settings.max_loss < 1 and not (self.code.transform or self.settings.reading.where):
            require_pairs_in_line(found.samples, found.layout, self._cutter.size)
        buckets = geometry.sizes if geometry.buckets else None
        return self._plan(found, self._described(), self._record_size(found), buckets)

    def _survey(self, needed: Mapping[str, str]) -> Survey:
        """`needed` are fields that the samples must have besides the captions, each with its flag."""
        text, has_transform = self.encoding.text, bool(self.code.transform)
        own = {text.text_field: source_name(text.text_field, self.fields)}
        texts = {own.get(name, name): flag for name, flag in text.names_used().items()}
        needed = ({} if has_transform else texts) | dict(needed)
        return survey(
            self.settings.reading,
            self.inputs,
            self.fields,
            self.log,
            needed=needed,
            has_transform=has_transform,
        )

    def _described(self) -> dict[str, Any]:
        described = {name: entry for one in self.encoders for name, entry in one.description.items()}
        if entry := described.get("text_model"):
            described["text_model"] = with_new_names(entry, self.fields.new_names)
        return described

    @property
    def model_entry(self) -> dict[str, Any]:
        """What the manifest says of the tokenizer."""
        return dict(self.encoders[0].description["model"])

    def require_same(self, store: Store, plan: Plan, finished: FinishedUnits) -> None:
        then, now = plan.described["model"], as_stored(self.model_entry)
        statistics = (
            name for name in then | now if name in ("scale", "shift") or name.startswith("latents_")
        )
        if other := [name for name in statistics if now.get(name) != then.get(name)]:
            raise OtherJob(
                f"the model's files now give other latent statistics ({', '.join(other)}) than when the job "
                f"in {store.url} began. Restore them, or choose another --output"
            )
        if receipts := [it for it in finished.receipts.values() if it.files_stamp is not None]:
            maker = self._maker(plan)
            work = self._work(plan, [receipt.unit for receipt in receipts], maker)
            changes.require_same_files(store, plan, receipts, work, maker, self.log)

    def work(self, plan: Plan, numbers: Sequence[int]) -> Work:
        if plan.reused:
            flag = f"--reuse={plan.reused['name']}"
            if self.signatures.is_random:
                raise RequestError(
                    f"the job in {self.settings.output} takes its random crops from {flag}, so give that "
                    f"again. {self._to_keep_the_shards}"
                )
            self.log(f"warning: this job was begun with {flag}; now all the rest is computed.")
        maker = self._maker(plan)
        return self._work(plan, numbers, maker, maker.identify)

    @property
    def _to_keep_the_shards(self) -> str:
        output = self.settings.output
        return f"To keep its finished shards in any case, give --reuse={output} with a new --output"

    @property
    def _cutter(self) -> Cutter:
        encoding, text_encoding = self.encoding, self.settings.reading.text_encoding
        cutting = (encoding.geometry, encoding.decoding, encoding.clips, encoding.seed)
        return Cutter(*cutting, self.fields, text_encoding, self.settings.encoding.clips.frames is not None)

    def _maker(self, plan: Plan) -> RecordMaker:
        return RecordMaker(
            selection=self._selection(plan),
            cutter=self._cutter,
            encoders=[encoder.prepare for encoder in self.encoders],
            captions=self.encoding.captions(plan.classes),
            transform=self.code.transform,
            signatures=self.signatures,
        )

    def _record_size(self, found: Survey) -> RecordSize:
        reading = self.settings.reading
        size = sizes.record_size(found, self.encoding, self.encoders, reading.text_encoding)
        return size._replace(least=0) if reading.where or self.code.transform else size
