"""Stores what diffusers and transformers compute for the cases in tests/models/language_models.py.

Run it from the repository's root, in an environment with torch, transformers and diffusers:

    python scripts/make_language_answers.py

FLUX.2 dev is given its tokenizer in place of the processor that wraps it, which needs torchvision.
"""

import inspect
import sys
import tempfile
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "models"))
from language_models import ANSWERS, CAPTIONS, CASES, summary, write_case

_CLASSES = {
    None: "T5EncoderModel",
    "mistral3": "Mistral3ForConditionalGeneration",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
}


def load(case, encoder, tokenizer):
    kind = getattr(transformers, _CLASSES.get(case.model.get("model_type"), "AutoModel"))
    model, report = kind.from_pretrained(encoder, output_loading_info=True)
    unused = ("vis", "multi_modal_projector", "lm_head")
    assert all(any(part in name for part in unused) for name in report["missing_keys"]), report
    assert not report["unexpected_keys"], report
    return model, transformers.AutoTokenizer.from_pretrained(tokenizer)


def run_bare(case, root):
    model, tokenizer = load(case, root, root)
    length = case.flags.get("text_length", 512)
    options = {"padding": "max_length", "padding_side": "right", "truncation": True, "return_tensors": "pt"}
    # Where transformers has no tokens to run, jaxenc takes the start token, or else the end token.
    captions = [
        text if tokenizer(text).input_ids else tokenizer.bos_token or tokenizer.eos_token for text in CAPTIONS
    ]
    batch = tokenizer(captions, max_length=length, **options)
    states = model(**batch, output_hidden_states=True).hidden_states[case.flags.get("text_layer", -1)]
    return [rows[mask.bool()] for rows, mask in zip(states, batch.attention_mask, strict=True)]


def run_pipeline(case, root):
    """For each caption, the rows that the denoiser attends to."""
    kind = getattr(diffusers, case.pipeline)
    parameters = inspect.signature(kind).parameters.values()
    parts = {parameter.name: None for parameter in parameters if parameter.default is parameter.empty}
    parts["text_encoder"], parts["tokenizer"] = load(case, root / "text_encoder", root / "tokenizer")
    encode = kind(**parts | case.index).encode_prompt
    offered = {"device": "cpu", "do_classifier_free_guidance": False, "grid_h": 1, "grid_w": 1}
    if length := case.flags.get("text_length", 2048 if "Ideogram" in case.pipeline else None):
        offered["max_sequence_length"] = length  # Ideogram's is that of a call of the pipeline.
    accepted = inspect.signature(encode).parameters
    output = encode(list(CAPTIONS), **{name: value for name, value in offered.items() if name in accepted})
    if case.pipeline.startswith(("ZImage", "Flux2")):
        return output[0]
    masks = output[2] if "Chroma" in case.pipeline else output[1]
    if "Ideogram" in case.pipeline:
        masks = output[0].any(dim=2)
    return [rows[mask.bool()] for rows, mask in zip(output[0], masks, strict=True)]


def main():
    answers = {}
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        for name, case in CASES.items():
            root = write_case(name, Path(scratch, name))
            embeddings = (run_pipeline if case.pipeline else run_bare)(case, root)
            answers[f"{name}/shapes"] = [rows.shape for rows in embeddings]
            answers[f"{name}/tokens"] = np.concatenate([summary(rows.numpy()) for rows in embeddings])
    np.savez_compressed(ANSWERS, **answers)
    print(f"Wrote {ANSWERS}: diffusers {diffusers.__version__}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
