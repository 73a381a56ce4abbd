"""Wan's autoencoder: causal 3-D convolutions, and a norm that looks at one pixel alone.

It takes a clip a chunk at a time: the first frame, then `time_stride` frames for each later latent frame.
Only the convolutions in time mix frames, and `History` brings them what they need of the chunk before, so
the result is the whole clip's. Before the first frame there are only zeros, so for it, and for a still,
each convolution is the 2-D one of its last tap.

Arrays are `[n, frames, height, width, channels]` and kernels `[frames, height, width, in, out]`.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxenc.models.families.wan.architecture import Architecture
from jaxenc.models.layers import Conv, attend, convolve, initial_kernel
from jaxenc.models.precision import weighted


class History:
    """The last frames that each convolution in time saw in the chunk before, in the order that they run."""

    def __init__(self, earlier: Sequence[jax.Array] | None) -> None:
        self.is_first = earlier is None
        self._earlier = iter(earlier or ())
        self.kept: list[jax.Array] = []
        """The `earlier` of the next chunk."""

    def extend(self, x: jax.Array, count: int) -> jax.Array:
        """`x` after the `count` frames that precede it, which for the first chunk are zeros."""
        earlier = (
            jnp.zeros_like(x, shape=(len(x), count, *x.shape[2:])) if self.is_first else next(self._earlier)
        )
        extended = jnp.concatenate([earlier, x], axis=1)
        self.kept.append(extended[:, -count:])
        return extended


def each_frame(layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    y = layer(x.reshape(-1, *x.shape[2:]))
    return y.reshape(*x.shape[:2], *y.shape[1:])


def normalize(x: jax.Array, gamma: jax.Array) -> jax.Array:
    """Scales each pixel to a root mean square of 1, then by `gamma`. Returns float32."""
    return scaled(x, inverse_length(x), gamma)


def inverse_length(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return jax.lax.rsqrt(jnp.maximum((x * x).sum(axis=-1, keepdims=True), 1e-24))


def scaled(x: jax.Array, inverse: jax.Array, gamma: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) * inverse * jax.lax.broadcast_to_rank(gamma * len(gamma) ** 0.5, x.ndim)


class Norm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.gamma = nnx.Param(jnp.ones(width))


class CausalConv(nnx.Module):
    """3x3 pixels of this frame and the two before. It computes in the kernel's type."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.kernel = initial_kernel((3, 3, 3, inputs, outputs), rngs)
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(
        self, x: jax.Array, history: History, norm: Norm | None = None, residual: jax.Array | None = None
    ) -> jax.Array:
        """`conv(silu(norm(x))) + residual`. It is one call so that the CPU's version can fuse the parts."""
        kernel = self.kernel[...]
        x = (x if norm is None else jax.nn.silu(normalize(x, norm.gamma[...]))).astype(kernel.dtype)
        extended = history.extend(x, 2)
        if history.is_first:
            y = convolve(x[:, 0], kernel[-1], (1, 1), "SAME")[:, None]
        else:
            y = convolve(extended, kernel, (1, 1, 1), ((0, 0), (1, 1), (1, 1)))
        y = y.astype(jnp.float32) + jax.lax.broadcast_to_rank(self.bias[...], y.ndim)
        return (y if residual is None else y + residual).astype(kernel.dtype)


class TimeConv(nnx.Module):
    """Three frames of one pixel, without padding."""

    def __init__(self, inputs: int, outputs: int, *, stride: int, rngs: nnx.Rngs) -> None:
        self.kernel = initial_kernel((3, 1, 1, inputs, outputs), rngs)
        self.bias = nnx.Param(jnp.zeros(outputs))
        self.stride = stride

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.kernel[...].reshape(-1, self.kernel.shape[-1])
        taps = jnp.concatenate([x[:, i : x.shape[1] - 2 + i : self.stride] for i in range(3)], axis=-1)
        y = weighted(
            functools.partial(jnp.matmul, preferred_element_type=jnp.float32), taps, kernel, len(kernel)
        )
        return (y + jax.lax.broadcast_to_rank(self.bias[...], y.ndim)).astype(kernel.dtype)


class ResnetBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.norm1 = Norm(inputs)
        self.conv1 = CausalConv(inputs, outputs, rngs=rngs)
        self.norm2 = Norm(outputs)
        self.conv2 = CausalConv(outputs, outputs, rngs=rngs)
        self.shortcut = Conv(inputs, outputs, 1, rngs=rngs) if inputs != outputs else None

    def __call__(self, x: jax.Array, history: History) -> jax.Array:
        h = self.conv1(x, history, self.norm1)
        return self.conv2(
            h, history, self.norm2, x if self.shortcut is None else each_frame(self.shortcut, x)
        )


