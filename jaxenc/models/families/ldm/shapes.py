"""What the names and shapes of weights say about their architecture."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.models.loading.checkpoints import shapes
from jaxenc.models.loading.checkpoints.shapes import vote


def infer_architecture(weights: Mapping[str, np.ndarray], layout: str) -> dict[str, Any]:
    """The `Architecture` fields that weights under taming's names show."""
    _refuse_other_inputs(weights)

    def matching(pattern: str) -> list[re.Match[str]]:
        return [match for name in weights if (match := re.match(pattern, name))]

    def numbers(pattern: str) -> set[int]:
        return {int(match[1]) for match in matching(pattern)}

    sizes = functools.partial(shapes.sizes, weights)
    level = r"(?:encoder\.down|decoder\.up)\."
    levels = range(1 + max(numbers(level + r"(\d+)"), default=0))

    def widths(part: str) -> list[int]:
        """Where a level is missing from the encoder or the decoder, the other one's stands in."""
        convolutions = r"{}{}\.block\.\d+\.conv"
        return [
            vote(f"level {i}", sizes(convolutions.format(part, i)) or sizes(convolutions.format(level, i)))
            for i in levels
        ]

    # A KL encoder gives a mean and a variance for each channel that its decoder takes.
    leaving, entering = sizes(r"encoder\.conv_out\."), sizes(r"decoder\.conv_in\.", 1)
    single = bool(entering) and entering[0] in leaving
    quantizer = "gumbel" if matching(r"quantize\.(proj|embed)\.") else "vq"
    if not matching(r"quantize\.") and not single:
        quantizer = "kl"
    quantizer = "lfq" if layout == "magvit2" else quantizer
    moments = 2 if quantizer == "kl" else 1
    z_channels = sizes(r"encoder\.conv_out\.", 0, moments) + entering + sizes(r"post_quant_conv\.")
    embed_dim = sizes(r"quant_conv\.", 0, moments) + sizes(r"(post_quant_conv|quantize)\.", 1)
    codebook = sizes(r"quantize\.(embedding|embed|proj)\.")
    codebook = [2**bits for bits in z_channels] if quantizer == "lfq" else codebook
    stem = sizes(r"encoder\.(conv_in|down\.0\.block\.0\.norm1)\.")
    blocks = [1 + i for i in numbers(r"encoder\.down\.\d+\.block\.(\d+)")]
    blocks += numbers(r"decoder\.up\.\d+\.block\.(\d+)")
    # Models have both of these convolutions or neither, unless diffusers' config says otherwise.
    joined = bool(matching(r"(post_)?quant_conv\."))
    return {
        "stem_width": vote("encoder.conv_in", stem),
        "widths": widths(r"encoder\.down\."),
        "decoder_widths": widths(r"decoder\.up\."),
        "res_blocks": max(blocks, default=1),
        "attention_levels": numbers(level + r"(\d+)\.attn\."),
        "mid_attention": bool(matching(r"\w+\.mid\.attn_1\.")),
        "z_channels": vote("encoder.conv_out", z_channels),
        "embed_dim": vote("quant_conv", embed_dim or z_channels),
        "quantizer": quantizer,
        "codebook_size": 0 if quantizer == "kl" else vote("quantize.embedding.weight", codebook),
        "quant_conv": joined,
        "post_quant_conv": joined,
        "layout": layout,
    }


def _refuse_other_inputs(weights: Mapping[str, np.ndarray]) -> None:
    for name, axis, setting in (("encoder.conv_in", 1, "in_channels"), ("decoder.conv_out", 0, "out_ch")):
        shape = np.shape(weights.get(f"{name}.weight", ()))
        if len(shape) == 5:
            raise RequestError(
                f"unsupported architecture: {name}.weight is a 3-D convolution, and the model isn't Wan's."
            )
        if len(shape) == 4 and shape[axis] != 3:
            raise RequestError(
                f"unsupported architecture: {setting} is {shape[axis]}, and only RGB's 3 is supported"
                f" ({name}.weight has shape {shape})."
            )
