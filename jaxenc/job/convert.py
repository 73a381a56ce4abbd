"""The request of `convert`, and what `encode` shares with it: both read pictures from a surveyed input."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxenc.job.fingerprint import RULES, Job
from jaxenc.job.plan import Plan, RecordSize
from jaxenc.job.request import Request
from jaxenc.job.settings import ConvertSettings
from jaxenc.pipeline.item import Stage
from jaxenc.pipeline.packer import Packer
from jaxenc.pipeline.prepare import Maker
from jaxenc.pipeline.run import Work, picture_stages
from jaxenc.pipeline.selection import Selection
from jaxenc.progress import Log
from jaxenc.storage import failures
from jaxenc.survey.survey import Survey, survey
from jaxenc.transforms.cutter import Cutter
from jaxenc.transforms.geometry import Geometry
from jaxenc.transforms.image import Decoding
from jaxenc.transforms.video import Clips


class PictureRequest(Request):
    def _plan(self, found: Survey, described: dict[str, Any], size: RecordSize, buckets: Any = None) -> Plan:
        return Plan(
            self.job,
            described,
            [(input.name, input.format) for input in self.inputs],
            found.units,
            found.layout,
            found.classes,
            one_split=found.one_split,
            buckets=buckets,
            sample_bytes=found.sample_bytes,
            record_size=size,
        )

    def _selection(self, plan: Plan) -> Selection:
        reading = self.settings.reading
        return Selection(
            layout=plan.layout,
            condition=reading.condition(),
            one_split=plan.one_split,
            path_template=reading.path_template,
            text_encoding=reading.text_encoding,
        )

    def _work(self, plan: Plan, numbers: Sequence[int], maker: Maker, *located: Stage) -> Work:
        reading = self.settings.reading
        context = reading.context(plan.layout, plan.classes, salvage=self.settings.skip_bad_shards)
        stages = picture_stages(self._selection(plan), reading.downloads, reading.access.retries, *located)
        return Work(*self._numbered_inputs(plan, numbers), context, stages, maker)


@dataclasses.dataclass(kw_only=True)
class ConvertRequest(PictureRequest):
    @classmethod
    def of(cls, settings: ConvertSettings, log: Log) -> "ConvertRequest":
        with failures.denial_is_a_request_error():
            inputs = settings.reading.find_inputs(log)
        job = Job.of("convert", {"rules": RULES} | settings.reading.identity())
        return cls(settings=settings, inputs=inputs, job=job, log=log)

    def make_plan(self) -> Plan:
        found = survey(self.settings.reading, self.inputs, None, self.log)
        return self._plan(found, {"model": None}, RecordSize(found.sample_bytes))

    def work(self, plan: Plan, numbers: Sequence[int]) -> Work:
        cutter = Cutter(Geometry(), Decoding(), Clips(), 0, self.fields, self.settings.reading.text_encoding)
        return self._work(plan, numbers, Packer(self._selection(plan), cutter))
