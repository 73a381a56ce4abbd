"""Checks two trained T5s and a Llama, fetched by name from the Hub, against answers from transformers.

    python scripts/check_trained_text.py [ANSWERS.npz]

`make_trained_text_answers.py` makes the answers. Where the Hub doesn't answer, it says so and passes.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
from make_trained_text_answers import LANGUAGE_MODEL, MODELS, STORED
from sample_captions import varied_captions, write_table

import jaxenc
from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.text.settings import TextSettings

TOLERANCE = 3e-3
"""Of a caption's largest value."""
TOKEN_TOLERANCE = 5e-3
"""Of each token's length, since a language model's huge activations would hide every other error."""


def error(name, ours, expected):
    if ours.shape != expected.shape:
        return np.inf
    if name == LANGUAGE_MODEL:
        return (np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    return abs(ours - expected).max() / abs(expected).max()


def check(name, layer, answers, scratch):
    captions = varied_captions(int(answers["count"]))[int(answers["first"]) :]
    ends = np.cumsum(answers[f"{name}/lengths"])[:-1]
    ids, states = (np.split(answers[f"{name}/{kind}"], ends) for kind in ("ids", f"states/{layer}"))
    encoder = load_text_encoder(
        TextSettings(text_model=name), precision="exact", store_dtype=None, weights=False
    )
    items = (encoder.prepare.task(text, []).items[0] for text in captions)
    equal = sum(np.array_equal(item[item > 0] - 1, row) for item, row in zip(items, ids, strict=True))
    flags = [f"--input={write_table(scratch, captions)}", f"--output={scratch / 'out'}"]
    flags += ["--model=pixels", "--resolution=8", f"--text_model={name}"]
    flags += [] if layer == -1 else [f"--text_layer={layer}"]
    subprocess.run([sys.executable, "-m", "jaxenc", "encode", *flags], check=True)
    worst, channels = 0.0, int(answers["channel_step"])
    for record, expected in zip(jaxenc.open_dataset(scratch / "out"), states, strict=True):
        ours = record["caption_embedding"][:, ::channels]
        worst = np.maximum(worst, error(name, ours.astype(np.float32), expected))
    print(
        f"{name}, layer {layer}: equal ids for {equal} of {len(captions)} captions; "
        f"the largest error, in {ours.dtype}, is {worst:.3%}"
    )
    return equal == len(captions) and worst < (TOKEN_TOLERANCE if name == LANGUAGE_MODEL else TOLERANCE)


def main(path=STORED):
    answers, passed = np.load(path), True
    for name in (name for name in MODELS if f"{name}/ids" in answers):
        try:
            huggingface_hub.HfApi().model_info(name, timeout=20)
            huggingface_hub.hf_hub_download(name, "model.safetensors")
        except Exception as error:
            print(f"{name}: not checked, because the Hub didn't give it ({type(error).__name__})")
            continue
        for layer in MODELS[name]:
            with tempfile.TemporaryDirectory() as scratch:
                passed &= check(name, layer, answers, Path(scratch))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
