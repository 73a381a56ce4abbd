"""The error of the programs that a GPU and a TPU get, with each chip's rounding emulated on the CPU.

    python benchmarks/arithmetic.py --model=sdxl-vae --photos=DIR [--json] [--precision=fast]
    python benchmarks/arithmetic.py --text_model=google/flan-t5-small [--text_layer=N]

It prints the worst picture's or caption's error against `exact` on the CPU: the root mean square of the error
in the latents' mean, or in the embedding, over their deviation. For a codebook it is the share of codes that
differ. For a language model it is the worst token's error over that token's length, since a few huge
activations would hide the rest.
Items go one at a time, so a TPU's program is the tiled one that large pictures get.
It exits 1 if the default program's latents or embeddings are over 1% off.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from chip_rounding import as_on
from PIL import Image, ImageOps

from jaxenc import load_tokenizer
from jaxenc.models.backend import resolve_precision
from jaxenc.models.encoders.pictures import PictureEncoder
from jaxenc.models.encoders.protocol import CutSample, Encoder, ItemType, Picture, Task
from jaxenc.models.encoders.text import load_text_encoder
from jaxenc.models.text.prompts import PromptTask
from jaxenc.models.text.settings import TextSettings

LIMIT = 0.01
EXAMPLES = Path(__file__).parents[1] / "examples" / "photos"


def precision_on(platform: str, asked: str) -> str:
    with mock.patch.object(jax, "default_backend", lambda: platform):
        return resolve_precision(asked)


def results(encoder: Encoder, tasks: Sequence[Task], platform: str) -> list[np.ndarray]:
    """What a job's step gives for each task's item."""
    programs, found = {}, []
    for (item,), ((_, spec), *_), _ in tasks:
        function, params = encoder.step(ItemType(item.shape, item.dtype.name), platform)
        if function not in programs:
            programs[function] = jax.jit(function) if platform == "cpu" else as_on(platform, function)
        (stored, *_), _ = programs[function](params, item[None])
        stored = np.asarray(stored)[0, : spec.shape[0]]
        found.append(np.split(stored, 2, axis=-1)[0] if spec.role == "moments" else stored)
    return found


def error(got: np.ndarray, want: np.ndarray) -> float:
    if want.dtype.kind == "u":
        return float(np.mean(got != want))
    return float(np.sqrt(np.mean((got - want.astype(np.float64)) ** 2)) / want.std())


def token_error(got: np.ndarray, want: np.ndarray) -> float:
    return float((np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max())


def load(flags: argparse.Namespace, precision: str) -> Encoder:
    if flags.text_model:
        settings = TextSettings(text_model=flags.text_model, text_layer=flags.text_layer)
        return load_text_encoder(settings, precision=precision, store_dtype="float32")
    return PictureEncoder(load_tokenizer(flags.model, precision=precision), [(flags.resolution,) * 2])


def samples(flags: argparse.Namespace) -> list[CutSample]:
    """Up to `--count`, evenly spaced in the folder."""
    suffixes = {".txt"} if flags.text_model else Image.registered_extensions()
    paths = sorted(path for path in flags.photos.rglob("*") if path.suffix.lower() in suffixes)
    if not paths:
        sys.exit(f"{flags.photos} holds no {'captions' if flags.text_model else 'pictures'}.")
    paths = paths[:: max(1, len(paths) // flags.count)][: flags.count]
    if flags.text_model:
        return [CutSample([], lambda _, path=path: path.read_text(), []) for path in paths]
    pictures = (ImageOps.fit(Image.open(path).convert("RGB"), (flags.resolution,) * 2) for path in paths)
    return [CutSample([Picture("image", [[np.asarray(one)]], False, False)], str, []) for one in pictures]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="sdxl-vae")
    parser.add_argument("--text_model", help="Measure this instead, on the folder's .txt files.")
    parser.add_argument("--text_layer", type=int)
    parser.add_argument("--photos", type=Path, default=EXAMPLES)
    parser.add_argument("--count", type=int, default=3, help="The most pictures to take.")
    parser.add_argument("--resolution", type=int, default=256)
    parser.add_argument("--precision", default="auto", choices=["auto", "exact", "balanced", "fast"])
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    chosen, reference = samples(flags), load(flags, "exact")
    tasks = [task for sample in chosen for task in reference.prepare(sample)]
    wanted, worst = results(reference, tasks, "cpu"), {}
    measure = token_error if isinstance(getattr(reference.prepare, "task", None), PromptTask) else error
    for platform in ("gpu", "tpu"):
        precision = precision_on(platform, flags.precision)
        errors = list(map(measure, results(load(flags, precision), tasks, platform), wanted))
        worst[platform] = float(np.max(errors))
        if not flags.json:
            print(
                f"{platform}, {precision}: at worst {worst[platform]:.3%}, on average {np.mean(errors):.3%}"
            )
    if flags.json:
        print(json.dumps(worst))
    is_bound = flags.precision == "auto" and wanted[0].dtype.kind == "f"
    return int(is_bound and not all(value <= LIMIT for value in worst.values()))


if __name__ == "__main__":
    sys.exit(main())
