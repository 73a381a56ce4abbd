"""The original PyTorch autoencoders behind one interface, for the scripts that compare with them.

pip install torch diffusers einops pyyaml && pip install --no-deps taming-transformers-rom1504

MaskGIT, IBQ and Open-MAGVIT2 aren't on PyPI. For those, put checkouts of bytedance/1d-tokenizer and of
TencentARC/SEED-Voken on PYTHONPATH.
"""

import importlib
import importlib.machinery
import json
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import yaml
from taming.modules.diffusionmodules.model import Decoder, Encoder
from taming.modules.vqvae.quantize import GumbelQuantize, VectorQuantizer2

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "models"))
from seeded_weights import seeded_weights


class Taming(torch.nn.Module):
    """taming's modules, joined as its `VQModel` and `GumbelVQ` and LDM's `AutoencoderKL` join them.

    Those classes themselves need an old Lightning, or aren't on PyPI.
    """

    def __init__(self, target: str, ddconfig: dict[str, Any], embed_dim: int, n_embed: int = 0) -> None:
        super().__init__()
        z, moments = ddconfig["z_channels"], 2 if ddconfig["double_z"] else 1
        self.encoder, self.decoder = Encoder(**ddconfig), Decoder(**ddconfig)
        self.quant_conv = torch.nn.Conv2d(moments * z, moments * embed_dim, 1)
        self.post_quant_conv = torch.nn.Conv2d(embed_dim, z, 1)
        if target.endswith("GumbelVQ"):
            self.quantize = GumbelQuantize(z, embed_dim, n_embed)
        elif n_embed:
            self.quantize = VectorQuantizer2(n_embed, embed_dim, beta=0.25)


