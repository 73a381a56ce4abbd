"""Checks f16, vq-f8 and the SD VAE at full size, with seeded weights, against taming and diffusers.

    python scripts/check_full_size.py write DIR    # needs the packages that originals.py lists
    python scripts/check_full_size.py check DIR    # needs jaxenc; it may be another environment
    python scripts/check_full_size.py memory DIR   # the SD VAE's peak memory on one 1,024 px image

DIR takes 1 GB. The last two exit 1 if a bound is missed.
"""

import argparse
import resource
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

PHOTOS = sorted((Path(__file__).parents[1] / "examples" / "photos").glob("*.jpg"))


def photographs(side: int) -> np.ndarray:
    return np.stack([np.asarray(ImageOps.fit(Image.open(path), (side, side))) for path in PHOTOS])


def write(folder: Path) -> bool:
    from originals import FULL_SIZE, answers, build, save

    # Activations with a large mean, as trained VAEs have.
    offsets = {
        "encoder.mid_block.resnets.0.conv2.bias": 500.0,
        "decoder.up_blocks.3.resnets.0.conv2.bias": 500.0,
    }
    for name, config in FULL_SIZE.items():
        model = build(config, offsets)
        save(model, config, folder / name)
        each = [answers(model, image[None]) for image in photographs(256)]
        np.savez(
            folder / name / "answers.npz", **{key: np.concatenate([a[key] for a in each]) for key in each[0]}
        )
    return True


def check(folder: Path) -> bool:
    import jaxenc

    holds = True
    for name in ("f16", "vq-f8", "sd-vae"):
        want = np.load(folder / name / "answers.npz")
        tokenizer = jaxenc.load_tokenizer(folder / name, precision="exact")
        got, stored = tokenizer.encode(want["images"]), want["codes" if "codes" in want else "moments"]
        if "codes" in want:
            holds &= (got == stored).mean() >= 0.995
            figure = f"{(got == stored).sum()} of {got.size} codes agree ({len(np.unique(stored))} distinct)"
        else:
            error = np.abs(got - stored).max() / np.abs(stored).max()
            holds &= error < 1e-3
            figure = f"moments differ by {error:.1e} of the largest"
        levels = np.abs(tokenizer.decode(stored).astype(int) - want["decoded"])
        holds &= levels.max() <= 1
        print(
            f"{name}: {figure}; {(levels > 0).mean():.3%} of decoded values differ, by at most {levels.max()}"
        )
    return bool(holds)


def memory(folder: Path) -> bool:
    import jaxenc

    moments = jaxenc.load_tokenizer(folder / "sd-vae", precision="exact").encode(photographs(1024)[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"sd-vae: moments {moments.shape}; the process peaked at {peak / 1e9:.2f} GB")
    return peak < 4e9


if __name__ == "__main__":
    actions = {"write": write, "check": check, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=actions)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    sys.exit(not actions[arguments.action](arguments.folder))
