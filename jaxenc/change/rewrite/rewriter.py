"""One stored record to a changed one: `rewrite`'s part of the loader, in place of decoding and cutting."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc.change.rewrite.original import Original
from jaxenc.errors import SampleError, UnitError
from jaxenc.format import floats, lists, records
from jaxenc.format.digests import NONE, Digest, Form
from jaxenc.format.specs import HEIGHT, MOMENT_ROLES, PICTURE_ROLES, WIDTH, Spec
from jaxenc.models.encoders.protocol import CutSample, Task
from jaxenc.pipeline import content
from jaxenc.pipeline.item import Item
from jaxenc.pipeline.prepare import Draft, Maker
from jaxenc.pipeline.record import Outputs, Record, renamed, source_name
from jaxenc.sources import encoded
from jaxenc.sources.encoded import StoredSample
from jaxenc.sources.sample import Sample
from jaxenc.transforms import byt5, where
from jaxenc.transforms.captions import ALL, ONE, Captions
from jaxenc.transforms.fields import Fields, FieldView

FLOAT_ROLES = (*MOMENT_ROLES, "embedding", "feature")
"""What --store_dtype applies to."""
Values = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rewriter(Maker):
    inputs: Mapping[str, Original]
    """By the input's name."""
    condition: where.Condition | None
    text_encoding: str | None
    fields: Fields
    store_dtype: str | None
    buckets: Sequence[tuple[int, int]]
    stride: int
    embed: Callable[[CutSample], Sequence[Task]] | None
    """The text model's `prepare`."""
    captions: Captions | None
    text_signature: str

    def drafts(self, item: Item, sample: Sample) -> Iterator[Draft]:
        yield functools.partial(self.rewritten, sample)

    def rewritten(self, sample: Sample) -> Record | None:
        """None if it is filtered."""
        assert isinstance(sample, StoredSample)
        if sample.is_excluded:
            return None
        original = self.inputs[sample.shard]
        old = records.parse(sample.record, parse_json=False) if sample.record else {}
        values = old | self._joined(sample, old, original) if sample.record else {}
        if values and self.condition and not self.condition.holds(_view(values).lookup):
            return None
        if sample.problem:  # Only now, so that a record which is taken down isn't named in a skip list.
            raise SampleError(sample.problem)
        return self._record(sample, old, values | self._new_captions(sample, old, values, original), original)

    def _new_captions(self, sample: Sample, old: Values, values: Values, original: Original) -> Values:
        if (captions := self.captions) is None:
            return {}
        view, is_joined = _view(values), values.get(captions.field) is not old.get(captions.field)
        view.sample.notes = sample.notes
        if captions.field == ALL and not is_joined and values.get(ONE) is not old.get(ONE):
            view, is_joined = view.replaced({ALL: None}), True  # One row of a join replaces the whole list.
        applied = (original.text_field, original.settings.get("caption_template"))
        if not is_joined and (captions.field, captions.template) == applied and captions.caption_names(view):
            captions = dataclasses.replace(captions, template=None)  # Or the trigger word would double.
        return captions.changes(view)

    def _joined(self, sample: Sample, old: Values, original: Original) -> Values:
        """The fields that a join, or a renumbering of the classes, has given the sample."""
        cells = encoded.plain_cells(old)
        view = FieldView(Sample(sample.key, sample.members), self.text_encoding)
        changed = [
            name for name, it in sample.columns.items() if name not in cells or repr(it) != repr(cells[name])
        ]
        view.sample, view.sources = sample, view.sources | {name: (name, False) for name in changed}
        joined = {
            name: view.json_texts.get(name, value) for name in view.sources for value in [view.value(name)]
        }
        if clash := joined.keys() & {"key", *original.specs}:
            raise UnitError(f"--join would replace {min(clash)}, which came from the picture")
        return joined

    def _record(self, sample: StoredSample, old: Values, values: Values, original: Original) -> Record:
        names = self._kept(values, original)
        for name in original.embedded_fields if names.keys() & original.embeddings else ():
            if values.get(name) is not old.get(name):
                raise UnitError(f"--join changes {name}, whose embedding is stored; give --text_model")
        new = {names[name]: self._cast(name, values[name], original) for name in names}
        if len(new) < len(names):
            raise UnitError("--rename gives two fields one name")
        if original.byt5 and original.byt5[1] in names:
            caption, ids, length = original.byt5
            if (now := new.get("caption", values.get(caption))) is not old.get(caption):
                if isinstance(now, list):
                    raise SampleError(f"{ids} is of one caption, and {caption} is a list; give --drop={ids}")
                new[names[ids]] = byt5.input_ids(str(now or ""), length)
        outputs, digest, form = Outputs(), sample.made_from, sample.form
        given: tuple[tuple[str, tuple[str, ...]], ...] = ()
        if self.embed:
            lookup = _view(values).lookup
            shown = CutSample((), lambda name: lookup(source_name(name, self.fields)), sample.notes)
            tasks = renamed(self.embed(shown), self.fields)
            text = content.of_tasks(tasks)
            same = dict(form.outputs).get(self.text_signature, ()) if text == digest.text else ()
            stored = lists.by_caption([old[name] for name in same])
            copies = [array for array in stored if array.dtype == tasks[0].outputs[0][1].dtype]
            given = ((self.text_signature, outputs.add(0, tasks, copies)),)
            digest = digest._replace(text=text)
            outputs.reserve(new)
        digest, form = _following(digest, form, old, new, names)
        outputs.specs += [(names[name], spec) for name, spec in original.specs.items() if name in names]
        for name, axes in original.mixed_masks.items():
            if name in names and isinstance(mask := values[name], np.ndarray):
                spec = Spec(mask.dtype.name, mask.shape, axes[: mask.ndim], "mask")
                outputs.specs.append((names[name], spec))
        form = form._replace(outputs=form.outputs + given)
        new = lists.spread(new, [names[name] for name in original.embeddings if name in names])
        return outputs.record(new, sample.notes, self._bucket(old, original, form), digest, form)._replace(
            reused=()
        )

    def _kept(self, values: Values, original: Original) -> dict[str, str]:
        """The new name of each field that stays."""
        late = (name for name in values if name not in original.foreseen and self.fields.is_kept(name))
        # In the manifest's order, since that of a parsed record varies from one process to the next.
        names = {name: new for name, new in original.kept.items() if name in values}
        return names | {name: self.fields.new_names.get(name, name) for name in late}

    def _cast(self, name: str, value: Any, original: Original) -> Any:
        spec = original.specs.get(name)
        if not self.store_dtype or spec is None or spec.role not in FLOAT_ROLES:
            return value
        if lists.is_array_list(value):
            return [self._cast(name, array, original) for array in value]
        if (cast := floats.cast(value, self.store_dtype) if floats.is_float(value.dtype) else value) is None:
            raise UnitError(f"its {name} doesn't fit in {self.store_dtype}; leave --store_dtype out")
        return cast

    def _bucket(self, old: Values, original: Original, form: Form) -> int:
        if not self.buckets:
            return 0
        if form.size:  # Its only codes may be a reference's, which have a size of their own.
            return self.buckets.index((form.size[0], form.size[1]))
        name, spec = next(
            (name, it) for name, it in original.specs.items() if it.role in PICTURE_ROLES and name in old
        )
        height, width = (old[name].shape[spec.axes.index(axis)] * self.stride for axis in (HEIGHT, WIDTH))
        return self.buckets.index((height, width))


def _view(values: Values) -> FieldView:
    """Every field keeps its name."""
    cells = {name: json.loads(it.text) if isinstance(it, records.Json) else it for name, it in values.items()}
    view = FieldView(Sample(cells.pop("key"), columns=cells), None)
    view.sources = {name: (name, False) for name in cells}
    return view


def _following(
    digest: Digest, form: Form, old: Values, new: Values, names: dict[str, str]
) -> tuple[Digest, Form]:
    """With the fields' new names, and without those that the record loses, so that --reuse can follow."""

    def is_intact(name: str) -> bool:
        """A float that was cast from 16 bits isn't what its encoder would give."""
        if name not in names:
            return False
        then, now = (lists.by_caption([value])[0] for value in (old[name], new[names[name]]))
        return not (isinstance(then, np.ndarray) and then.itemsize == 2 and now.dtype != then.dtype)

    def followed(fields: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names[name] for name in fields) if all(map(is_intact, fields)) else ()

    outputs = tuple((signature, kept) for signature, fields in form.outputs if (kept := followed(fields)))
    if not (masks := followed(form.masks)):
        digest = digest._replace(masks=0, address=NONE if form.masks else digest.address)
    return digest, form._replace(outputs=outputs, masks=masks, geometry=followed(form.geometry))
