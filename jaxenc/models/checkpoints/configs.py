"""The config files that come with weights: taming's and LDM's, vqgan-jax's, diffusers' and our own."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxenc.errors import RequestError, describe

_DIFFUSERS_CLASSES = {"AutoencoderKL": "kl", "FlaxAutoencoderKL": "kl", "VQModel": "vq"}
_DIFFUSERS_BLOCKS = {
    "DownEncoderBlock2D",
    "UpDecoderBlock2D",
    "AttnDownEncoderBlock2D",
    "AttnUpDecoderBlock2D",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """What is known of a model apart from its weights. None, or a field left out, is not stated."""

    architecture: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    pixel_range: str | None = None
    resolution: int | None = None
    scale: float | None = None
    shift: float | None = None


class _Loader(yaml.SafeLoader):
    """Lightning's YAML files tag Python objects; they are read as the plain data under the tag."""

    def untagged(self, _tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return self.construct_mapping(node) if isinstance(node, yaml.MappingNode) else None


_Loader.add_multi_constructor("", _Loader.untagged)


def read_config(path: Path) -> ModelConfig | None:
    """None if the file is well formed but says nothing of an autoencoder."""
    data = path.read_bytes()
    try:
        try:
            settings = json.loads(data)
        except ValueError:
            settings = yaml.load(data, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise RequestError(f"this is neither JSON nor YAML ({describe(error)}).") from error
    try:
        return _interpret(settings) if isinstance(settings, dict) else None
    except RequestError:
        raise
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise RequestError(f"a setting has the wrong type ({describe(error)}).") from error


def _interpret(settings: dict[str, Any]) -> ModelConfig | None:
    if "jaxenc_model" in settings:
        return _own(settings)
    if "_class_name" in settings or "block_out_channels" in settings:
        return _diffusers(settings)
    if "ch_mult" in settings:
        return _taming(settings, settings, "")
    return _lightning(settings)


def _lightning(node: Any, scale: float | None = None) -> ModelConfig | None:
    """Descends to the autoencoder's `ddconfig`; a transformer or a diffusion model has it as first stage."""
    if not isinstance(node, dict):
        return None
    params = node.get("params") or node
    if "first_stage_config" in params:
        # With `scale_by_std`, training replaces the stated factor by one that it measures.
        stated = None if params.get("scale_by_std") else params.get("scale_factor")
        return _lightning(params["first_stage_config"], _number(stated))
    if "ddconfig" in params:
        config = _taming(params["ddconfig"], params, str(node.get("target", "")))
        return dataclasses.replace(config, scale=scale)
    return _lightning(node.get("model"))


def _taming(shape: dict[str, Any], params: dict[str, Any], target: str) -> ModelConfig:
    _require(params, remap=[None])
    _require(
        shape,
        attn_type=["vanilla", "vanilla-xformers", "none"],
        use_linear_attn=[False],
        tanh_out=[False],
        give_pre_end=[False],
        resamp_with_conv=[True],
    )
    if "${" in str([shape, params.get("embed_dim"), params.get("n_embed")]):
        return ModelConfig()  # OmegaConf's references: the weights say the same.
    fields = _integers(shape, res_blocks="num_res_blocks", z_channels="z_channels", stem_width="ch")
    fields |= _integers(params, embed_dim="embed_dim", codebook_size="n_embed")
    if "ch" in shape and "ch_mult" in shape:
        fields["widths"] = [int(int(shape["ch"]) * float(factor)) for factor in shape["ch_mult"]]
    resolution = _integers(shape, resolution="resolution").get("resolution")
    if shape.get("attn_type") == "none":
        fields |= {"attention_levels": (), "mid_attention": False}
    elif resolution and "attn_resolutions" in shape and "ch_mult" in shape:
        levels, wanted = range(len(shape["ch_mult"])), shape["attn_resolutions"] or ()
        fields |= {
            "attention_levels": [i for i in levels if resolution >> i in wanted],
            "mid_attention": True,
        }
    if "Gumbel" in target:
        fields["quantizer"] = "gumbel"
    return ModelConfig(architecture=fields, resolution=resolution)


def _diffusers(settings: dict[str, Any]) -> ModelConfig:
    _require(settings, _class_name=list(_DIFFUSERS_CLASSES), act_fn=["silu", "swish"])
    if settings.get("norm_type", "group") != "group":
        raise RequestError(f"unsupported architecture: norm_type is {settings['norm_type']!r}, as in MoVQ.")
    down, up = settings.get("down_block_types", ()), settings.get("up_block_types", ())
    if unknown := sorted({*down, *up} - _DIFFUSERS_BLOCKS):
        raise RequestError(f"unsupported architecture: blocks of type {', '.join(unknown)}.")
    fields = _integers(
        settings,
        res_blocks="layers_per_block",
        z_channels="latent_channels",
        embed_dim="vq_embed_dim",
        codebook_size="num_vq_embeddings",
        norm_groups="norm_num_groups",
    )
    if "block_out_channels" in settings:
        fields["widths"] = [int(width) for width in settings["block_out_channels"]]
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
    if "_class_name" in settings:
        fields["quantizer"] = _DIFFUSERS_CLASSES[settings["_class_name"]]
    # One scale and one shift can't express per-channel statistics, so `sample` must be given them.
    per_channel = settings.get("latents_mean") or settings.get("latents_std")
    # Publishers leave diffusers' default of 32 in place, since nothing reads it.
    size = settings.get("sample_size")
    return ModelConfig(
        architecture=fields,
        resolution=size if isinstance(size, int) and size != 32 else None,
        scale=None if per_channel else _number(settings.get("scaling_factor")),
        shift=None if per_channel else _number(settings.get("shift_factor")),
    )


def _own(settings: dict[str, Any]) -> ModelConfig:
    if settings["jaxenc_model"] != 1:
        raise RequestError(
            f"its format is {settings['jaxenc_model']!r}, and this jaxenc reads 1. Upgrade it."
        )
    if unknown := sorted(
        set(settings) - {"jaxenc_model", *(f.name for f in dataclasses.fields(ModelConfig))}
    ):
        raise RequestError(f"unknown settings: {', '.join(unknown)}.")
    return ModelConfig(
        architecture=dict(settings.get("architecture", {})),
        pixel_range=settings.get("pixel_range"),
        resolution=_integers(settings, resolution="resolution").get("resolution"),
        scale=_number(settings.get("scale")),
        shift=_number(settings.get("shift")),
    )


def _require(settings: Mapping[str, Any], **supported: list[Any]) -> None:
    for name, values in supported.items():
        if settings.get(name) is not None and settings[name] not in values:
            wanted = " or ".join(map(str, values))
            raise RequestError(f"unsupported architecture: {name} is {settings[name]!r}, not {wanted}.")


def _integers(settings: Mapping[str, Any], **names: str) -> dict[str, Any]:
    """The stated ones among `names`, which maps our name for each to theirs."""
    return {ours: int(settings[theirs]) for ours, theirs in names.items() if settings.get(theirs) is not None}


def _number(value: Any) -> float | None:
    if value is not None and not math.isfinite(float(value)):
        raise ValueError(f"{value} is not a finite number")
    return None if value is None else float(value)
