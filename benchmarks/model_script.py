"""What a user would write to encode a few pictures with taming's modules. model_limits.py times it.

    python benchmarks/model_script.py CHECKPOINT_FOLDER PICTURES_FOLDER CODES.npy

It builds only the encoder's half of the model, and imports neither Lightning nor torchvision.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image, ImageOps
from taming.modules.diffusionmodules.model import Encoder
from taming.modules.vqvae.quantize import VectorQuantizer2

checkpoint, pictures, output = map(Path, sys.argv[1:])
config = yaml.safe_load((checkpoint / "config.yaml").read_text())["model"]["params"]
model = torch.nn.Module()
model.encoder = Encoder(**config["ddconfig"])
model.quant_conv = torch.nn.Conv2d(config["ddconfig"]["z_channels"], config["embed_dim"], 1)
model.quantize = VectorQuantizer2(config["n_embed"], config["embed_dim"], beta=0.25)
model.load_state_dict(torch.load(checkpoint / "model.ckpt")["state_dict"], strict=False)

codes = []
for path in sorted(pictures.iterdir()):
    picture = ImageOps.fit(Image.open(path).convert("RGB"), (256, 256), Image.Resampling.LANCZOS)
    pixels = torch.from_numpy(np.array(picture)[None]).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        codes.append(model.quantize(model.quant_conv(model.encoder(pixels)))[2][2].numpy())
np.save(output, codes)
