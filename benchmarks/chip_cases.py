"""The models that chip_check.py, chip_peers.py and tpu_estimate.py run, as plain data."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    family: str
    item: tuple[int, ...]
    """The shape of a picture, a clip or a caption's tokens."""
    ours: dict[str, Any]
    """The family's `Architecture`, or a text encoder's config.json."""
    peer_class: str
    peer_config: dict[str, Any]
    peer_batch: int


def _ldm(side: int, widths: list[int], latents: int, codes: int, peer_batch: int) -> Case:
    attention_levels = [len(widths) - 1] if codes else []
    ours = {"stem_width": widths[0], "widths": widths, "attention_levels": attention_levels}
    ours |= {"z_channels": latents, "embed_dim": latents, "codebook_size": codes}
    blocks = ["Attn" if level in attention_levels else "" for level in range(len(widths))]
    theirs = {
        "block_out_channels": widths,
        "layers_per_block": 2,
        "latent_channels": latents,
        "down_block_types": [f"{kind}DownEncoderBlock2D" for kind in blocks],
        "up_block_types": [f"{kind}UpDecoderBlock2D" for kind in blocks],
    }
    if codes:
        return Case(
            "ldm", (side, side, 3), ours, "VQModel", theirs | {"num_vq_embeddings": codes}, peer_batch
        )
    return Case("ldm", (side, side, 3), ours | {"quantizer": "kl"}, "AutoencoderKL", theirs, peer_batch)


def _wan(frames: int, side: int, width: int, *, second_version: bool) -> Case:
    ours: dict[str, Any] = {"stem_width": width, "widths": [width * factor for factor in (1, 2, 4, 4)]}
    theirs: dict[str, Any] = {"base_dim": width}
    if second_version:
        ours |= {"embed_dim": 48, "patch": 2, "level_shortcuts": True}
        theirs |= {"z_dim": 48, "patch_size": 2, "is_residual": True, "in_channels": 12, "out_channels": 12}
    return Case("wan", (frames, side, side, 3), ours, "AutoencoderKLWan", theirs, 4)


def _t5(tokens: int, width: int, layers: int) -> Case:
    config = {"model_type": "t5", "feed_forward_proj": "gated-gelu", "d_model": width, "num_layers": layers}
    config |= {"d_ff": width * 5 // 2, "num_heads": width // 64, "d_kv": 64}
    return Case("t5", (tokens,), config, "T5EncoderModel", config, 8)


def _clip(width: int, layers: int) -> Case:
    config = {"model_type": "clip_text_model", "hidden_size": width, "intermediate_size": 4 * width}
    config |= {"num_attention_heads": width // 64, "num_hidden_layers": layers, "eos_token_id": 2}
    return Case("clip", (77,), config, "CLIPTextModel", config, 32)


FULL_SIZE = {
    "f16": _ldm(256, [128, 128, 256, 256, 512], 256, 16384, 32),
    "sd-vae": _ldm(512, [128, 256, 512, 512], 4, 0, 8),
    "wan2.1": _wan(17, 256, 96, second_version=False),
    "wan2.2": _wan(17, 256, 160, second_version=True),
    "t5-xxl": _t5(512, 4096, 24),
    "clip-l": _clip(768, 12),
}
SMALL = {
    "f16": _ldm(16, [32, 32], 8, 64, 2),
    "sd-vae": _ldm(16, [32, 32], 4, 0, 2),
    "wan2.1": _wan(9, 16, 8, second_version=False),
    "wan2.2": _wan(9, 32, 8, second_version=True),
    "t5-xxl": _t5(16, 64, 2),
    "clip-l": _clip(64, 2),
}
"""For trying the scripts themselves."""