class AttnBlock(nnx.Module):
    """One head of self-attention over all positions, or those `inside`, of `[n, height, width, channels]`."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.norm = Norm(width)
        self.to_qkv = Conv(width, 3 * width, 1, rngs=rngs)
        self.proj = Conv(width, width, 1, rngs=rngs)

    def __call__(self, x: jax.Array, inside: jax.Array | None = None) -> jax.Array:
        n, h, w, _ = x.shape
        q, k, v = jnp.split(self.to_qkv(normalize(x, self.norm.gamma[...])).reshape(n, h * w, -1), 3, axis=-1)
        return x + self.proj(attend(q, k, v, inside).reshape(x.shape))


class Downsample(nnx.Module):
    def __init__(self, width: int, *, in_time: bool, rngs: nnx.Rngs) -> None:
        self.conv = Conv(width, width, 3, stride=2, rngs=rngs)
        self.time_conv = TimeConv(width, width, stride=2, rngs=rngs) if in_time else None

    def __call__(self, x: jax.Array, history: History) -> jax.Array:
        return self.in_time(each_frame(self.conv, x), history)

    def in_time(self, x: jax.Array, history: History) -> jax.Array:
        if self.time_conv is None:
            return x
        extended = history.extend(x, 1)
        return x if history.is_first else self.time_conv(extended)  # The first frame passes unchanged.


class DoublingConv(Conv):
    """Repeats each pixel 2x2, then convolves."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x.repeat(2, axis=1).repeat(2, axis=2))


class Upsample(nnx.Module):
    def __init__(self, inputs: int, outputs: int, *, in_time: bool, rngs: nnx.Rngs) -> None:
        self.time_conv = TimeConv(inputs, 2 * inputs, stride=1, rngs=rngs) if in_time else None
        self.conv = DoublingConv(inputs, outputs, 3, rngs=rngs)

    def __call__(self, x: jax.Array, history: History) -> jax.Array:
        if self.time_conv is not None and history.is_first:
            # The first frame passes unchanged, and later ones don't see it.
            history.extend(jnp.zeros_like(x), 2)
        elif self.time_conv is not None:
            pairs = jnp.split(self.time_conv(history.extend(x, 2)), 2, axis=-1)
            x = jnp.stack(pairs, axis=2).reshape(len(x), -1, *x.shape[2:])
        return each_frame(self.conv, x)


