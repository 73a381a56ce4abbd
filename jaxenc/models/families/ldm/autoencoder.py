"""The convolutional autoencoder that VQGAN, LDM, Stable Diffusion, FLUX and LlamaGen share.

Attributes carry taming's names, so a checkpoint's keys are paths into the module. Arrays are
`[n, height, width, channels]` and kernels `[height, width, in, out]`.
"""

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


class ResnetBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, groups: int, *, rngs: nnx.Rngs) -> None:
        self.norm1 = GroupNorm(inputs, groups)
        self.conv1 = Conv(inputs, outputs, 3, rngs=rngs)
        self.norm2 = GroupNorm(outputs, groups)
        self.conv2 = Conv(outputs, outputs, 3, rngs=rngs)
        self.nin_shortcut = Conv(inputs, outputs, 1, rngs=rngs) if inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.conv1(jax.nn.silu(self.norm1(x)))
        h = self.conv2(jax.nn.silu(self.norm2(h)))
        return h + (x if self.nin_shortcut is None else self.nin_shortcut(x))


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
    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(width, width, 3, stride=2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x)


class Upsample(nnx.Module):
    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.conv = Conv(width, width, 3, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x.repeat(2, axis=1).repeat(2, axis=2))


Layer = ResnetBlock | AttnBlock | Downsample | Upsample


class Level(nnx.Module):
    """The blocks at one resolution, then the step to the next: down in the encoder, up in the decoder."""

    def __init__(self, shape: Architecture, index: int, inputs: int, *, up: bool, rngs: nnx.Rngs) -> None:
        width, groups = (shape.up_widths if up else shape.widths)[index], shape.norm_groups
        count = shape.res_blocks + up
        attentions = count if index in shape.attention_levels else 0
        self.block = nnx.List(
            [ResnetBlock(width if i else inputs, width, groups, rngs=rngs) for i in range(count)]
        )
        self.attn = nnx.List([AttnBlock(width, groups, rngs=rngs) for _ in range(attentions)])
        self.downsample = Downsample(width, rngs=rngs) if not up and index < len(shape.widths) - 1 else None
        self.upsample = Upsample(width, rngs=rngs) if up and index > 0 else None

    def layers(self) -> Iterator[Layer]:
        for i, block in enumerate(self.block):
            yield block
            yield from self.attn[i : i + 1]
        yield from filter(None, (self.downsample, self.upsample))


class Middle(nnx.Module):
    def __init__(self, shape: Architecture, width: int, *, rngs: nnx.Rngs) -> None:
        groups = shape.norm_groups
        self.block_1 = ResnetBlock(width, width, groups, rngs=rngs)
        self.attn_1 = AttnBlock(width, groups, rngs=rngs) if shape.mid_attention else None
        self.block_2 = ResnetBlock(width, width, groups, rngs=rngs)

    def layers(self) -> Iterator[Layer]:
        yield from filter(None, (self.block_1, self.attn_1, self.block_2))


class Network(nnx.Module):
    """An encoder or a decoder. The CPU's and the tiled networks walk its `layers` too."""

    conv_in: Conv
    norm_out: GroupNorm
    conv_out: Conv

    def layers(self) -> list[Layer]:
        raise NotImplementedError

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.conv_in(x)
        for layer in self.layers():
            x = layer(x)
        return self.conv_out(jax.nn.silu(self.norm_out(x)))


class Encoder(Network):
    def __init__(self, shape: Architecture, outputs: int, *, rngs: nnx.Rngs) -> None:
        inputs = (shape.stem_width, *shape.widths[:-1])
        self.conv_in = Conv(3, shape.stem_width, 3, rngs=rngs)
        self.down = nnx.List([Level(shape, i, width, up=False, rngs=rngs) for i, width in enumerate(inputs)])
        self.mid = Middle(shape, shape.widths[-1], rngs=rngs)
        self.norm_out = GroupNorm(shape.widths[-1], shape.norm_groups)
        self.conv_out = Conv(shape.widths[-1], outputs, 3, rngs=rngs)

    def layers(self) -> list[Layer]:
        return [*(layer for level in self.down for layer in level.layers()), *self.mid.layers()]


class Decoder(Network):
    def __init__(self, shape: Architecture, *, rngs: nnx.Rngs) -> None:
        widths = shape.up_widths
        inputs = (*widths[1:], widths[-1])
        self.conv_in = Conv(shape.z_channels, widths[-1], 3, rngs=rngs)
        self.mid = Middle(shape, widths[-1], rngs=rngs)
        self.up = nnx.List([Level(shape, i, width, up=True, rngs=rngs) for i, width in enumerate(inputs)])
        self.norm_out = GroupNorm(widths[0], shape.norm_groups)
        self.conv_out = Conv(widths[0], 3, 3, rngs=rngs)

    def layers(self) -> list[Layer]:
        return [*self.mid.layers(), *(layer for level in reversed(self.up) for layer in level.layers())]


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
