"""Stores what transformers computes with two trained T5 models, for check_trained_text.py.

Run it in an environment with torch and transformers:

    python scripts/make_trained_text_answers.py                      # The few answers that are committed.
    python scripts/make_trained_text_answers.py all.npz --count=1000 --channel_step=1
"""

import argparse
from pathlib import Path

import numpy as np
from sample_captions import varied_captions

MODELS = ("google/flan-t5-small", "google-t5/t5-small")
STORED = Path(__file__).with_name("trained_text_answers.npz")


def main():
    import torch
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=STORED)
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--channel_step", type=int, default=64, help="Keep every Nth channel.")
    flags = parser.parse_args()
    answers = {"count": flags.count, "channel_step": flags.channel_step}
    for name in MODELS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.T5EncoderModel.from_pretrained(name, dtype=torch.float32)
        ids = tokenizer(varied_captions(flags.count), max_length=512, truncation=True).input_ids
        with torch.inference_mode():
            states = [model(torch.tensor([row])).last_hidden_state[0].numpy() for row in ids]
        answers[f"{name}/lengths"] = [len(row) for row in ids]
        answers[f"{name}/ids"] = np.concatenate(ids).astype(np.int32)
        answers[f"{name}/states"] = np.concatenate(states)[:, :: flags.channel_step]
    np.savez(flags.file, **answers)


if __name__ == "__main__":
    main()
