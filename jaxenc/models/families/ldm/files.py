"""Reads this family's checkpoints into weights under taming's names, and fills in what they don't state."""

import dataclasses
import re

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.format.normalization import Statistics
from jaxenc.models.checkpoints import LazyWeights
from jaxenc.models.checkpoints.configs import ModelConfig
from jaxenc.models.checkpoints.names import Naming, model_names
from jaxenc.models.checkpoints.reader import Checkpoint, Origin, read_floats
from jaxenc.models.families.ldm import configs, names, shapes
from jaxenc.models.families.ldm.architecture import Architecture
from jaxenc.models.presets import PRESETS

ANCHOR = re.compile(r"(|.*\.)(?:encoder|decoder)\.conv_(?:in|out)\.weight")
DIFFUSERS_CLASSES = tuple(configs.DIFFUSERS_QUANTIZERS)
read_config = configs.read_config

_BATCH_NORM = ("bn.running_mean", "bn.running_var")


def read_checkpoint(stored: LazyWeights, prefix: str, stated: ModelConfig, origin: Origin) -> Checkpoint:
    kept = [name for name in model_names(stored, prefix) if name != "bn.num_batches_tracked"]
    names.refuse_unsupported(kept)
    naming = names.detect_naming(kept)
    weights = read_floats(stored, prefix, kept, naming)
    for name, array in weights.items():
        if array.ndim == 2 and ".attn" in name:  # diffusers has matrices where others have 1x1 convolutions.
            weights[name] = array[:, :, None, None]
    batch_norm = {name: weights.pop(name) for name in _BATCH_NORM if name in weights}
    inferred = shapes.infer_architecture(weights) | {"normalized_codebook": naming.style == "llamagen"}
    architecture = _architecture(inferred | dict(stated.architecture))
    if batch_norm or "batch_norm" in stated.details:
        stated = _with_batch_norm(stated, batch_norm, architecture.embed_dim)
    # A diffusion model that was trained with `scale_by_std` holds the scale that it measured.
    if read_scale := stored.get(prefix.removesuffix("first_stage_model.") + "scale_factor"):
        stated = stated.with_scale(read_scale().item(), stated.shift)
    config = _with_guesses(stated, architecture, naming, origin)
    return Checkpoint(
        label=origin.label, weights=weights, naming=naming, architecture=architecture, config=config
    )


def _architecture(fields: dict[str, object]) -> Architecture:
    try:
        return Architecture.from_json(fields)
    except TypeError as error:
        raise RequestError(f"a setting of the architecture has the wrong type ({error}).") from error
    except RequestError as error:
        if "norm groups" in str(error) and "norm_groups" not in fields:
            raise RequestError(
                f"{error} Weights don't show the number of groups: state it in a config file, and pass that"
                " as --model_config (`config=` in Python)."
            ) from error
        raise


def _with_batch_norm(stated: ModelConfig, arrays: dict[str, np.ndarray], channels: int) -> ModelConfig:
    """FLUX.2's trainers pack latents into patches, and normalise those with a batch norm's statistics."""
    patch, epsilon = stated.details.get("batch_norm", (configs.FLUX2_PATCH, configs.FLUX2_EPSILON))
    shape = (channels * patch[0] * patch[1],)
    for name in _BATCH_NORM:
        if name not in arrays:
            raise RequestError(f"missing weights: {name}.")
        if arrays[name].shape != shape:
            raise RequestError(f"misshapen weights: {name} is {arrays[name].shape} and should be {shape}.")
    mean, variance = (arrays[name].astype(float) for name in _BATCH_NORM)
    if (variance + epsilon <= 0).any():
        raise RequestError("bn.running_var holds a variance that isn't positive.")
    if stated.normalization.is_known:
        return stated
    std = np.sqrt(variance + epsilon)
    return dataclasses.replace(
        stated, statistics=Statistics(tuple(mean.tolist()), tuple(std.tolist()), 1.0, patch)
    )


def _with_guesses(config: ModelConfig, shape: Architecture, naming: Naming, origin: Origin) -> ModelConfig:
    """A local copy has no preset, so what a preset would say is told from the signs that the files carry."""
    if not origin.has_config:
        config = config.guessing("norm_groups", f"{shape.norm_groups} norm groups, since there is no config")
    if config.pixel_range is None and origin.file_format == "Flax msgpack" and naming.style == "taming":
        config = config.guessing_range("unit", "DALL·E mini feeds that to vqgan-jax's files")
    if config.pixel_range is None and shape.discrete and naming.style == "diffusers":
        if not origin.has_config and not shape.mid_attention and not shape.attention_levels:
            config = config.guessing_range("unit", "a VQModel without attention looks like aMUSEd's")
        else:
            config = config.guessing_range("signed", "most VQModels take that, though aMUSEd's doesn't")
    # SD3's has the same shape and another scale, so the file's name has to agree too.
    is_flux1 = origin.file_name == "ae.safetensors" and shape.embed_dim == 16 and not shape.quant_conv
    if is_flux1 and not shape.discrete and not config.normalization.is_known:
        flux1 = PRESETS["flux1-vae"]
        config = config.with_scale(flux1.scale, flux1.shift).guessing(
            "normalization",
            f"FLUX.1's scale {flux1.scale} and shift {flux1.shift}, from the file's name and shape",
        )
    return config
