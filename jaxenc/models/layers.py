"""The layers that families share. Images are `[n, height, width, channels]`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxenc.models import fused_attention
from jaxenc.models.blockwise import map_blocks
from jaxenc.models.precision import passes_for, weighted

SCORES_PER_BLOCK = 1 << 22
"""Attention scores held at once for each image: 16 MB."""


class ShapesOnly:
    """Stands in for `nnx.Rngs` under `nnx.eval_shape`, where tracing draws would take most of the time."""

    def params(self) -> jax.Array:
        return jax.random.key(0)


def initial_kernel(shape: tuple[int, ...], rngs: nnx.Rngs) -> nnx.Param[jax.Array]:
    """For a kernel `[..., in, out]`."""
    if isinstance(rngs, ShapesOnly):
        return nnx.Param(jax.lax.full(shape, 0, jnp.float32))
    bound = math.prod(shape[:-1]) ** -0.5
    return nnx.Param(jax.random.uniform(rngs.params(), shape, minval=-bound, maxval=bound))


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
) -> jax.Array:
    """In two or three dimensions, and in the kernel's type.

    By default so is the result. Asked for float32, XLA would widen the operands on a GPU.
    """
    axes = "THW"[-len(strides) :]
    product = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        **options,
    )
    return weighted(product, x, kernel, kernel.shape[-2])


class Conv(nnx.Module):
    """A square convolution that keeps the size, or halves it with `stride=2`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        centred: bool = False,
        has_bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        """Halving pads right and bottom only, unless it is `centred`."""
        self.kernel = initial_kernel((size, size, inputs, outputs), rngs)
        self.bias = nnx.Param(jnp.zeros(outputs)) if has_bias else None
        self.stride, self.pads_before = stride, centred or stride == 1

    def __call__(self, x: jax.Array) -> jax.Array:
        """Computes in the kernel's type, which is how a caller chooses bfloat16."""
        half = self.kernel.shape[0] // 2
        return self._convolve(x, (half if self.pads_before else 0, half))

    def unpadded(self, x: jax.Array) -> jax.Array:
        """For an `x` that has its padding already."""
        return self._convolve(x, (0, 0))

    def _convolve(self, x: jax.Array, padding: tuple[int, int]) -> jax.Array:
        kernel = self.kernel[...]
        y = convolve(x, kernel, (self.stride, self.stride), (padding, padding))
        return y if self.bias is None else (y + self.bias[None, None, None]).astype(kernel.dtype)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, inside: jax.Array | None = None) -> jax.Array:
    """`softmax(q kᵀ / √c) v` for arrays `[n, positions, c]`, a block of queries at a time.

    `inside[n, ...]` says which keys count, if not all do. The others may hold anything.
    """
    if inside is None:
        fused = fused_attention.attend(q[:, :, None], k[:, :, None], v[:, :, None], scale=q.shape[-1] ** -0.5)
        if fused is not None:
            return fused[:, :, 0]
    else:
        inside = inside.reshape(len(k), 1, -1)
        v = jnp.where(inside.swapaxes(1, 2), v, 0)

    def block(queries: jax.Array) -> jax.Array:
        scores = jnp.einsum(
            "nqc,nkc->nqk", queries, k, precision=passes_for(k), preferred_element_type=jnp.float32
        )
        if inside is not None:
            scores = jnp.where(inside, scores, -jnp.inf)
        return jnp.matmul(
            jax.nn.softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype), v, precision=passes_for(v)
        )

    return map_blocks(block, q, max(1, SCORES_PER_BLOCK // k.shape[1]))
