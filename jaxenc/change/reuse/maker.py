"""Makes records as a fresh job does, but takes from the old dataset whatever it has for them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from jaxenc.change.reuse.copies import OldRecord, Reuse
from jaxenc.errors import GoneForGood
from jaxenc.pipeline import content
from jaxenc.pipeline.content import Content
from jaxenc.pipeline.item import Item
from jaxenc.pipeline.maker import CutRecord, Given, RecordMaker
from jaxenc.pipeline.prepare import settle
from jaxenc.sources.sample import Sample
from jaxenc.transforms.cutter import GEOMETRY_FIELDS, Cut, geometry_field
from jaxenc.transforms.shared_crop import Cropped
from jaxenc.transforms.video import Timing


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReusingMaker(RecordMaker):
    reuse: Reuse

    def copy_downloads(self, items: Iterable[Item]) -> Iterator[Item]:
        """A stage that settles each sample whose URLs the old dataset has, so that they aren't requested."""
        return itertools.chain.from_iterable(map(self._settled, items))

    def _settled(self, item: Item) -> Iterator[Item]:
        try:
            yield from self._by_address(item, item.sample) if item.sample and item.address else [item]
        except Exception as error:
            yield item.as_failure(error)

    def _by_address(self, item: Item, sample: Sample) -> Iterator[Item]:
        if reason := self.reuse.gone(sample, item.address):
            raise GoneForGood(reason)
        # Its notes stay apart, since a damaged old record is met again once the sample is downloaded.
        trial = dataclasses.replace(sample, notes=[*sample.notes])
        trial.fetched = sample.fetched | dict.fromkeys(item.locations or (), b"")
        count, last = 0, None
        for old in () if self.transform else self._old_records(trial, item, None):
            count, last = count + 1, old
        is_measured = bool(self.selection.layout.measured)
        if last is None or self._continues(last, count) or (is_measured and not any(last.digest.size)):
            yield item
        elif is_measured and not self.selection.holds_at(sample, last.digest.size):
            yield item.as_record(None)
        else:  # A file's clips are read a second time, since they may be too many to hold.
            olds = self._old_records(trial, item, None) if count > 1 else [last]
            for clip, old in zip(range(count), olds, strict=True):
                yield settle(
                    item, functools.partial(self.record, self._copy(item, trial, old, clip)), clip > 0
                )

    def cuts(self, item: Item, sample: Sample, known: Content | None) -> Iterator[CutRecord | None]:
        copied = 0
        for old in self._old_records(sample, item, known) if known else ():
            yield self._copy(item, sample, old, copied)
            if not self._continues(old, copied := copied + 1):
                return
        yield from itertools.islice(super().cuts(item, sample, known), copied, None)

    def given(self, sample: Sample, known: Content) -> Given:
        old = self.reuse.find(sample, known.pictures)
        # Whatever is cut now must line up with what is copied.
        keeps_crop = old and any(self.reuse.outputs(old, number) for number in self.signatures.of_pictures)
        return self._given(sample, old, old.digest.origin if old and keeps_crop else sample.origin)

    def _given(self, sample: Sample, old: OldRecord | None, origin: tuple[int, int] | None) -> Given:
        def outputs(encoder: int, text: bytes) -> list[np.ndarray]:
            if encoder in self.signatures.of_pictures:
                return self.reuse.outputs(old, encoder)
            return self.reuse.text_outputs(sample, text, encoder, old)

        return Given(origin, outputs)

    def _old_records(self, sample: Sample, item: Item, known: Content | None) -> Iterator[OldRecord]:
        """The sample's first records, for as long as they need no decoding. None goes by its URLs."""
        layout = self.selection.layout
        if layout.references or layout.pixels or self.cutter.decoding.alpha_mask:
            return  # A `Form` doesn't describe these, so they are cut again. `given` spares the models.
        digest, masks = known or (item.address, None)
        is_plain = not item.address and self.reuse.is_plain(sample, layout.roles(sample))
        for clip in itertools.count():
            old = self.reuse.find(sample, content.numbered(digest, clip), is_plain=is_plain)
            if old is None or masks not in (None, old.digest.masks) or not self.reuse.is_whole(old):
                return
            yield old
            if not self._continues(old, clip + 1):
                return

    def _continues(self, old: OldRecord, count: int) -> bool:
        """Whether the sample has a clip after this one, its `count`th."""
        return old.form.continues and any(old.form.frames) and count < self.cutter.clips.most

    def _copy(self, item: Item, sample: Sample, old: OldRecord, clip: int) -> CutRecord:
        sample = dataclasses.replace(sample, notes=[*sample.notes, *old.form.notes])
        known, given = (
            Content(old.digest.pictures, old.digest.masks),
            self._given(sample, old, old.digest.origin),
        )
        return CutRecord(
            sample, self._blank_cut(sample, old), known, content.numbered(item.address, clip), given
        )

    def _blank_cut(self, sample: Sample, old: OldRecord) -> Cut:
        """What cutting gave the old record. Encoders take their outputs' names and shapes from its blanks."""
        form, cutter, roles = old.form, self.cutter, self.selection.layout.roles(sample)
        blank, views = np.broadcast_to(np.uint8(0), (*form.size, 3)), math.prod(cutter.geometry.view_shape)
        pictures = [
            Cropped(picture, [[blank] * max(1, frames)] * views, frames > 0)
            for picture, frames in zip(roles.images, form.frames, strict=True)
        ]
        stored = zip(cutter.kept(roles).masks, (old.values[name] for name in form.masks), strict=True)
        masks = [(mask, array, cutter.mask_spec(array)) for mask, array in stored]
        names = zip(GEOMETRY_FIELDS, form.geometry, strict=True) if cutter.geometry.record_geometry else ()
        geometry = {name: geometry_field(name, old.values[was]) for name, was in names}
        rate, start = old.digest.timing
        timing = Timing(rate if rate > 0 else None, start) if rate else None
        bucket = cutter.geometry.sizes.index((form.size[0], form.size[1]))
        return Cut(
            cutter.view(sample, roles), pictures, masks, bucket, geometry, old.digest.size, timing, form.notes
        )
