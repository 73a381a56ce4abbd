"""This family's config files: taming's and LDM's, vqgan-jax's and diffusers'."""

import dataclasses
import re
from typing import Any

from jaxenc.errors import RequestError
from jaxenc.models.loading.checkpoints.configs import (
    DESCRIBE_IT,
    ModelConfig,
    integers,
    number,
    require,
    statistics,
    unknown_class,
)

DIFFUSERS_QUANTIZERS = {
    "AutoencoderKL": "kl",
    "FlaxAutoencoderKL": "kl",
    "AutoencoderKLFlux2": "kl",
    "VQModel": "vq",
}
FLUX2_PATCH, FLUX2_EPSILON = (2, 2), 1e-4
_DIFFUSERS_SCALE = 0.18215
_DIFFUSERS_BLOCKS = {
    "DownEncoderBlock2D",
    "UpDecoderBlock2D",
    "AttnDownEncoderBlock2D",
    "AttnUpDecoderBlock2D",
}


# Others copy these classes' names and weights, and compute something else. So the module counts too.
_LIGHTNING_QUANTIZERS = {
    r"taming\.models\.vqgan\.(VQModel|VQNoDiscModel|EMAVQ)": "vq",
    r"taming\.models\.vqgan\.GumbelVQ": "gumbel",
    r"ldm\.models\.autoencoder\.VQModel(Interface)?": "vq",
    r"(ldm|sgm)\.models\.autoencoder\.AutoencoderKL(InferenceWrapper|ModeOnly)?": "kl",
    r"IBQ\.models\.ibqgan(_pretrain)?\.IBQ": "ibq",
    r"Open_MAGVIT2\.models\.lfqgan(_pretrain)?\.VQModel": "lfq",
}
AVERAGED_QUANTIZERS = ("ibq", "lfq")
"""Their publisher encodes with the moving average of the weights."""
_AVERAGES_BY_DEFAULT = "lfqgan_pretrain.VQModel"
"""The other classes do so only if their config says `use_ema`."""
_CLASS_KEYS = ("target", "class_path", "_target_")
_TAMING_SETTINGS = {
    # Read below, or shown by the weights.
    "ddconfig", "embed_dim", "n_embed", "remap", "ch", "ch_mult", "num_res_blocks", "num_resolutions",
    "z_channels", "double_z", "in_channels", "out_ch", "resolution", "attn_resolutions", "attn_type",
    "use_linear_attn", "tanh_out", "give_pre_end", "resamp_with_conv",
    # Only for training, logging or loading.
    "dropout", "lossconfig", "loss_config", "ckpt_path", "ignore_keys", "image_key", "input_key", "monitor",
    "colorize_nlabels", "sane_index_shape", "kl_weight", "temperature_scheduler_config", "scheduler_config",
    "batch_resize_range", "max_batch_size", "lr_g_factor", "use_ema", "ema_decay", "learn_logvar",
    "architectures", "transformers_version", "torch_dtype", "_name_or_path",
}  # fmt: skip
_SEED_VOKEN_SETTINGS = {
    # Only for training.
    "learning_rate", "min_learning_rate", "resume_lr", "lr_drop_epoch", "lr_drop_iter", "lr_drop_rate",
    "scheduler_type", "sche_type", "warmup_epochs", "wp", "wp0", "wpe", "wp_iter", "max_iter", "stage",
    "use_shared_epoch", "gradient_clip_val", "beta", "use_entropy_loss", "entropy_temperature",
    "sample_minimization_weight", "batch_maximization_weight",
    # IBQ's quantizer ignores the first two. The others only split a code's bits in two for a transformer.
    "l2_normalize", "cosine_similarity", "token_factorization", "factorized_bits",
}  # fmt: skip


def read_config(settings: dict[str, Any]) -> ModelConfig | None:
    if "_class_name" in settings or "block_out_channels" in settings:
        return _diffusers(settings)
    if "ch_mult" in settings:
        if settings.get("architectures") not in (None, ["VQModel"], ["del"]):  # The last is DALL·E mini's.
            raise unknown_class(settings["architectures"])
        return _taming(settings, settings)
    return _lightning(settings)


def _lightning(node: Any) -> ModelConfig | None:
    """Descends to the autoencoder's `ddconfig`; a transformer or a diffusion model has it as first stage."""
    if not isinstance(node, dict):
        return None
    params = node.get("params") or node.get("init_args") or node
    if "first_stage_config" in params:
        config = _lightning(params["first_stage_config"])
        return config and _as_first_stage(config, params)
    class_name = next(filter(None, map(node.get, _CLASS_KEYS)), "")
    quantizer = _quantizer_of(class_name)
    if "ddconfig" not in params:
        return _lightning(node.get("model"))
    if quantizer.get("quantizer") in AVERAGED_QUANTIZERS:
        kept = {name: value for name, value in params.items() if name not in _SEED_VOKEN_SETTINGS}
        config = _taming(params["ddconfig"], kept)
        config = dataclasses.replace(
            config,
            details={"use_ema": params.get("use_ema", class_name.endswith(_AVERAGES_BY_DEFAULT))},
            # Nothing reads Open-MAGVIT2's, which is 128 for the models of 256 px too.
            resolution=config.resolution if quantizer["quantizer"] == "ibq" else None,
        )
    else:
        config = _taming(params["ddconfig"], params)
    return dataclasses.replace(config, architecture={**config.architecture, **quantizer})


def _quantizer_of(name: str) -> dict[str, str]:
    """The architecture's field, if a class is named."""
    if not name:
        return {}
    for pattern, quantizer in _LIGHTNING_QUANTIZERS.items():
        if re.fullmatch(rf"(.*\.)?{pattern}", name):
            return {"quantizer": quantizer}
    raise unknown_class(name)


