"""Encodes with small seeded models, exports, and holds what the real clients read against the source.

    python -m venv TF && TF/bin/pip install tensorflow-cpu
    python -m venv TORCH && TORCH/bin/pip install torch datasets .
    python scripts/check_exports.py --tensorflow_python=TF/bin/python --torch_python=TORCH/bin/python

TensorFlow parses `maxdiffusion` with that trainer's feature specs. PyTorch runs the code in each `hub` card,
and examples/pytorch_batches.py on two ranks. NumPy reads `edm2`.
"""

import argparse
import collections
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxenc
from jaxenc.cli.main import main as jaxenc_main

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/models")]
UNSHIFTED = {"shift_factor": None, "scaling_factor": 0.13025}
# By the text pipeline's name, if it has one: the autoencoder, changes to its config, and the job's flags.
JOBS = {
    "sd1": ("diffusers_kl", UNSHIFTED, ["--resolution=8", "--views=mirror", "--store_dtype=float16"]),
    "sdxl": ("diffusers_kl", UNSHIFTED, ["--resolution=8x12"]),
    "flux1": ("diffusers_kl", {}, ["--resolution=8x12", "--text_length=20"]),
    "wan": ("wan21", {}, ["--resolution=16x24", "--frames=5"]),
    "buckets": ("flux2", {}, ["--buckets=8x16,16x8", "--views=mirror"]),
    "codes": ("diffusers_vq", {}, ["--resolution=8", "--views=mirror"]),
}
PIPELINES = ("sd1", "sdxl", "flux1", "wan")
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def run(*arguments: str) -> None:
    assert jaxenc_main(arguments) == 0


def encode(folder: Path) -> None:
    import making
    import model_files
    import text_models

    autoencoder, changes, flags = JOBS[folder.name]
    case = model_files.load_case(autoencoder)
    case.config |= changes
    flags = [*flags, f"--model={model_files.publish(case, folder / 'vae')}"]
    if folder.name in PIPELINES:
        flags.append(f"--text_model={text_models.write_case(folder.name, folder / 'text')}")
    for n in range(8):
        stem, size = f"{('cat', 'dog')[n // 4]}/{n}", ((24, 48), (48, 24))[n % 2]
        if folder.name == "wan":
            files = {f"{stem}.mkv": making.clip([making.noise(10 * n + i, 32, 32) for i in range(5)])}
        else:
            files = {f"{stem}.png": making.png(n, *size)}
        making.write(files | {f"{stem}.txt": "the long road " * n}, folder / "in")
    run("encode", f"--input={folder / 'in'}", f"--output={folder / 'dataset'}", *flags)


def export(folder: Path, format: str) -> str:
    shutil.rmtree(folder / format, ignore_errors=True)
    run(
        "export",
        f"--input={folder / 'dataset'}",
        f"--output={folder / format}",
        f"--format={format}",
        "--rows_per_file=3",
    )
    return str(folder / format)


def read_with(python: str, format: str, folders: list[Path]) -> list:
    answers = folders[0].parent / f"{format}.pickle"
    environment = os.environ | OFFLINE | {"PYTHONPATH": "", "HF_HOME": str(answers.parent / "cache")}
    command = [
        python,
        ROOT / "scripts/export_clients.py",
        format,
        answers,
        *(export(f, format) for f in folders),
    ]
    subprocess.run(command, check=True, env=environment)
    return pickle.loads(answers.read_bytes())


def stored_picture(record: dict) -> np.ndarray:
    return next(value for name, value in record.items() if name.endswith(("_moments", "_codes")))


def moments_by_row(dataset) -> np.ndarray:
    moments = np.stack([stored_picture(record) for record in dataset]).astype(np.float32)
    return np.concatenate(moments) if dataset.manifest["model"]["view_shape"] else moments


def check_edm2(folder: Path) -> None:
    dataset, exported = jaxenc.open_dataset(folder / "dataset"), Path(export(folder, "edm2"))
    names = sorted(str(path.relative_to(exported)) for path in exported.rglob("*.npy"))
    mean, log_variance = np.split(moments_by_row(dataset).transpose(0, 3, 1, 2), 2, axis=1)
    wanted = np.concatenate([mean, np.exp(log_variance / 2)], axis=1)
    np.testing.assert_allclose(
        np.stack([np.load(exported / name) for name in names]), wanted, rtol=1e-6, strict=True
    )
    labels = dict(json.loads((exported / "dataset.json").read_text())["labels"])
    assert [labels[name] for name in names] == [record["label"] for record in dataset for _ in range(2)]
    print(f"PASS edm2, NumPy: {list(wanted.shape)}")


