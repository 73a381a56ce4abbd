"""Stores what transformers computes with two trained T5s and a Llama, for check_trained_text.py.

Run it in an environment with torch and transformers:

    python scripts/make_trained_text_answers.py      # The few answers that are committed.
    python scripts/make_trained_text_answers.py all.npz --count=1000 --channel_step=1
"""

import argparse
from pathlib import Path

import numpy as np
from sample_captions import varied_captions

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {"google/flan-t5-small": (-1,), "google-t5/t5-small": (-1,), LANGUAGE_MODEL: (15, -1)}
"""With the hidden states to compare."""
STORED = Path(__file__).with_name("trained_text_answers.npz")


def main():
    import torch
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default=STORED)
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--channel_step", type=int, default=64, help="Keep every Nth channel.")
    parser.add_argument("--first", type=int, default=0, help="Leave out the captions before this one.")
    parser.add_argument("--model", choices=MODELS, help="Only this one.")
    flags = parser.parse_args()
    answers = {"first": flags.first, "count": flags.count, "channel_step": flags.channel_step}
    for name in [flags.model] if flags.model else MODELS:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        kind = transformers.AutoModel if name == LANGUAGE_MODEL else transformers.T5EncoderModel
        model = kind.from_pretrained(name, dtype=torch.float32)
        ids = tokenizer(
            varied_captions(flags.count)[flags.first :], max_length=512, truncation=True
        ).input_ids
        ids = [row or [tokenizer.bos_token_id] for row in ids]  # As jaxenc does, where there are none.
        states = {layer: [None] * len(ids) for layer in MODELS[name]}
        for length in set(map(len, ids)):  # Captions of one length need no padding.
            numbers = [number for number, row in enumerate(ids) if len(row) == length]
            with torch.inference_mode():
                hidden = model(
                    torch.tensor([ids[n] for n in numbers]), output_hidden_states=True
                ).hidden_states
            for layer, found in states.items():
                for number, rows in zip(numbers, hidden[layer].numpy(), strict=True):
                    found[number] = rows[:, :: flags.channel_step]
        answers[f"{name}/lengths"] = [len(row) for row in ids]
        answers[f"{name}/ids"] = np.concatenate(ids).astype(np.int32)
        answers |= {f"{name}/states/{layer}": np.concatenate(found) for layer, found in states.items()}
    np.savez(flags.file, **answers)


if __name__ == "__main__":
    main()
