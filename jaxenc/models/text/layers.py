"""The layers that text encoders share.

Weights keep torch's layouts. A new module holds only their shapes, and loading replaces those by arrays.
Activations are float32 throughout: only the operands of a product take the type of the weights. They are
`[channels, tokens]`, because XLA's CPU product repacks its right operand, which should be the smaller one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxenc.models import fused_attention, sharding
from jaxenc.models.precision import passes_for, weighted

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

Layer = TypeVar("Layer", bound=nnx.Module)


def parameter(*shape: int) -> nnx.Param[Any]:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def as_bits(weights: Any) -> Any:
    """With bfloat16 arrays viewed as integers, for a CPU.

    To take one layer from a bfloat16 stack, or rows from a table, XLA would first widen all of it.
    """

    def view(x: Any) -> Any:
        if x.dtype != jnp.bfloat16:
            return x
        return x.update(dtype=np.uint16) if isinstance(x, jax.ShapeDtypeStruct) else x.view(np.uint16)

    return jax.tree.map(view, weights)


def _from_bits(x: jax.Array) -> jax.Array:
    return x.view(jnp.bfloat16) if x.dtype == np.uint16 else x


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, bias: bool) -> None:
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """Multiplies in the weight's type, and returns float32."""

        def product(x: jax.Array, weight: jax.Array, precision: str | None = None) -> jax.Array:
            return jnp.dot(weight, x, precision=precision, preferred_element_type=jnp.float32)

        y = weighted(product, x, self.weight[...], len(x))
        return y if self.bias is None else y + self.bias[:, None]


class Embedding(nnx.Module):
    def __init__(self, count: int, width: int) -> None:
        self.weight = parameter(count, width)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return _from_bits(jnp.take(self.weight[...], ids, axis=0, mode="clip")).astype(jnp.float32)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = parameter(width)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt((x * x).mean(axis=0, keepdims=True) + self.epsilon) * self.weight[:, None]


def with_matrices_as(module: Layer, dtype: DTypeLike) -> Layer:
    """`module` with the weights of its `Linear` layers in `dtype`."""

    def cast(node: Any) -> Any:
        if not isinstance(node, Linear):
            return node
        return jax.tree.map(lambda leaf: _from_bits(leaf).astype(dtype) if leaf.ndim == 2 else leaf, node)

    return jax.tree.map(cast, module, is_leaf=lambda node: isinstance(node, Linear))


class Stack(nnx.Module, Generic[Layer]):
    """Layers of one shape, held as one whose weights have a leading axis. It is compiled once.

    A checkpoint's names have each layer's number where the module's have `each`.
    """

    def __init__(self, layer: Layer, count: int) -> None:
        self.each = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), layer)

    def at(self, index: jax.Array, dtype: DTypeLike) -> Layer:
        """Narrow weights are widened, and sharded ones gathered, one layer at a time."""
        layer = jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, 0, False), self.each)
        return with_matrices_as(sharding.gathered(layer), dtype)

    def __call__(self, x: jax.Array, start: int, stop: int, tokens: "Tokens", *args: Any) -> jax.Array:
        """Applies layers `start` to `stop - 1`."""

        def apply(x: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
            return self.at(index, tokens.dtype)(x, tokens, *args), None

        return jax.lax.scan(apply, x, jnp.arange(start, stop))[0]


class SplitLayer(NamedTuple):
    """A layer, as its self-attention and the work before and after it, which treats each token by itself."""

    project: Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]
    """States -> queries, keys and values."""
    attend: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
    """One caption's queries, keys and values `[channels, length]`, and its mask -> attended values."""
    finish: Callable[[jax.Array, jax.Array], jax.Array]
    """States and attended values -> the layer's result."""


