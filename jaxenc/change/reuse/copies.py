"""Decides what a sample's record can copy from the old dataset, and fetches that."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxenc.change.reuse import earlier_rules
from jaxenc.change.reuse.old_dataset import OldDataset, Place
from jaxenc.format.digests import Form
from jaxenc.format.lists import by_caption
from jaxenc.format.notes import Note
from jaxenc.pipeline.content import Signatures
from jaxenc.sources.sample import Sample
from jaxenc.transforms.layout import Roles


class OldRecord:
    """It is read when its values are first wanted."""

    DAMAGED = Note(
        "damaged_old_records", "their copy in --reuse is damaged or missing, so they were computed anew"
    )

    def __init__(self, dataset: OldDataset, place: Place, notes: list[Note]) -> None:
        self._dataset, self._place, self._notes = dataset, place, notes
        self.digest, self.form = place.entry.digest, place.entry.form

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """Empty if the record is damaged."""
        found = self._dataset.record(self._place)
        if found is None:
            self._notes.append(self.DAMAGED)
        return found or {}


@dataclasses.dataclass(frozen=True)
class Reuse:
    dataset: OldDataset
    signatures: Signatures
    dtypes: Mapping[int, str]
    """By number, each encoder whose outputs may be copied, with the type that it stores."""
    needs_geometry: bool
    retries_gone: bool
    units: int
    """Of the new job."""
    earlier_cut: str | None = None
    """In place of `signatures.cut`, where the old dataset follows `earlier_rules`."""

    def gone(self, sample: Sample, address: bytes) -> str | None:
        """Why the old job found the sample's URL gone for good, unless it is to be tried again."""
        place = None if self.retries_gone else self._place(sample, address)
        return place.entry.form.gone if place else None

    def is_plain(self, sample: Sample, roles: Roles) -> bool:
        return bool(self.earlier_cut) and earlier_rules.is_plain_sample(sample, roles)

    def find(self, sample: Sample, digest: bytes, *, is_plain: bool = False) -> OldRecord | None:
        place = self._place(sample, digest, is_plain)
        return OldRecord(self.dataset, place, sample.notes) if place else None

    def is_whole(self, old: OldRecord) -> bool:
        """Whether it has all that decoding its pictures would give."""
        has_geometry = old.form.geometry or not self.needs_geometry
        return bool(has_geometry) and all(self.outputs(old, number) for number in self.signatures.of_pictures)

    def outputs(self, old: OldRecord | None, encoder: int) -> list[np.ndarray]:
        """What this encoder gave the old record, if that is what it would give now."""
        names = self._names(old.form, encoder) if old else ()
        if old is None or not names or not old.values:
            return []
        arrays = by_caption([old.values[name] for name in names])
        return arrays if all(array.dtype == self.dtypes[encoder] for array in arrays) else []

    def text_outputs(
        self, sample: Sample, digest: bytes, encoder: int, own: OldRecord | None
    ) -> list[np.ndarray]:
        """`own` is the record that held the sample's pictures."""
        if own and own.digest.text == digest:
            return self.outputs(own, encoder)
        # From a bucket, another record would cost a whole shard, and so more than the embedding does.
        if encoder not in self.dtypes or not self.dataset.store.is_local:
            return []
        places = self.dataset.places(digest, sample.key, self._near(sample))
        place = next((one for one in places if self._names(one.entry.form, encoder)), None)
        return self.outputs(place and OldRecord(self.dataset, place, sample.notes), encoder)

    def _names(self, form: Form, encoder: int) -> Sequence[str]:
        if encoder not in self.dtypes or (
            encoder in self.signatures.of_pictures and form.cut != (self.earlier_cut or self.signatures.cut)
        ):
            return ()
        return dict(form.outputs).get(self.signatures.encoders[encoder], ())

    def _near(self, sample: Sample) -> int:
        return (sample.origin or (0, 0))[0] * len(self.dataset.shards) // self.units

    def _place(self, sample: Sample, digest: bytes, is_plain: bool = False) -> Place | None:
        if self.earlier_cut and not is_plain:
            return None
        seen, usable = None, list[Place]()
        for place in self.dataset.places(digest, sample.key, self._near(sample)):
            if self.earlier_cut and not earlier_rules.is_plain_record(place.entry):
                continue
            if self._names(place.entry.form, 0):
                if not self.signatures.is_random or place.entry.digest.origin == sample.origin:
                    return place
                usable.append(place)
            elif seen is None or seen.entry.form.gone:
                seen = place
        # A picture that is listed several times was given several crops, and keeps them all.
        return usable[(sample.origin or (0, 0))[1] % len(usable)] if usable else seen
