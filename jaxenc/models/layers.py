"""The layers that families share. Images are `[n, height, width, channels]`."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from jaxenc.models import fused_attention
from jaxenc.models.blockwise import map_blocks

SCORES_PER_BLOCK = 1 << 22
"""Attention scores held at once for each image: 16 MB."""


def initial_kernel(shape: tuple[int, ...], rngs: nnx.Rngs) -> nnx.Param[jax.Array]:
    """For a kernel `[..., in, out]`."""
    bound = math.prod(shape[:-1]) ** -0.5
    return nnx.Param(jax.random.uniform(rngs.params(), shape, minval=-bound, maxval=bound))


class Conv(nnx.Module):
    """A square convolution that keeps the size, or halves it with `stride=2`."""

    def __init__(self, inputs: int, outputs: int, size: int, *, stride: int = 1, rngs: nnx.Rngs) -> None:
        self.kernel = initial_kernel((size, size, inputs, outputs), rngs)
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.stride = stride

    def __call__(self, x: jax.Array) -> jax.Array:
        """Computes in the kernel's type, which is how a caller chooses bfloat16."""
        half = self.kernel.shape[0] // 2
        # Halving pads right and bottom only.
        return self._convolve(x, (half, half) if self.stride == 1 else (0, 1))

    def unpadded(self, x: jax.Array) -> jax.Array:
        """For an `x` that has its padding already."""
        return self._convolve(x, (0, 0))

    def _convolve(self, x: jax.Array, padding: tuple[int, int]) -> jax.Array:
        kernel = self.kernel[...]
        # The result has the kernel's type. Asked for float32, XLA would widen the operands on a GPU.
        y = jax.lax.conv_general_dilated(
            x.astype(kernel.dtype),
            kernel,
            (self.stride, self.stride),
            (padding, padding),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return (y + self.bias[None, None, None]).astype(kernel.dtype)


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """`softmax(q kᵀ / √c) v` for arrays `[n, positions, c]`, a block of queries at a time."""
    fused = fused_attention.attend(q[:, :, None], k[:, :, None], v[:, :, None], scale=q.shape[-1] ** -0.5)
    if fused is not None:
        return fused[:, :, 0]

    def block(queries: jax.Array) -> jax.Array:
        scores = jnp.einsum("nqc,nkc->nqk", queries, k, preferred_element_type=jnp.float32)
        return jax.nn.softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype) @ v

    return map_blocks(block, q, max(1, SCORES_PER_BLOCK // k.shape[1]))
