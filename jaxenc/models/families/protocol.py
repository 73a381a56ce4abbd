"""What the rest of `models` needs of a family of autoencoders. Importing this module doesn't import JAX.

A family's `files.py` reads its checkpoints without JAX, and defines its row of the table. Its `steps.py` runs
them, and meets `Steps`.
"""

import importlib
from typing import Any, ClassVar, Literal, Protocol

from jaxenc.models.flat import Size

PixelRange = Literal["unit", "signed"]
Precision = Literal["exact", "balanced", "fast"]


class Architecture(Protocol):
    """All that decides a model's weights, as a frozen dataclass."""

    family: ClassVar[str]
    causal: ClassVar[bool]
    """Whether it mixes each frame of a clip with earlier ones. Other models encode frame by frame."""

    @property
    def stride(self) -> int: ...

    @property
    def time_stride(self) -> int: ...

    @property
    def embed_dim(self) -> int:
        """Channels of a codebook entry, or of a KL latent."""

    @property
    def codebook_size(self) -> int:
        """0 for a KL model."""

    def live_values(self, height: int, width: int, *, clip: bool) -> int:
        """About how many values the encoder holds at once for one still or clip."""

    def hashed_settings(self) -> dict[str, Any]:
        """What goes into the weights' hash. Datasets store that, so it must never change for a model."""


class Autoencoder(Protocol):
    """An `nnx.Module` whose attributes carry the names in `Checkpoint.weights`."""

    @property
    def architecture(self) -> Architecture: ...

    @property
    def encoder(self) -> Any: ...


class Steps(Protocol):
    """Each function gives a network for one platform: a callable pytree, whose leaves are the weights."""

    def Autoencoder(self, architecture: Any, *, rngs: Any) -> Autoencoder: ...

    def encoder(self, model: Any, precision: Precision, platform: str) -> Any:
        """Scaled pixels `[n, H, W, 3]` -> `(codes or moments, latents)`. On a CPU, `n` is 1."""

    def decoder(self, model: Any, precision: Precision, platform: str) -> Any:
        """Codes `[n, h, w]` or latents `[n, h, w, c]` -> scaled pixels."""

    def chunk_encoder(self, model: Any, precision: Precision, platform: str) -> Any:
        """Only for a causal family: `(frames[n, t, H, W, 3], history) -> (moments[n, 1, h, w, 2c], history)`.

        A clip's first chunk is one frame, with None as its history. Each later one is `time_stride` frames.
        """

    def chunk_decoder(self, model: Any, precision: Precision, platform: str) -> Any:
        """The inverse of `chunk_encoder`, from latents."""

    def flat_encoder(self, model: Any, precision: Precision, platform: str, sizes: tuple[Size, ...]) -> Any:
        """`encoder` for pictures of any of `sizes`: `(pixels[n, capacity, 3], size[n, 2]) -> ...`.

        Each picture lies row by row before its padding, and `size` is its height and width. So do the
        results, `[n, capacity // stride**2, ...]`, whose padding is finite. The one network serves each
        capacity of `flat.by_capacity(sizes)`.
        """

    def flat_chunk_encoder(
        self, model: Any, precision: Precision, platform: str, sizes: tuple[Size, ...]
    ) -> Any:
        """`chunk_encoder` likewise: `(frames[n, t, capacity, 3], size, history) -> (moments, history)`."""


def steps_of(architecture: Architecture) -> Steps:
    return importlib.import_module(f"{__package__}.{architecture.family}.steps")
