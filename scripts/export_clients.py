"""The half of check_exports.py that runs in a client's environment, without jaxenc."""

import os
import pickle
import re
import sys
from pathlib import Path

import numpy as np

# What maxdiffusion's loaders ask of `tf.io.parse_tensor`, at commit 7cfb8801.
FEATURES = {
    "sd1": {"moments": "float32", "clip_embeddings": "float32"},
    "sdxl": {
        "pixel_values": "float32",
        "input_ids": "int32",
        "prompt_embeds": "float32",
        "text_embeds": "float32",
    },
    "flux1": {"pixel_values": "bfloat16", "input_ids": "bfloat16"}
    | dict.fromkeys(("text_embeds", "prompt_embeds", "img_ids"), "float32"),
    "wan": {"latents": "float32", "encoder_hidden_states": "float32"},
}


def maxdiffusion(folder: str) -> dict[str, np.ndarray]:
    """Every file in the folder, as one batch."""
    import tensorflow as tf

    types = FEATURES[Path(folder).parent.name]
    description = {name: tf.io.FixedLenFeature([], tf.string) for name in types}

    def parse(record):
        features = tf.io.parse_single_example(record, description)
        return {name: tf.cast(tf.io.parse_tensor(features[name], types[name]), tf.float32) for name in types}

    records = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(os.path.join(folder, "*"))))
    return next(records.map(parse).batch(1000).as_numpy_iterator())


def hub(folder: str) -> list[dict[str, np.ndarray]]:
    """Runs the card's code as it stands, with the noise that the caller left beside it, and the last view."""
    import torch

    os.chdir(folder)
    noises = iter(pickle.loads(Path("../noises.pickle").read_bytes()))
    torch.randn_like = lambda _: torch.tensor(next(noises))
    torch.randint = lambda count, _: torch.tensor(count - 1)
    card: dict = {}
    exec(re.search(r"^```python\n(.*?)^```", Path("README.md").read_text(), re.M | re.S)[1], card)
    assert "jaxenc" not in sys.modules
    picture, found = card.get("latents") or card.get("codes") or card["pixels"], []
    for row in card["rows"]:
        found.append({"picture": picture(row).numpy()})
        if "text_embedding" in card:
            found[-1]["text"], found[-1]["mask"] = (part.numpy() for part in card["text_embedding"](row))
    return found


if __name__ == "__main__":
    format, answers, *folders = sys.argv[1:]
    read = {"hub": hub, "maxdiffusion": maxdiffusion}[format]
    Path(answers).write_bytes(pickle.dumps([read(folder) for folder in folders]))
