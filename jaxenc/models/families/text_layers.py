"""The layers that T5 and CLIP share.

Weights keep torch's layouts. A new module holds only their shapes, and loading replaces those by arrays.
Activations are float32 throughout: only the operands of a product take the type of the weights.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

_TANH_GELU = functools.partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}
"""By transformers' names."""

MASKED = -1e30
"""Added to a score to hide a key. It is finite, so that a row of nothing but padding gives no NaN."""

_TOKENS_PER_BLOCK = 240
"""A multiple of the 5 or 6 rows that XLA's CPU matrix product takes at once."""
_SCORES_PER_BLOCK = 1 << 14
"""For each head. A block's attention then stays in a CPU's cache."""

Layer = TypeVar("Layer", bound=nnx.Module)


def parameter(*shape: int) -> nnx.Param[Any]:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool) -> None:
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """Multiplies in the weight's type, and returns float32."""
        weight = self.weight[...]
        y = jnp.einsum("ti,oi->to", x.astype(weight.dtype), weight, preferred_element_type=jnp.float32)
        return y if self.bias is None else y + self.bias[None]


class Embedding(nnx.Module):
    def __init__(self, count: int, width: int) -> None:
        self.weight = parameter(count, width)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return jnp.take(self.weight[...], ids, axis=0, mode="clip").astype(jnp.float32)


def with_matrices_as(module: Layer, dtype: DTypeLike) -> Layer:
    """`module` with the weights of its `Linear` layers in `dtype`."""

    def cast(node: Any) -> Any:
        if not isinstance(node, Linear):
            return node
        return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.ndim == 2 else leaf, node)

    return jax.tree.map(cast, module, is_leaf=lambda node: isinstance(node, Linear))


class Stack(nnx.Module, Generic[Layer]):
    """Layers of one shape, held as one whose weights have a leading axis. It is compiled once.

    A checkpoint's names have each layer's number where the module's have `each`.
    """

    def __init__(self, layer: Layer, count: int) -> None:
        self.each = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), layer)

    def __call__(self, x: jax.Array, start: int, stop: int, tokens: "Tokens", *args: Any) -> jax.Array:
        """Applies layers `start` to `stop - 1`. Narrow weights are widened one layer at a time."""

        def apply(x: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
            layer = jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, 0, False), self.each)
            return with_matrices_as(layer, tokens.dtype)(x, tokens, *args), None

        return jax.lax.scan(apply, x, jnp.arange(start, stop))[0]


class Tokens:
    """A batch of captions as one array `[n * length, ...]` of tokens, padding included."""

    def __init__(self, visible: jax.Array, dtype: DTypeLike) -> None:
        """`visible[n, length]` is False for padding that attention ignores. Products are in `dtype`."""
        self.visible, self.dtype = visible, dtype

    def flatten(self, x: jax.Array) -> jax.Array:
        return x.reshape(-1, *x.shape[2:])

    def unflatten(self, x: jax.Array) -> jax.Array:
        return x.reshape(*self.visible.shape, *x.shape[1:])

    def map(self, function: Callable[..., Any], *arrays: jax.Array) -> Any:
        """Applies a function that treats each token by itself."""
        return function(*arrays)

    def update(self, function: Callable[..., jax.Array], x: jax.Array, *others: jax.Array) -> jax.Array:
        """`map`, for a function whose result replaces its first argument."""
        return function(x, *others)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, heads: int) -> jax.Array:
        """`softmax(q kᵀ + bias) v` within each caption. `bias` is `[heads or 1, length, length]`."""
        q, k, v = map(self.unflatten, (q, k, v))
        return self.flatten(self._attend(q, k, v, self.visible, bias, heads))

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, bias: jax.Array, heads: int
    ) -> jax.Array:
        q, k, v = (x.reshape(*visible.shape, heads, -1).astype(self.dtype) for x in (q, k, v))
        scores = jnp.einsum("nqhc,nkhc->nhqk", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores + bias[None], MASKED))
        mixed = jnp.einsum("nhqk,nkhc->nqhc", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return mixed.reshape(*visible.shape, -1)


class PackedTokens(Tokens):
    """Visible tokens come first in the array, and the rest are never computed. For a CPU.

    The work is done in blocks of one size, so a caption's result doesn't depend on the batch around it.
    """

    def __init__(self, visible: jax.Array, dtype: DTypeLike) -> None:
        super().__init__(visible, dtype)
        flat = visible.ravel()
        size = -(-flat.size // _TOKENS_PER_BLOCK) * _TOKENS_PER_BLOCK
        self._count = flat.sum()
        self._places = jnp.maximum(flat.cumsum() - 1, 0).reshape(visible.shape)
        self._origins = jnp.zeros(size, int).at[jnp.where(flat, self._places.ravel(), size)]
        self._origins = self._origins.set(jnp.arange(flat.size), mode="drop")

    def flatten(self, x: jax.Array) -> jax.Array:
        return jnp.take(super().flatten(x), self._origins, axis=0, mode="clip")

    def unflatten(self, x: jax.Array) -> jax.Array:
        return _rows(x, self._places, self.visible)

    def map(self, function: Callable[..., Any], *arrays: jax.Array) -> Any:
        return _in_blocks(function, arrays, _TOKENS_PER_BLOCK, self._count)

    def update(self, function: Callable[..., jax.Array], x: jax.Array, *others: jax.Array) -> jax.Array:
        def block(index: Any, x: jax.Array) -> jax.Array:
            start = index * _TOKENS_PER_BLOCK
            parts = (jax.lax.dynamic_slice_in_dim(y, start, _TOKENS_PER_BLOCK) for y in (x, *others))
            return jax.lax.dynamic_update_slice_in_dim(x, function(*parts), start, 0)

        return jax.lax.fori_loop(0, -(-self._count // _TOKENS_PER_BLOCK), block, x)

    def attend(self, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, heads: int) -> jax.Array:
        def block(places: jax.Array, visible: jax.Array) -> jax.Array:
            queries, keys, values = (_rows(x, places, visible) for x in (q, k, v))
            return self._attend(queries, keys, values, visible, bias, heads)

        count, length = self.visible.shape
        in_use = jnp.max(self.visible.any(axis=1) * (jnp.arange(count) + 1))
        size = max(1, min(count, _SCORES_PER_BLOCK // length**2))
        return self.flatten(_in_blocks(block, (self._places, self.visible), size, in_use))


def _rows(x: jax.Array, places: jax.Array, visible: jax.Array) -> jax.Array:
    """Padding gets zeros, so that one caption's overflow can't reach another."""
    return jnp.where(visible[..., None], jnp.take(x, places, axis=0, mode="clip"), 0)


def _in_blocks(function: Callable[..., Any], arrays: tuple[jax.Array, ...], size: int, rows: Any) -> Any:
    """`function(*arrays)` for at least the first `rows`, `size` at a time. The rest are zeros."""

    def block(index: Any, results: Any) -> Any:
        parts = function(*(jax.lax.dynamic_slice_in_dim(x, index * size, size) for x in arrays))
        update = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=index * size, axis=0)
        return jax.tree.map(update, results, parts)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
    return jax.lax.fori_loop(0, -(-rows // size), block, zeros)
