"""The models that `--model` knows by name. Adding one takes one row."""

import dataclasses

DEFAULT_RESOLUTION = 256
"""For a model whose files state none."""


@dataclasses.dataclass(frozen=True)
class Preset:
    summary: str
    source: str
    """A URL, or a Hub repository."""
    path: str = ""
    """The file or subfolder, in a repository that holds more than the one model."""
    revision: str | None = None
    pixel_range: str = "signed"
    resolution: int = DEFAULT_RESOLUTION
    scale: float | None = None
    shift: float | None = None
    quantizer: str | None = None
    """Where the publisher's files don't show it."""


BUILT_IN = {
    "tiny": "1,024 codes, stride 8; bundled, for trying jaxenc out",
    "pixels": "no model: the prepared picture is stored",
}

_TAMING = "https://heibox.uni-heidelberg.de/d/{}/files/?p=%2Fckpts%2Flast.ckpt&dl=1"
_LDM = "https://ommer-lab.com/files/latent-diffusion/{}.zip"
_MAGVIT2 = "TencentARC/Open-MAGVIT2-Tokenizer"
_F16, _F8, _F16_LARGE = "16,384 codes, stride 16", "16,384 codes, stride 8", "262,144 codes, stride 16"

PRESETS = {
    # DALL·E mini feeds 0..1 to weights that were trained on -1..1: the range belongs to its token set.
    "dalle-mini": Preset(
        _F16,
        "dalle-mini/vqgan_imagenet_f16_16384",
        revision="85eb5d3b51a1c62a0cc8f4ccdee9882c0d0bd384",
        pixel_range="unit",
    ),
    "flax-community-f16": Preset(_F16, "flax-community/vqgan_f16_16384", pixel_range="unit"),
    "taming-f16-1024": Preset("1,024 codes, stride 16", _TAMING.format("8088892a516d4e3baf92")),
    "taming-f16-16384": Preset(_F16, _TAMING.format("a7530b09fed84f80a887")),
    "taming-gumbel-f8": Preset("8,192 codes, stride 8", _TAMING.format("2e5662443a6b4307b470")),
    "vq-f4": Preset("8,192 codes, stride 4", _LDM.format("vq-f4")),
    "vq-f8": Preset(_F8, _LDM.format("vq-f8")),
    "vq-f8-n256": Preset("256 codes, stride 8", _LDM.format("vq-f8-n256")),
    "sd-vae-ft-ema": Preset("latents for SD 1.x and 2.x", "stabilityai/sd-vae-ft-ema", scale=0.18215),
    "sd-vae-ft-mse": Preset("latents for SD 1.x and 2.x", "stabilityai/sd-vae-ft-mse", scale=0.18215),
    "sdxl-vae": Preset("latents for SDXL", "stabilityai/sdxl-vae", resolution=1024, scale=0.13025),
    "flux1-vae": Preset(
        "latents for FLUX.1",
        "black-forest-labs/FLUX.1-schnell",
        "ae.safetensors",
        resolution=1024,
        scale=0.3611,
        shift=0.1159,
    ),
    "flux2-vae": Preset("latents for FLUX.2", "black-forest-labs/FLUX.2-klein-4B", "vae", resolution=1024),
    "qwen-image-vae": Preset("latents for Qwen-Image", "Qwen/Qwen-Image", "vae", resolution=1024),
    "wan2.1-vae": Preset(
        "video latents for Wan 2.1, and 2.2's A14B",
        "Wan-AI/Wan2.1-T2V-1.3B",
        "Wan2.1_VAE.pth",
        resolution=480,
    ),
    "wan2.2-vae": Preset(
        "video latents for Wan 2.2's 5B model only", "Wan-AI/Wan2.2-TI2V-5B", "Wan2.2_VAE.pth", resolution=704
    ),
    "amused-256": Preset("8,192 codes, stride 16", "amused/amused-256", "vqvae", pixel_range="unit"),
    "amused-512": Preset(
        "8,192 codes, stride 16", "amused/amused-512", "vqvae", pixel_range="unit", resolution=512
    ),
    "llamagen-vq16": Preset(_F16, "FoundationVision/LlamaGen", "vq_ds16_c2i.pt"),
    "llamagen-vq8": Preset(_F8, "FoundationVision/LlamaGen", "vq_ds8_c2i.pt"),
    "llamagen-vq16-t2i": Preset(_F16, "peizesun/llamagen_t2i", "vq_ds16_t2i.pt"),
    "maskgit": Preset(
        "1,024 codes, stride 16; RAR's",
        "fun-research/TiTok",
        "maskgit-vqgan-imagenet-f16-256.bin",
        pixel_range="unit",
    ),
    **{
        f"ibq-{codes}{kind}": Preset(
            f"{codes:,} codes, stride 16",
            f"TencentARC/IBQ-Tokenizer-{codes}{kind.title()}",
            f"{file}_{codes}.ckpt",
            quantizer="ibq",
        )
        for kind, file, sizes in (
            ("", "imagenet256", (1024, 8192, 16384, 262144)),
            ("-pretrain", "IBQ_pretrain", (16384, 262144)),
        )
        for codes in sizes
    },
    "open-magvit2": Preset(_F16_LARGE, f"{_MAGVIT2}-256-resolution", "imagenet_256_L.ckpt"),
    "open-magvit2-f8": Preset(
        "262,144 codes, stride 8", f"{_MAGVIT2}-128-resolution", "imagenet_128_L.ckpt", resolution=128
    ),
    "open-magvit2-16384-pretrain": Preset(_F16, f"{_MAGVIT2}-16384-Pretrain", "pretrain256_16384.ckpt"),
    "open-magvit2-262144-pretrain": Preset(
        _F16_LARGE, f"{_MAGVIT2}-262144-Pretrain", "pretrain256_262144.ckpt"
    ),
}


def list_presets() -> list[tuple[str, int, str]]:
    """Each name that `--model` knows, with its default resolution and a line on what it gives."""
    built_in = [(name, DEFAULT_RESOLUTION, summary) for name, summary in BUILT_IN.items()]
    return built_in + [(name, preset.resolution, preset.summary) for name, preset in PRESETS.items()]


def preset_at(source: str, path: str = "") -> Preset | None:
    """The one preset that lives at a URL or in a Hub repository. The Hub ignores the case of ids."""
    found = [
        preset
        for preset in PRESETS.values()
        if preset.source.lower() == source.lower() and (not path or not preset.path or path == preset.path)
    ]
    return found[0] if len(found) == 1 else None