@dataclasses.dataclass(frozen=True)
class BiasedAttention:
    heads: int
    bias: jax.Array
    """`[heads or 1, key, query]`, added to the scores."""
    dtype: DTypeLike

    def __call__(self, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
        q, k, v = (x.reshape(self.heads, -1, len(visible)).astype(self.dtype) for x in (q, k, v))
        einsum = functools.partial(jnp.einsum, precision=passes_for(v), preferred_element_type=jnp.float32)
        scores = einsum("hck,hcq->hkq", k, q)
        scores = jnp.where(visible[None, :, None], scores + self.bias, MASKED)
        weights = jnp.exp(scores - scores.max(axis=1, keepdims=True))
        mixed = einsum("hck,hkq->hcq", v, weights.astype(v.dtype))
        return (mixed / weights.sum(axis=1, keepdims=True)).reshape(-1, len(visible))

    def fused(self, projected: tuple[jax.Array, ...], visible: jax.Array) -> jax.Array | None:
        """For a whole batch, if cuDNN can."""
        q, k, v = (y.T.reshape(*visible.shape, self.heads, -1).astype(self.dtype) for y in projected)
        lengths = jnp.maximum(visible.sum(axis=1, dtype=jnp.int32), 1)
        mixed = fused_attention.attend(q, k, v, scale=1.0, bias=self.bias.mT[None], lengths=lengths)
        return None if mixed is None else mixed.reshape(visible.size, -1).T.astype(jnp.float32)


class Tokens:
    """A batch of captions as one array `[channels, n * length]`, padding included."""

    def __init__(self, visible: jax.Array, dtype: DTypeLike) -> None:
        """`visible[n, length]` is False for trailing padding that is masked. Products take `dtype`."""
        self.visible, self.dtype = visible, dtype

    def flatten(self, x: jax.Array) -> jax.Array:
        """From `[n, length, channels]`."""
        return x.reshape(-1, x.shape[-1]).T

    def unflatten(self, x: jax.Array) -> jax.Array:
        return x.T.reshape(*self.visible.shape, -1)

    def map(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        return function(x)

    def apply(self, layer: SplitLayer, x: jax.Array) -> jax.Array:
        projected, attend = layer.project(x), layer.attend
        mixed = attend.fused(projected, self.visible) if isinstance(attend, BiasedAttention) else None
        if mixed is None:
            q, k, v = (y.reshape(-1, *self.visible.shape) for y in projected)
            mixed = jax.vmap(attend, (1, 1, 1, 0), 1)(q, k, v, self.visible)
        return layer.finish(x, mixed.reshape(len(mixed), -1))


class PackedTokens(Tokens):
    """The captions end to end without their padding, in blocks: `[blocks, channels, tokens]`. For a CPU.

    Blocks after the last caption are never computed. All blocks have one size, so that a caption's result
    doesn't depend on the batch around it.
    """

    def __init__(self, visible: jax.Array, kept: jax.Array, dtype: DTypeLike, width: int) -> None:
        """`kept` tokens are computed: the visible ones, and any padding whose states are stored."""
        super().__init__(visible, dtype)
        self._kept = kept
        # A wide model's weights don't stay in the cache, and are read from memory for each block.
        self._block = 64 if width <= 1024 else 256
        self._size = -(-visible.size // self._block) * self._block
        self._count = kept.sum()
        self._starts = kept.sum(axis=1).cumsum() - kept.sum(axis=1)
        self._places = self._starts[:, None] + jnp.arange(visible.shape[1])[None]

    def flatten(self, x: jax.Array) -> jax.Array:
        places = jnp.where(self._kept, self._places, self._size)
        rows = jnp.zeros((self._size, x.shape[-1])).at[places].set(x, mode="drop")
        return rows.reshape(-1, self._block, x.shape[-1]).mT

    def unflatten(self, x: jax.Array) -> jax.Array:
        rows = jnp.take(x.mT.reshape(self._size, -1), self._places, axis=0, mode="clip")
        return jnp.where(self._kept[..., None], rows, 0)

    def map(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        return jax.vmap(function)(x)

    def apply(self, layer: SplitLayer, x: jax.Array) -> jax.Array:
        # Between the loops each token is a row, so that a caption is one stretch of memory.
        def project(index: Any, projected: jax.Array) -> jax.Array:
            # Without the barrier, XLA would transpose each product by swapping its operands.
            columns = jax.lax.optimization_barrier(jnp.concatenate(layer.project(x[index])))
            return _with_rows(projected, columns.T, index * self._block)

        def attend_within(length: int, index: Any) -> jax.Array:
            rows = _rows(projected, self._starts[index], length)
            q, k, v = jnp.split(jnp.where(self._kept[index, :length, None], rows, 0).T, [inner, inner + keys])
            attended = layer.attend(q, k, v, self.visible[index, :length]).T
            return jnp.pad(attended, ((0, longest - length), (0, 0)))

        def attend(index: Any, mixed: jax.Array) -> jax.Array:
            whole, half = (functools.partial(attend_within, n) for n in (longest, longest // 2))
            if isinstance(layer.attend, BiasedAttention) or longest < 128:  # A bias has the whole length.
                attended = whole(index)
            else:  # Most captions fill under half of their item.
                attended = jax.lax.cond(self._kept[index, longest // 2], whole, half, index)
            # A caption's rows reach into the next captions, whose results then overwrite its own there.
            return _with_rows(mixed, attended, self._starts[index])

        def finish(index: Any, x: jax.Array) -> jax.Array:
            result = layer.finish(x[index], _rows(mixed, index * self._block, self._block).T)
            return _with_rows(x, result[None], index)

        longest = self.visible.shape[1]
        inner, keys, values = map(len, jax.eval_shape(layer.project, x[0]))
        blocks, captions = -(-self._count // self._block), (self._starts < self._count).sum()
        projected = jax.lax.fori_loop(0, blocks, project, jnp.zeros((self._size, inner + keys + values)))
        mixed = jax.lax.fori_loop(0, captions, attend, jnp.zeros((self._size, inner)))
        return jax.lax.fori_loop(0, blocks, finish, x)


def _rows(x: jax.Array, start: Any, count: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(x, start, count, allow_negative_indices=False)


def _with_rows(x: jax.Array, rows: jax.Array, start: Any) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(x, rows, start, 0, allow_negative_indices=False)
