"""Row-wise work done a block at a time, so that no score matrix is ever held whole."""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def map_blocks(fn: Callable[[jax.Array], jax.Array], rows: jax.Array, limit: int) -> jax.Array:
    """`fn(rows)` for `rows[n, length, ...]`, given at most `limit` of `length` at once.

    `fn` must treat each row on its own, and keep the two leading axes.
    """
    n, length = rows.shape[:2]
    if length <= limit:
        return fn(rows)
    count = -(-length // limit)
    size = -(-length // count)
    rows = jnp.pad(rows, [(0, 0), (0, count * size - length)] + [(0, 0)] * (rows.ndim - 2))
    blocks = rows.reshape(n, count, size, *rows.shape[2:]).swapaxes(0, 1)
    # Without the checkpoint, a gradient would keep every block's scores after all.
    out = jax.lax.map(jax.checkpoint(fn), blocks).swapaxes(0, 1)
    return out.reshape(n, count * size, *out.shape[3:])[:, :length]
