"""A row that lists several stretches of its video, as Panda-70M's do, becomes a sample for each."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jaxenc.errors import SampleError
from jaxenc.sources.sample import Sample
from jaxenc.transforms.fields import FieldView
from jaxenc.transforms.video.clip_times import as_list

_CAPTIONS = ("caption", "captions")
_PANDAS_OTHERS = ("matching_score", "desirable_filtering", "shot_boundary_detection")
"""Any other list stays whole, since its length may match by chance."""


@dataclasses.dataclass(frozen=True)
class StretchLists:
    times: tuple[str, ...]
    """The names in `--clip_times`."""
    text_field: str
    text_encoding: str | None

    def __call__(self, sample: Sample) -> Iterator[Sample]:
        view = FieldView(sample, self.text_encoding)
        try:
            lists = {} if sample.problem else self._lists(view)
        except SampleError as error:
            lists, sample.problem = {}, str(error)
        if not lists:
            yield sample
            return
        # A column takes the place of a member, and comes before a key in the JSON.
        sources = [view.sources.get(name, (name, False)) for name in lists]
        members = {name: data for name, data in sample.members.items() if (name, True) not in sources}
        columns = [
            name if is_member else source for name, (source, is_member) in zip(lists, sources, strict=True)
        ]
        for index, entries in enumerate(zip(*lists.values(), strict=True)):
            yield dataclasses.replace(
                sample,
                key=f"{sample.key}_{index}",
                members=dict(members),
                columns=sample.columns | dict(zip(columns, entries, strict=True)),
                fetched=dict(sample.fetched),
                notes=[*sample.notes],
            )

    def _lists(self, view: FieldView) -> dict[str, list[Any]]:
        """By field, an entry for each stretch. Empty for a row that has one stretch, and no list of them."""
        first = as_list(view.lookup(self.times[0]))
        if first == []:
            raise SampleError(f"its {self.times[0]} is an empty list")
        if first is None or (len(self.times) == 1 and as_list(first[0]) is None):
            return {}
        lists = {}
        for name in (*self.times, *_CAPTIONS, self.text_field, *_PANDAS_OTHERS):
            value = view.lookup(name)
            if (listed := as_list(value)) is None:
                if name in self.times or (isinstance(value, str) and value.lstrip().startswith(("['", '["'))):
                    raise SampleError(f"{name} can't be read as a list: {value!r:.60}")
            elif len(listed) != len(first):
                raise SampleError(
                    f"{name} must have an entry for each stretch in {self.times[0]}: "
                    f"'{len(listed)}' for {len(first)}"
                )
            else:
                lists[view.field_name(name) or name] = listed
        if len(self.times) == 1:  # So that an entry which is no pair is refused, and not taken for a start.
            lists[view.field_name(self.times[0]) or self.times[0]] = [as_list(it) or [it] for it in first]
        return lists
