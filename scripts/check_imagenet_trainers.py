"""Draws an epoch of batches from an export with REPA's, EDM2's or RAR's own dataset class.

    python scripts/check_imagenet_trainers.py repa --checkout=REPA --python=TORCH/bin/python
    python scripts/check_imagenet_trainers.py edm2 --checkout=edm2 --python=TORCH/bin/python
    python scripts/check_imagenet_trainers.py rar --checkout=1d-tokenizer --python=TORCH/bin/python

It encodes the example photographs and their mirrors in three classes, deletes them, and exports. The epoch
must hold each view of each record once, with that view's own pixels and label. The interpreter needs torch
and Pillow; for EDM2 also requests, and for RAR torchvision and webdataset. It doesn't need jaxenc.
"""

import argparse
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

PHOTOS = Path(__file__).resolve().parent.parent / "examples/photos"
FLAGS = {
    "repa": ["--model=sd-vae-ft-mse", "--pixel_fields=image"],
    "edm2": ["--model=sd-vae-ft-mse", "--pixel_range=unit"],
    "rar": ["--model=tiny"],
}
BATCH_SIZE = 4


def draw(trainer: str, export: str, answers: str) -> None:
    """Runs in the trainer's interpreter and checkout."""
    import torch

    sys.path.insert(0, os.getcwd())
    if trainer == "repa":
        from dataset import CustomDataset

        dataset = CustomDataset(export)
    elif trainer == "edm2":
        from training.dataset import ImageFolderDataset

        dataset = ImageFolderDataset(export)
    else:
        from data import PretoeknizedDataSetJSONL  # Sic.

        dataset = PretoeknizedDataSetJSONL(f"{export}/part-00000.jsonl")
    loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True)
    Path(answers).write_bytes(pickle.dumps([[part.numpy() for part in batch] for batch in loader]))


def run(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "jaxenc", *arguments], check=True)


def encode(trainer: str, work: Path, flags: list[str]) -> Path:
    pictures, dataset = work / "pictures", work / "dataset"
    for number, photo in enumerate(sorted(PHOTOS.glob("*.jpg"))[:5]):
        (pictures / f"class{number % 3}").mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, pictures / f"class{number % 3}")
    usual = ["--resolution=256", "--crop=adm", "--views=mirror", *FLAGS[trainer]]
    run("encode", f"--input={pictures}", f"--output={dataset}", *usual, *flags)
    shutil.rmtree(pictures)
    return dataset


def expected(trainer: str, path: Path) -> Iterator[tuple[Any, ...]]:
    """Each row as the trainer should give it, from the dataset's records."""
    import jaxenc

    dataset = jaxenc.open_dataset(path)
    classes, views = 1 + max(record["label"] for record in dataset), dataset.manifest["model"]["view_shape"]
    for record in dataset:
        for view in np.ndindex(*views):
            if trainer == "rar":
                yield record["label"], record["image_codes"][view].ravel()
                continue
            mean, log_variance = np.split(record["image_moments"][view].astype("f4").transpose(2, 0, 1), 2)
            latents = np.concatenate([mean, np.exp(log_variance.clip(-30, 20) / 2)])
            if trainer == "edm2":
                yield latents, np.eye(classes)[record["label"]]
            else:
                yield record["image_pixels"][view].transpose(2, 0, 1), latents, record["label"]


def is_same(found: tuple[Any, ...], wanted: tuple[Any, ...]) -> bool:
    return all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-6, atol=0)
        for a, b in zip(found, wanted, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trainer", choices=FLAGS)
    parser.add_argument("--checkout", required=True, help="The trainer's source.")
    parser.add_argument("--python", required=True, help="An interpreter that can run it.")
    parser.add_argument("--model", help="In place of sd-vae-ft-mse, or for RAR of tiny.")
    parser.add_argument("--dataset", type=Path, help="A small encoded dataset, in place of the photographs.")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        model = [f"--model={asked.model}"] if asked.model else []
        dataset = asked.dataset or encode(asked.trainer, Path(work), model)
        export, answers = f"{work}/export", f"{work}/batches.pickle"
        run("export", f"--input={dataset}", f"--output={export}", f"--format={asked.trainer}")
        python = os.path.abspath(shutil.which(asked.python) or asked.python)
        subprocess.run(
            [python, "-B", os.path.abspath(__file__), "draw", asked.trainer, export, answers],
            cwd=asked.checkout,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"},
            check=True,
        )
        batches, left = pickle.loads(Path(answers).read_bytes()), list(expected(asked.trainer, dataset))
    rows = [row for batch in batches for row in zip(*batch, strict=True)]
    for row in rows:
        matches = [number for number, wanted in enumerate(left) if is_same(row, wanted)]
        assert matches, "a row is no view of a record, or came twice"
        del left[matches[0]]
    assert not left, f"{len(left)} rows weren't drawn"
    shapes = ", ".join(f"{part.dtype} {list(part.shape)}" for part in batches[0])
    print(f"{asked.trainer}: all {len(rows)} rows equal the dataset's, in {len(batches)} batches of {shapes}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["draw"]:
        draw(*sys.argv[2:])
    else:
        main()
