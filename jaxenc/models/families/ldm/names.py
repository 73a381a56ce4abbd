"""The names that diffusers and other publishers give the weights, paired with taming's."""

import re
from collections.abc import Collection

from jaxenc.errors import RequestError
from jaxenc.models.loading.checkpoints.names import Naming

_UNSUPPORTED = {
    r"\.conv_[yb]\.": "MoVQ's spatial norm",
    r"\.to_qkv\.": "linear attention",
    r"^quantize\.used$": "a remapped codebook",
    r"(?<!^bn)\.running_mean$": "batch norm",
}


def refuse_unsupported(names: Collection[str]) -> None:
    for sign, feature in _UNSUPPORTED.items():
        if name := next((name for name in names if re.search(sign, name)), None):
            raise RequestError(f"unsupported architecture: {feature} (it has {name}).")


def detect_naming(names: Collection[str]) -> Naming:
    text = "\n".join(names)
    levels = 1 + max(map(int, re.findall(r"\.(?:down|up|conv)_blocks\.(\d+)\.", text)), default=0)
    if ".conv_blocks." in text:
        return Naming("llamagen", (*_inwards("conv_blocks", levels), *_LLAMAGEN))
    if ".mid.0." in text:
        return Naming("maskgit", _MASKGIT)
    if ".mid_block.0." in text:
        return Naming("magvit2", _MAGVIT2)
    if ".resnets." in text:
        attention = _OLD_ATTENTION if re.search(r"\.(query|proj_attn)\.", text) else _NEW_ATTENTION
        return Naming("diffusers", (*_inwards("up_blocks", levels), *_DIFFUSERS, *attention))
    return Naming(
        "taming", _FLUX2 if "encoder.quant_conv." in text or "decoder.post_quant_conv." in text else ()
    )


def _inwards(blocks: str, levels: int) -> list[tuple[str, str]]:
    """Others number the decoder's levels in the order they run; taming numbers them from the pixels."""
    return [(f"decoder.{blocks}.{i}.", f"decoder.up.{levels - 1 - i}.") for i in range(levels)]


_FLUX2 = (("^encoder.quant_conv.", "^quant_conv."), ("^decoder.post_quant_conv.", "^post_quant_conv."))
_MASKGIT = ((".mid.", ".mid.block."), (".upsample_conv.", ".upsample.conv."))
_MAGVIT2 = (
    (".mid_block.", ".mid.block."),
    (".downsample.", ".downsample.conv."),
    (".upsample.conv1.", ".upsample.conv."),
)
_LLAMAGEN = (
    ("encoder.conv_blocks.", "encoder.down."),
    (".res.", ".block."),
    (".mid.0.", ".mid.block_1."),
    (".mid.1.", ".mid.attn_1."),
    (".mid.2.", ".mid.block_2."),
)
_DIFFUSERS = (
    (".down_blocks.", ".down."),
    (".mid_block.resnets.0.", ".mid.block_1."),
    (".mid_block.attentions.0.", ".mid.attn_1."),
    (".mid_block.resnets.1.", ".mid.block_2."),
    (".resnets.", ".block."),
    (".attentions.", ".attn."),
    (".downsamplers.0.", ".downsample."),
    (".upsamplers.0.", ".upsample."),
    (".conv_shortcut.", ".nin_shortcut."),
    (".conv_norm_out.", ".norm_out."),
    (".group_norm.", ".norm."),
)
_NEW_ATTENTION = ((".to_q.", ".q."), (".to_k.", ".k."), (".to_v.", ".v."), (".to_out.0.", ".proj_out."))
_OLD_ATTENTION = ((".query.", ".q."), (".key.", ".k."), (".value.", ".v."), (".proj_attn.", ".proj_out."))