class OtherTokenizer(torch.nn.Module):
    """MaskGIT's, IBQ's or Open-MAGVIT2's own modules, joined as their classes join them."""

    def __init__(self, class_path: str, init_args: dict[str, Any]) -> None:
        super().__init__()
        shape, codes, width = init_args["ddconfig"], init_args["n_embed"], init_args["embed_dim"]
        self.kind = class_path.removeprefix("src.").partition(".")[0]
        self.quant_conv, self.post_quant_conv = torch.nn.Identity(), torch.nn.Identity()
        if self.kind == "MaskGIT":  # The package around this file imports all that training needs.
            folder = importlib.machinery.PathFinder.find_spec("modeling").submodule_search_locations[0]
            code = runpy.run_path(f"{folder}/modules/maskgit_vqgan.py")
            names = {"hidden_channels": "ch", "channel_mult": "ch_mult", "num_channels": "in_channels"}
            config = types.SimpleNamespace(**shape, **{theirs: shape[ours] for theirs, ours in names.items()})
            config.num_resolutions, config.dropout = len(shape["ch_mult"]), 0.0
            self.encoder, self.decoder = code["Encoder"](config), code["Decoder"](config)
            self.quantize = code["VectorQuantizer"](codes, width, 0.25)
            return
        is_ibq = self.kind == "IBQ"
        network, quantizers = (
            importlib.import_module(f"src.{self.kind}.modules.{name}")
            for name in (
                ("diffusionmodules.model", "vqvae.quantize")
                if is_ibq
                else ("diffusionmodules.improved_model", "vqvae.lookup_free_quantize")
            )
        )
        self.encoder, self.decoder = network.Encoder(**shape), network.Decoder(**shape)
        if is_ibq:
            self.quantize = quantizers.IndexPropagationQuantize(codes, width)
            self.quant_conv = torch.nn.Conv2d(shape["z_channels"], width, 1)
            self.post_quant_conv = torch.nn.Conv2d(width, shape["z_channels"], 1)
        else:
            self.quantize = quantizers.LFQ(dim=width, codebook_size=codes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """uint8 `[n, H, W, 3]` -> codes."""
        return self.quantized(images)[0]

    def quantized(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The codes, and the latents after and before quantizing."""
        pixels = images.permute(0, 3, 1, 2) / 255
        latents = self.quant_conv(self.encoder(pixels if self.kind == "MaskGIT" else 2 * pixels - 1))
        found = self.quantize(latents)
        codes = found[1] if self.kind == "MaskGIT" else found[2][2] if self.kind == "IBQ" else found[2]
        return codes.reshape(len(images), *latents.shape[2:]), found[0], latents

    def answers(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        codes, quantized, latents = self.quantized(images)
        latents = latents.movedim(1, -1)
        if self.kind == "Open_MAGVIT2":
            margin = latents.abs().amin(-1)
        else:
            codebook = self.quantize.embedding.weight
            scores = latents @ codebook.T if self.kind == "IBQ" else -(torch.cdist(latents, codebook) ** 2)
            margin = -scores.topk(2).values.diff()[..., 0]
        pixels = self.decoder(self.post_quant_conv(quantized))
        decoded = _rounded(2 * pixels - 1 if self.kind == "MaskGIT" else pixels)
        return {"codes": codes, "margin": margin, "decoded": decoded}


def other_config(kind: str, embed_dim: int, n_embed: int, **shape: Any) -> dict[str, Any]:
    """MaskGIT has no config, so its one is never saved."""
    classes = {
        "maskgit": "MaskGIT",
        "ibq": "src.IBQ.models.ibqgan.IBQ",
        "open-magvit2": "src.Open_MAGVIT2.models.lfqgan.VQModel",
    }
    ddconfig = {"in_channels": 3, "out_ch": 3, "double_z": False, "z_channels": embed_dim, **shape}
    arguments = {"ddconfig": ddconfig, "embed_dim": embed_dim, "n_embed": n_embed}
    return {"model": {"class_path": classes[kind], "init_args": arguments}}


def lightning_config(target: str, embed_dim: int, n_embed: int = 0, **shape: Any) -> dict[str, Any]:
    ddconfig = {"in_channels": 3, "out_ch": 3, "double_z": not n_embed, "dropout": 0.0, **shape}
    params = {"ddconfig": ddconfig, "embed_dim": embed_dim} | ({"n_embed": n_embed} if n_embed else {})
    return {"model": {"target": target, "params": params}}


def diffusers_config(name: str, **settings: Any) -> dict[str, Any]:
    """The whole config, as diffusers would save it."""
    levels = len(settings.get("block_out_channels", ()))
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
    }
    with torch.device("meta"):
        return json.loads(getattr(diffusers, name)(**(blocks if levels else {}) | settings).to_json_string())


_WIDE = {"ch": 128, "num_res_blocks": 2, "resolution": 256}
_F16 = _WIDE | {"ch_mult": [1, 1, 2, 2, 4]}
FULL_SIZE = {
    "maskgit": other_config("maskgit", 256, 1024, **_F16),
    "ibq": other_config("ibq", 256, 262144, **_F16 | {"num_res_blocks": 4}, attn_resolutions=[16]),
    "open-magvit2": other_config("open-magvit2", 18, 262144, **_F16 | {"num_res_blocks": 4}),
    "f16": lightning_config(
        "taming.models.vqgan.VQModel", 256, 16384, **_WIDE, ch_mult=[1, 1, 2, 2, 4], attn_resolutions=[16],
        z_channels=256,
    ),
    "vq-f8": lightning_config(
        "ldm.models.autoencoder.VQModel", 4, 16384, **_WIDE, ch_mult=[1, 2, 2, 4], attn_resolutions=[32],
        z_channels=4,
    ),
    "sd-vae": diffusers_config("AutoencoderKL", block_out_channels=[128, 256, 512, 512], layers_per_block=2),
    "flux2": diffusers_config(
        "AutoencoderKLFlux2", block_out_channels=[128, 256, 512, 512],
        decoder_block_out_channels=[96, 192, 384, 384],
    ),
    "wan2.1": diffusers_config("AutoencoderKLWan"),
    "wan2.2": diffusers_config(
        "AutoencoderKLWan", base_dim=160, decoder_base_dim=256, z_dim=48, is_residual=True, patch_size=2,
        in_channels=12, out_channels=12, scale_factor_spatial=16, latents_mean=[0.1] * 48,
        latents_std=[0.7] * 48,
    ),
}  # fmt: skip


def build(config: dict[str, Any], offsets: dict[str, float]) -> torch.nn.Module:
    """The model that a config describes, with seeded weights."""
    if "_class_name" in config:
        model = getattr(diffusers, config["_class_name"]).from_config(config)
    elif "class_path" in config["model"]:
        model = OtherTokenizer(**config["model"])
    else:
        model = Taming(config["model"]["target"], **config["model"]["params"])
    weights = seeded_weights({name: weight.shape for name, weight in model.state_dict().items()}, offsets)
    model.load_state_dict({name: torch.as_tensor(weight) for name, weight in weights.items()})
    return model.eval()


def save(model: Any, config: dict[str, Any], folder: Path) -> None:
    """As its publishers would."""
    folder.mkdir(parents=True, exist_ok=True)
    if "_class_name" in config:
        model.save_pretrained(folder)
    elif config["model"].get("class_path") == "MaskGIT":
        torch.save(model.state_dict(), folder / "maskgit-vqgan.bin")
    else:
        torch.save({"state_dict": model.state_dict()}, folder / "model.ckpt")
        (folder / "config.yaml").write_text(yaml.safe_dump(config))


def is_causal(model: Any) -> bool:
    return hasattr(model, "temperal_downsample")


def panning_clips(images: np.ndarray, frames: int, height: int, width: int) -> np.ndarray:
    """A clip `[frames, height, width, 3]` for each image, from a window that crosses it diagonally."""
    tops, lefts = (
        np.linspace(0, room, frames, dtype=int) for room in np.subtract(images.shape[1:3], (height, width))
    )
    return np.stack(
        [images[:, y : y + height, x : x + width] for y, x in zip(tops, lefts, strict=True)], axis=1
    )


def _rounded(pixels: torch.Tensor) -> torch.Tensor:
    """Channels first in -1..1 -> channels last in uint8."""
    return ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).movedim(1, -1)


@torch.no_grad()
def clip_answers(model: Any, clips: np.ndarray) -> dict[str, np.ndarray]:
    """A causal model's `clip_moments`, their means as Wan's pipelines normalise them, and `clips_decoded`."""
    posterior = model.encode(torch.from_numpy(clips).movedim(-1, 1).contiguous() / 127.5 - 1).latent_dist
    mean, std = (torch.tensor(values) for values in (model.config.latents_mean, model.config.latents_std))
    found = {
        "clip_moments": posterior.parameters.movedim(1, -1),
        "clips_normalized": (posterior.mode().movedim(1, -1) - mean) / std,
        "clips_decoded": _rounded(model.decode(posterior.mode()).sample),
    }
    return {"clips": clips} | {name: value.contiguous().numpy() for name, value in found.items()}


def _batch_normalized(model: Any, latents: torch.Tensor) -> torch.Tensor:
    """As FLUX.2's pipeline normalises latents, and then unpacked again."""
    packed = model.bn(torch.nn.functional.pixel_unshuffle(latents, 2))
    return torch.nn.functional.pixel_shuffle(packed, 2).movedim(1, -1)


@torch.no_grad()
def answers(model: Any, images: np.ndarray, *, normalized: bool = False) -> dict[str, np.ndarray]:
    """`moments`, or `codes` and each one's `margin` over the runner-up; and the `decoded` pixels."""
    if isinstance(model, OtherTokenizer):
        found = model.answers(torch.from_numpy(images))
        return {"images": images} | {name: value.contiguous().numpy() for name, value in found.items()}
    if is_causal(model):
        first = {name: value[:, 0] for name, value in clip_answers(model, images[:, None]).items()}
        names = {"moments": "clip_moments", "normalized": "clips_normalized", "decoded": "clips_decoded"}
        return {"images": images} | {name: first[theirs] for name, theirs in names.items()}
    latents = model.encoder(torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 127.5 - 1)
    latents = model.quant_conv(latents) if model.quant_conv else latents
    quantizer = getattr(model, "quantize", None)
    if quantizer is None:
        found = {"moments": latents.permute(0, 2, 3, 1)}
        latents = latents.chunk(2, dim=1)[0]
        if hasattr(model, "bn"):
            found["normalized"] = _batch_normalized(model, latents)
    else:
        if isinstance(quantizer, GumbelQuantize):  # Its own forward adds noise, even in eval mode.
            codebook, scores = quantizer.embed.weight, quantizer.proj(latents).permute(0, 2, 3, 1)
            codes = scores.argmax(-1)
        else:
            codebook = quantizer.embedding.weight
            if normalized:
                latents = torch.nn.functional.normalize(latents, dim=1)
                codebook.copy_(torch.nn.functional.normalize(codebook, dim=1))
            scores = -(torch.cdist(latents.permute(0, 2, 3, 1), codebook) ** 2)
            codes = quantizer(latents)[2][2].reshape(scores.shape[:3])
        best = scores.topk(2).values
        found = {"codes": codes, "margin": best[..., 0] - best[..., 1]}
        latents = codebook[codes].permute(0, 3, 1, 2).contiguous()
    pixels = model.decoder(model.post_quant_conv(latents) if model.post_quant_conv else latents)
    found["decoded"] = _rounded(pixels)
    return {"images": images} | {name: value.contiguous().numpy() for name, value in found.items()}
