"""Checks on the arrays that a `Tokenizer` is given. `name` is the model's, for messages."""

import math

import numpy as np
from numpy.typing import ArrayLike

from jaxenc.errors import RequestError


def checked_pictures(pictures: ArrayLike, name: str, stride: int, *, clips: bool) -> np.ndarray:
    array = np.asarray(pictures)
    if array.dtype != np.uint8 or array.ndim < (4 if clips else 3) or array.shape[-1] != 3:
        wanted = "Clips must be uint8 [..., T, H, W, 3]" if clips else "Images must be uint8 [..., H, W, 3]"
        raise RequestError(f"{wanted}, not {array.dtype} {list(array.shape)}.")
    height, width = array.shape[-3:-1]
    if not height or not width or height % stride or width % stride:
        raise RequestError(
            f"The images are {height}x{width}, and {name} needs positive multiples of {stride}."
        )
    return array


def frame_count_problem(count: int, name: str, time_stride: int) -> str | None:
    """Why a causal model can't take a clip of `count` frames."""
    extra = (count - 1) % time_stride
    if count < 1:
        return f"{name} needs at least 1 frame"
    if extra:
        below = count - extra
        return f"{name} takes {time_stride}k+1 frames; the nearest are {below} and {below + time_stride}"
    return None


def checked_codes(codes: np.ndarray, name: str, size: int, mask_id: int | None, mask_as: int) -> np.ndarray:
    """int32, with the masks replaced. `size` is the codebook's."""
    known = f"{name} has codes 0 to {size - 1}"
    if codes.dtype.kind not in "iu":
        raise RequestError(f"Codes must be integers, not {codes.dtype}.")
    if mask_id is not None and not 0 <= mask_as < size:
        raise RequestError(f"The mask can't be decoded as {mask_as}: {known}.")
    masked = np.zeros(codes.shape, bool) if mask_id is None else codes == mask_id
    if (outside := codes[((codes < 0) | (codes >= size)) & ~masked]).size:
        hint = " If it is a mask, give it as the mask id." if mask_id is None else ""
        raise RequestError(f"Code {outside[0]} is out of range: {known}.{hint}")
    return np.where(masked, np.int32(mask_as), codes.astype(np.int32))


def checked_latents(latents: np.ndarray, name: str, channels: int) -> np.ndarray:
    """float32 latents, from latents or from moments, whose mean they are."""
    if latents.dtype.kind in "iub" or latents.shape[-1] not in (channels, 2 * channels):
        raise RequestError(
            f"{name} decodes floating-point moments [..., h, w, {2 * channels}] or latents"
            f" [..., h, w, {channels}], not {latents.dtype} {list(latents.shape)}."
        )
    mean = latents[..., :channels].astype(np.float32)
    if not np.isfinite(mean).all():
        raise RequestError("The latents hold non-finite values.")
    return mean


def checked_pixels(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind not in "iu" or pixels.shape[-1] != 3 or ((pixels < 0) | (pixels > 255)).any():
        raise RequestError(
            f"The codes of pixels are integers [..., H, W, 3] from 0 to 255; these {pixels.dtype}"
            f" {list(pixels.shape)} are not."
        )
    return pixels.astype(np.uint8)


def on_grid(codes: np.ndarray, grid: tuple[int, int] | None, channel_axes: int) -> np.ndarray:
    """`[..., h, w]`, followed by any channels. With a `grid`, the codes may also come flat."""
    split = codes.ndim - channel_axes
    places, channels = codes.shape[:split], codes.shape[split:]
    if grid is None:
        if len(places) < 2 or 0 in places[-2:]:
            raise RequestError(
                f"Codes of shape {list(codes.shape)} have no grid. Flat ones need grid=(h, w)."
            )
        return codes
    if np.shape(grid) != (2,) or min(grid) < 1:
        raise RequestError(f"The grid must be (h, w), not {grid}.")
    if places[-1:] == (math.prod(grid),):
        return codes.reshape(*places[:-1], *grid, *channels)
    if places[-2:] != tuple(grid):
        raise RequestError(f"Codes of shape {list(codes.shape)} don't fill a grid of {grid[0]}x{grid[1]}.")
    return codes
