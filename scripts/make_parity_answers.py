"""Rewrites tests/models/data: what the original models compute, and files that torch itself wrote.

    python scripts/make_parity_answers.py [CASE ...]

It needs the packages that `originals.py` lists, and `omegaconf`. The tests need none of them.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
from omegaconf import OmegaConf
from originals import (
    answers,
    build,
    clip_answers,
    diffusers_config,
    lightning_config,
    other_config,
    panning_clips,
)
from PIL import Image

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "models" / "data"

_SMALL = {"ch": 32, "ch_mult": [1, 1], "num_res_blocks": 1, "attn_resolutions": [], "resolution": 32}
_PLAIN = {"ch": 32, "ch_mult": [1, 2], "num_res_blocks": 1, "resolution": 32}
_SMALL_WAN = {"base_dim": 4, "dim_mult": [1, 2, 4], "num_res_blocks": 1}
CONFIGS = {
    "taming_vq": lightning_config(
        "taming.models.vqgan.VQModel", 8, 256, **_SMALL | {"ch_mult": [2, 1, 2], "attn_resolutions": [8]},
        z_channels=12,
    ),
    "taming_gumbel": lightning_config("taming.models.vqgan.GumbelVQ", 8, 128, **_SMALL, z_channels=8),
    "ldm_kl": lightning_config("ldm.models.autoencoder.AutoencoderKL", 4, **_SMALL, z_channels=4),
    # LlamaGen isn't on PyPI. It is taming's network, attending at the last level, with unit-length codes.
    "llamagen": lightning_config("llamagen", 8, 256, **_SMALL | {"attn_resolutions": [16]}, z_channels=16),
    "maskgit": other_config("maskgit", 8, 256, **_PLAIN),
    "ibq": other_config("ibq", 8, 256, **_SMALL | {"attn_resolutions": [16]}),
    "open_magvit2": other_config("open-magvit2", 17, 2**17, **_PLAIN),
    "diffusers_kl": diffusers_config(
        "AutoencoderKL", block_out_channels=[16, 32], norm_num_groups=8, latent_channels=6, sample_size=64,
        use_quant_conv=False, use_post_quant_conv=False, scaling_factor=0.3611, shift_factor=0.1159,
    ),
    "diffusers_vq": diffusers_config(
        "VQModel", block_out_channels=[32, 64], latent_channels=8, vq_embed_dim=4, num_vq_embeddings=256,
        mid_block_add_attention=False, down_block_types=["DownEncoderBlock2D", "AttnDownEncoderBlock2D"],
        up_block_types=["AttnUpDecoderBlock2D", "UpDecoderBlock2D"],
    ),
    "flux2": diffusers_config(
        "AutoencoderKLFlux2", block_out_channels=[32, 64], decoder_block_out_channels=[32, 32],
        latent_channels=3, layers_per_block=1,
    ),
    "wan21": diffusers_config("AutoencoderKLWan", **_SMALL_WAN, temperal_downsample=[True, True]),
    "wan22": diffusers_config(
        "AutoencoderKLWan", **_SMALL_WAN | {"dim_mult": [1, 2, 2]}, temperal_downsample=[True, True],
        decoder_base_dim=6, z_dim=3, is_residual=True, patch_size=2, in_channels=12, out_channels=12,
        latents_mean=[0.5, -1, 0], latents_std=[0.5, 1, 3],
    ),
    "qwen_image": diffusers_config("AutoencoderKLQwenImage", **_SMALL_WAN, temperal_downsample=[False, True]),
}  # fmt: skip

# Trained VAEs have activations whose mean is hundreds of times their spread, which ruins E[x²] - E[x]².
OFFSETS = {"ldm_kl": {"encoder.mid.block_1.conv2.bias": 500.0, "decoder.up.0.block.0.conv2.bias": 500.0}}


def write_answers(names: list[str]) -> None:
    photos = [Image.open(ROOT / "examples" / "photos" / f"{name}.jpg") for name in ("cat", "coffee")]
    images = np.stack([np.asarray(photo.resize((40, 24))) for photo in photos])
    for name in names:
        config = CONFIGS[name]
        model = build(config, OFFSETS.get(name, {}))
        shapes = {key: list(weight.shape) for key, weight in model.state_dict().items()}
        case = json.dumps({"config": config, "shapes": shapes, "offsets": OFFSETS.get(name, {})})
        found = answers(model, images, normalized=name == "llamagen")
        if config.get("_class_name") == "AutoencoderKLWan":
            found |= clip_answers(model, panning_clips(images, 13, 16, 24))
        np.savez_compressed(DATA / f"{name}.npz", case=case, **found)


def write_torch_files() -> None:
    """Every way that torch stores a tensor, all cut from `arange(24)`, among objects to pass over."""
    base = torch.arange(24.0).reshape(2, 3, 4)
    module = torch.nn.Sequential(torch.nn.Linear(4, 3, bias=False))
    module[0].weight.data = base[0].clone()
    tagged = base.clone()
    tagged.note = "has attributes"
    tensors = {
        "whole": base,
        "transposed": base.permute(2, 0, 1),
        "offset": base[1, 1:, ::2],
        "expanded": base[0, 0].expand(2, 4),
        "scalar": base[1, 2, 3],
        "empty": torch.zeros(0, 3),
        "parameter": torch.nn.Parameter(base.clone()),
        "tagged": tagged,
        "half": base.half(),
        "bfloat16": base.bfloat16(),
        "double": base.double(),
        "long": base.long(),
    }
    saved = {
        "state_dict": tensors,
        "module": module,
        "hyper_parameters": OmegaConf.create({"model": {"ch_mult": [1, 2]}, "rate": 4.5e-6}),
        "args": argparse.Namespace(
            rate=1e-4, path=Path("run"), dtype=torch.float16, device=torch.device("cpu")
        ),
        "callbacks": {torch.nn.Identity: {"best": np.float64(0.5), "history": np.arange(3), "seen": {1, 2}}},
        "optimizer_states": [{"state": {0: {"exp_avg": base + 1}}}],
    }
    torch.save(saved, DATA / "torch_zip.pt")
    torch.save(saved, DATA / "torch_protocol_5.pt", pickle_protocol=5)
    # The old format embeds each module's source text and path, which have no place in a fixture.
    torch.serialization.get_source_lines_and_file = lambda _: (["source"], 0, "module.py")
    torch.save(saved, DATA / "torch_legacy.pt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    torch.save(saved, DATA / "torch_no_checksums.pt")


if __name__ == "__main__":
    write_answers(sys.argv[1:] or list(CONFIGS))
    if not sys.argv[1:]:
        write_torch_files()
