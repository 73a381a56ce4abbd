"""Checks each family at full size, with seeded weights, against its original code.

    python scripts/check_full_size.py write DIR        # needs the packages that originals.py lists
    python scripts/check_full_size.py check DIR        # needs jaxenc; it may be another environment
    python scripts/check_full_size.py memory DIR       # the SD VAE's peak memory on one 1,024 px image
    python scripts/check_full_size.py clip_memory DIR  # Wan 2.1's on 17 frames, and on 161

DIR takes 5 GB, and checking Wan 2.2 takes 12 GB of memory. Name models after DIR to take only those.
All but the first exit 1 if a bound is missed.
"""

import argparse
import dataclasses
import multiprocessing
import resource
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

PHOTOS = sorted((Path(__file__).parents[1] / "examples" / "photos").glob("*.jpg"))
MODELS = ("f16", "vq-f8", "sd-vae", "flux2", "wan2.1", "wan2.2", "maskgit", "ibq", "open-magvit2")


def photographs(side: int) -> np.ndarray:
    return np.stack([np.asarray(ImageOps.fit(Image.open(path), (side, side))) for path in PHOTOS])


def write(folder: Path, names: list[str]) -> bool:
    from originals import FULL_SIZE, answers, build, clip_answers, is_causal, panning_clips, save

    # Activations with a large mean, as trained VAEs have.
    offsets = {
        "encoder.mid_block.resnets.0.conv2.bias": 500.0,
        "decoder.up_blocks.3.resnets.0.conv2.bias": 500.0,
    }
    for name in names:
        model = build(FULL_SIZE[name], offsets if name == "sd-vae" else {})
        save(model, FULL_SIZE[name], folder / name)
        photos = photographs(256)
        each = [answers(model, image[None]) for image in (photos if name in MODELS[:3] else photos[:1])]
        found = {key: np.concatenate([one[key] for one in each]) for key in each[0]}
        if is_causal(model):
            found |= clip_answers(model, panning_clips(photos[1:2], 9, 64, 96))
        np.savez(folder / name / "answers.npz", **found)
    return True


def check(folder: Path, names: list[str]) -> bool:
    import jaxenc

    holds = True
    for name in names:
        want = np.load(folder / name / "answers.npz")
        tokenizer = jaxenc.load_tokenizer(folder / name, precision="exact")
        stored = want["codes" if "codes" in want else "moments"]
        holds &= compare(
            name, tokenizer.encode(want["images"]), stored, tokenizer.decode(stored), want["decoded"]
        )
        if "clips" in want:
            tokenizer, stored = (
                dataclasses.replace(tokenizer),
                want["clip_moments"],
            )  # Frees the stills' steps.
            encoded, decoded = tokenizer.encode_video(want["clips"]), tokenizer.decode_video(stored)
            holds &= compare(f"{name}, a clip", encoded, stored, decoded, want["clips_decoded"])
    return holds


def compare(title: str, got: np.ndarray, stored: np.ndarray, decoded: np.ndarray, pixels: np.ndarray) -> bool:
    if got.dtype.kind == "i":
        holds = (got == stored).mean() >= 0.995
        figure = f"{(got == stored).sum()} of {got.size} codes agree ({len(np.unique(stored))} distinct)"
    else:
        error = np.abs(got - stored).max() / np.abs(stored).max()
        holds, figure = error < 1e-3, f"moments differ by {error:.1e} of the largest"
    levels = np.abs(decoded.astype(int) - pixels)
    print(f"{title}: {figure}; {(levels > 0).mean():.3%} of decoded values differ, by at most {levels.max()}")
    return bool(holds and levels.max() <= 1)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory(folder: Path) -> bool:
    import jaxenc

    moments = jaxenc.load_tokenizer(folder / "sd-vae", precision="exact").encode(photographs(1024)[0])
    peak = peak_bytes()
    print(f"sd-vae: moments {moments.shape}; the process peaked at {peak / 1e9:.2f} GB")
    return peak < 4e9


def clip_peaks(folder: Path, frames: int) -> tuple[int, int]:
    """The process's peak less the pixels, and the step's own arrays, for a job's step on a clip at 64 px."""
    import jax

    import jaxenc
    from jaxenc.models.encoders.pictures import PictureEncoder

    encoder = PictureEncoder(jaxenc.load_tokenizer(folder / "wan2.1"), [(64, 64)], frames=frames)
    function, params = encoder.step(encoder.clip_item(64, 64), "cpu")
    clips = np.resize(photographs(64), (1, frames, 64, 64, 3))
    step = jax.jit(function).lower(params, clips).compile()
    jax.block_until_ready(step(params, clips))
    peak, own = peak_bytes() - clips.nbytes, step.memory_analysis().temp_size_in_bytes
    print(
        f"wan2.1, {frames} frames: peak {peak / 1e9:.2f} GB; the step's arrays {own / 1e6:.1f} MB", flush=True
    )
    return peak, own


def clip_memory(folder: Path) -> bool:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        short, long = (pool.apply(clip_peaks, (folder, frames)) for frames in (17, 161))
    return all(more < 1.2 * less for less, more in zip(short, long, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("write", "check", "memory", "clip_memory"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    flags = parser.parse_args()
    if unknown := set(flags.models) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    if flags.action in ("write", "check"):
        sys.exit(
            not (write if flags.action == "write" else check)(flags.folder, flags.models or list(MODELS))
        )
    sys.exit(not (memory if flags.action == "memory" else clip_memory)(flags.folder))
