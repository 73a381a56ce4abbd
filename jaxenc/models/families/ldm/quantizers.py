"""What stands between the encoder and the decoder: a codebook, signs, or a Gaussian.

Each has `encode`, from latents `[n, h, w, c]` to what is stored, and `decode`, from what is stored
to the decoder's input. Searches are float32, whatever the latents' type.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxenc.models.blockwise import map_blocks
from jaxenc.models.families.ldm.architecture import Architecture

SCORES_PER_BLOCK = 1 << 22
"""Scores held at once for each image: 16 MB."""


def best_match(
    directions: jax.Array, offsets: jax.Array, latents: jax.Array, precision: str = "highest"
) -> jax.Array:
    """`argmax(latents @ directions + offsets)`: `[c, k]`, `[k]`, `[n, h, w, c]` -> int32 `[n, h, w]`."""

    def search(rows: jax.Array) -> jax.Array:
        scores = jnp.matmul(rows, directions, precision=precision) + offsets[None, None]
        return jnp.argmax(scores, axis=-1).astype(jnp.int32)

    n, h, w, c = latents.shape
    rows = jax.lax.stop_gradient(latents).astype(jnp.float32).reshape(n, h * w, c)
    return map_blocks(search, rows, max(1, SCORES_PER_BLOCK // len(offsets))).reshape(n, h, w)


class VectorQuantizer(nnx.Module):
    """The nearest entry of a codebook, by Euclidean distance."""

    def __init__(self, shape: Architecture, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Embed(shape.codebook_size, shape.embed_dim, rngs=rngs)
        self.normalized = shape.normalized_codebook

    def project(self, vectors: jax.Array) -> jax.Array:
        """Vectors as the search compares them: of unit length if the codebook is normalised."""
        if not self.normalized:
            return vectors
        return vectors * jax.lax.rsqrt(jnp.maximum(jnp.sum(vectors**2, axis=-1, keepdims=True), 1e-24))

    def scoring(self) -> tuple[jax.Array, jax.Array]:
        """The `directions` and `offsets` for which `best_match` gives the code."""
        codebook = self.project(self.embedding.embedding[...])
        if self.normalized:  # Among unit vectors, the nearest is the one at the least angle.
            return codebook.T, jnp.zeros(len(codebook))
        # |z - e|² = |z|² - 2 (z·e - |e|²/2), and |z|² is the same for every entry.
        return codebook.T, -0.5 * jnp.sum(codebook**2, axis=-1)

    def encode(self, latents: jax.Array) -> jax.Array:
        return best_match(*self.scoring(), latents)

    def decode(self, codes: jax.Array) -> jax.Array:
        return self.project(self.embedding.embedding[...][codes])


class IndexPropagationQuantizer(VectorQuantizer):
    """IBQ's: the entry with the largest dot product."""

    def scoring(self) -> tuple[jax.Array, jax.Array]:
        codebook = self.embedding.embedding[...]
        return codebook.T, jnp.zeros(len(codebook))


class LookupFreeQuantizer(nnx.Module):
    """Open-MAGVIT2's: bit i of a code is whether channel i is positive."""

    def __init__(self, shape: Architecture, rngs: nnx.Rngs) -> None:
        self.bits = shape.embed_dim

    def encode(self, latents: jax.Array) -> jax.Array:
        return jnp.where(latents > 0, self._values(latents.ndim), 0).sum(axis=-1, dtype=jnp.int32)

    def decode(self, codes: jax.Array) -> jax.Array:
        return jnp.where(codes[..., None] & self._values(codes.ndim + 1), 1.0, -1.0).astype(jnp.float32)

    def _values(self, rank: int) -> jax.Array:
        return jax.lax.broadcast_to_rank(1 << jnp.arange(self.bits, dtype=jnp.int32), rank)


class GumbelQuantizer(nnx.Module):
    """The likeliest code. taming adds Gumbel noise first, even in eval mode; this doesn't."""

    def __init__(self, shape: Architecture, rngs: nnx.Rngs) -> None:
        self.proj = nnx.Conv(shape.embed_dim, shape.codebook_size, (1, 1), rngs=rngs)
        self.embed = nnx.Embed(shape.codebook_size, shape.embed_dim, rngs=rngs)

    def scoring(self) -> tuple[jax.Array, jax.Array]:
        assert self.proj.bias is not None
        return self.proj.kernel[0, 0], self.proj.bias[...]

    def encode(self, latents: jax.Array) -> jax.Array:
        return best_match(*self.scoring(), latents)

    def decode(self, codes: jax.Array) -> jax.Array:
        return self.embed.embedding[...][codes]


class DiagonalGaussian(nnx.Module):
    """No quantizing: the moments are stored, mean first, and sampled when they are read."""

    def __init__(self, shape: Architecture, rngs: nnx.Rngs) -> None:
        self.dim = shape.embed_dim

    def encode(self, latents: jax.Array) -> jax.Array:
        return latents.astype(jnp.float32)

    def decode(self, latents: jax.Array) -> jax.Array:
        """Takes latents `[..., c]`, or moments `[..., 2c]` for their mean."""
        return latents[..., : self.dim]


QUANTIZERS: dict[str, type[VectorQuantizer | GumbelQuantizer | LookupFreeQuantizer | DiagonalGaussian]] = {
    "vq": VectorQuantizer,
    "gumbel": GumbelQuantizer,
    "ibq": IndexPropagationQuantizer,
    "lfq": LookupFreeQuantizer,
    "kl": DiagonalGaussian,
}