def check_maxdiffusion(folder: Path, got: dict[str, np.ndarray]) -> None:
    dataset = jaxenc.open_dataset(folder / "dataset")
    moments, scaling = moments_by_row(dataset), dataset.tokenizer().normalization
    mean, log_variance = np.split(moments, 2, axis=-1)
    batch = next(iter(jaxenc.training_batches(dataset, len(dataset), shuffle=False)))
    text, pooled = batch["caption_embedding"], batch.get("caption_pooled")
    if folder.name == "sd1":
        equal = {"moments": moments, "clip_embeddings": np.repeat(text, 2, axis=0)}
    elif folder.name == "flux1":
        count, height, width, channels = mean.shape
        patches = got["pixel_values"].reshape(count, height // 2, width // 2, channels, 2, 2)
        unpacked = patches.transpose(0, 1, 4, 2, 5, 3).reshape(mean.shape)
        np.testing.assert_allclose(unpacked, scaling.apply(mean), rtol=2**-8)
        places = [[0, y, x] for y in range(height // 2) for x in range(width // 2)]
        equal = {"text_embeds": text, "prompt_embeds": pooled, "img_ids": [places] * count}
        equal["input_ids"] = np.zeros((*text.shape[:2], 3))
    else:
        latents = np.moveaxis(got["latents" if folder.name == "wan" else "pixel_values"], 1, -1)
        noise = np.stack(
            [
                np.random.default_rng([0, row]).standard_normal(one.shape, np.float32)
                for row, one in enumerate(mean)
            ]
        )
        np.testing.assert_allclose(latents, scaling.apply(mean + np.exp(log_variance / 2) * noise), atol=1e-5)
        equal = {"encoder_hidden_states": text}
        if folder.name == "sdxl":
            equal = {"prompt_embeds": text, "text_embeds": pooled, "input_ids": np.zeros((len(text), 2, 77))}
    for name, wanted in equal.items():
        np.testing.assert_array_equal(got[name], np.asarray(wanted, np.float32), strict=True)
    print(f"PASS maxdiffusion, TensorFlow, {folder.name}:", {name: got[name].shape for name in got})


def sampled_by_jaxenc(folder: Path) -> list[np.ndarray]:
    """Of each record's last view. Leaves the noise that was drawn for the card's code."""
    dataset, key = jaxenc.open_dataset(folder / "dataset"), jax.random.key(0)
    pictures = [stored_picture(r)[-1 if dataset.manifest["model"]["view_shape"] else ...] for r in dataset]
    tokenizer, noises = dataset.tokenizer(), []
    if tokenizer.kind == "kl":
        latents = [np.asarray(tokenizer.sample(moments, key)) for moments in pictures]
        noises = [jax.random.normal(key, one.shape).tolist() for one in latents]
        pictures = [np.moveaxis(one, -1, 0) for one in latents]
    (folder / "noises.pickle").write_bytes(pickle.dumps(noises))
    return pictures


def check_cards(python: str, folders: list[Path]) -> None:
    wanted = [sampled_by_jaxenc(folder) for folder in folders]
    for folder, rows, pictures in zip(folders, read_with(python, "hub", folders), wanted, strict=True):
        errors = []
        for row, picture in zip(rows, pictures, strict=True):
            assert row["picture"].shape == picture.shape
            errors.append(np.abs(row["picture"] - picture).max() / np.abs(picture).max())
        assert max(errors) < 1e-5, errors
        if folder.name == "wan":
            batch = next(iter(jaxenc.training_batches(folder / "dataset", len(rows), shuffle=False)))
            np.testing.assert_array_equal([row["text"] for row in rows], batch["caption_embedding"])
        print(f"PASS hub, datasets and PyTorch, {folder.name}: largest relative error {max(errors):.1e}")


def check_example(python: str, folder: Path) -> None:
    """JAX is given a platform that doesn't exist, so starting a backend would be an error."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = (
        os.environ | OFFLINE | {"JAX_PLATFORMS": "absent", "WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    )
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    command = [python, ROOT / "examples/pytorch_batches.py", f"--input={folder}/dataset", "--steps=2"]
    ranks = [
        subprocess.Popen(command, env=environment | {"RANK": r}, stdout=subprocess.PIPE, text=True)
        for r in "01"
    ]
    printed = "".join(rank.communicate(timeout=600)[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0]
    shapes = collections.Counter(re.findall(r"step \d: \[.*?\]", printed))
    assert list(shapes.values()) == [2, 2] and len(set(re.findall(r"'(.*?)'", printed))) == 8, printed
    print("PASS examples/pytorch_batches.py: two ranks, one bucket a step, each record once, no JAX backend")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensorflow_python", help="Without it, maxdiffusion isn't checked.")
    parser.add_argument("--torch_python", help="Without it, the cards and the example aren't.")
    parser.add_argument("--folder", type=Path, help="Keeps the datasets here, for the next run.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folders = {name: (options.folder or Path(temporary)).resolve() / name for name in JOBS}
        for folder in folders.values():
            if not (folder / "dataset/manifest.json").exists():
                encode(folder)
        check_edm2(folders["sd1"])
        if options.tensorflow_python:
            chosen = [folders[name] for name in PIPELINES]
            for folder, got in zip(
                chosen, read_with(options.tensorflow_python, "maxdiffusion", chosen), strict=True
            ):
                check_maxdiffusion(folder, got)
        if options.torch_python:
            check_cards(options.torch_python, list(folders.values()))
            check_example(options.torch_python, folders["buckets"])


if __name__ == "__main__":
    main()
