"""One stored record to a changed one: `rewrite`'s part of the loader, in place of decoding and cutting."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxenc.errors import SampleError, UnitError
from jaxenc.format import digests, records
from jaxenc.format.specs import HEIGHT, PICTURE_ROLES, WIDTH, Spec
from jaxenc.models.encoder import CutSample, Task
from jaxenc.pipeline.maker import Finish
from jaxenc.pipeline.record import Outputs, Record, renamed
from jaxenc.pipeline.reuse import content
from jaxenc.sources import encoded
from jaxenc.sources.joins.join import caption_column
from jaxenc.sources.sample import Sample
from jaxenc.transforms import byt5, fetch, where
from jaxenc.transforms.download import Downloads
from jaxenc.transforms.fields import Fields, FieldView

FLOAT_ROLES = ("moments", "embedding", "feature")
"""What --store_dtype applies to."""


class Stored(NamedTuple):
    """What is known of one input's records. Names are as that input has them."""

    specs: Mapping[str, Spec]
    """Of the arrays that jaxenc made."""
    own: frozenset[str]
    """All the fields that jaxenc made, which --keep leaves in."""
    text_field: str | None
    """The field that its embeddings are of."""
    same_text_model: bool
    """Whether --text_model would give those same embeddings."""
    byt5: tuple[str, str, int] | None
    """The caption's field, that of its ByT5 ids, and their length."""

    @property
    def embeddings(self) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.role == "embedding"]

    def keeps(self, name: str, fields: Fields) -> bool:
        if name == "key" or name in self.own:
            return {name, fields.new_names.get(name)}.isdisjoint(fields.drop)
        return fields.is_kept(name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rewriter:
    inputs: Mapping[str, Stored]
    """By the input's name."""
    excluded: frozenset[str]
    condition: where.Condition | None
    text_encoding: str | None
    fields: Fields
    store_dtype: str | None
    buckets: Sequence[tuple[int, int]]
    stride: int
    embed: Callable[[CutSample], Sequence[Task]] | None
    """The text model's `prepare`."""
    text_signature: str
    downloads: Downloads = dataclasses.field(default_factory=Downloads)
    retries: int = 0

    @property
    def may_filter(self) -> bool:
        return bool(self.excluded or self.condition)

    def may_be_wanted(self, sample: Sample) -> bool:
        if sample.key in self.excluded:
            return False
        if sample.problem and encoded.RECORD not in sample.fetched:
            raise SampleError(sample.problem)
        return True

    def to_prefetch(self, sample: Sample) -> list[fetch.Reference]:
        return []

    def fetch(self, sample: Sample) -> None:
        pass

    def cut_bytes(self, sample: Sample) -> tuple[int, bool]:
        return 0, False

    def decoding_bytes(self, sample: Sample) -> int:
        return 0

    def cut(self, sample: Sample) -> Iterator[Finish]:
        data: Any = sample.fetched[encoded.RECORD]
        old, stored = records.parse(data, parse_json=False), self.inputs[sample.shard]
        values = old | self._joined(sample, old, stored)
        if self.condition and not self.condition.holds(_view(values).lookup):
            yield None
        elif sample.problem:  # Only now, so that a record which is taken down isn't named in a skip list.
            raise SampleError(sample.problem)
        else:
            yield functools.partial(self._record, sample, old, values, stored)

    def _joined(self, sample: Sample, old: dict[str, Any], stored: Stored) -> dict[str, Any]:
        """The fields that a join, or a renumbering of the classes, has given the sample."""
        cells, view = (
            encoded.plain_cells(old),
            FieldView(Sample(sample.key, sample.members), self.text_encoding),
        )
        changed = [
            name for name, it in sample.columns.items() if name not in cells or repr(it) != repr(cells[name])
        ]
        view.sample, view.sources = sample, view.sources | {name: (name, False) for name in changed}
        joined = {
            name: view.json_texts.get(name, value) for name in view.sources for value in [view.value(name)]
        }
        if "caption" in joined:
            joined[caption_column(cells) or "caption"] = joined.pop("caption")
        if clash := joined.keys() & {"key", *stored.specs}:
            raise UnitError(f"--join would replace {min(clash)}, which came from the picture")
        return joined

    def _record(self, sample: Sample, old: dict[str, Any], values: dict[str, Any], stored: Stored) -> Record:
        embeddings = [name for name in stored.embeddings if name in values]
        if stored.byt5 and stored.byt5[1] in values and _differs(stored.byt5[0], old, values):
            caption, ids, length = stored.byt5
            values[ids] = byt5.input_ids(str(values[caption] or ""), length)
        names = {
            name: self.fields.new_names.get(name, name) for name in values if stored.keeps(name, self.fields)
        }
        if self.embed:
            names = {name: new for name, new in names.items() if name not in embeddings}
        elif stored.text_field and names.keys() & embeddings and _differs(stored.text_field, old, values):
            raise UnitError(
                f"--join changes {stored.text_field}, whose embedding is stored; give --text_model"
            )
        new = {names[name]: self._cast(name, values[name], stored) for name in names}
        if len(new) < len(names):
            raise UnitError("--rename gives two fields one name")
        outputs, (digest, form) = Outputs(), _described(sample, old, new, names)
        if self.embed:
            by_new_name = {self.fields.new_names.get(name, name): value for name, value in values.items()}
            tasks = renamed(self.embed(CutSample((), _view(by_new_name).lookup, sample.notes)), self.fields)
            text = content.of_tasks(tasks)
            copies = self._unchanged_embeddings(old, stored, text, tasks)
            given = (self.text_signature, outputs.add(0, tasks, copies))
            digest, form = digest._replace(text=text), form._replace(outputs=(*form.outputs, given))
            outputs.reserve(new)
        for name in names.keys() & stored.specs.keys():
            outputs.specs.append((names[name], stored.specs[name]))
        return outputs.record(new, sample, self._bucket(old, stored), digest, form)._replace(reused=())

    def _unchanged_embeddings(
        self, old: dict[str, Any], stored: Stored, text: bytes, tasks: Sequence[Task]
    ) -> list[np.ndarray]:
        assert self.embed is not None
        field = stored.text_field
        if not stored.same_text_model or not field or old.get(field) is None:
            return []
        if content.of_tasks(self.embed(CutSample((), lambda _: _view(old).lookup(field), []))) != text:
            return []
        by_rank = {old[name].ndim: old[name] for name in stored.embeddings if name in old}
        wanted = [spec for task in tasks for _, spec in task.outputs]
        copies = [by_rank[len(spec.shape)] for spec in wanted if len(spec.shape) in by_rank]
        return copies if [(it.dtype.name, it.shape) for it in copies] == [spec[:2] for spec in wanted] else []

    def _cast(self, name: str, value: Any, stored: Stored) -> Any:
        spec = stored.specs.get(name)
        if not self.store_dtype or spec is None or spec.role not in FLOAT_ROLES or value.dtype.kind != "f":
            return value
        if abs(value).max(initial=0) > np.finfo(self.store_dtype).max:
            raise UnitError(f"its {name} doesn't fit in {self.store_dtype}; leave --store_dtype out")
        return value.astype(self.store_dtype)

    def _bucket(self, old: dict[str, Any], stored: Stored) -> int:
        if not self.buckets:
            return 0
        name, spec = next(
            (name, it) for name, it in stored.specs.items() if it.role in PICTURE_ROLES and name in old
        )
        height, width = (old[name].shape[spec.axes.index(axis)] * self.stride for axis in (HEIGHT, WIDTH))
        return self.buckets.index((height, width))


def _differs(name: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
    """`name` may lead into JSON, as `metadata.text` does."""
    return bool(repr(_view(old).lookup(name)) != repr(_view(new).lookup(name)))


def _view(values: dict[str, Any]) -> FieldView:
    """Every field keeps its name."""
    cells = {name: json.loads(it.text) if isinstance(it, records.Json) else it for name, it in values.items()}
    view = FieldView(Sample(cells.pop("key"), columns=cells), None)
    view.sources = {name: (name, False) for name in cells}
    return view


def _described(
    sample: Sample, old: dict[str, Any], new: dict[str, Any], names: dict[str, str]
) -> tuple[digests.Digest, digests.Form]:
    """The record's digests, less what they say of fields that it loses. So --reuse can follow a rewrite."""
    packed: Any = sample.fetched.get(encoded.DIGEST)
    text: Any = sample.fetched.get(encoded.FORM)
    if packed is None:
        return digests.Digest(), digests.Form()
    digest, form = digests.Digest.unpacked(packed), digests.form_of(text.decode())

    def is_intact(name: str) -> bool:
        """A float that was widened isn't what its encoder would give."""
        is_array = isinstance(old.get(name), np.ndarray)
        return name in names and not (is_array and new[names[name]].itemsize > old[name].itemsize)

    def followed(fields: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names[name] for name in fields) if all(map(is_intact, fields)) else ()

    outputs = tuple((signature, kept) for signature, fields in form.outputs if (kept := followed(fields)))
    if not (masks := followed(form.masks)):
        digest = digest._replace(masks=0, address=digests.NONE if form.masks else digest.address)
    return digest, form._replace(outputs=outputs, masks=masks, geometry=followed(form.geometry))