def _as_first_stage(config: ModelConfig, params: dict[str, Any]) -> ModelConfig:
    # With `scale_by_std`, training replaces the stated factor by one that it measures.
    scale = None if params.get("scale_by_std") else number(params.get("scale_factor"))
    resolution = config.resolution
    if "unet_config" in params or "network_config" in params:
        # A denoiser has its own size, in latents. The first stage's is that of its training crops.
        side, widths = params.get("image_size"), config.architecture.get("widths")
        resolution = side << len(widths) - 1 if isinstance(side, int) and widths else None
    return dataclasses.replace(config, scale=scale, resolution=resolution)


def _taming(shape: dict[str, Any], params: dict[str, Any]) -> ModelConfig:
    turned_on = {name for name, value in (shape | params).items() if value}
    if unknown := sorted(turned_on - _TAMING_SETTINGS - set(_CLASS_KEYS if shape is not params else ())):
        raise RequestError(
            f"unsupported architecture: unknown settings {', '.join(unknown)}. If they don't change what the"
            f" model computes, {DESCRIBE_IT}."
        )
    require(params, remap=[None])
    require(
        shape,
        attn_type=["vanilla", "vanilla-xformers", "none"],
        use_linear_attn=[False],
        tanh_out=[False],
        give_pre_end=[False],
        resamp_with_conv=[True],
    )
    if "${" in str([shape, params.get("embed_dim"), params.get("n_embed")]):
        return ModelConfig()  # OmegaConf's references: the weights say the same.
    fields = integers(shape, res_blocks="num_res_blocks", z_channels="z_channels", stem_width="ch")
    fields |= integers(params, embed_dim="embed_dim", codebook_size="n_embed")
    if "ch" in shape and "ch_mult" in shape:
        fields["decoder_widths"] = None
        fields["widths"] = [int(int(shape["ch"]) * float(factor)) for factor in shape["ch_mult"]]
    resolution = integers(shape, resolution="resolution").get("resolution")
    if shape.get("attn_type") == "none":
        fields |= {"attention_levels": (), "mid_attention": False}
    elif resolution and "attn_resolutions" in shape and "ch_mult" in shape:
        levels, wanted = range(len(shape["ch_mult"])), shape["attn_resolutions"] or ()
        fields |= {
            "attention_levels": [i for i in levels if resolution >> i in wanted],
            "mid_attention": True,
        }
    return ModelConfig(architecture=fields, resolution=resolution)


def _diffusers(settings: dict[str, Any]) -> ModelConfig:
    require(settings, act_fn=["silu", "swish"])
    if settings.get("norm_type", "group") != "group":
        raise RequestError(f"unsupported architecture: norm_type is {settings['norm_type']!r}, as in MoVQ.")
    down, up = settings.get("down_block_types", ()), settings.get("up_block_types", ())
    if unknown := sorted({*down, *up} - _DIFFUSERS_BLOCKS):
        raise RequestError(f"unsupported architecture: blocks of type {', '.join(unknown)}.")
    fields = integers(
        settings,
        res_blocks="layers_per_block",
        z_channels="latent_channels",
        embed_dim="vq_embed_dim",
        codebook_size="num_vq_embeddings",
        norm_groups="norm_num_groups",
    )
    if "block_out_channels" in settings:
        fields["widths"] = [int(width) for width in settings["block_out_channels"]]
        fields["decoder_widths"] = [int(width) for width in settings.get("decoder_block_out_channels") or ()]
    if down:
        fields["attention_levels"] = [i for i, block in enumerate(down) if block.startswith("Attn")]
        if up and fields["attention_levels"] != [i for i, b in enumerate(up[::-1]) if b.startswith("Attn")]:
            raise RequestError(
                "unsupported architecture: the encoder and decoder attend at different levels."
            )
    switches = {
        "mid_attention": "mid_block_add_attention",
        "quant_conv": "use_quant_conv",
        "post_quant_conv": "use_post_quant_conv",
    }
    fields |= {ours: bool(settings[theirs]) for ours, theirs in switches.items() if theirs in settings}
    if settings.get("_class_name"):
        fields["quantizer"] = DIFFUSERS_QUANTIZERS[settings["_class_name"]]
    # Publishers leave diffusers' default of 32 in place, since nothing reads it.
    size = settings.get("sample_size")
    config = ModelConfig(
        architecture=fields, resolution=size if isinstance(size, int) and size != 32 else None
    )
    if settings.get("lookup_from_codebook"):
        config = config.guessing_range("unit", "lookup_from_codebook marks aMUSEd's VQModel")
    return _with_normalization(config, settings)


def _with_normalization(config: ModelConfig, settings: dict[str, Any]) -> ModelConfig:
    scale, shift = number(settings.get("scaling_factor")), number(settings.get("shift_factor"))
    if settings.get("_class_name") == "AutoencoderKLFlux2":
        rows, columns = map(int, settings.get("patch_size") or FLUX2_PATCH)
        epsilon = float(settings.get("batch_norm_eps", FLUX2_EPSILON))
        config = dataclasses.replace(config, details={"batch_norm": ((rows, columns), epsilon)})
        return dataclasses.replace(config, statistics=statistics(settings, scale))
    if "scaling_factor" not in settings:  # SD 1.5's and 2.1's configs are older than the setting.
        scale = _DIFFUSERS_SCALE
        config = config.guessing(
            "normalization", f"scale {scale}, diffusers' default for a config without one"
        )
    if by_channel := statistics(settings, scale):
        if shift:
            raise RequestError("it gives both shift_factor and latents_mean or latents_std; keep one.")
        return dataclasses.replace(config, statistics=by_channel)
    return dataclasses.replace(config, scale=scale, shift=shift)
