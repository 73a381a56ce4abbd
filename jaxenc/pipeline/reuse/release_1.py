"""Release 1 kept a digest of each unit, and none of its records.

So an old unit is read again from today's input. If its digest is the same, its samples are those that its
records were made from, and their digests can be taken now.
"""

import collections
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from jaxenc.errors import SampleError, StorageError, UnitError
from jaxenc.format import records, shards
from jaxenc.format.digests import Digest, Entry, Form
from jaxenc.format.specs import TIME, Spec
from jaxenc.pipeline.read import Reader, Tally, UnitStart
from jaxenc.pipeline.reuse import content
from jaxenc.pipeline.reuse.copies import Signatures
from jaxenc.pipeline.reuse.old_dataset import OldDataset, Place
from jaxenc.sources.base import Context, Input, Unit
from jaxenc.sources.sample import Sample
from jaxenc.storage.store import checksum
from jaxenc.transforms import fetch, slots, video
from jaxenc.transforms.layout import Layout, Slot

Adopted = dict[bytes, list[Place]]

_GONE = re.compile(r"the download failed: HTTP (404|410|451)|the site opts out with .*")


class _Read(NamedTuple):
    key: str
    digest: Digest | None
    """None if nothing proves what its pictures were."""
    names: list[list[str]]
    """For each picture, what it may have been called."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Release1:
    """What the old job's plan, receipts and manifest say."""

    dataset: OldDataset
    inputs: Sequence[tuple[str, str]]
    units: Sequence[Unit]
    shards: Mapping[tuple[int, int], int]
    """Each shard's place in the dataset's list, by the count and digest of its unit's samples."""
    context: Context
    layout: Layout
    path_template: str | None
    new_names: Mapping[str, str]
    specs: Mapping[str, Spec]
    size: tuple[int, int]
    signatures: Signatures
    """The new job's, which reuses these records only if its settings are the same."""

    def adopt(
        self, stream: Iterable[Any], units: Mapping[int, Unit], inputs: Mapping[int, Input]
    ) -> Iterator[Any]:
        """Gives each sample in the loader's `stream` the old records of the units that its own overlaps."""
        found: dict[tuple[int, int], Adopted] = {}
        adopted: Adopted = {}
        for element in stream:
            if isinstance(element, UnitStart):
                unit = units[element.unit]
                wanted = [(unit.input, old) for old in self._overlapping(unit, inputs[unit.input])]
                try:
                    found = {
                        it: found[it] if it in found else self._of_unit(inputs[it[0]], it[1]) for it in wanted
                    }
                except (StorageError, OSError) as error:
                    element.fault, found = f"--reuse: {error}", {}
                adopted = {digest: places for one in found.values() for digest, places in one.items()}
            elif isinstance(element, Sample):
                element.adopted = adopted
            yield element
            del element  # Or a large sample would be held while the next is read.

    def _overlapping(self, unit: Unit, input: Input) -> Iterator[int]:
        """An input that has been renamed is tried as the first of its format was read."""
        alike = [number for number, (_, format) in enumerate(self.inputs) if format == input.format]
        same = [number for number in alike if self.inputs[number][0] == input.name] or alike
        for number, old in enumerate(self.units):
            if (
                old.input in same[:1]
                and _is_before(old.start, unit.stop)
                and _is_before(unit.start, old.stop)
            ):
                yield number

    def _of_unit(self, input: Input, number: int) -> Adopted:
        unit, tally = dataclasses.replace(self.units[number], input=0), Tally()
        try:
            with contextlib.closing(
                Reader([input], self.context).samples(-1, unit, tally, hashes_clips=True)
            ) as each:
                read = list(map(self._described, each))
            shard = self.shards.get((tally.count, tally.digest))
            return {} if shard is None else self._matched(read, shard)
        except StorageError:
            raise
        except (UnitError, FileNotFoundError):  # The input or the old shard is damaged.
            return {}

    def _described(self, sample: Sample) -> _Read:
        try:
            if sample.problem:
                raise SampleError(sample.problem)
            references, roles = (
                slots.references(sample, self.layout, self.path_template),
                self.layout.roles(sample),
            )
            places = fetch.locations_of(references, sample.base)
        except SampleError:
            return _Read(sample.key, None, [])
        names = [[slot.name] if self.layout.several else ["image", "video"] for slot in roles.images]
        digest, origin = None, sample.origin or (0, 0)
        if not places:
            # Masks never match, so that they are cut again as this release cuts them.
            digest = Digest(content.of_sample(sample, roles._replace(masks=()), "").pictures, origin=origin)
            clips = [_clip(sample, slot) for slot in roles.images]
            if not self.layout.several:
                names = [["video" if clip else "image"] for clip in clips]
            if any(clip and not video.has_square_pixels(clip) for clip in clips):
                digest = None  # Release 1 took them to be square.
        elif not roles.masks and (urls := fetch.public_urls(places)):
            digest = Digest(address=content.address_of(sample, roles, urls, ""), origin=origin)
        return _Read(sample.key, digest, names)

    def _matched(self, read: list[_Read], shard: int) -> Adopted:
        """Records are in their samples' order. Where keys repeat, that pairs them only if none is missing."""
        samples: dict[str, list[_Read]] = collections.defaultdict(list)
        entries: dict[str, list[Entry]] = collections.defaultdict(list)
        for one in read:
            samples[one.key].append(one)
        listed = self.dataset.shards[shard]
        with self.dataset.local_path(shard) as path:
            with open(path, "rb") as file:
                if checksum(file) != listed["xxh128"]:
                    return {}
            for position, stored in enumerate(shards.read_all(path, listed["written"])):
                values = records.parse(stored, parse_json=False)
                same, taken = samples[values["key"]], entries[values["key"]]
                form = self._form(same[len(taken)], values) if len(taken) < len(same) else None
                taken.append(Entry(position, Digest(), form or Form(), xxh3_64_intdigest(stored)))
        skips = (self.dataset.store.read(listed["skips"]) or b"") if listed["skips"] else b""
        with contextlib.suppress(ValueError, LookupError):
            for skip in map(json.loads, skips.splitlines()):
                if _GONE.fullmatch(skip["reason"]) and len(samples[skip["key"]]) == 1:
                    entries[skip["key"]].append(Entry(0, Digest(), Form(gone=skip["reason"]), 0))
        adopted: Adopted = collections.defaultdict(list)
        for key, found in entries.items():
            for (_, digest, _), entry in zip(samples[key], found, strict=False):
                if digest and len(found) == len(samples[key]):
                    if digest.origin[0] < 0:
                        digest = digest._replace(origin=(listed["unit"], digest.origin[1]))
                    adopted[max(digest.pictures, digest.address)].append(
                        Place(shard, entry._replace(digest=digest))
                    )
        return dict(adopted)

    def _form(self, sample: _Read, values: dict[str, Any]) -> Form | None:
        renamed, fields, frames = self.new_names, [], []
        for names in sample.names:
            spelled = (f"{renamed.get(name, name)}_{role}" for name in names for role in ("codes", "moments"))
            stored = (renamed.get(name, name) for name in spelled)
            field = next((name for name in stored if name in values and name in self.specs), None)
            if field is None:
                return None
            axis = self.specs[field].axis(TIME)
            fields.append(field)
            frames.append(0 if axis is None else values[field].shape[axis])
        return Form(
            self.signatures.cut, self.size, tuple(frames), ((self.signatures.encoders[0], tuple(fields)),)
        )


def _clip(sample: Sample, slot: Slot) -> Any:
    data = slots.content(sample, slot)
    return data if slots.is_clip(data, slot) else None


def _is_before(start: Any, stop: Any) -> bool:
    """None is the input's own start or end."""
    return start is None or type(start) is not type(stop) or bool(start < stop)