def _fold(x: jax.Array, frames: int, side: int) -> jax.Array:
    """Boxes of `frames` x `side` x `side` pixels into channels, as (channel, frame, row, column)."""
    n, t, h, w, c = x.shape
    boxes = x.reshape(n, t // frames, frames, h // side, side, w // side, side, c)
    return boxes.transpose(0, 1, 3, 5, 7, 2, 4, 6).reshape(n, t // frames, h // side, w // side, -1)


def _unfold(x: jax.Array, frames: int, side: int) -> jax.Array:
    n, t, h, w, _ = x.shape
    boxes = x.reshape(n, t, h, w, -1, frames, side, side)
    return boxes.transpose(0, 1, 5, 2, 6, 3, 7, 4).reshape(n, t * frames, h * side, w * side, -1)


def _in_turn(layers: Sequence[Callable[..., jax.Array] | None], x: jax.Array, history: History) -> jax.Array:
    for layer in filter(None, layers):
        x = layer(x, history)
    return x


class DownLevel(nnx.Module):
    def __init__(self, shape: Architecture, index: int, *, rngs: nnx.Rngs) -> None:
        inputs, width = (shape.stem_width, *shape.widths)[index], shape.widths[index]
        self.in_time, self.has_shortcut = index in shape.time_levels, shape.level_shortcuts
        self.block = nnx.List(
            [ResnetBlock(width if i else inputs, width, rngs=rngs) for i in range(shape.res_blocks)]
        )
        is_last = index == len(shape.widths) - 1
        self.resample = None if is_last else Downsample(width, in_time=self.in_time, rngs=rngs)

    def __call__(self, x: jax.Array, history: History) -> jax.Array:
        return self.with_shortcut(_in_turn([*self.block, self.resample], x, history), x, history)

    def with_shortcut(self, y: jax.Array, x: jax.Array, history: History) -> jax.Array:
        if not self.has_shortcut:
            return y
        if self.in_time and history.is_first:
            x = jnp.concatenate([jnp.zeros_like(x), x], axis=1)
        boxes = _fold(x, 2 if self.in_time else 1, 1 if self.resample is None else 2)
        return y + boxes.reshape(*y.shape, -1).mean(axis=-1)


class UpLevel(nnx.Module):
    def __init__(self, shape: Architecture, index: int, *, rngs: nnx.Rngs) -> None:
        widths, narrowing = shape.decoder_widths, 1 if shape.level_shortcuts else 2
        width = widths[index]
        inputs = width if index == len(widths) - 1 else widths[index + 1] // narrowing
        self.in_time, self.has_shortcut = index - 1 in shape.time_levels, shape.level_shortcuts and index > 0
        self.block = nnx.List(
            [ResnetBlock(width if i else inputs, width, rngs=rngs) for i in range(shape.res_blocks + 1)]
        )
        self.resample = (
            Upsample(width, width // narrowing, in_time=self.in_time, rngs=rngs) if index else None
        )

    def __call__(self, x: jax.Array, history: History) -> jax.Array:
        y = _in_turn([*self.block, self.resample], x, history)
        if not self.has_shortcut:
            return y
        frames = 2 if self.in_time else 1
        boxes = x.repeat(y.shape[-1] * frames * 4 // x.shape[-1], axis=-1)
        return y + _unfold(boxes, frames, 2)[:, -y.shape[1] :]  # The first frame gives only its last copy.


class Middle(nnx.Module):
    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.block_1 = ResnetBlock(width, width, rngs=rngs)
        self.attn_1 = AttnBlock(width, rngs=rngs)
        self.block_2 = ResnetBlock(width, width, rngs=rngs)

    def __call__(self, x: jax.Array, history: History) -> jax.Array:
        return self.block_2(each_frame(self.attn_1, self.block_1(x, history)), history)


class Encoder(nnx.Module):
    """A chunk of scaled pixels -> one frame of moments."""

    def __init__(self, shape: Architecture, *, rngs: nnx.Rngs) -> None:
        self.patch = shape.patch
        self.conv_in = CausalConv(3 * shape.patch**2, shape.stem_width, rngs=rngs)
        self.down = nnx.List([DownLevel(shape, i, rngs=rngs) for i in range(len(shape.widths))])
        self.mid = Middle(shape.widths[-1], rngs=rngs)
        self.norm_out = Norm(shape.widths[-1])
        self.conv_out = CausalConv(shape.widths[-1], 2 * shape.embed_dim, rngs=rngs)
        self.quant_conv = Conv(2 * shape.embed_dim, 2 * shape.embed_dim, 1, rngs=rngs)

    def packed(self, x: jax.Array) -> jax.Array:
        """Unlike the shortcuts' boxes, a patch is packed as (channel, column, row)."""
        return x if self.patch == 1 else _fold(x.swapaxes(2, 3), 1, self.patch).swapaxes(2, 3)

    def __call__(self, x: jax.Array, history: History) -> jax.Array:
        x = _in_turn([self.conv_in, *self.down, self.mid], self.packed(x), history)
        return each_frame(self.quant_conv, self.conv_out(x, history, self.norm_out))


class Decoder(nnx.Module):
    """One frame of latents -> a chunk of scaled pixels, not clipped."""

    def __init__(self, shape: Architecture, *, rngs: nnx.Rngs) -> None:
        self.patch, widths = shape.patch, shape.decoder_widths
        self.post_quant_conv = Conv(shape.embed_dim, shape.embed_dim, 1, rngs=rngs)
        self.conv_in = CausalConv(shape.embed_dim, widths[-1], rngs=rngs)
        self.mid = Middle(widths[-1], rngs=rngs)
        self.up = nnx.List([UpLevel(shape, i, rngs=rngs) for i in range(len(widths))])
        self.norm_out = Norm(widths[0])
        self.conv_out = CausalConv(widths[0], 3 * shape.patch**2, rngs=rngs)

    def __call__(self, x: jax.Array, history: History) -> jax.Array:
        x = each_frame(self.post_quant_conv, x)
        x = _in_turn([self.conv_in, self.mid, *reversed(self.up)], x, history)
        x = self.conv_out(x, history, self.norm_out)
        return x if self.patch == 1 else _unfold(x.swapaxes(2, 3), 1, self.patch).swapaxes(2, 3)


class Autoencoder(nnx.Module):
    def __init__(self, architecture: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.encoder = Encoder(architecture, rngs=rngs)
        self.decoder = Decoder(architecture, rngs=rngs)
