"""`tiny` beside k-means on raw 8x8 patches with as many codes, on photographs that neither has seen.

    python benchmarks/tiny_quality.py PHOTOS [--sheet=sheet.png]

PHOTOS is the folder that `tiny` was trained on. k-means is fitted on the same photographs as `tiny`;
both are tried on those that training held out, and on examples/photos. Exits 1 if `tiny` loses.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import yaml
from PIL import Image, ImageOps

import jaxenc
from jaxenc.training.crops import evenly_spaced

ROOT = Path(__file__).parents[1]
SIDE, PATCH = 256, 8
PATCHES_PER_PHOTO, ITERATIONS = 4000, 40


def read(path: Path) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def training_patches(paths: list[Path], rng: np.random.Generator) -> np.ndarray:
    """At random offsets and half of them mirrored, as the trainer crops."""
    patches = []
    for path in paths:
        photo = np.asarray(ImageOps.cover(read(path), (SIDE, SIDE), Image.Resampling.LANCZOS))
        windows = np.lib.stride_tricks.sliding_window_view(photo, (PATCH, PATCH, 3))[:, :, 0]
        drawn = windows[tuple(rng.integers(size, size=PATCHES_PER_PHOTO) for size in windows.shape[:2])]
        drawn[::2] = drawn[::2, :, ::-1]
        patches.append(drawn.reshape(len(drawn), -1))
    return np.concatenate(patches).astype(np.float32)


def nearest(patches: np.ndarray, centres: np.ndarray) -> np.ndarray:
    offsets = 0.5 * (centres**2).sum(axis=1)
    blocks = np.array_split(patches, 1 + len(patches) // 4096)
    return np.concatenate([(block @ centres.T - offsets).argmax(axis=1) for block in blocks])


def k_means(patches: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Lloyd's algorithm from a k-means++ start, which is drawn from a sample of the patches."""
    sample = rng.permutation(patches)[: 20 * count]
    centres, distances = sample[:count].copy(), np.full(len(sample), np.inf)
    for i in range(1, count):
        distances = np.minimum(distances, ((sample - centres[i - 1]) ** 2).sum(axis=1))
        centres[i] = sample[rng.choice(len(sample), p=distances / distances.sum())]
    for _ in range(ITERATIONS):
        codes = nearest(patches, centres)
        sizes = np.bincount(codes, minlength=count)
        sums = np.stack([np.bincount(codes, column, count) for column in patches.T], axis=1)
        centres[sizes > 0] = sums[sizes > 0] / sizes[sizes > 0, None]
    return centres


def through_k_means(images: np.ndarray, centres: np.ndarray) -> np.ndarray:
    tiles = images.reshape(len(images), SIDE // PATCH, PATCH, SIDE // PATCH, PATCH, 3).swapaxes(2, 3)
    codes = nearest(tiles.reshape(-1, centres.shape[1]).astype(np.float32), centres)
    return centres[codes].round().astype(np.uint8).reshape(tiles.shape).swapaxes(2, 3).reshape(images.shape)


def psnr(decoded: np.ndarray, images: np.ndarray) -> np.ndarray:
    return 10 * np.log10(255**2 / ((decoded - images.astype(float)) ** 2).mean(axis=(1, 2, 3)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="tiny", help="Another run of configs/tiny.yaml.")
    parser.add_argument("--sheet", type=Path, help="Rows of originals, the model's pictures and k-means'.")
    arguments = parser.parse_args()

    paths = sorted(arguments.photos.glob("*.jpg"))
    count = yaml.safe_load((ROOT / "configs" / "tiny.yaml").read_text())["held_out"]
    if len(paths) <= count:
        parser.error(f"{arguments.photos} must hold more than {count} .jpg files")
    held_out = [paths[index] for index in evenly_spaced(count, len(paths))]
    tokenizer, rng = jaxenc.load_tokenizer(arguments.model), np.random.default_rng(0)
    patches = training_patches([path for path in paths if path not in held_out], rng)
    centres = k_means(patches, tokenizer.codebook_size, rng)

    wins, columns = True, []
    for name, unseen in (("held out", held_out), ("examples", sorted(ROOT.glob("examples/photos/*.jpg")))):
        images = np.stack(
            [ImageOps.fit(read(path), (SIDE, SIDE), Image.Resampling.LANCZOS) for path in unseen]
        )
        codes = tokenizer.encode(images)
        decoded, baseline = tokenizer.decode(codes), through_k_means(images, centres)
        ours, theirs = psnr(decoded, images), psnr(baseline, images)
        print(
            f"{name}: {arguments.model} {ours.mean():.2f} dB, k-means {theirs.mean():.2f} dB; ahead on"
            f" {(ours > theirs).sum()} of {len(images)} photographs; {len(np.unique(codes))} codes used"
        )
        wins &= ours.mean() > theirs.mean()
        columns += list(np.concatenate([images, decoded, baseline], axis=1))
    if arguments.sheet:
        Image.fromarray(np.concatenate(columns, axis=1)).save(arguments.sheet)
    return int(not wins)


if __name__ == "__main__":
    sys.exit(main())
