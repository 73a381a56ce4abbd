"""What a user would write to encode pictures in aspect buckets with diffusers. model_limits.py times it.

python benchmarks/model_script_diffusers.py VAE_FOLDER PICTURES_FOLDER 256x256,224x288 MOMENTS.npz
"""

import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageOps

checkpoint, pictures, buckets, output = sys.argv[1:]
sizes = [tuple(map(int, bucket.split("x"))) for bucket in buckets.split(",")]
model = AutoencoderKL.from_pretrained(checkpoint)

moments = {}
for path in sorted(Path(pictures).iterdir()):
    picture = Image.open(path).convert("RGB")
    height, width = min(sizes, key=lambda size: abs(size[1] / size[0] - picture.width / picture.height))
    picture = ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)
    pixels = torch.from_numpy(np.array(picture)[None]).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.inference_mode():
        moments[path.stem] = model.encode(pixels).latent_dist.parameters[0].movedim(0, -1).numpy()
np.savez(output, **moments)
