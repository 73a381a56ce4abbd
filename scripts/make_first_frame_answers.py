"""Rewrites tests/models/data/first_frame.npz: what diffusers' `WanImageToVideoPipeline` conditions on.

    python scripts/make_first_frame_answers.py

The autoencoder is the small Wan 2.1 of `make_parity_answers.py`, and it needs the same packages.
"""

import json
from pathlib import Path

import numpy as np
import torch
from diffusers import WanImageToVideoPipeline
from originals import build
from PIL import Image

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "models" / "data"
FRAMES = 9
PICTURES = {"wide": ("cat", 16, 24), "tall": ("coffee", 20, 16)}


@torch.no_grad()
def conditioning(pipeline: WanImageToVideoPipeline, picture: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """The moments and the normalised latents, channels last."""
    encode, moments = pipeline.vae.encode, []

    def watched(clip: torch.Tensor) -> object:
        moments.append((encoded := encode(clip)).latent_dist.parameters)
        return encoded

    pipeline.vae.encode = watched
    size = {"height": picture.height, "width": picture.width}
    image, channels = pipeline.video_processor.preprocess(picture, **size), pipeline.vae.config.z_dim
    _, condition = pipeline.prepare_latents(
        image, 1, channels, **size, num_frames=FRAMES, dtype=torch.float32
    )
    pipeline.vae.encode = encode
    return moments[0][0].permute(1, 2, 3, 0).numpy(), condition[0, -channels:].permute(1, 2, 3, 0).numpy()


if __name__ == "__main__":
    vae = build(json.loads(str(np.load(DATA / "wan21.npz")["case"]))["config"], {})
    vae.register_to_config(scale_factor_spatial=4)
    pipeline, answers = WanImageToVideoPipeline(None, None, vae, None), {}
    for name, (photo, height, width) in PICTURES.items():
        picture = Image.open(ROOT / "examples" / "photos" / f"{photo}.jpg").resize((width, height))
        for view, shown in ((name, picture), (f"{name}_mirrored", picture.transpose(Image.FLIP_LEFT_RIGHT))):
            answers[f"{view}_moments"], answers[f"{view}_latents"] = conditioning(pipeline, shown)
        answers[name] = np.asarray(picture)
    np.savez_compressed(DATA / "first_frame.npz", **answers)
