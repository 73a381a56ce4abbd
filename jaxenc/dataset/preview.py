"""Tries a job on a few samples, and writes nothing but a picture."""

import contextlib
import dataclasses
import math
import os
import tempfile
import time
from collections.abc import Callable

import numpy as np

from jaxenc.dataset.sheet import Sheet
from jaxenc.errors import RequestError, UnitError
from jaxenc.format import records
from jaxenc.format.specs import stored_bytes
from jaxenc.job import capacity
from jaxenc.job.plan import Plan
from jaxenc.job.request import Request
from jaxenc.job.settings import EncodeSettings
from jaxenc.machine import usable_cores
from jaxenc.models.tokenizer import Tokenizer
from jaxenc.options import option, require_at_least
from jaxenc.pipeline.chunks import Chunk, Skip, StepKey
from jaxenc.pipeline.read import Reader, Tally, UnitEnd
from jaxenc.pipeline.run import Work, load
from jaxenc.sources.base import Input
from jaxenc.storage import locations

_MAX_UNITS = 8
_GRID = "preview.png"
_COUNTING_SECONDS = 5
_RECORD_OVERHEAD, _SHARD_OVERHEAD, _LEAST_SHARD = 90, 96 << 10, 128 << 10  # ArrayRecord's, in bytes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreviewSettings(EncodeSettings):
    output: str = option("", "Ignored, so that encode's command line works here as it is.")
    grid: str = option(_GRID, "The PNG file for the originals beside their reconstructions.")
    samples: int = option(8, "How many pictures to try.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, samples=self.samples)


@dataclasses.dataclass
class Preview:
    tokenizer: Tokenizer
    grid: str
    fields: dict[str, dict[str, object]]
    skips: list[Skip]
    failures: list[UnitEnd]
    written: int
    filtered: int
    tried: int
    """The pictures that went through the model."""
    psnr: float
    other_psnr: float | None
    """With the other pixel range."""
    codes_used: tuple[int, int] | None
    """Distinct codes, and codes in all."""
    agreement: float | None
    """Between `fast` and `exact`: the share of equal codes, or the relative error of the moments.

    NaN if the precision that wasn't chosen overflows.
    """
    input_rate: float
    device_rate: float | None
    """Images a second."""
    inputs: int | None
    """In the whole job, where that can be estimated."""
    images_an_input: float
    bytes_an_input: float
    shards: int

    def size(self, inputs: int) -> float:
        """Bytes of output."""
        shards = self.shards if self.inputs else 0
        return max(inputs * self.bytes_an_input + shards * _SHARD_OVERHEAD, shards * _LEAST_SHARD)


def preview(settings: PreviewSettings, log: Callable[[str], None]) -> Preview:
    inputs = settings.reading.find_inputs(log)
    grid = _outside(settings.grid, inputs)
    sheet = Sheet(grid)
    request = Request.of(settings, inputs, log)
    tokenizer, plan = request.encoders[0].tokenizer, request.make_plan(log)  # type: ignore[attr-defined]
    lane = request.work(plan, range(len(plan.units)))
    records.serialize({})  # Its import would be taken for the loader's time.
    started, cpu_started = time.perf_counter(), time.process_time()
    chunks = _first_chunks(lane, settings.samples * (64 if settings.reading.where else 4), settings.samples)
    loading, computing = time.perf_counter() - started, time.process_time() - cpu_started
    failures = [chunk.end for chunk in chunks if chunk.end and chunk.end.failure]
    skips = [sample for chunk in chunks for sample in chunk.samples if isinstance(sample, Skip)]
    kept = [sample[0] for chunk in chunks for sample in chunk.samples if not isinstance(sample, Skip)]
    filtered = sum(chunk.filtered for chunk in chunks)
    if not kept:
        if failures:
            raise UnitError(f"{failures[0].input} failed: {failures[0].failure}")
        first = f" The first: {skips[0].key}: {skips[0].reason}" if skips else ""
        raise RequestError(
            f"none of the first samples is usable: {filtered} filtered, {len(skips)} skipped.{first}"
        )
    schema = records.Schema()
    for sample in kept:
        schema.add(sample.signature, 1)
    key = next(key for chunk in chunks for key in chunk.items)
    frames = np.concatenate([chunk.items[key] for chunk in chunks if key in chunk.items])
    originals = frames[:: max(1, len(frames) // settings.samples)][: settings.samples]
    encoded, device_rate, on_cpu = _encode_timed(request, key, originals)
    rebuilt = tokenizer.decode(encoded)
    sheet.save([picture for pair in zip(originals, rebuilt, strict=True) for picture in pair], together=2)
    size = capacity.estimate(plan, lane, request.encoded_bytes(plan))
    workers, threads, _, _ = capacity.fit(
        size, len(plan.units), 1 << 50, settings.loader_workers, model_on_cpu=on_cpu, log=log
    )
    # Decoding spreads over the cores, and waiting over the worker processes.
    lanes = max(1, workers)
    seconds = computing / min(usable_cores(), lanes * threads) + max(0.0, loading - computing) / lanes
    stored = sum(len(sample.data) + _RECORD_OVERHEAD for sample in kept)
    read = len(kept) + len(skips) + filtered
    slots = (
        slot for chunk in chunks for one in chunk.samples if not isinstance(one, Skip) for slot in one[1]
    )
    stored += sum(stored_bytes(spec) for slot in slots for _, spec in slot.outputs)
    return Preview(
        tokenizer,
        grid,
        schema.fields,
        skips,
        failures,
        written=len(kept),
        filtered=filtered,
        tried=len(originals),
        psnr=psnr(originals, rebuilt),
        other_psnr=_psnr_in_other_range(tokenizer, originals),
        codes_used=(len(np.unique(encoded)), encoded.size) if tokenizer.kind == "vq" else None,
        agreement=_agreement(tokenizer, originals, encoded),
        input_rate=len(frames) / seconds,
        device_rate=device_rate,
        inputs=_count_inputs(plan, lane),
        images_an_input=len(frames) / read,
        bytes_an_input=stored / read,
        shards=len(plan.units),
    )


def _outside(grid: str, inputs: list[Input]) -> str:
    """Inside a folder of pictures, the sheet would become one of the job's samples."""
    path = os.path.realpath(locations.normalise(grid))
    for input in inputs:
        is_walked = (
            input.format == "folder" and not locations.scheme(input.url) and not locations.scheme(grid)
        )
        if is_walked and path.startswith(os.path.join(os.path.realpath(input.url), "")):
            if grid == _GRID:
                return os.path.join(tempfile.mkdtemp(prefix="jaxenc-"), _GRID)
            if input.only is None:
                raise RequestError(f"--grid={grid} is inside the input, and would be encoded with it")
    return grid


def _first_chunks(lane: Work, inputs_a_unit: int, wanted: int) -> list[Chunk]:
    units = [
        (i, dataclasses.replace(u, limit=min(u.limit or inputs_a_unit, inputs_a_unit)))
        for i, u in lane.units[:_MAX_UNITS]
    ]
    chunks = []
    for chunk in load(lane.only(units)):
        chunks.append(chunk)
        if sum(one.images for one in chunks) >= wanted:
            break
    return chunks


def psnr(originals: np.ndarray, rebuilt: np.ndarray) -> float:
    error = np.mean(np.square(originals.astype(np.float32) - rebuilt))
    return 10 * math.log10(255**2 / error) if error else math.inf


def _psnr_in_other_range(tokenizer: Tokenizer, originals: np.ndarray) -> float | None:
    if tokenizer.autoencoder is None:
        return None
    other = dataclasses.replace(
        tokenizer, pixel_range="unit" if tokenizer.pixel_range == "signed" else "signed"
    )
    try:
        return psnr(originals, other.decode(other.encode(originals)))
    except RequestError:  # It overflows there, so it is no better.
        return None


def _agreement(tokenizer: Tokenizer, originals: np.ndarray, encoded: np.ndarray) -> float | None:
    if tokenizer.autoencoder is None:
        return None
    other = dataclasses.replace(tokenizer, precision="fast" if tokenizer.precision == "exact" else "exact")
    try:
        again = other.encode(originals)
    except RequestError:
        return math.nan
    if tokenizer.kind == "vq":
        return float(np.mean(again == encoded))
    return float(np.linalg.norm(again - encoded) / np.linalg.norm(encoded))


def _encode_timed(
    request: Request, key: StepKey, originals: np.ndarray
) -> tuple[np.ndarray, float | None, bool]:
    """The codes from the job's own step, its images a second once warm, and whether it runs on a CPU."""
    encoder = request.encoders[key.encoder]
    if not encoder.runs_on_device:
        return originals, None, False
    import jax

    from jaxenc.pipeline.step import Devices

    step = Devices(request.encoders).step(key)
    count = max(3, math.ceil(len(originals) / step.size))
    batches = np.resize(originals, (count, step.size, *key.item.shape))
    results = [step.collect(step.submit(batches[0]))]
    started = time.perf_counter()
    results += map(step.collect, [step.submit(batch) for batch in batches[1:]])
    rate = (count - 1) * step.size / (time.perf_counter() - started)
    if not all(np.all(result.finite) for result in results):
        raise RequestError(f"{encoder.name}: {encoder.overflow_reason}")
    encoded = np.concatenate([result.outputs[0] for result in results])[: len(originals)]
    return encoded, rate, jax.default_backend() == "cpu"


def _count_inputs(plan: Plan, lane: Work) -> int | None:
    """Tars don't say how many samples they hold: the first is counted, and the rest go by their sizes."""
    unknown = [(index, unit) for index, unit in lane.units if unit.size is None]
    count = sum(unit.size or 0 for unit in plan.units)
    if not unknown:
        return count
    spread = unknown[:: 1 + len(unknown) // 100]
    sizes = locations.in_parallel(locations.size_of, [lane.inputs[unit.input].url for _, unit in spread])
    deadline, first, passed = time.monotonic() + _COUNTING_SECONDS, 0.0, 0
    try:
        with contextlib.closing(Reader(lane.inputs, lane.context).samples(*unknown[0], Tally())) as samples:
            for sample in samples:
                first, passed = first + 1, passed + sample.weight_in_tar()
                if time.monotonic() > deadline:
                    first *= (sizes[0] or 0) / passed
                    break
    except UnitError:
        return None
    known = [size for size in sizes if size]
    relative = sum(known) / len(known) / sizes[0] if sizes[0] else 1
    return count + round(first * len(unknown) * relative) if first else None
