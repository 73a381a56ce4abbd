"""Reads Wan's checkpoints, in diffusers' layout or as their publishers' single files."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxenc.models.families.wan import names, shapes
from jaxenc.models.families.wan.architecture import Architecture
from jaxenc.models.families.wan.statistics import BY_CHANNELS
from jaxenc.models.loading.checkpoints.checkpoint import Checkpoint, Family, WeightsFile
from jaxenc.models.loading.checkpoints.configs import ModelConfig, integers, number, statistics
from jaxenc.models.loading.checkpoints.names import model_names
from jaxenc.models.loading.checkpoints.shapes import build_architecture

_ANCHOR = re.compile(r"(|.*\.)(?:encoder|decoder)\.(?:norm_out|head\.0)\.gamma")
_DIFFUSERS_CLASSES = ("AutoencoderKLWan", "AutoencoderKLQwenImage")


def read_config(settings: dict[str, Any]) -> ModelConfig | None:
    if settings.get("_class_name") not in _DIFFUSERS_CLASSES and (
        "_class_name" in settings or "temperal_downsample" not in settings
    ):
        return None
    fields = integers(
        settings, stem_width="base_dim", res_blocks="num_res_blocks", embed_dim="z_dim", patch="patch_size"
    )
    if "stem_width" in fields and "dim_mult" in settings:
        decoder_width = int(settings.get("decoder_base_dim") or fields["stem_width"])
        fields["widths"] = [fields["stem_width"] * int(factor) for factor in settings["dim_mult"]]
        fields["decoder_widths"] = [decoder_width * int(factor) for factor in settings["dim_mult"]]
    if "temperal_downsample" in settings:  # diffusers' spelling.
        fields["time_levels"] = [
            level for level, halves in enumerate(settings["temperal_downsample"]) if halves
        ]
    if "is_residual" in settings:
        fields["level_shortcuts"] = bool(settings["is_residual"])
    config = ModelConfig(architecture=fields, statistics=statistics(settings))
    if settings.get("_class_name") == "AutoencoderKLQwenImage":
        config = dataclasses.replace(config, takes_first_frame=False)
    if number(settings.get("scaling_factor")) not in (None, 1):
        return config.guessing("scaling_factor", "that scaling_factor is unused, as it is in Wan's pipelines")
    return config


def read_checkpoint(file: WeightsFile, stated: ModelConfig) -> Checkpoint:
    kept = model_names(file.stored, file.prefix)
    outer = names.outer_naming(kept)
    weights = file.read_floats(kept, outer)
    architecture = build_architecture(
        Architecture, shapes.infer_architecture(weights) | dict(stated.architecture)
    )
    naming = names.whole_naming(outer, architecture)
    weights = {naming.to_ours(name): _squeezed(name, weights[outer.to_ours(name)]) for name in kept}
    if not stated.normalization.is_known and architecture.embed_dim in BY_CHANNELS:
        model, published = BY_CHANNELS[architecture.embed_dim]
        stated = dataclasses.replace(stated, statistics=published).guessing(
            "normalization", f"{model}'s published latent statistics, since the files hold none"
        )
    if stated.takes_first_frame is None:  # Wan 2.2's 5B model is given the first latent frame instead.
        stated = dataclasses.replace(stated, takes_first_frame=not architecture.level_shortcuts)
    return Checkpoint(file.label, weights, naming, architecture, stated)


def _squeezed(name: str, weight: np.ndarray) -> np.ndarray:
    """Files give a norm's vector its input's rank, and most 1x1 convolutions an axis of time."""
    if name.endswith(".gamma") and weight.shape[1:] in ((1, 1), (1, 1, 1)):
        return weight.reshape(-1)
    return weight[:, :, 0] if weight.shape[2:] == (1, 1, 1) else weight


FAMILY = Family("wan", _ANCHOR, _DIFFUSERS_CLASSES, read_config, read_checkpoint)
