"""Codes in a .npy file, such as a model's samples. Unlike a dataset, it doesn't name its axes."""

import math
from collections.abc import Callable

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.format.specs import CHANNEL, OTHER, TIME, VIEW
from jaxenc.models.tokenizer import Tokenizer
from jaxenc.storage import locations, streams
from jaxenc.transforms.geometry import parse_resolution

_LEAST_FLAT = 64  # Fewer codes in a row are more likely one row of a grid.
_VIEW_COUNTS = (1, 2, 10)

_Places = tuple[tuple[int, ...], tuple[int, int]]
"""The leading axes, and the grid."""


def open_codes(url: str) -> np.ndarray:
    try:
        with streams.local_path(locations.normalise(url), streams.Access()) as path:
            return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise RequestError(f"can't read {url} as an array: {error}") from None


def as_records(
    codes: np.ndarray, url: str, tokenizer: Tokenizer, resolution: str | None, channel_axis: int | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The codes with records first, their grid unflattened and channels last, and the axes of one record.

    By convention, an axis between the records and the grid is time, and one before that is views.
    """
    channels: tuple[int, ...]
    if CHANNEL not in tokenizer.frame_axes:
        if channel_axis is not None:
            raise RequestError(f"--channel_axis is for latents, and {tokenizer.name}'s codes have none")
        found, channels = _grid_of(codes.shape, tokenizer, resolution), ()
    else:
        axis = _channel_axis(codes.shape, url, tokenizer, resolution, channel_axis)
        found, channels = _places(codes.shape, axis, tokenizer, resolution), (codes.shape[axis],)
        codes = np.moveaxis(codes, axis, -1)
    if found is None or not codes.size:
        raise RequestError(
            f"{url}: can't tell the grid of codes of shape {list(codes.shape)}. They must be [..., h, w] or "
            f"[..., h * w]{', besides their channels' if channels else ''}; "
            f"give --resolution=HxW, in pixels: {tokenizer.stride} to a code"
        )
    leading, grid = found
    inner = len(leading[1:])
    axes = (VIEW, TIME)[2 - inner :] if inner <= 2 else (OTHER,) * inner
    return codes.reshape(*(leading or (1,)), *grid, *channels), (*axes, *tokenizer.frame_axes)


def _channel_axis(
    shape: tuple[int, ...], url: str, tokenizer: Tokenizer, resolution: str | None, given: int | None
) -> int:
    """Counted from the end. Unless it is `given`, only one of the usual places may fit."""
    sizes = (_channels(tokenizer), 2 * _channels(tokenizer)) if tokenizer.has_weights else (3,)
    counts = " or ".join(map(str, sizes))
    wanted = f"{url} has the shape {list(shape)}, and {tokenizer.name} takes {counts} channels"
    if given is not None:
        if not -len(shape) <= given < len(shape) or shape[given] not in sizes:
            raise RequestError(f"{wanted}, which --channel_axis={given} doesn't hold")
        return given % len(shape) - len(shape)
    # A batch of stills has four axes too, and only a video model gives one clip with its channels first.
    usual = (-1, -3, -4) if tokenizer.causal or len(shape) > 4 else (-1, -3)
    fits = [axis for axis in usual if -axis <= len(shape) and shape[axis] in sizes]
    if resolution and len(fits) > 1:
        fits = [axis for axis in fits if _places(shape, axis, tokenizer, resolution)] or fits
    if not fits:
        raise RequestError(f"{wanted}: last, or before the frames or the grid. Else give --channel_axis")
    if len(fits) > 1:
        flags = " or ".join(f"--channel_axis={axis + len(shape)}" for axis in sorted(fits))
        raise RequestError(f"{wanted}, so its layout is ambiguous. Say which axis holds them: {flags}")
    return fits[0]


def _channels(tokenizer: Tokenizer) -> int:
    """Of latents. Moments have twice as many."""
    assert tokenizer.autoencoder is not None
    return tokenizer.autoencoder.architecture.embed_dim


def _places(
    shape: tuple[int, ...], axis: int, tokenizer: Tokenizer, resolution: str | None
) -> _Places | None:
    """If the channels are at `axis`, which is negative."""
    places = shape[:axis] + shape[axis:][1:]
    if axis > -3:
        return _grid_of(places, tokenizer, resolution)
    if axis == -len(shape) < -3:  # One clip.
        places = (1, *places)
    found = places[:-2], (places[-2], places[-1])
    return found if not resolution or _grid_of(places, tokenizer, resolution) == found else None


def unscaling(
    records: np.ndarray, url: str, tokenizer: Tokenizer, latents: str | None
) -> Callable[[np.ndarray], np.ndarray]:
    """What makes a record ready to decode. Nothing in bare latents says whether they were normalised."""
    if tokenizer.kind != "kl":
        if latents:
            raise RequestError(f"--latents is for a KL model, and {tokenizer.name} is none")
        return np.asarray
    if latents is None and records.shape[-1] == _channels(tokenizer):
        raise RequestError(
            f"{url} holds latents, and doesn't say whether they are scaled. Give --latents=normalized if "
            "they are from a diffusion model or training_batches, or --latents=raw if from the autoencoder"
        )
    if latents != "normalized":
        return np.asarray
    if not tokenizer.normalization.is_known:
        raise RequestError(
            f"--latents=normalized: the files of {tokenizer.name} give no scale for its latents. Give a "
            "--model_config that states it, or undo it yourself and give --latents=raw"
        )
    if records.dtype.kind != "f":
        raise RequestError(f"{url} holds {records.dtype}, which can't be latents")
    return lambda record: tokenizer.normalization.undo(
        np.array(record[..., : _channels(tokenizer)], np.float32)
    )


def _grid_of(places: tuple[int, ...], tokenizer: Tokenizer, resolution: str | None) -> _Places | None:
    """None rather than a guess that may be wrong."""
    if not places:
        return None
    if resolution:
        height, width = parse_resolution(resolution)
        if height % tokenizer.stride or width % tokenizer.stride:
            raise RequestError(
                f"--resolution={resolution}: {tokenizer.name} needs multiples of {tokenizer.stride}"
            )
        grid = (height // tokenizer.stride, width // tokenizer.stride)
        if places[-2:] == grid:
            return places[:-2], grid
        return (places[:-1], grid) if places[-1] == math.prod(grid) else None
    side = math.isqrt(places[-1])
    is_usual = places[-1] == (tokenizer.resolution // tokenizer.stride) ** 2
    if not is_usual and len(places) > 1 and places[-1] == places[-2]:
        return places[:-2], (places[-1], places[-1])
    may_be_flat = side**2 == places[-1] >= _LEAST_FLAT and (len(places) < 3 or places[-2] in _VIEW_COUNTS)
    return (places[:-1], (side, side)) if is_usual or (may_be_flat and tokenizer.role != "pixels") else None


def require_valid(
    records: np.ndarray, url: str, tokenizer: Tokenizer, mask_id: int | None, mask_as: int
) -> None:
    """Finds a bad code before any picture is written. The tokenizer says what is wrong with it."""
    if records.dtype.kind not in "iuf":
        raise RequestError(f"{url} holds {records.dtype}, which can't be codes")
    for number, record in enumerate(records):
        if tokenizer.role == "moments":
            wrong = ~np.isfinite(record)
        else:
            wrong = ((record < 0) | (record >= (tokenizer.codebook_size or 256))) & (record != mask_id)
        try:
            if wrong.any():
                tokenizer.decode(record, mask_id=mask_id, mask_as=mask_as)
        except RequestError as error:
            hint = str(error).replace("as the mask id", "as --mask_id")
            raise RequestError(f"{url}, record {number}: {hint}") from None
