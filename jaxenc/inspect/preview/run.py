"""`jaxenc preview`: tries a job on a few samples, and writes nothing but a sheet, and a clip if asked."""

import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Literal

from jaxenc.errors import RequestError
from jaxenc.inspect import files, sheet, tiles
from jaxenc.inspect.preview import quality
from jaxenc.inspect.preview.job import Estimate, FirstSamples, TrialJob
from jaxenc.inspect.record_text import field_type
from jaxenc.job.settings import EncodeSettings
from jaxenc.options import option, require_at_least
from jaxenc.progress import Log, phase
from jaxenc.sources.base import Input
from jaxenc.storage import locations
from jaxenc.wording import byte_size, counted, duration, rate

_GRID = "preview.png"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreviewSettings(EncodeSettings):
    output: str = option("", "Ignored, so that encode's command line works here as it is.")
    grid: str = option(_GRID, "The PNG file for the originals beside their reconstructions.")
    samples: int = option(8, "How many samples to try. Each view and frame counts as one.")
    clip_format: Literal["png", "mp4"] = option("png", "mp4 also writes the first clip, beside the --grid.")

    def __post_init__(self) -> None:
        if self.encoded_field is not None:
            raise RequestError(
                "preview compares pictures with their reconstructions, and with --encoded_field there are "
                "none. Run encode with --limit=16, and look at its output with decode --grid or report"
            )
        super().__post_init__()
        require_at_least(1, samples=self.samples)


def preview(settings: PreviewSettings, log: Log, importing: float) -> list[str]:
    """Returns what it found, as lines. Importing JAX took `importing` seconds, as it will in the job."""
    phase("planning")
    inputs = settings.reading.find_inputs(lambda message: None)  # The job finds them again, and warns.
    grid = _outside(settings.grid, inputs)
    sheet_file, movie_file = sheet.sheet_file(grid), None
    if settings.clip_format == "mp4":
        files.require_av()
        movie_file = files.OutputFile(f"{grid[:-4]}.mp4", f"--grid={grid}")
    job = TrialJob(settings, settings.samples, log)
    phase("compiling and encoding")
    trials = quality.try_samples(job, settings.samples)
    sheet_file.write(sheet.sheet_png(list(_rows(trials, job.caption_field))))
    lines = [*_sample_lines(job), *_trouble_lines(job.samples), *quality.psnr_lines(trials, grid)]
    if grid != settings.grid:
        lines.append("The sheet is there because a picture in this folder would be encoded with the rest.")
    if (clip := job.samples.first_clip) and movie_file:
        fps = files.rate_of(clip.values)
        frames = quality.clip_beside_its_copy(job.tokenizer, clip, trials)
        movie_file.write(files.mp4(frames, fps or files.DEFAULT_FPS))
        speed = f"{fps:g}" if fps else f"an assumed {files.DEFAULT_FPS:g}"
        lines.append(
            f"{movie_file.path} plays the first clip beside its reconstruction, at {speed} frames a second."
        )
    elif clip:
        lines.append("--clip_format=mp4 also writes the first clip as a playable file.")
    elif movie_file:
        log("warning: --clip_format=mp4 had no effect: the first samples are all stills.")
    return [*lines, *quality.model_lines(job.tokenizer, trials), *_estimate_lines(job.estimate(), importing)]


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


def _rows(trials: Sequence[quality.Trial], caption_field: str | None) -> Iterator[sheet.Row]:
    for _, group in itertools.groupby(trials, lambda trial: id(trial.sample)):
        own = list(group)
        values, masks = own[0].sample.values, own[0].sample.masks
        shown = [
            *(tile for trial in own for tile in quality.tiles_of(trial)),
            *tiles.unencoded_tiles(values, masks),
        ]
        yield sheet.Row(values["key"], values.get(caption_field or ""), shown)


def _sample_lines(job: TrialJob) -> Iterator[str]:
    samples = job.samples
    yield from (f"{summary}." for summary in job.summaries)
    skipped = len(samples.skips)
    yield f"First samples: {samples.written} usable, {samples.filtered} filtered, {skipped} skipped."
    yield "Fields:"
    for name, field in samples.schema.fields.items():
        share = f" (in {field['count']} of {samples.written})" if field["count"] != samples.written else ""
        yield f"  {name}: {field_type(field)}{share}"
    sizes = samples.field_bytes.most_common()
    sizes.append(("overhead", samples.stored_bytes - samples.field_bytes.total()))
    shares = ", ".join(f"{name} {_percent(size / samples.stored_bytes)}" for name, size in sizes)
    yield f"A record takes {byte_size(samples.stored_bytes / samples.written)} on average: {shares}."
    if job.buckets:
        buckets = ["{}x{}".format(*size) for size in job.buckets]
        counts = ", ".join(f"{count} at {buckets[bucket]}" for bucket, count in samples.buckets.most_common())
        yield f"Buckets ({len(samples.buckets)} of {len(buckets)} so far): {counts}."


def _percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"


def _trouble_lines(samples: FirstSamples) -> Iterator[str]:
    for note, keys in samples.notes.items():
        line = f"{counted(len(keys), 'record')}: {note.message.rstrip('.')} (the first is {keys[0]})."
        yield f"warning: {line}" if note.is_warning else line
    for skip in samples.skips[:5]:
        yield f"Skipped {skip.key}: {skip.reason}"
    for failure in samples.failures:
        yield f"warning: {failure.input} can't be read to its end: {failure.failure}"


def _estimate_lines(estimate: Estimate, importing: float) -> Iterator[str]:
    input_rate, device_rate, inputs, seconds, size, startup = estimate
    device = f", device {rate(device_rate)}" if device_rate else ""
    limit = "device" if device_rate and device_rate < input_rate else "input"
    yield f"Speed on this machine: input {rate(input_rate)}{device}. The {limit} limits it."
    whole = f"the whole job, about {counted(inputs, 'input')}" if inputs else "each million inputs"
    here, cold = startup.plus(importing, importing)
    seconds += here if inputs else 0
    yield f"Estimated time and size of {whole}: {duration(seconds)}, {byte_size(size)}."
    starting = f"Starting and compiling take {duration(here)} {'of that' if inputs else 'besides'}"
    if duration(cold) != duration(here):
        starting += f". Without the programs that preview has cached here, they would take {duration(cold)}"
    yield f"{starting}."
