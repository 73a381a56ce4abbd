"""Stores DINOv2's features beside the codes. It needs `pip install torch transformers`.

python examples/dino_features.py examples/photos OUTPUT
"""

import sys

import numpy as np
import torch
from transformers import AutoModel

import jaxenc

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's.
model = AutoModel.from_pretrained("facebook/dinov2-small").eval()


@torch.inference_mode()
def dino(images: np.ndarray) -> torch.Tensor:
    """uint8 `[n, 224, 224, 3]` -> `[n, 257, 384]`: the class token, and then one for each patch."""
    pixels = (torch.from_numpy(images) / 255 - MEAN) / STD
    return model(pixel_values=pixels.permute(0, 3, 1, 2).contiguous()).last_hidden_state


if __name__ == "__main__":
    dataset = jaxenc.encode(
        sys.argv[1],
        sys.argv[2],
        model="tiny",
        resolution=224,
        host_features={"dino": dino},
        store_dtype="float32",  # Leave it out for float16, at half the size.
        version="1",  # Change it when the code or the weights change.
    )
    print(dataset[0]["image_codes"].shape, dataset[0]["dino"].shape)
