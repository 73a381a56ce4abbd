"""The shape of an autoencoder, as plain data. Importing this module doesn't import JAX."""

import dataclasses
from typing import Any, ClassVar, Literal, get_args

from jaxenc.errors import RequestError

QuantizerKind = Literal["vq", "gumbel", "ibq", "lfq", "kl"]
Layout = Literal["taming", "maskgit", "magvit2"]

_ALWAYS_HASHED = (
    "stem_width", "widths", "res_blocks", "attention_levels", "mid_attention", "z_channels", "embed_dim",
    "quantizer", "codebook_size", "normalized_codebook", "quant_conv", "post_quant_conv", "norm_groups",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that decides an `Autoencoder`'s weights. The defaults are taming's f16 with 16,384 codes.

    Levels count from the pixels inwards, and each but the last halves the height and the width.
    """

    family: ClassVar[str] = "ldm"
    causal: ClassVar[bool] = False
    time_stride: ClassVar[int] = 1

    stem_width: int = 128
    """Channels after the encoder's first convolution: taming's `ch`."""
    widths: tuple[int, ...] = (128, 128, 256, 256, 512)
    """Channels of each level: `ch * ch_mult`, or diffusers' `block_out_channels`."""
    decoder_widths: tuple[int, ...] | None = None
    """Where the decoder's differ from the encoder's."""
    res_blocks: int = 2
    """Residual blocks in each level of the encoder. The decoder has one more."""
    attention_levels: tuple[int, ...] = (4,)
    """Levels in which attention follows each residual block."""
    mid_attention: bool = True
    z_channels: int = 256
    """Channels that leave the encoder (twice as many for "kl") and enter the decoder."""
    embed_dim: int = 256
    """Channels of a codebook entry, or of a KL latent."""
    quantizer: QuantizerKind = "vq"
    codebook_size: int = 16384
    """Set to 0 for "kl", which has no codebook."""
    normalized_codebook: bool = False
    """Whether latents and entries are scaled to unit length, as in LlamaGen."""
    quant_conv: bool = True
    post_quant_conv: bool = True
    norm_groups: int = 32
    layout: Layout = "taming"
    """Whose network it is. MaskGIT's and Open-MAGVIT2's have few biases, and a 1x1 convolution ends their
    encoders. Their middle, and each level of their decoders, has `res_blocks` blocks."""

    def __post_init__(self) -> None:
        # Lists arrive from JSON and YAML; tuples keep the value hashable and comparable.
        object.__setattr__(self, "widths", tuple(self.widths))
        decoder_widths = tuple(self.decoder_widths or self.widths)
        object.__setattr__(self, "decoder_widths", None if decoder_widths == self.widths else decoder_widths)
        object.__setattr__(self, "attention_levels", tuple(sorted(set(self.attention_levels))))
        if self.quantizer == "kl":
            object.__setattr__(self, "codebook_size", 0)
        if problem := self._problem():
            raise RequestError(f"Unsupported architecture: {problem}.")

    def _problem(self) -> str | None:
        if self.quantizer not in get_args(QuantizerKind):
            return f"the quantizer is {self.quantizer!r}, not {' or '.join(get_args(QuantizerKind))}"
        if self.layout not in get_args(Layout):
            return f"the layout is {self.layout!r}, not {' or '.join(get_args(Layout))}"
        if self.quantizer == "lfq" and not 2**31 >= self.codebook_size == 2**self.embed_dim:
            return f"the signs of {self.embed_dim} channels can't stand for {self.codebook_size} codes"
        if self.layout != "taming" and (self.attention_levels or self.mid_attention):
            return f"a {self.layout} network has no attention"
        if not self.widths:
            return "it has no levels"
        for name in ("stem_width", "res_blocks", "z_channels", "embed_dim", "norm_groups"):
            if getattr(self, name) < 1:
                return f"{name} is {getattr(self, name)}, and must be at least 1"
        if self.discrete and self.codebook_size < 1:
            return f"codebook_size is {self.codebook_size}, and must be at least 1"
        if len(self.up_widths) != len(self.widths):
            return f"the encoder has {len(self.widths)} levels, and the decoder {len(self.up_widths)}"
        for width in (self.stem_width, *self.widths, *self.up_widths):
            if width < 1 or width % self.norm_groups:
                return f"a width of {width} doesn't divide into {self.norm_groups} norm groups"
        if not set(self.attention_levels) <= set(range(len(self.widths))):
            return f"attention at levels {self.attention_levels}, but only {len(self.widths)} levels"
        if self.z_channels != self.embed_dim and not (self.quant_conv and self.post_quant_conv):
            return f"no convolution joins z_channels {self.z_channels} to embed_dim {self.embed_dim}"
        if self.normalized_codebook and self.quantizer != "vq":
            return "only a vq codebook can be normalised"
        return None

    @property
    def stride(self) -> int:
        """Pixels to a code, along one side."""
        return 1 << (len(self.widths) - 1)

    @property
    def discrete(self) -> bool:
        """True if encoding gives codes, False if it gives moments."""
        return self.quantizer != "kl"

    @property
    def up_widths(self) -> tuple[int, ...]:
        """Channels of each of the decoder's levels."""
        return self.decoder_widths or self.widths

    def live_values(self, height: int, width: int, *, clip: bool) -> int:
        """Three of the largest activation, which has 2**23 values for f16 at 256 px."""
        channels = max(self.stem_width, *(w >> 2 * level for level, w in enumerate(self.widths)))
        return 3 * height * width * channels

    def hashed_settings(self) -> dict[str, Any]:
        """A newer field counts only where it isn't at its default, which must mean what older models do."""
        return {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.name in _ALWAYS_HASHED or getattr(self, field.name) != field.default
        }

    def to_json(self) -> dict[str, Any]:
        fields = self.hashed_settings()
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}
