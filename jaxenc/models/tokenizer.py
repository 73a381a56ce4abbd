"""`load_tokenizer`, and the `Tokenizer` it returns. JAX is imported only once a model needs it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from jaxenc.errors import RequestError
from jaxenc.format import normalization
from jaxenc.format.normalization import Normalization, Statistics
from jaxenc.format.specs import CHANNEL, HEIGHT, WIDTH, Role
from jaxenc.models import tokenizer_inputs as inputs
from jaxenc.models.families.protocol import Autoencoder, PixelRange, Precision
from jaxenc.models.loading.presets import DEFAULT_RESOLUTION
from jaxenc.storage.redaction import bare_address
from jaxenc.wording import counted

if TYPE_CHECKING:
    import jax

    from jaxenc.models.compiled import CompiledModel

_ROLES: dict[str, Role] = {"vq": "codes", "kl": "moments", "pixels": "pixels"}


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
            vqgan-jax's Flax files, aMUSEd and MaskGIT, and `signed` for the rest.
        precision: `exact`, `balanced` or `fast`. `auto` is the faster of the first two on this chip.
        config: The model's config file, if it isn't beside the weights and they don't say enough.

    Raises:
        RequestError: A `ValueError` that names the file and what is wrong with it.
    """
    if pixel_range not in (None, "unit", "signed"):
        raise RequestError(f"The pixel range is {pixel_range!r}; choose unit or signed.")
    if precision not in ("auto", "exact", "balanced", "fast"):
        raise RequestError(f"The precision is {precision!r}; choose auto, exact, balanced or fast.")
    if model == "pixels":
        return _PIXELS

    from jaxenc.models import backend
    from jaxenc.models.loading import resolve, weight_hash, weights
    from jaxenc.models.loading.checkpoints.configs import DESCRIBE_IT

    checkpoint = resolve.resolve(model, config)
    architecture, stated = checkpoint.architecture, checkpoint.config
    if stated.pixel_range not in (None, "unit", "signed"):
        raise RequestError(f"{checkpoint.label}: pixel_range is {stated.pixel_range!r}, not unit or signed.")
    autoencoder = weights.build_autoencoder(checkpoint)
    if stated.ambiguity:
        raise RequestError(f"{checkpoint.label}: {stated.ambiguity}. If it is supported, {DESCRIBE_IT}.")
    if pixel_range:
        stated = stated.without_guess("pixel_range")
    return Tokenizer(
        name=bare_address(os.fspath(model)),
        kind="vq" if architecture.codebook_size else "kl",
        stride=architecture.stride,
        time_stride=architecture.time_stride,
        codebook_size=architecture.codebook_size or None,
        pixel_range=cast(PixelRange, pixel_range or stated.pixel_range or "signed"),
        precision=backend.resolve_precision(precision),
        resolution=stated.resolution or DEFAULT_RESOLUTION,
        scale=stated.scale,
        shift=None if stated.scale is None else stated.shift or 0.0,
        statistics=stated.statistics,
        takes_first_frame=bool(stated.takes_first_frame),
        guesses=tuple(stated.guesses.values()),
        autoencoder=autoencoder,
        weights_hash=weight_hash.hash_weights(architecture, checkpoint.weights),
    )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Tokenizer:
    """Images and clips to codes or moments, and back. Arrays may have any leading dimensions, or none."""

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
    takes_first_frame: bool = dataclasses.field(default=False, repr=False)
    """Whether `--first_frame` gives what its image-to-video models are conditioned on."""
    guesses: tuple[str, ...] = ()
    """What the model's files didn't state and was assumed, in words."""
    weights_hash: str
    """A SHA-256 of the weights and the architecture, whatever file they came from."""
    autoencoder: Autoencoder | None = dataclasses.field(repr=False)
    """Its kernels are NumPy arrays. `jax.device_put` it before calling it yourself."""

    def encode(self, images: ArrayLike) -> np.ndarray:
        """uint8 `[..., H, W, 3]` -> int32 codes `[..., h, w]`, or a KL model's moments `[..., h, w, 2c]`.

        Moments are float32 and unscaled, the mean first. `H` and `W` are multiples of the stride.
        Every picture is a still, for a video model too.
        """
        images = inputs.checked_pictures(images, self.name, self.stride, clips=False)
        return _over_leading(self._compiled.encode, images, 3) if self.has_weights else images.copy()

    def encode_video(self, clips: ArrayLike) -> np.ndarray:
        """uint8 `[..., T, H, W, 3]` -> codes `[..., t, h, w]`, or moments `[..., t, h, w, 2c]`.

        A causal model needs `T = 1 + time_stride * k`, and gives `t = 1 + k`. Others go frame by frame.
        """
        clips = inputs.checked_pictures(clips, self.name, self.stride, clips=True)
        if not self.causal:
            return self.encode(clips)
        if problem := inputs.frame_count_problem(clips.shape[-4], self.name, self.time_stride):
            raise RequestError(f"The clips have {counted(clips.shape[-4], 'frame')}, and {problem}.")
        return _over_leading(self._compiled.encode_clips, clips, 4)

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
        codes = self._checked_codes(codes, grid, mask_id, mask_as)
        return (
            _over_leading(self._compiled.decode, codes, len(self.frame_axes)) if self.has_weights else codes
        )

    def decode_video(
        self,
        codes: ArrayLike,
        grid: tuple[int, int] | None = None,
        *,
        mask_id: int | None = None,
        mask_as: int = 0,
    ) -> np.ndarray:
        """What `encode_video` gives -> uint8 `[..., T, H, W, 3]`. The other arguments are `decode`'s."""
        codes, rank = self._checked_codes(codes, grid, mask_id, mask_as), 1 + len(self.frame_axes)
        if codes.ndim < rank or (self.causal and not codes.shape[-rank]):
            raise RequestError(f"Codes of shape {list(codes.shape)} have no frames. A still needs `decode`.")
        return _over_leading(self._compiled.decode_clips, codes, rank) if self.causal else self.decode(codes)

    def sample(
        self,
        moments: ArrayLike,
        key: jax.Array,
        *,
        scale: ArrayLike | None = None,
        shift: ArrayLike | None = None,
    ) -> jax.Array:
        """Draws `z` from KL moments `[..., 2c]`, and normalises it as trainers do: float32 `[..., c]`.

        That is `(z - shift) * scale`, or by channel if the model has statistics. FLUX.2's also go by place
        in each 2x2 patch, so its moments must be `[..., h, w, 2c]`. A `scale` or `shift` that is given, which
        may be per channel, replaces the model's. It works under `jax.jit`.
        To decode the result, use `decode(normalization.undo(latents))`.
        """
        if self.kind != "kl":
            raise RequestError(
                f"Only a KL model has moments to sample, and {self.name} is of kind {self.kind}."
            )
        if scale is None and not self.normalization.is_known:
            raise RequestError(
                f"The files of {self.name} don't give a scale for its latents. Pass scale= (1.0 for none)"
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
    def has_weights(self) -> bool:
        return self.autoencoder is not None

    @property
    def causal(self) -> bool:
        """Whether each latent frame of a clip depends on the frames before it."""
        return self.autoencoder is not None and self.autoencoder.architecture.causal

    @property
    def role(self) -> Role:
        """Of what `encode` gives: `codes`, `moments` or `pixels`."""
        return _ROLES[self.kind]

    @property
    def frame_axes(self) -> tuple[str, ...]:
        """Of what `encode` gives for one image."""
        return (HEIGHT, WIDTH) if self.kind == "vq" else (HEIGHT, WIDTH, CHANNEL)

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
    def _compiled(self) -> CompiledModel:
        from jaxenc.models.compiled import CompiledModel

        assert self.autoencoder is not None
        return CompiledModel(self.name, self.autoencoder, self.pixel_range, self.precision)

    def _checked_codes(
        self, codes: ArrayLike, grid: tuple[int, int] | None, mask_id: int | None, mask_as: int
    ) -> np.ndarray:
        if mask_id is not None and self.codebook_size is None:
            raise RequestError(f"A mask id needs a codebook, and {self.name} has none.")
        codes = inputs.on_grid(np.asarray(codes), grid, len(self.frame_axes) - 2)
        if self.codebook_size is not None:
            return inputs.checked_codes(codes, self.name, self.codebook_size, mask_id, mask_as)
        if self.has_weights:
            return inputs.checked_latents(codes, self.name, self._channels)
        return inputs.checked_pixels(codes)


def _over_leading(function: Callable[[np.ndarray], np.ndarray], array: np.ndarray, rank: int) -> np.ndarray:
    """Calls a function of `[n, ...]` on an array whose items have `rank` axes, after any number of others."""
    out = function(array.reshape(-1, *array.shape[-rank:]))
    return out.reshape(*array.shape[:-rank], *out.shape[1:])


_PIXELS = Tokenizer(
    name="pixels",
    kind="pixels",
    stride=1,
    codebook_size=None,
    pixel_range="unit",
    precision="exact",
    resolution=DEFAULT_RESOLUTION,
    scale=None,
    shift=None,
    weights_hash=hashlib.sha256(b"pixels").hexdigest(),
    autoencoder=None,
)
