"""How well a tokenizer gives a few pictures back: as tiles, as a clip and in words."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.inspect import tiles
from jaxenc.inspect.preview.job import KeptSample, Picture, TrialJob
from jaxenc.inspect.tiles import Tile
from jaxenc.models.tokenizer import Tokenizer
from jaxenc.transforms.image import colour
from jaxenc.wording import counted

_COMPARED_PICTURES, _SHOWN_FRAMES = 8, 4


class Trial(NamedTuple):
    """One view of a still or a clip, through the model and back."""

    sample: KeptSample
    picture: Picture
    originals: np.ndarray
    """`[frames, H, W, 3]`. A causal model's clip is whole, and of any other these are some frames."""
    encoded: np.ndarray
    rebuilt: np.ndarray
    levels: int | None
    """Set if its field spans few levels, as class ids do. Any model rebuilds such darkness."""


def try_samples(job: TrialJob, wanted: int) -> list[Trial]:
    owned = [(sample, picture) for sample in job.samples.chosen() for picture in sample.pictures]
    pictures = [one._replace(items=one.items[tiles.spaced(len(one.items), wanted)]) for _, one in owned]
    levels = {field: _few_levels(field, pictures) for field in {picture.field for picture in pictures}}
    trials = []
    for (sample, _), picture, encoded in zip(owned, pictures, job.encode(pictures), strict=True):
        if picture.is_whole_clip:
            originals = picture.frames
            encoded = encoded[0, : 1 + (len(originals) - 1) // job.tokenizer.time_stride]
            rebuilt = job.tokenizer.decode_video(encoded)
        else:
            originals, rebuilt = picture.items, job.tokenizer.decode(encoded)
        trials.append(Trial(sample, picture, originals, encoded, rebuilt, levels[picture.field]))
    return trials


def _few_levels(field: str, pictures: Sequence[Picture]) -> int | None:
    own = [picture.frames for picture in pictures if picture.field == field]
    lowest, highest = min(int(one.min()) for one in own), max(int(one.max()) for one in own)
    return highest - lowest + 1 if colour.is_crushed(lowest, highest, 255) else None


def _psnr(trials: Sequence[Trial], frames: slice = slice(None)) -> float:
    """Of trials of one field, against the levels that it spans."""
    pairs = [pair for one in trials for pair in zip(one.originals[frames], one.rebuilt[frames], strict=True)]
    error = sum(np.square(original - rebuilt.astype(np.float64)).sum() for original, rebuilt in pairs)
    peak = ((trials[0].levels or 256) - 1) ** 2 * sum(original.size for original, _ in pairs)
    return 10 * math.log10(peak / error) if error else math.inf


def _decibels(psnr: float) -> str:
    return "lossless" if math.isinf(psnr) else f"{psnr:.1f} dB"


def tiles_of(trial: Trial) -> Iterator[Tile]:
    """Each original that is shown, and then its reconstruction."""
    picture = trial.picture
    name = picture.field if picture.view is None else f"{picture.field}, view {picture.view}"
    numbers = tiles.spaced(len(picture.frames), len(trial.originals))
    for at in tiles.spaced(len(numbers), max(2, _SHOWN_FRAMES // len(trial.sample.pictures))):
        yield Tile(trial.originals[at], f"{name}, frame {numbers[at]}" if picture.is_clip else name)
        yield Tile(trial.rebuilt[at], f"PSNR {_decibels(_psnr([trial], slice(at, at + 1)))}")


def clip_beside_its_copy(tokenizer: Tokenizer, sample: KeptSample, trials: Sequence[Trial]) -> np.ndarray:
    frames = next(picture.frames for picture in sample.pictures if picture.is_clip)
    rebuilt = next((trial.rebuilt for trial in trials if np.array_equal(trial.originals, frames)), None)
    if rebuilt is None:
        rebuilt = tokenizer.decode_video(tokenizer.encode_video(frames))
    return tiles.side_by_side([frames, rebuilt])


def psnr_lines(trials: Sequence[Trial], grid: str) -> Iterator[str]:
    """The worst field leads, since a mean would hide it."""
    by_field: dict[str, list[Trial]] = {}
    for trial in trials:
        by_field.setdefault(trial.picture.field, []).append(trial)
    psnr = {field: _psnr(own) for field, own in by_field.items()}
    worst, *others = sorted(psnr, key=psnr.__getitem__)
    has_worst = others and not math.isinf(psnr[worst])
    tried = counted(
        sum(len(trial.originals) for trial in (by_field[worst] if has_worst else trials)), "picture"
    )
    if has_worst:
        rest = ", ".join(f"{field} {_decibels(psnr[field])}" for field in others)
        tried += f" of {worst}, the worst field ({rest})"
    yield f"PSNR: {_decibels(psnr[worst])} on {tried}. {grid} shows originals beside their reconstructions."
    for field in (worst, *others):
        if (levels := by_field[field][0].levels) and not math.isinf(psnr[field]):
            yield (
                f"warning: {field} uses only {counted(levels, 'level')} of 256, so its PSNR is against its "
                "own range. If it is a map or a mask, name it in --mask_fields, which keeps its values."
            )


def model_lines(tokenizer: Tokenizer, trials: Sequence[Trial]) -> Iterator[str]:
    if tokenizer.role == "codes":
        codes = np.concatenate([trial.encoded.ravel() for trial in trials])
        distinct = len(np.unique(codes))
        yield f"Codebook use: {distinct:,} of {tokenizer.codebook_size:,} codes, in {len(codes):,} tokens."
    if tokenizer.has_weights:
        yield f"Precision on this device: {_agreement(tokenizer, trials)}."


def _agreement(tokenizer: Tokenizer, trials: Sequence[Trial]) -> str:
    """Of `fast` with the job's precision, or else with `exact`, on one shape, since each is compiled."""
    other = dataclasses.replace(tokenizer, precision="exact" if tokenizer.precision == "fast" else "fast")
    first = trials[0]
    originals, encoded = first.originals, first.encoded
    if not first.picture.is_whole_clip:
        like = [t for t in trials if t.picture.kind == first.picture.kind]
        originals = np.concatenate([trial.originals for trial in like])[:_COMPARED_PICTURES]
        encoded = np.concatenate([trial.encoded for trial in like])[:_COMPARED_PICTURES]
    try:
        again = (other.encode_video if first.picture.is_whole_clip else other.encode)(originals)
    except RequestError:
        return f"only {tokenizer.precision} gives finite values for this model"
    both = f"fast and {'exact' if tokenizer.precision == 'fast' else tokenizer.precision}"
    if tokenizer.role == "codes":
        return f"{both} agree on {np.mean(again == encoded):.2%} of codes"
    # The log-variances are left out: they are far larger than the means, and would hide their error.
    ours, theirs = (np.split(moments.astype(np.float64), 2, axis=-1)[0] for moments in (encoded, again))
    error = np.sqrt(np.mean((theirs - ours) ** 2)) / (ours.std() or 1)
    return f"{both} latents agree to a relative error of {error:.1e}"
