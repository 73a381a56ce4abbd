"""How well a tokenizer gives a few pictures back, and whether other settings would do better."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.models.tokenizer import Tokenizer


class Trial(NamedTuple):
    """Stills of one size, or one clip of a causal model."""

    originals: np.ndarray
    """`[frames, H, W, 3]`"""
    encoded: np.ndarray
    rebuilt: np.ndarray
    is_clip: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, originals: np.ndarray, encoded: np.ndarray, is_clip: bool) -> "Trial":
        decode = tokenizer.decode_video if is_clip else tokenizer.decode
        return cls(originals, encoded, decode(encoded), is_clip)

    def encoded_by(self, tokenizer: Tokenizer) -> np.ndarray:
        return (tokenizer.encode_video if self.is_clip else tokenizer.encode)(self.originals)


class Quality(NamedTuple):
    pictures: int
    """The stills and frames that went through the model."""
    psnr: float
    other_range_gain: float | None
    """In dB, with the other pixel range."""
    codes_used: tuple[int, int] | None
    """Distinct codes, and codes in all."""
    agreement: float | None
    """Between `fast` and `exact`: the share of equal codes, or the relative error of the moments.

    NaN if the precision that wasn't chosen overflows.
    """


def quality_of(tokenizer: Tokenizer, trials: Sequence[Trial]) -> Quality:
    """Other settings are tried on the first trial alone, since each shape is compiled anew."""
    codes_used = None
    if tokenizer.role == "codes":
        codes = np.concatenate([trial.encoded.ravel() for trial in trials])
        codes_used = len(np.unique(codes)), len(codes)
    return Quality(
        sum(len(trial.originals) for trial in trials),
        psnr(trials),
        _other_range_gain(tokenizer, trials[0]) if tokenizer.has_weights else None,
        codes_used,
        _agreement(tokenizer, trials[0]) if tokenizer.has_weights else None,
    )


def psnr(trials: Sequence[Trial]) -> float:
    frames = (pair for trial in trials for pair in zip(trial.originals, trial.rebuilt, strict=True))
    error = sum(np.square(original - rebuilt.astype(np.float64)).sum() for original, rebuilt in frames)
    count = sum(trial.originals.size for trial in trials)
    return 10 * math.log10(255**2 * count / error) if error else math.inf


def _other_range_gain(tokenizer: Tokenizer, trial: Trial) -> float | None:
    other = dataclasses.replace(
        tokenizer, pixel_range="unit" if tokenizer.pixel_range == "signed" else "signed"
    )
    try:
        return psnr([Trial.of(other, trial.originals, trial.encoded_by(other), trial.is_clip)]) - psnr(
            [trial]
        )
    except RequestError:  # It overflows there, so it is no better.
        return None


def _agreement(tokenizer: Tokenizer, trial: Trial) -> float:
    other = dataclasses.replace(tokenizer, precision="fast" if tokenizer.precision == "exact" else "exact")
    try:
        again = trial.encoded_by(other)
    except RequestError:
        return math.nan
    if tokenizer.role == "codes":
        return float(np.mean(again == trial.encoded))
    moments = trial.encoded.astype(np.float32)  # A norm would overflow float16.
    return float(np.linalg.norm(again - moments) / np.linalg.norm(moments))
