"""A sample's way from its source to its record. Every job takes it, whatever its encoders."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import grain

from jaxenc.fetch.download import Downloads
from jaxenc.format.records import import_protobuf
from jaxenc.models.encoders.protocol import Encoder
from jaxenc.pipeline import downloads
from jaxenc.pipeline.batching import Batcher
from jaxenc.pipeline.chunks import Chunk, in_chunks
from jaxenc.pipeline.grain_stage import GrainStage
from jaxenc.pipeline.host_steps import with_host_steps
from jaxenc.pipeline.item import Item, Stage
from jaxenc.pipeline.meter import Meter
from jaxenc.pipeline.prepare import Maker, make_records
from jaxenc.pipeline.read import read_units
from jaxenc.pipeline.selection import Selection
from jaxenc.pipeline.writer import Writer
from jaxenc.sources.base import Context, Input, Unit
from jaxenc.sources.reader import Reader


@dataclasses.dataclass(frozen=True)
class Work:
    """Units to do, each after its number, and all that a loader needs for them. It is picklable."""

    units: Sequence[tuple[int, Unit]]
    inputs: dict[int, Input]
    context: Context
    stages: Sequence[Stage]
    """What happens to a sample between its source and the maker."""
    maker: Maker
    threads: int = 1
    budget: int = 256 << 20
    """The bytes that samples may take while they are prepared."""

    def only(self, units: Sequence[tuple[int, Unit]]) -> "Work":
        inputs = {unit.input: self.inputs[unit.input] for _, unit in units}
        return dataclasses.replace(self, units=units, inputs=inputs)


def picture_stages(selection: Selection, settings: Downloads, retries: int, *located: Stage) -> list[Stage]:
    """For a job that reads pictures. `located` come once it is known where those are."""
    download = functools.partial(downloads.download, settings, retries)
    return [selection.filter, selection.locate, *located, download, downloads.read_files]


def load(work: Work) -> grain.IterDataset:
    """The first half, which needs no JAX. A `Loader` runs it in a thread, or in grain's worker processes."""
    units = grain.MapDataset.source(work.units).to_iter_dataset(grain.ReadOptions(0, 0))
    return GrainStage(units, _chunks, work)


def _chunks(units: Iterable[tuple[int, Unit]], work: Work) -> Iterable[Chunk]:
    import_protobuf()
    items: Iterable[Item] = read_units(Reader(work.inputs, work.context), units)
    for stage in work.stages:
        items = stage(items)
    return in_chunks(make_records(work.maker, work.threads, work.budget, items))  # Decode, cut, serialize.


def encode_and_write(
    chunks: Iterable[Chunk | None],
    encoders: Sequence[Encoder],
    batcher: Batcher,
    writer: Writer,
    meter: Meter,
) -> None:
    """The second half. While the devices run one batch, the next is packed and the last is written."""
    results = with_host_steps(batcher.encode(meter.timed(chunks, "input")), encoders)
    for encoded in meter.timed(results, "input and device"):
        writer.add(encoded)
        meter.count(encoded.chunk)
        del encoded  # Or a large chunk would be held while the next is waited for.
    writer.finish()
