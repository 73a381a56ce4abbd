"""Times `jaxenc encode --text_model` against transformers, on captions of ordinary, mixed lengths.

    python benchmarks/text_speed.py --peer_python=ENV/bin/python [--model=HuggingFaceTB/SmolLM2-135M-Instruct]

ENV has torch and transformers. Each side is a whole process, from its start to the stored embeddings. The
script that pads to 512 is timed on a few batches, since each takes the same time. Both multiply
in float32, unless --peer_dtype says otherwise.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from sample_captions import ordinary_captions, write_table

_BATCH = 32
_PADDED_BATCH = 8


def run_transformers(flags):
    """In the peer's environment. Prints the seconds of its parts."""
    import numpy as np
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.set_num_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    is_t5 = transformers.AutoConfig.from_pretrained(flags.model).is_encoder_decoder
    kind, options = (
        (transformers.T5EncoderModel, {}) if is_t5 else (transformers.AutoModel, {"use_cache": False})
    )
    model = kind.from_pretrained(flags.model, dtype=flags.peer_dtype, **options)
    captions = ordinary_captions(flags.count)

    def embed(texts, file, padding):
        batch = tokenizer(texts, padding=padding, max_length=512, truncation=True, return_tensors="pt")
        np.save(file, model(**batch).last_hidden_state[batch.attention_mask.bool()].half().numpy())

    with tempfile.TemporaryFile() as file:
        started = time.time()
        lengths = [len(ids) for ids in tokenizer(captions).input_ids]
        by_length = [text for _, text in sorted(zip(lengths, captions, strict=True))]
        for start in range(0, len(captions), _BATCH):
            embed(by_length[start : start + _BATCH], file, "longest")
        finished = time.time()
        for start in range(0, flags.padded_batches * _PADDED_BATCH, _PADDED_BATCH):
            embed(captions[start : start + _PADDED_BATCH], file, "max_length")
        padded = (time.time() - finished) / (flags.padded_batches * _PADDED_BATCH)
    print(json.dumps({"started": started, "finished": finished, "padded": padded, "tokens": sum(lengths)}))


def time_jaxenc(flags, scratch, output):
    table = write_table(scratch, ordinary_captions(flags.count))
    command = [sys.executable, "-m", "jaxenc", "encode", f"--input={table}", f"--output={scratch}/{output}"]
    command += ["--model=pixels", "--resolution=8", f"--text_model={flags.model}"]
    started = time.time()
    subprocess.run(command, check=True, env=os.environ | {"XDG_CACHE_HOME": scratch})
    return time.time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", help="Without it, this process is the peer.")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--padded_batches", type=int, default=2)
    parser.add_argument("--peer_dtype", default="float32")
    flags = parser.parse_args()
    if flags.peer_python is None:
        return run_transformers(flags)

    import huggingface_hub

    flags.model = huggingface_hub.snapshot_download(
        flags.model, allow_patterns=["config.json", "*token*.json", "model.safetensors"]
    )
    with tempfile.TemporaryDirectory() as scratch:
        first = time_jaxenc(flags, scratch, "first")
        launched = time.time()
        command = [flags.peer_python, __file__, f"--model={flags.model}", f"--count={flags.count}"]
        command += [f"--padded_batches={flags.padded_batches}", f"--peer_dtype={flags.peer_dtype}"]
        peer = json.loads(subprocess.check_output(command).splitlines()[-1])
        again = time_jaxenc(flags, scratch, "again")
    start_up = peer["started"] - launched
    seconds = {
        "jaxenc, compiling": first,
        "jaxenc, with its compilation cache": again,
        "transformers, sorted by length": peer["finished"] - launched,
        "transformers, padded to 512 (scaled)": start_up + peer["padded"] * flags.count,
    }
    print(f"{flags.count} captions of {peer['tokens'] / flags.count:.1f} tokens on average")
    for name, taken in seconds.items():
        print(f"{name:<40}{taken:8.1f} s{flags.count / taken:8.1f} captions/s")
    print(f"transformers took {start_up:.1f} s of those to start")


if __name__ == "__main__":
    main()
