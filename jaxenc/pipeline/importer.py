"""One sample to its record for `--encoded_field`: the codes are there, so nothing is decoded or cut."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxenc import text
from jaxenc.errors import SampleError
from jaxenc.format.digests import NONE, Digest, Form
from jaxenc.models.encoders.protocol import CutSample, Task
from jaxenc.pipeline import content
from jaxenc.pipeline.content import Signatures
from jaxenc.pipeline.item import Item
from jaxenc.pipeline.prepare import Draft, Maker
from jaxenc.pipeline.record import Outputs, Record, renamed, source_name
from jaxenc.sources.sample import Sample
from jaxenc.transforms import fields
from jaxenc.transforms.captions import Captions
from jaxenc.transforms.codes import Codes
from jaxenc.transforms.fields import Fields, FieldView


class NoCodes(SampleError):
    """The sample lacks the field, which says nothing of whether the flags fit the others."""


class UncroppedFields(Fields):
    """Nothing is cropped, so a mask is stored as it came."""

    def uncropped_map(self, view: FieldView, name: str) -> None:
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Importer(Maker):
    codes: Codes
    sizes: Sequence[tuple[int, int]]
    """Of each bucket, in pixels."""
    fields: UncroppedFields
    json_fields: Sequence[str]
    """Those that the input holds as their JSON text."""
    text_encoding: str | None
    encoders: Sequence[Callable[[CutSample], Sequence[Task]]]
    """The text model's `prepare`, if there is one."""
    captions: Captions | None
    signatures: Signatures

    def drafts(self, item: Item, sample: Sample) -> Iterator[Draft]:
        yield functools.partial(self.record, sample)

    def record(self, sample: Sample) -> Record:
        """Its digest names no picture and its form no codes, so `--reuse` can't find them."""
        value, shape, view = self._taken_out(sample)
        array, spec, bucket = self.codes.read(value, shape)
        view = self.captions.rewritten(view) if self.captions else view
        values, new_names = self.fields.select(view), self.fields.new_names
        shown = CutSample((), lambda name: view.lookup(source_name(name, self.fields)), sample.notes)
        outputs, names, caption = Outputs(), [], NONE
        for number, prepare in enumerate(self.encoders):
            tasks = renamed(prepare(shown), self.fields)
            caption = content.of_tasks(tasks)
            names.append(outputs.add(number, tasks))
        outputs.reserve(values)
        picture = "video" if self.codes.frames else "image"
        name = f"{new_names.get(picture, picture)}_{spec.role}"
        fields.add(values, name := new_names.get(name, name), array)
        outputs.specs.append((name, spec))
        given = tuple(zip(self.signatures.encoders, names, strict=True))
        form = Form(self.signatures.cut, self.sizes[bucket], outputs=given)
        return outputs.record(values, sample.notes, bucket, Digest(text=caption), form)

    def _taken_out(self, sample: Sample) -> tuple[Any, Any, FieldView]:
        """The codes, the shape that a field beside them states, and the other fields."""
        whole, field = FieldView(sample, self.text_encoding), self.codes.field
        if (value := whole.lookup(field)) is None:
            raise NoCodes(f"the sample has no {field}")
        if field in self.fields.arrays:
            dtype, sibling = self.fields.arrays[field]
            value = fields.shaped(field, value, dtype, whole.lookup(sibling))
        taken = [whole.sources[name][0] for name in map(whole.field_name, (field, f"{field}_shape")) if name]
        view = FieldView(sample, self.text_encoding, taken)
        texts = {name: view.value(name) for name in self.json_fields if name in view.sources}
        try:
            parsed = {name: text.parse_json(it) for name, it in texts.items() if isinstance(it, str)}
        except ValueError as error:
            raise SampleError(f"a field that was exported as JSON no longer is: {error}") from None
        return value, whole.lookup(f"{field}_shape"), view.replaced(parsed) if parsed else view
