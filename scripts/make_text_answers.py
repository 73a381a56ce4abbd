"""Stores what diffusers and transformers compute for the cases in tests/models/text_models.py.

Run it from the repository's root, in an environment with torch, transformers, diffusers, sentencepiece
and ftfy:

    python scripts/make_text_answers.py
"""

import inspect
import io
import sys
import tempfile
import types
from pathlib import Path

import diffusers
import numpy as np
import sentencepiece
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "models"))
from text_models import ANSWERS, CAPTIONS, CASES, sketch, write_case


def train_sentencepiece(scratch):
    """With T5's special ids, and two rules of normalisation in place of its 240 kB of them."""
    rules, model = scratch / "rules.tsv", io.BytesIO()
    rules.write_text("FB01\t66 69\n2019\t27\n")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a cat on the sofa", "the long road, a fine cat's tea, 2 cups!"] * 9),
        model_writer=model,
        normalization_rule_tsv=str(rules),
        **{"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2},
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    return model.getvalue()


def load(encoder, tokenizer, arguments):
    if arguments["family"] == "clip":
        name = "CLIPTextModelWithProjection" if "projection" in arguments else "CLIPTextModel"
    else:
        name = "UMT5EncoderModel" if arguments.get("kind") == "umt5" else "T5EncoderModel"
    model, report = getattr(transformers, name).from_pretrained(encoder, output_loading_info=True)
    assert not any(report.values()), report
    if name == "CLIPTextModel":  # diffusers' clip_skip expects the structure that it had in transformers 4.
        model.__dict__["text_model"] = model
    return model, transformers.AutoTokenizer.from_pretrained(tokenizer)


def run_bare(case, root):
    model, tokenizer = load(root, root, case.encoders[""])
    length = case.flags.get("text_length", 77 if case.encoders[""]["family"] == "clip" else 512)
    batch = tokenizer(CAPTIONS, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    output, layer = model(**batch, output_hidden_states=True), case.flags.get("text_layer")
    states = output.last_hidden_state if layer is None else output.hidden_states[layer]
    return states * batch.attention_mask[..., None], None


def run_pipeline(case, root):
    kind = getattr(diffusers, case.pipeline)
    parameters = list(inspect.signature(kind).parameters.values())
    parts = {parameter.name: None for parameter in parameters if parameter.default is parameter.empty}
    for suffix, arguments in case.encoders.items():
        names = f"text_encoder{suffix}", f"tokenizer{suffix}"
        parts |= zip(names, load(root / names[0], root / names[1], arguments), strict=True)
    pipeline = kind(**parts)
    pipeline.__dict__["transformer"] = types.SimpleNamespace(
        config=types.SimpleNamespace(joint_attention_dim=24)
    )
    offered = {"prompt_2": None, "prompt_3": None, "device": "cpu", "num_images_per_prompt": 1}
    offered["do_classifier_free_guidance"] = False
    if length := case.flags.get("text_length", 512 if "Wan" in case.pipeline else None):
        offered["max_sequence_length"] = length  # Wan's is that of a call of the pipeline.
    if layer := case.flags.get("text_layer"):
        offered["clip_skip"] = -layer - (1 if case.pipeline == "StableDiffusionPipeline" else 2)
    accepted = inspect.signature(pipeline.encode_prompt).parameters
    output = pipeline.encode_prompt(list(CAPTIONS), **{k: v for k, v in offered.items() if k in accepted})
    if "PixArt" in case.pipeline:
        return output[0] * output[1][..., None], None
    if "Flux" in case.pipeline:
        return output[:2]
    return output[0], output[2] if "XL" in case.pipeline or "3" in case.pipeline else None


def main():
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        spiece = train_sentencepiece(Path(scratch))
        answers = {"spiece": np.frombuffer(spiece, np.uint8)}
        for name, case in CASES.items():
            root = write_case(name, Path(scratch, name), spiece)
            embedding, pooled = (run_pipeline if case.pipeline else run_bare)(case, root)
            answers[f"{name}/embedding"] = sketch(embedding.numpy())
            if pooled is not None:
                answers[f"{name}/pooled"] = pooled.numpy()
    np.savez_compressed(ANSWERS, **answers)
    print(f"Wrote {ANSWERS}: diffusers {diffusers.__version__}, transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
