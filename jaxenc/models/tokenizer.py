"""`load_tokenizer`, and the `Tokenizer` it returns. JAX is imported only once a model needs it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxenc.errors import RequestError
from jaxenc.format import normalization
from jaxenc.format.normalization import Normalization, Statistics

if TYPE_CHECKING:
    import jax

    from jaxenc.models.autoencoder import Autoencoder
    from jaxenc.models.steps import PixelRange, Precision

_DEFAULT_RESOLUTION = 256
_PIXELS_PER_CALL = 1 << 20
"""On an accelerator: 16 images of 256 px, about 2 GB of a full-size model's activations."""


def load_tokenizer(
    model: str | os.PathLike[str],
    pixel_range: str | None = None,
    precision: str = "auto",
    *,
    config: str | os.PathLike[str] | None = None,
) -> Tokenizer:
    """Loads a preset, a checkpoint file or folder, a URL, or a Hub id with an optional `@revision`.

    Args:
        model: Also `tiny`, which is bundled, and `pixels`, whose codes are the image itself.
        pixel_range: `unit` (0..1) or `signed` (-1..1). By default the preset's; else `unit` for
            vqgan-jax's Flax files and `signed` for the rest.
        precision: `exact`, `fast`, or `auto`, which is `exact` on a CPU and `fast` on an accelerator.
        config: The model's config file, if it isn't beside the weights and they don't say enough.

    Raises:
        RequestError: A `ValueError` that names the file and what is wrong with it.
    """
    if pixel_range not in (None, "unit", "signed"):
        raise RequestError(f"The pixel range is {pixel_range!r}; choose unit or signed.")
    if precision not in ("auto", "exact", "fast"):
        raise RequestError(f"The precision is {precision!r}; choose auto, exact or fast.")
    if model == "pixels":
        return _PIXELS

    from jaxenc.models import backend, downloads, resolve, weights

    checkpoint = resolve.resolve(model, config)
    architecture, stated = checkpoint.architecture, checkpoint.config
    if stated.pixel_range not in (None, "unit", "signed"):
        raise RequestError(f"{checkpoint.label}: pixel_range is {stated.pixel_range!r}, not unit or signed.")
    scaled = not architecture.discrete and stated.scale is not None
    return Tokenizer(
        name=downloads.without_secrets(os.fspath(model)),
        kind="vq" if architecture.discrete else "kl",
        stride=architecture.stride,
        codebook_size=architecture.codebook_size if architecture.discrete else None,
        pixel_range=cast("PixelRange", pixel_range or stated.pixel_range or "signed"),
        precision=backend.resolve_precision(precision),
        resolution=stated.resolution or _DEFAULT_RESOLUTION,
        scale=stated.scale if scaled else None,
        shift=(stated.shift or 0.0) if scaled else None,
        autoencoder=weights.build_autoencoder(checkpoint),
        weights_hash=weights.hash_weights(architecture, checkpoint.weights),
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Tokenizer:
    """Images to codes or moments, and back. Arrays may have any leading dimensions, or none."""

    name: str
    """The model as it was asked for, less any secret in its URL."""
    kind: Literal["vq", "kl", "pixels"]
    stride: int
    """Pixels to a code, along one side."""
    codebook_size: int | None
    pixel_range: PixelRange
    precision: Precision
    resolution: int
    """The side of the images that the model is usually given."""
    scale: float | None
    shift: float | None
    """A KL model's latents are used as `(z - shift) * scale`. None if its files don't say."""
    statistics: Statistics | None = dataclasses.field(default=None, repr=False)
    """In place of one scale and shift, for a model whose latents are normalised by channel."""
    time_stride: int = 1
    """A causal video model takes `1 + time_stride * k` frames to `1 + k`. It is 1 for a 2-D model."""
    guesses: tuple[str, ...] = ()
    """What the model's files didn't state and was assumed, in words."""
    weights_hash: str
    """A SHA-256 of the weights and the architecture, whatever file they came from."""
    autoencoder: Autoencoder | None = dataclasses.field(repr=False)

    def encode(self, images: ArrayLike) -> np.ndarray:
        """uint8 `[..., H, W, 3]` -> int32 codes `[..., h, w]`, or a KL model's moments `[..., h, w, 2c]`.

        Moments are float32 and unscaled, the mean first. `H` and `W` are multiples of the stride.
        """
        images = np.asarray(images)
        if images.dtype != np.uint8 or images.ndim < 3 or images.shape[-1] != 3:
            raise RequestError(
                f"Images must be uint8 [..., H, W, 3], not {images.dtype} {list(images.shape)}."
            )
        *leading, height, width, _ = images.shape
        if not height or not width or height % self.stride or width % self.stride:
            raise RequestError(
                f"The images are {height}x{width}, and {self.name} needs positive multiples of {self.stride}."
            )
        if self.kind == "pixels":
            return images.copy()

        def encode(batch: np.ndarray) -> Any:
            stored, finite = self._encode_step(batch)
            if not np.asarray(finite).all():
                raise RequestError(f"{self.name} gave non-finite latents: its activations overflow.")
            return stored

        grid = (*leading, height // self.stride, width // self.stride)
        out = (
            np.empty(grid, np.int32)
            if self.kind == "vq"
            else np.empty((*grid, 2 * self._channels), np.float32)
        )
        return _in_batches(encode, images, out, len(leading), height * width)

    def decode(
        self,
        codes: ArrayLike,
        grid: tuple[int, int] | None = None,
        *,
        mask_id: int | None = None,
        mask_as: int = 0,
    ) -> np.ndarray:
        """Integer codes `[..., h, w]` -> uint8 `[..., H, W, 3]`. Flat ones, `[..., h * w]`, need `grid`.

        `mask_id` is decoded as the code `mask_as`; any other code outside the codebook is an error.
        A KL model takes unscaled moments `[..., h, w, 2c]`, of which it uses the mean, or latents
        `[..., h, w, c]`.
        """
        codes = np.asarray(codes)
        if self.kind == "vq":
            codes = self._checked_codes(_on_grid(codes, grid, 0), mask_id, mask_as)
        elif mask_id is not None:
            raise RequestError(f"A mask id needs a codebook, and {self.name} has none.")
        elif self.kind == "kl":
            codes = self._checked_latents(_on_grid(codes, grid, 1))
        else:
            return _checked_pixels(_on_grid(codes, grid, 1))
        *leading, rows, columns = codes.shape if self.kind == "vq" else codes.shape[:-1]
        out = np.empty((*leading, rows * self.stride, columns * self.stride, 3), np.uint8)
        return _in_batches(self._decode_step, codes, out, len(leading), rows * columns * self.stride**2)

    def sample(
        self,
        moments: ArrayLike,
        key: jax.Array,
        *,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
    ) -> jax.Array:
        """Draws `z` from KL moments `[..., 2c]`, and returns `(z - shift) * scale`, float32 `[..., c]`.

        It works under `jax.jit`. `scale` and `shift` default to the model's, and may be given per channel.
        To decode the result, undo them: `decode(latents / scale + shift)`.
        """
        if self.kind != "kl":
            raise RequestError(
                f"Only a KL model has moments to sample, and {self.name} is of kind {self.kind}."
            )
        if scale is None and not self.normalization.is_known:
            raise RequestError(
                f"The files of {self.name} don't give one scale for its latents. Pass scale= (1.0 for none)"
                " and any shift=, or load it with a config that states them."
            )
        import jax
        import jax.numpy as jnp

        values = jnp.asarray(moments, jnp.float32)
        if values.shape[-1:] != (2 * self._channels,):
            raise RequestError(f"Moments must be [..., {2 * self._channels}], not {list(values.shape)}.")
        noise = jax.random.normal(key, (*values.shape[:-1], self._channels))
        return self.normalization.replaced(scale, shift).apply(normalization.sample(values, noise))

    @property
    def normalization(self) -> Normalization:
        return Normalization(self.scale, self.shift, self.statistics)

    def normalized_as(self, model: Mapping[str, Any]) -> Tokenizer:
        """With the normalisation that a manifest's `model` entry holds, if it holds one."""
        stored = Normalization.of(model)
        if not stored.is_known:
            return self
        return dataclasses.replace(self, scale=stored.scale, shift=stored.shift, statistics=stored.statistics)

    def __getstate__(self) -> dict[str, Any]:
        """Compiled functions don't pickle, and a data loader's workers may be handed a tokenizer."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def _channels(self) -> int:
        assert self.autoencoder is not None
        return self.autoencoder.architecture.embed_dim

    @functools.cached_property
    def _encode_step(self) -> Callable[[np.ndarray], Any]:
        from jaxenc.models.steps import encode_step

        return self._compiled(encode_step)

    @functools.cached_property
    def _decode_step(self) -> Callable[[np.ndarray], Any]:
        from jaxenc.models.steps import decode_step

        return self._compiled(decode_step)

    def _compiled(self, make_step: Callable[..., tuple[Any, Any]]) -> Callable[[np.ndarray], Any]:
        import jax

        step, params = make_step(self.autoencoder, self.pixel_range, self.precision, jax.default_backend())
        return functools.partial(jax.jit(step), jax.device_put(params))

    def _checked_codes(self, codes: np.ndarray, mask_id: int | None, mask_as: int) -> np.ndarray:
        assert self.codebook_size is not None
        known = f"{self.name} has codes 0 to {self.codebook_size - 1}"
        if codes.dtype.kind not in "iu":
            raise RequestError(f"Codes must be integers, not {codes.dtype}.")
        if mask_id is not None and not 0 <= mask_as < self.codebook_size:
            raise RequestError(f"The mask can't be decoded as {mask_as}: {known}.")
        masked = np.zeros(codes.shape, bool) if mask_id is None else codes == mask_id
        if (outside := codes[((codes < 0) | (codes >= self.codebook_size)) & ~masked]).size:
            hint = " If it is a mask, give it as the mask id." if mask_id is None else ""
            raise RequestError(f"Code {outside[0]} is out of range: {known}.{hint}")
        return np.where(masked, np.int32(mask_as), codes.astype(np.int32))

    def _checked_latents(self, latents: np.ndarray) -> np.ndarray:
        channels = self._channels
        if latents.dtype.kind in "iub" or latents.shape[-1] not in (channels, 2 * channels):
            raise RequestError(
                f"{self.name} decodes floating-point moments [..., h, w, {2 * channels}] or latents"
                f" [..., h, w, {channels}], not {latents.dtype} {list(latents.shape)}."
            )
        mean = latents[..., :channels].astype(np.float32)
        if not np.isfinite(mean).all():
            raise RequestError("The latents hold non-finite values.")
        return mean


_PIXELS = Tokenizer(
    name="pixels",
    kind="pixels",
    stride=1,
    codebook_size=None,
    pixel_range="unit",
    precision="exact",
    resolution=_DEFAULT_RESOLUTION,
    scale=None,
    shift=None,
    weights_hash=hashlib.sha256(b"pixels").hexdigest(),
    autoencoder=None,
)


def _checked_pixels(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind not in "iu" or pixels.shape[-1] != 3 or ((pixels < 0) | (pixels > 255)).any():
        raise RequestError(
            f"The codes of pixels are integers [..., H, W, 3] from 0 to 255; these {pixels.dtype}"
            f" {list(pixels.shape)} are not."
        )
    return pixels.astype(np.uint8)


def _on_grid(codes: np.ndarray, grid: tuple[int, int] | None, channel_axes: int) -> np.ndarray:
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


def _in_batches(
    step: Callable[[np.ndarray], Any], inputs: np.ndarray, out: np.ndarray, leading: int, pixels: int
) -> np.ndarray:
    """Fills `out`, a few images at a time. Batch sizes are powers of four, so few programs are compiled."""
    import jax

    rows, results = inputs.reshape(-1, *inputs.shape[leading:]), out.reshape(-1, *out.shape[leading:])
    # A CPU takes images one by one anyway, so there one program serves any number of them.
    room = 1 if jax.default_backend() == "cpu" else min(max(1, _PIXELS_PER_CALL // pixels), 64)
    start = 0
    while start < len(rows):
        size = 4 ** ((min(room, len(rows) - start).bit_length() - 1) // 2)
        results[start : start + size] = step(rows[start : start + size])
        start += size
    return out
