"""Finds the autoencoder among a file's weights, and translates its names to taming's and back."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from typing import Literal

from jaxenc.errors import RequestError

_ANCHOR = re.compile(r"(|.*\.)(?:encoder|decoder)\.conv_(?:in|out)\.weight")

# What training leaves beside the model. Anything else must be a weight that we use.
_TRAINING_STATE = re.compile(
    r"(loss|loss_fn|lpips|perceptual_loss|discriminator|(model_)?ema(_model)?|optimizer)\..*"
    r"|colorize|global_step|epoch"
    r"|quantize\.(codebook_used|embedding\.(cluster_size|embed_avg))"
)

_UNSUPPORTED = {
    r"\.conv_[yb]\.": "MoVQ's spatial norm",
    r"\.to_qkv\.": "linear attention",
    r"^quantize\.used$": "a remapped codebook",
    r"\.running_mean$": "batch norm",
}


@dataclasses.dataclass(frozen=True)
class Naming:
    """One family's names, as pairs of fragments: theirs, then taming's."""

    family: Literal["taming", "diffusers", "llamagen"]
    pairs: tuple[tuple[str, str], ...] = ()

    def to_taming(self, name: str) -> str:
        for theirs, ours in self.pairs:
            name = name.replace(theirs, ours)
        return name

    def from_taming(self, name: str) -> str:
        for theirs, ours in reversed(self.pairs):
            name = name.replace(ours, theirs)
        return name


def find_prefix(names: Collection[str]) -> str:
    """What precedes `encoder.` in the autoencoder's names, such as `state_dict.first_stage_model.`."""
    found = sorted({match[1] for name in names if (match := _ANCHOR.fullmatch(name))})
    if not found:
        contents = f"its weights are {some(names)}" if names else "it has no weights at all"
        raise RequestError(f"it holds no supported autoencoder (no encoder.conv_in.weight); {contents}.")
    # A conditioning stage encodes masks or depth, and LlamaGen extracts its codes with `model`, not `ema`.
    for second_choice in (r"cond_stage", r"(\b|_)ema(\b|_)"):
        found = [prefix for prefix in found if not re.search(second_choice, prefix)] or found
    if len(found) > 1:
        raise RequestError(f"it holds several autoencoders, under {some(found)} Save the one you want alone.")
    return found[0]


def model_names(names: Iterable[str], prefix: str) -> list[str]:
    """The names under `prefix`, without it and without training state."""
    inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    kept = [name for name in inside if not _TRAINING_STATE.fullmatch(name)]
    for sign, feature in _UNSUPPORTED.items():
        if name := next((name for name in kept if re.search(sign, name)), None):
            raise RequestError(f"unsupported architecture: {feature} (it has {name}).")
    return kept


def detect_naming(names: Collection[str]) -> Naming:
    text = "\n".join(names)
    levels = 1 + max(map(int, re.findall(r"\.(?:down|up|conv)_blocks\.(\d+)\.", text)), default=0)
    if ".conv_blocks." in text:
        return Naming("llamagen", (*_inwards("conv_blocks", levels), *_LLAMAGEN))
    if ".resnets." in text:
        attention = _OLD_ATTENTION if re.search(r"\.(query|proj_attn)\.", text) else _NEW_ATTENTION
        return Naming("diffusers", (*_inwards("up_blocks", levels), *_DIFFUSERS, *attention))
    return Naming("taming")


def _inwards(blocks: str, levels: int) -> list[tuple[str, str]]:
    """Others number the decoder's levels in the order they run; taming numbers them from the pixels."""
    return [(f"decoder.{blocks}.{i}.", f"decoder.up.{levels - 1 - i}.") for i in range(levels)]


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


def some(items: Iterable[str], count: int = 5) -> str:
    """The first few of a list that may be long, for a message."""
    listed = list(items)
    rest = f" and {len(listed) - count} more" if len(listed) > count else ""
    return ", ".join(listed[:count]) + rest
