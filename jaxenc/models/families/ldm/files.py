"""Reads this family's checkpoints into weights under taming's names, and fills in what they don't state."""

import dataclasses
import re

import numpy as np

from jaxenc.errors import RequestError
from jaxenc.format.normalization import Statistics
from jaxenc.models.families.ldm import configs, names, shapes
from jaxenc.models.families.ldm.architecture import Architecture
from jaxenc.models.loading.checkpoints import LazyWeights
from jaxenc.models.loading.checkpoints.checkpoint import Checkpoint, Family, WeightsFile
from jaxenc.models.loading.checkpoints.configs import DESCRIBE_IT, ModelConfig
from jaxenc.models.loading.checkpoints.names import Naming, model_names, refuse_misfits
from jaxenc.models.loading.checkpoints.shapes import build_architecture
from jaxenc.models.loading.presets import PRESETS

_BATCH_NORM = ("bn.running_mean", "bn.running_var")
_SD_WIDTHS = (128, 256, 512, 512)
"""Of the autoencoders of SD, SDXL, SD3 and FLUX, which all have 32 norm groups."""
_FLUX1 = PRESETS["flux1-vae"]

_DENOISER = re.compile(r"(^|\.)(diffusion_model|conditioner|text_encoders|unet|double_blocks|joint_blocks)\.")
_WHOLE_CHECKPOINTS = (
    # A weight that only this model has; its latents' channels, scale and shift; its resolution.
    (r"cond_stage_model\.transformer\.(text_model\.)?embeddings\.", 4, 0.18215, None, 512),  # SD 1
    (r"conditioner\.embedders\.[01]\.model\.", 4, PRESETS["sdxl-vae"].scale, None, 1024),
    (r"joint_blocks\.", 16, 1.5305, 0.0609, 1024),  # SD3
    (r"double_blocks\.", 16, _FLUX1.scale, _FLUX1.shift, 1024),
)
_OTHER_LATENTS = re.compile(r"(^|\.)edm_mean$")
"""Playground 2.5 is SDXL but for its normalisation."""
_BESIDE_IBQ = re.compile(r"model_ema\.quantizeembeddingweight$|transformer\.class_emb\.")
"""The average of its codebook, or its transformer's classes."""


def read_checkpoint(file: WeightsFile, stated: ModelConfig) -> Checkpoint:
    kept = [name for name in model_names(file.stored, file.prefix) if name != "bn.num_batches_tracked"]
    names.refuse_unsupported(kept)
    naming = names.detect_naming(kept)
    layout = naming.style if naming.style in ("maskgit", "magvit2") else "taming"
    quantizer = "lfq" if layout == "magvit2" else stated.architecture.get("quantizer")
    if quantizer in configs.AVERAGED_QUANTIZERS and stated.details.get("use_ema", True):
        file = _with_averaged_weights(file, kept)
    weights = file.read_floats(kept, naming)
    for name, array in weights.items():
        if array.ndim == 2 and (".attn" in name or ".adaptive." in name):  # A matrix is a 1x1 convolution.
            weights[name] = array[:, :, None, None]
    batch_norm = {name: weights.pop(name) for name in _BATCH_NORM if name in weights}
    inferred = shapes.infer_architecture(weights, layout) | {
        "normalized_codebook": naming.style == "llamagen"
    }
    architecture = _architecture(inferred | dict(stated.architecture))
    if batch_norm or "batch_norm" in stated.details:
        stated = _with_batch_norm(stated, batch_norm, architecture.embed_dim)
    # A diffusion model that was trained with `scale_by_std` holds the scale that it measured.
    if read_scale := file.stored.get(file.prefix.removesuffix("first_stage_model.") + "scale_factor"):
        stated = stated.with_scale(read_scale().item(), stated.shift)
    config = dataclasses.replace(stated, ambiguity=_ambiguity(file.stored, stated, architecture, naming))
    if not architecture.discrete:
        config = _with_denoiser(config, file.stored, architecture.embed_dim)
    config = _with_conventions(config, architecture, naming, file)
    return Checkpoint(file.label, weights, naming, architecture, config)


