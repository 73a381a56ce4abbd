"""One head of self-attention for one image, with its four projections folded into two."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenc.models.cpu.blocks import blocks_in
from jaxenc.models.layers import Conv

Affine = tuple[np.ndarray, np.ndarray]
"""A matrix and a bias."""

_KEYS_AT_ONCE, _QUERIES_AT_ONCE = 1024, 256


def weights_of(conv: Any) -> Affine:
    """The kernel and the bias of any convolution."""
    kernel = np.asarray(conv.kernel[...], np.float32)
    return kernel, np.asarray([0] * kernel.shape[-1] if conv.bias is None else conv.bias[...], np.float32)


def matrix_of(conv: Conv) -> Affine:
    """Of a 1x1 convolution."""
    kernel, bias = weights_of(conv)
    return kernel[0, 0], bias


def dense(affine: Affine, x: jax.Array) -> jax.Array:
    return x @ affine[0] + affine[1][(None,) * (x.ndim - 1)]


def fold(q: Affine, k: Affine, v: Affine, out: Affine) -> tuple[Affine, Affine]:
    """`(query, value)`, for which attention is `dense(value, attend_to(x, dense(query, x), count))`.

    The keys' bias adds the same to all of a query's scores, and a query's weights sum to 1.
    """
    return (q[0] @ k[0].T, q[1] @ k[0].T), (v[0] @ out[0], v[1] @ out[0] + out[1])


def attend_to(keys: jax.Array, queries: jax.Array, count: Any) -> jax.Array:
    """`softmax(queries keysᵀ / √c) keys` for arrays `[capacity, c]`, of which `count` rows are the picture's.

    XLA takes scratch space from malloc for each product. With all of a large picture's keys in one, the
    heap would fragment by gigabytes. So they are taken in parts, with a running softmax.
    """
    (capacity, width), most = keys.shape, (_KEYS_AT_ONCE, _QUERIES_AT_ONCE)
    keys, queries = (
        _in_parts(x, limit) for x, limit in zip((keys, queries * width**-0.5), most, strict=True)
    )
    positions = np.arange(keys.shape[1], dtype=np.int32)[:, None]
    # XLA's fast product takes no transposed left operand, so that one is transposed before the loops.
    values, queries = keys.swapaxes(1, 2), queries.swapaxes(1, 2)

    def answer(number: jax.Array, results: jax.Array) -> jax.Array:
        # The keys lie down the scores, so that the maximum and the sum are vectorised across the queries.
        asked = queries[number]

        def add(part: jax.Array, so_far: Any) -> Any:
            (old_top, total, mixed), some = so_far, keys[part]
            scores = jnp.where(positions < count - part * len(some), some @ asked, -jnp.inf)
            top = jnp.maximum(old_top, scores.max(axis=0, keepdims=True))
            weights, kept = jnp.exp(scores - top), jnp.exp(old_top - top)
            return (
                top,
                kept * total + weights.sum(axis=0, keepdims=True),
                kept * mixed + values[part] @ weights,
            )

        nothing = jnp.zeros_like(asked)
        first = (nothing[:1] - jnp.inf, nothing[:1], nothing)
        _, total, mixed = jax.lax.fori_loop(0, blocks_in(count, keys.shape[1]), add, first)
        return jax.lax.dynamic_update_index_in_dim(results, mixed / total, number, 0)

    results = jax.lax.fori_loop(0, blocks_in(count, queries.shape[2]), answer, jnp.zeros_like(queries))
    return results.swapaxes(1, 2).reshape(-1, width)[:capacity]


def _in_parts(x: jax.Array, most: int) -> jax.Array:
    count = blocks_in(len(x), most)
    return jnp.pad(x, [(0, -len(x) % count), (0, 0)]).reshape(count, -1, x.shape[1])
