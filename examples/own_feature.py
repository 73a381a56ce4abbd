"""Stores a feature of your own beside the codes of a Hugging Face dataset. It needs `pip install datasets`.

python examples/own_feature.py DATASET OUTPUT
"""

import sys
from typing import Any

import datasets
import jax

import jaxenc


def colours(palette: jax.Array, images: jax.Array) -> jax.Array:
    """uint8 `[n, H, W, 3]` -> `[n, 16]`: the share of each picture's pixels that lie nearest each colour."""
    distances = ((images[..., None, :] / 255 - palette) ** 2).sum(-1)
    return jax.nn.one_hot(distances.argmin(-1), len(palette)).mean((1, 2))


def large_enough(sample: dict[str, Any]) -> dict[str, Any] | None:
    return sample if min(sample["image"].size) >= 64 else None


if __name__ == "__main__":
    palette = jax.random.uniform(jax.random.key(0), (16, 3))
    dataset = jaxenc.encode(
        datasets.load_dataset(sys.argv[1], split="train"),
        sys.argv[2],
        model="tiny",
        resolution=64,
        transform=large_enough,
        features={"colours": jax.tree_util.Partial(colours, palette)},  # A Partial carries the weights.
        version="1",  # Change it when the code or the rows change.
    )
    print(dataset[0]["image_codes"].shape, dataset[0]["colours"])