def _with_averaged_weights(file: WeightsFile, names: list[str]) -> WeightsFile:
    """With the weights' moving averages in their place, if it has any. Their names have lost their dots."""
    averages = {name: f"{file.prefix}model_ema.{name.replace('.', '')}" for name in names}
    missing = [average for average in averages.values() if average not in file.stored]
    if len(missing) == len(averages):
        return file
    refuse_misfits("its moving average is incomplete", missing=missing)
    replaced = {file.prefix + name: file.stored[average] for name, average in averages.items()}
    return file._replace(stored={**file.stored, **replaced})


def _architecture(fields: dict[str, object]) -> Architecture:
    try:
        return build_architecture(Architecture, fields)
    except RequestError as error:
        if "norm groups" in str(error) and "norm_groups" not in fields:
            raise RequestError(f"{error} Weights don't show the number of groups: {DESCRIBE_IT}.") from error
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


def _with_denoiser(config: ModelConfig, stored: LazyWeights, channels: int) -> ModelConfig:
    """In a whole checkpoint the latents' scale and size belong to the denoiser, and no weight holds them."""
    if not any(_DENOISER.search(name) for name in stored):
        return config
    has_scale = config.normalization.is_known and "normalization" not in config.guesses
    for sign, latents, scale, shift, resolution in _WHOLE_CHECKPOINTS:
        matches = latents == channels and any(re.search(sign, name) for name in stored)
        if matches and not any(map(_OTHER_LATENTS.search, stored)):
            config = config if has_scale else config.with_scale(scale, shift)
            return dataclasses.replace(config, resolution=config.resolution or resolution)
    if has_scale or config.label:
        return config
    return dataclasses.replace(
        config,
        ambiguity="it holds a denoiser that isn't SD 1's, SDXL's, SD3's or FLUX.1's, so the scale of its "
        "latents is unknown",
    )


def _ambiguity(stored: LazyWeights, stated: ModelConfig, shape: Architecture, naming: Naming) -> str | None:
    # IBQ has taming's names. Its published models have 4 blocks a level.
    is_like_ibq = shape.res_blocks == 4 or any(map(_BESIDE_IBQ.search, stored))
    is_like_taming = (naming.style, shape.quantizer) == ("taming", "vq")
    if is_like_taming and is_like_ibq and "quantizer" not in stated.architecture:
        return (
            "its weights could be IBQ's or taming's, which give other codes, and no config says which. "
            "For IBQ such a file is `{jaxenc_model: 1, architecture: {quantizer: ibq}}`; taming's has `vq`"
        )
    is_published = not shape.discrete and shape.widths == _SD_WIDTHS
    if naming.style == "diffusers" and not stated.label and not is_published:
        return "its config.json is missing, and diffusers' weights show neither norm groups nor pixel range"
    return None


def _with_conventions(
    config: ModelConfig, shape: Architecture, naming: Naming, file: WeightsFile
) -> ModelConfig:
    """What the publishers of these files fix in their code."""
    if config.pixel_range is None and file.format == "Flax msgpack" and naming.style == "taming":
        config = config.guessing_range("unit", "DALL·E mini feeds that to vqgan-jax's files")
    if config.pixel_range is None and shape.layout == "maskgit":
        config = config.guessing_range("unit", "MaskGIT takes that")
    # SD3's has the same shape and another scale, so the file's name has to agree too.
    is_flux1 = file.name == "ae.safetensors" and shape.embed_dim == 16 and not shape.quant_conv
    if is_flux1 and not shape.discrete and not config.normalization.is_known:
        config = config.with_scale(_FLUX1.scale, _FLUX1.shift).guessing(
            "normalization",
            f"FLUX.1's scale {_FLUX1.scale} and shift {_FLUX1.shift}, from the file's name and shape",
        )
    return config


_ANCHOR = re.compile(r"(|.*\.)(?:encoder|decoder)\.conv_(?:in|out)\.weight")
FAMILY = Family("ldm", _ANCHOR, tuple(configs.DIFFUSERS_QUANTIZERS), configs.read_config, read_checkpoint)
