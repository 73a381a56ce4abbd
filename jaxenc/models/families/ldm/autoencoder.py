"""The convolutional autoencoder that VQGAN, LDM, Stable Diffusion, FLUX, LlamaGen and IBQ share.

MaskGIT and Open-MAGVIT2 differ in the few places that ask for the architecture's `layout`.

Attributes carry taming's names, so a checkpoint's keys are paths into the module. Arrays are
`[n, height, width, channels]` and kernels `[height, width, in, out]`.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from jaxenc.models.families.ldm.architecture import Architecture
from jaxenc.models.families.ldm.quantizers import QUANTIZERS
from jaxenc.models.layers import Conv, attend

EPSILON = 1e-6


class GroupNorm(nnx.Module):
    def __init__(self, width: int, groups: int) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))
        self.groups = groups

    def __call__(self, x: jax.Array, inside: jax.Array | None = None) -> jax.Array:
        """Returns float32, whatever the type of `x`. `inside[n, height, width]` are the pixels that count."""
        where = None if inside is None else inside[..., None]
        return self.apply(x, *self.statistics(x, lambda values: values.mean(axis=(1, 2), where=where)))

    def statistics(
        self, x: jax.Array, picture_mean: Callable[[jax.Array], jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """The mean and the variance of each channel's group, `[n, 1, 1, channels]`."""

        def group_mean(values: jax.Array) -> jax.Array:
            means = picture_mean(values).reshape(len(x), self.groups, -1).mean(axis=-1)
            return jnp.repeat(means, x.shape[-1] // self.groups, axis=-1)[:, None, None]

        wide = x.astype(jnp.float32)
        mean = group_mean(wide)
        if x.dtype == jnp.bfloat16:
            # One pass over memory instead of two. What the subtraction loses to a large mean is less
            # than what rounding `x` to 8 bits has lost already.
            return mean, jnp.maximum(group_mean(wide**2) - mean**2, 0)
        return mean, group_mean((wide - mean) ** 2)

    def apply(self, x: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
        gain = jax.lax.rsqrt(variance + EPSILON) * self.scale[None, None, None]
        return (x.astype(jnp.float32) - mean) * gain + self.bias[None, None, None]


class AdaptiveNorm(GroupNorm):
    """Open-MAGVIT2's: its scale and bias come from the deviation and the mean of the decoder's latents."""

    def __init__(self, width: int, shape: Architecture, *, rngs: nnx.Rngs) -> None:
        self.gamma = Conv(shape.z_channels, width, 1, rngs=rngs)
        self.beta = Conv(shape.z_channels, width, 1, rngs=rngs)
        self.groups = shape.norm_groups

    def terms(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The scale and the bias, `[n, 1, 1, channels]`."""
        spread = z.var(axis=(1, 2), keepdims=True, ddof=min(1, z.shape[1] * z.shape[2] - 1))
        return self.gamma(jnp.sqrt(spread + EPSILON)), self.beta(z.mean(axis=(1, 2), keepdims=True))

    def adapted(self, x: jax.Array, z: jax.Array) -> jax.Array:
        mean, variance = self.statistics(x, lambda values: values.mean(axis=(1, 2)))
        scale, bias = self.terms(z)
        return (x - mean) * jax.lax.rsqrt(variance + EPSILON) * scale + bias


class ResnetBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, shape: Architecture, *, rngs: nnx.Rngs) -> None:
        conv = functools.partial(Conv, has_bias=shape.layout == "taming", rngs=rngs)
        self.norm1 = GroupNorm(inputs, shape.norm_groups)
        self.conv1 = conv(inputs, outputs, 3)
        self.norm2 = GroupNorm(outputs, shape.norm_groups)
        self.conv2 = conv(outputs, outputs, 3)
        self.projects_output = shape.layout == "maskgit"
        projected = outputs if self.projects_output else inputs
        self.nin_shortcut = conv(projected, outputs, 1) if inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.conv1(jax.nn.silu(self.norm1(x)))
        return self.with_shortcut(self.conv2(jax.nn.silu(self.norm2(h))), x)

    def with_shortcut(self, h: jax.Array, x: jax.Array) -> jax.Array:
        if self.nin_shortcut is None:
            return h + x
        return h + self.nin_shortcut(h if self.projects_output else x)


class AttnBlock(nnx.Module):
    """One head of self-attention over all positions, or over those `inside`."""

    def __init__(self, width: int, groups: int, *, rngs: nnx.Rngs) -> None:
        self.norm = GroupNorm(width, groups)
        self.q = Conv(width, width, 1, rngs=rngs)
        self.k = Conv(width, width, 1, rngs=rngs)
        self.v = Conv(width, width, 1, rngs=rngs)
        self.proj_out = Conv(width, width, 1, rngs=rngs)

    def __call__(self, x: jax.Array, inside: jax.Array | None = None) -> jax.Array:
        n, h, w, c = x.shape
        normed = self.norm(x, inside)
        q, k, v = (conv(normed).reshape(n, h * w, c) for conv in (self.q, self.k, self.v))
        return x + self.proj_out(attend(q, k, v, inside).reshape(x.shape))


class Downsample(nnx.Module):
    def __init__(self, width: int, shape: Architecture, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(width, width, 3, stride=2, centred=shape.layout == "magvit2", rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x)


class AveragePool(nnx.Module):
    def __init__(self, width: int, shape: Architecture, *, rngs: nnx.Rngs) -> None:
        self.width = width

    def __call__(self, x: jax.Array) -> jax.Array:
        n, h, w, c = x.shape
        return x.reshape(n, h // 2, 2, w // 2, 2, c).mean(axis=(2, 4))


class Upsample(nnx.Module):
    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(width, width, 3, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x.repeat(2, axis=1).repeat(2, axis=2))


class DepthToSpace(nnx.Module):
    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(width, 4 * width, 3, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        n, h, w, c = x.shape
        return self.conv(x).reshape(n, h, w, 2, 2, c).swapaxes(2, 3).reshape(n, 2 * h, 2 * w, c)


Layer = ResnetBlock | AttnBlock | AdaptiveNorm | Downsample | AveragePool | Upsample | DepthToSpace


class Level(nnx.Module):
    """The blocks at one resolution, then the step to the next: down in the encoder, up in the decoder."""

    def __init__(self, shape: Architecture, index: int, inputs: int, *, up: bool, rngs: nnx.Rngs) -> None:
        width = (shape.up_widths if up else shape.widths)[index]
        count = shape.res_blocks + (up and shape.layout == "taming")
        attentions = count if index in shape.attention_levels else 0
        self.block = nnx.List(
            [ResnetBlock(width if i else inputs, width, shape, rngs=rngs) for i in range(count)]
        )
        self.attn = nnx.List([AttnBlock(width, shape.norm_groups, rngs=rngs) for _ in range(attentions)])
        halve = AveragePool if shape.layout == "maskgit" else Downsample
        double = DepthToSpace if shape.layout == "magvit2" else Upsample
        self.downsample = halve(width, shape, rngs=rngs) if not up and index < len(shape.widths) - 1 else None
        self.upsample = double(width, rngs=rngs) if up and index > 0 else None

    def layers(self) -> Iterator[Layer]:
        for i, block in enumerate(self.block):
            yield block
            yield from self.attn[i : i + 1]
        yield from (layer for layer in (self.downsample, self.upsample) if layer is not None)


class Middle(nnx.Module):
    def __init__(self, shape: Architecture, width: int, *, rngs: nnx.Rngs) -> None:
        self.block_1 = ResnetBlock(width, width, shape, rngs=rngs)
        self.attn_1 = AttnBlock(width, shape.norm_groups, rngs=rngs) if shape.mid_attention else None
        self.block_2 = ResnetBlock(width, width, shape, rngs=rngs)

    def layers(self) -> Iterator[Layer]:
        yield from filter(None, (self.block_1, self.attn_1, self.block_2))


class PlainMiddle(nnx.Module):
    def __init__(self, shape: Architecture, width: int, *, rngs: nnx.Rngs) -> None:
        self.block = nnx.List([ResnetBlock(width, width, shape, rngs=rngs) for _ in range(shape.res_blocks)])

    def layers(self) -> Iterator[Layer]:
        yield from self.block


class Network(nnx.Module):
    """An encoder or a decoder. The CPU's and the tiled networks walk its `layers` too."""

    conv_in: Conv
    norm_out: GroupNorm
    conv_out: Conv

    def layers(self) -> list[Layer]:
        raise NotImplementedError

    def __call__(self, given: jax.Array) -> jax.Array:
        x = self.conv_in(given)
        for layer in self.layers():
            x = layer.adapted(x, given) if isinstance(layer, AdaptiveNorm) else layer(x)
        return self.conv_out(jax.nn.silu(self.norm_out(x)))


class Encoder(Network):
    def __init__(self, shape: Architecture, outputs: int, *, rngs: nnx.Rngs) -> None:
        inputs, is_taming = (shape.stem_width, *shape.widths[:-1]), shape.layout == "taming"
        self.conv_in = Conv(3, shape.stem_width, 3, has_bias=is_taming, rngs=rngs)
        self.down = nnx.List([Level(shape, i, width, up=False, rngs=rngs) for i, width in enumerate(inputs)])
        self.mid = (Middle if is_taming else PlainMiddle)(shape, shape.widths[-1], rngs=rngs)
        self.norm_out = GroupNorm(shape.widths[-1], shape.norm_groups)
        self.conv_out = Conv(shape.widths[-1], outputs, 3 if is_taming else 1, rngs=rngs)

    def layers(self) -> list[Layer]:
        return [*(layer for level in self.down for layer in level.layers()), *self.mid.layers()]


class Decoder(Network):
    def __init__(self, shape: Architecture, *, rngs: nnx.Rngs) -> None:
        widths = shape.up_widths
        inputs = (*widths[1:], widths[-1])
        self.conv_in = Conv(shape.z_channels, widths[-1], 3, rngs=rngs)
        self.mid = (Middle if shape.layout == "taming" else PlainMiddle)(shape, widths[-1], rngs=rngs)
        adapted = inputs if shape.layout == "magvit2" else ()
        self.adaptive = nnx.List([AdaptiveNorm(width, shape, rngs=rngs) for width in adapted])
        self.up = nnx.List([Level(shape, i, width, up=True, rngs=rngs) for i, width in enumerate(inputs)])
        self.norm_out = GroupNorm(widths[0], shape.norm_groups)
        self.conv_out = Conv(widths[0], 3, 3, rngs=rngs)

    def layers(self) -> list[Layer]:
        levels = [[*self.adaptive[i : i + 1], *level.layers()] for i, level in enumerate(self.up)]
        return [*self.mid.layers(), *(layer for level in reversed(levels) for layer in level)]


class Autoencoder(nnx.Module):
    """Pixels -> `encode` -> latents -> `quantize.encode` -> codes, and back by the two `decode`s."""

    def __init__(self, architecture: Architecture, *, rngs: nnx.Rngs) -> None:
        z, embed = architecture.z_channels, architecture.embed_dim
        moments = 1 if architecture.discrete else 2
        self.architecture = architecture
        self.encoder = Encoder(architecture, moments * z, rngs=rngs)
        self.quant_conv = (
            Conv(moments * z, moments * embed, 1, rngs=rngs) if architecture.quant_conv else None
        )
        self.quantize = QUANTIZERS[architecture.quantizer](architecture, rngs)
        self.post_quant_conv = Conv(embed, z, 1, rngs=rngs) if architecture.post_quant_conv else None
        self.decoder = Decoder(architecture, rngs=rngs)

    def encode(self, pixels: jax.Array) -> jax.Array:
        """Scaled pixels `[n, H, W, 3]` -> latents `[n, h, w, embed_dim]`, or twice as wide for KL."""
        x = self.encoder(pixels)
        return x if self.quant_conv is None else self.quant_conv(x)

    def decode(self, latents: jax.Array) -> jax.Array:
        """Latents `[n, h, w, embed_dim]` -> scaled pixels `[n, H, W, 3]`, not clipped."""
        return self.decoder(latents if self.post_quant_conv is None else self.post_quant_conv(latents))
