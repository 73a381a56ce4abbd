"""Names what has changed in an input since its shard was made."""

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator

from jaxenc.errors import SampleError, UnitError
from jaxenc.format import digests, records, shards
from jaxenc.job.plan import Plan
from jaxenc.job.progress import Progress
from jaxenc.job.receipts import Receipt
from jaxenc.pipeline.clip_digests import Digester
from jaxenc.pipeline.maker import RecordMaker
from jaxenc.pipeline.read import Reader, Tally
from jaxenc.pipeline.reuse import content
from jaxenc.pipeline.run import Work
from jaxenc.sources import progress as reporting
from jaxenc.sources.sample import Sample
from jaxenc.storage import locations, streams
from jaxenc.storage.store import Store
from jaxenc.transforms import fetch
from jaxenc.wording import counted

Log = Callable[[str], None]

_NAMED = 5
_SECONDS_WHILE_UNFINISHED = 10.0


def first_changes(store: Store, plan: Plan, receipt: Receipt, reader: Reader, encoding: str | None) -> str:
    """Such as `cat.jpg has changed; dog.png is new`. Empty where nothing on file tells."""
    with contextlib.suppress(UnitError, OSError):
        found = list(itertools.islice(_changes(store, plan, receipt, reader, encoding), _NAMED + 1))
        return "; ".join([*found[:_NAMED], *(["and more"] if found[_NAMED:] else [])])
    return ""


def _changes(
    store: Store, plan: Plan, receipt: Receipt, reader: Reader, encoding: str | None
) -> Iterator[str]:
    """A sample is unchanged if it takes the unit's digest from the value before it to the one after it."""
    unit, digested = plan.units[receipt.unit], digests.read_digests(store, receipt._asdict())
    steps: dict[int, list[tuple[int, int] | None]] = collections.defaultdict(list)
    if digested is not None and len(digested.samples):
        running = digested.samples["running"].tolist()
        for key, step in zip(
            digested.samples["key"].tolist(), itertools.pairwise([0, *running]), strict=True
        ):
            steps[key].append(step)
    else:  # Release 1 kept only the keys of what it wrote.
        for name in _keys(store, plan, receipt):
            steps[digests.short_key(name)].append(None)
    knows_all = sum(map(len, steps.values())) == receipt.read
    input, shard = reader.source(unit).input, store.path(plan.shard_name(receipt.unit))
    digester = Digester(unit, encoding, hashes_clips=True)
    with contextlib.closing(reader.samples(receipt.unit, unit, Tally())) as samples:
        for sample in samples:
            if not (earlier := steps[digests.short_key(sample.key)]):
                yield from [f"{_files_of(sample)} is new"] if knows_all else []
            elif (last := earlier.pop(0)) and digester.digest(sample, last[0]) != last[1]:
                yield f"{_files_of(sample)} has changed"
            elif not last and input.format == "folder":
                names = (f"{sample.key}.{member}" for member in sample.members)
                newer = (it for it in names if _is_newer(locations.join(input.url, it), shard))
                yield from (f"{name} is newer than its shard" for name in newer)
    gone = dict.fromkeys(name for name in _keys(store, plan, receipt) if steps[digests.short_key(name)])
    yield from (f"{name} is gone" for name in gone)


def _files_of(sample: Sample) -> str:
    return " or ".join(f"{sample.key}.{member}" for member in sample.members) or f"the row {sample.key}"


def _keys(store: Store, plan: Plan, receipt: Receipt) -> list[str]:
    with streams.local_path(store.path(plan.shard_name(receipt.unit)), streams.Access()) as path:
        return [records.parse(one, parse_json=False)["key"] for one in shards.read_all(path, receipt.written)]


def warn_of_changed_files(store: Store, plan: Plan, progress: Progress, work: Work, log: Log) -> bool:
    """Of the local files that a finished table points to. A job with work to do spends only seconds on it."""
    deadline = time.monotonic() + _SECONDS_WHILE_UNFINISHED if progress.remaining() else float("inf")
    access = dataclasses.replace(work.context.access, retries=0)
    reader = Reader(work.inputs, dataclasses.replace(work.context, access=access))
    count, first = 0, list[str]()
    assert isinstance(work.maker, RecordMaker)
    with reporting.reported(log, "checking the files that the table points to") as report:
        for receipt in progress.finished.values():
            is_local = not locations.scheme(work.inputs[plan.units[receipt.unit].input].url)
            may_point = receipt.files_stamp is not None if receipt.plan else is_local
            if not may_point or time.monotonic() > deadline:
                continue
            with contextlib.suppress(UnitError, OSError):  # A finished input may have been deleted.
                for change in _changed_files(store, plan, receipt, reader, work.maker):
                    count, first = count + 1, [*first, change][:_NAMED]
            report.count += receipt.read
    if count:
        log(
            f"warning: {counted(count, 'file')} that the table points to changed or went after being "
            f"encoded: {'; '.join(first)}{'; and more' if count > len(first) else ''}."
        )
    return bool(count)


def _changed_files(
    store: Store, plan: Plan, receipt: Receipt, reader: Reader, maker: RecordMaker
) -> Iterator[str]:
    def pointing() -> Iterator[tuple[Sample, list[fetch.Location]]]:
        with contextlib.closing(reader.samples(receipt.unit, plan.units[receipt.unit], Tally())) as samples:
            for sample in samples:
                with contextlib.suppress(SampleError):
                    if maker.may_be_wanted(sample) and digests.short_key(sample.key) in written:
                        places = list(fetch.locations_of(maker.references(sample), sample.base).values())
                        if places and not any(locations.scheme(place.url) for place in places):
                            yield sample, places

    digested = digests.read_digests(store, receipt._asdict())
    written: dict[int, set[tuple[bytes, int]]] = collections.defaultdict(set)
    if digested is None:
        written.update({digests.short_key(key): set() for key in _keys(store, plan, receipt)})
    for position in range(receipt.written) if digested else ():
        assert digested is not None
        digest = digested.entry(position).digest
        written[int(digested.rows["key"][position])].add((digest.pictures, digest.masks))
    if sum(content.files_stamp(places) or 0 for _, places in pointing()) % 2**63 == receipt.files_stamp:
        return
    shard = store.path(plan.shard_name(receipt.unit))
    for sample, places in pointing():
        name, known = " or ".join(place.url for place in places), written[digests.short_key(sample.key)]
        try:
            maker.fetch(sample)
            now = maker.content_of(sample)
        except SampleError:
            yield f"{name} is gone"
            continue
        if now and known - {(digests.NONE, 0)}:
            yield from [f"{name} has changed"] if now not in known else []
        elif any(_is_newer(place.url, shard) for place in places):  # There is no digest to go by.
            yield f"{name} is newer than its shard"


def _is_newer(path: str, than: str) -> bool:
    """False unless both are local files."""
    one, other = (None if locations.scheme(it) else locations.local_status(it) for it in (path, than))
    return one is not None and other is not None and one.st_mtime > other.st_mtime
