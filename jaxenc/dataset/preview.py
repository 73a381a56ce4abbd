"""Tries a job on a few samples, and writes nothing but a picture."""

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np

from jaxenc import records
from jaxenc.dataset.sheet import Sheet
from jaxenc.errors import RequestError, UnitError
from jaxenc.job import tuning
from jaxenc.job.lane import Chunk, Lane, Skip
from jaxenc.job.plan import Plan
from jaxenc.job.planning import codes_of, make_plan
from jaxenc.job.reading import Reader, Tally
from jaxenc.job.settings import EncodeSettings, Encoding, require_at_least
from jaxenc.models.tokenizer import Tokenizer
from jaxenc.options import option
from jaxenc.sources.inputs import expand
from jaxenc.storage import locations
from jaxenc.threads import usable_cores
from jaxenc.transforms.prepare import Codes

_MAX_UNITS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreviewSettings(EncodeSettings):
    output: str = option("", "Ignored, so that encode's command line works here as it is.")
    grid: str = option("preview.png", "The PNG file for the originals beside their reconstructions.")
    samples: int = option(8, "How many pictures to try.")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, samples=self.samples)


@dataclasses.dataclass
class Preview:
    tokenizer: Tokenizer
    fields: dict[str, dict[str, object]]
    skips: list[Skip]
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
    """Between `fast` and `exact`: the share of equal codes, or the relative error of the moments."""
    input_rate: float
    device_rate: float | None
    """Images a second."""
    inputs: int | None
    """In the whole job, where that can be estimated."""
    images_an_input: float
    bytes_an_input: float


def preview(settings: PreviewSettings, log: Callable[[str], None]) -> Preview:
    sheet, inputs = Sheet(settings.grid), expand(settings.reading.input, settings.reading.input_format)
    encoding, tokenizer = settings.encoding.load()
    codes = codes_of(tokenizer, *encoding.geometry.size)
    plan = make_plan(settings.reading, inputs, encoding, tokenizer, log)
    lane = Lane.of(plan, range(len(plan.units)), inputs, settings.reading, encoding, codes)
    records.serialize({})  # Its import would be taken for the loader's time.
    started = time.perf_counter()
    chunks = _first_chunks(lane, settings.samples * (64 if settings.reading.where else 4), settings.samples)
    loading = time.perf_counter() - started
    skips = [sample for chunk in chunks for sample in chunk.samples if isinstance(sample, Skip)]
    kept = [sample for chunk in chunks for sample in chunk.samples if not isinstance(sample, Skip)]
    filtered = sum(chunk.filtered for chunk in chunks)
    if not kept:
        if failure := next((chunk.ending for chunk in chunks if chunk.ending and chunk.ending.failure), None):
            raise UnitError(f"{failure.input} failed: {failure.failure}")
        first = f" The first: {skips[0].key}: {skips[0].reason}" if skips else ""
        raise RequestError(
            f"none of the first samples is usable: {filtered} filtered, {len(skips)} skipped.{first}"
        )
    schema = records.Schema()
    for sample in kept:
        schema.add(sample.signature, 1)
    frames = np.concatenate([chunk.frames for chunk in chunks if chunk.frames is not None])
    originals = frames[:: max(1, len(frames) // settings.samples)][: settings.samples]
    encoded = tokenizer.encode(originals)
    rebuilt = tokenizer.decode(encoded)
    sheet.save([picture for pair in zip(originals, rebuilt, strict=True) for picture in pair], together=2)
    device_rate, on_cpu = _device_rate(tokenizer, encoding, codes, originals)
    workers, threads = tuning.loader_size(lane, settings.loader_workers, model_on_cpu=on_cpu)
    read = len(kept) + len(skips) + filtered
    code_bytes = math.prod(codes.shape) * np.dtype(codes.dtype).itemsize
    return Preview(
        tokenizer,
        schema.fields,
        skips,
        written=len(kept),
        filtered=filtered,
        tried=len(originals),
        psnr=psnr(originals, rebuilt),
        other_psnr=_psnr_in_other_range(tokenizer, originals),
        codes_used=(len(np.unique(encoded)), encoded.size) if tokenizer.kind == "vq" else None,
        agreement=_agreement(tokenizer, originals, encoded),
        input_rate=len(frames) / loading * min(usable_cores(), max(1, workers) * threads),
        device_rate=device_rate,
        inputs=_count_inputs(plan, lane),
        images_an_input=len(frames) / read,
        bytes_an_input=(sum(len(sample.record) for sample in kept) + len(frames) * code_bytes) / read,
    )


def _first_chunks(lane: Lane, inputs_a_unit: int, wanted: int) -> list[Chunk]:
    units = [
        (i, dataclasses.replace(u, limit=min(u.limit or inputs_a_unit, inputs_a_unit)))
        for i, u in lane.units[:_MAX_UNITS]
    ]
    chunks = []
    for chunk in dataclasses.replace(lane, units=units).chunks():
        chunks.append(chunk)
        if sum(len(one.frames) for one in chunks if one.frames is not None) >= wanted:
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
    return psnr(originals, other.decode(other.encode(originals)))


def _agreement(tokenizer: Tokenizer, originals: np.ndarray, encoded: np.ndarray) -> float | None:
    if tokenizer.autoencoder is None:
        return None
    other = dataclasses.replace(tokenizer, precision="fast" if tokenizer.precision == "exact" else "exact")
    again = other.encode(originals)
    if tokenizer.kind == "vq":
        return float(np.mean(again == encoded))
    return float(np.linalg.norm(again - encoded) / np.linalg.norm(encoded))


def _device_rate(
    tokenizer: Tokenizer, encoding: Encoding, codes: Codes, originals: np.ndarray
) -> tuple[float | None, bool]:
    """The job's own step, timed after a warm-up; and whether it runs on a CPU."""
    if tokenizer.autoencoder is None:
        return None, False
    import jax

    from jaxenc.job.mesh import MeshStep

    step = MeshStep(tokenizer, encoding.geometry.size, codes.dtype, encoding.batch_size, pod=False)
    batch = np.resize(originals, step.shape)
    step.collect(step.submit(batch, True))
    started = time.perf_counter()
    for submitted in [step.submit(batch, True) for _ in range(2)]:
        step.collect(submitted)
    return 2 * len(batch) / (time.perf_counter() - started), jax.default_backend() == "cpu"


def _count_inputs(plan: Plan, lane: Lane) -> int | None:
    """Tars don't say how many samples they hold: the first is counted, and the rest go by their sizes."""
    unknown = [(index, unit) for index, unit in lane.units if unit.size is None]
    count = sum(unit.size or 0 for unit in plan.units)
    if not unknown:
        return count
    tally = Tally()
    try:
        for _ in Reader(lane.inputs, lane.context).samples(*unknown[0], tally):
            pass
    except UnitError:
        return None
    sizes = [locations.size_of(lane.inputs[unit.input].url) or 1 for _, unit in unknown[:100]]
    return count + round(tally.count * len(unknown) * sum(sizes) / len(sizes) / sizes[0]) or None
