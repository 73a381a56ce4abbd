"""Has musubi-tuner or sd-scripts draw batches from each row's export, and from its own cache of the pictures.

    python scripts/check_caches.py musubi CHECKOUT PYTHON
    python scripts/check_caches.py sd-scripts CHECKOUT PYTHON

PYTHON has that trainer's requirements, and needs no GPU. The trainer parses the flags that the export
printed, and builds its dataset from the TOML, with no picture in its folders. The models are small and
seeded, but for stabilityai/sdxl-vae, which is the only download. `--work=FOLDER` keeps the files, and a rerun
reuses the encoded datasets.
"""

import argparse
import collections
import contextlib
import io
import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import ml_dtypes
import numpy as np
from PIL import Image

from jaxenc.cli.main import main as jaxenc_main

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/models")]
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TQDM_DISABLE": "1",
}
CAPTIONS = ["the long road", "a cat on the road, tea", "a cat", "the image of objects"]
REPEATS = [3, 3, 1, 1]
ROUNDING = 1e-3
"""Of a tensor's root mean square. Both sides compute in float32."""
CLIPS, CONTROLS = ("--frames=5",), ("--reference_fields=control",)


class Row(NamedTuple):
    trainer: str
    """The start of its script's name."""
    autoencoder: str
    """What the client's `models` step saved."""
    text: str
    """A case of tests/models."""
    flags: tuple[str, ...] = ()


ROWS = {
    "musubi": {
        "wan_stills": Row("wan", "wan.pth", "wan"),
        "wan_t2v": Row("wan", "wan.pth", "wan", CLIPS),
        "wan_i2v": Row("wan", "wan.pth", "wan", (*CLIPS, "--first_frame")),
        "qwen_image": Row("qwen_image", "qwen", "qwen_image"),
        "krea2": Row("krea2", "qwen", "krea"),
        "z_image": Row("zimage", "zimage", "z_image"),
        "klein": Row("flux_2", "flux2.safetensors", "klein"),
        "klein_edit": Row("flux_2", "flux2.safetensors", "klein", CONTROLS),
        "flux2_dev": Row("flux_2", "flux2.safetensors", "dev"),
        "ideogram4": Row("ideogram4", "flux2.safetensors", "ideogram"),
        "kontext": Row("flux_kontext", "flux1.safetensors", "flux1", CONTROLS),
    },
    "sd-scripts": {
        "sd": Row("sd", "sd", "sd1"),
        "sdxl": Row("sdxl", "sdxl", "sdxl", ("--views=mirror", "--alpha_mask")),
        "sd3": Row("sd3", "sd3", "sd3"),
        "flux1": Row("flux", "flux1.safetensors", "flux1", ("--views=mirror", "--text_length=256")),
    },
}
# Each picture's height and width. They are cropped to their buckets, and never resized.
SIZES = [(64, 72), (36, 128), (64, 64), (128, 32)]


def run(*arguments: str) -> str:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = jaxenc_main(arguments)
    assert status == 0, said.getvalue()
    return said.getvalue()


def write_text_models(format: str, models: Path) -> None:
    import language_models
    import text_models

    for name in {row.text for row in ROWS[format].values()}:
        (language_models if name in language_models.CASES else text_models).write_case(name, models / name)


def write_pictures(row: Row, folder: Path) -> None:
    """`in` is for jaxenc, and `own` for the trainer's caching."""
    import making

    for n, (height, width) in enumerate(SIZES):
        picture = Image.fromarray(making.noise(n, height // 4, width // 4)).resize((width, height))
        if "--alpha_mask" in row.flags and n != 2:  # jaxenc encodes over white, and sd-scripts ignores alpha.
            picture.putalpha(255)
            picture.paste((255, 255, 255, 40 * n), (0, 0, 20, 12))
        files = (
            {f"p{n}.mkv": moving(picture)} if CLIPS[0] in row.flags else {f"p{n}.png": making.saved(picture)}
        )
        for side in ("in", "own"):
            making.write(files | {f"p{n}.txt": CAPTIONS[n]}, folder / side / f"{REPEATS[n]}_thing")
        if CONTROLS[0] in row.flags:
            control = making.saved(picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM))
            making.write({f"own/controls-{REPEATS[n]}/p{n}.png": control}, folder)
            making.write({f"controls/{REPEATS[n]}_thing/p{n}.png": control}, folder)


def moving(picture: Image.Image) -> bytes:
    """A lossless clip."""
    import av

    frames = [Image.fromarray(np.roll(picture, 3 * n, axis=1)) for n in range(5)]
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=16, width=frames[0].width, height=frames[0].height)
        stream.pix_fmt = "bgr0"
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))
    return file.getvalue()


def export(format: str, row: Row, folder: Path, models: Path) -> list[str]:
    """Returns the flags that it printed."""
    if not (folder / "dataset/manifest.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        write_pictures(row, folder)
        flags = [
            f"--model={models / 'vae' / row.autoencoder}",
            f"--text_model={models / row.text}",
            *row.flags,
        ]
        flags += [f"--text_weights={models / 'umt5.pth'}"] if row.text == "wan" else []
        flags += [f"--join=control={folder / 'controls'}"] if CONTROLS[0] in row.flags else []
        flags += ["--buckets=64x64,32x128,128x32", "--store_dtype=float32", "--precision=exact"]
        run("encode", f"--input={folder / 'in'}", f"--output={folder / 'dataset'}", *flags)
        shutil.rmtree(folder / "in")
    output = folder / 'it\'s a "cache" \\ #1, é'
    shutil.rmtree(output, ignore_errors=True)
    said = run("export", f"--input={folder / 'dataset'}", f"--output={output}", f"--format={format}")
    return shlex.split(next(line for line in said.splitlines() if "--dataset_config" in line))


def rms(array: Any) -> float:
    return float(np.sqrt(np.mean(np.square(np.asarray(array, float)))))


def compare(drawn: dict[str, list[dict[str, Any]]]) -> str:
    """`own` and `again` are from two caches by the trainer, and so differ by its noise."""
    counts = collections.Counter(sample["picture"] for sample in drawn["exported"])
    epochs = len(drawn["exported"]) // sum(REPEATS)
    assert counts == {f"p{n}": epochs * repeats for n, repeats in enumerate(REPEATS)} and epochs, counts
    ours, own, again = (
        {(sample.pop("picture"), sample.pop("flipped", False)): sample for sample in drawn[side]}
        for side in ("exported", "own", "again")
    )
    assert ours.keys() == own.keys(), (ours.keys(), own.keys())
    errors, noises = collections.defaultdict(list), collections.defaultdict(list)
    for key, sample in ours.items():
        assert sample.keys() == own[key].keys(), (sample.keys(), own[key].keys())
        for name, array in sample.items():
            wanted = own[key][name]
            assert array.shape == wanted.shape, (key, name, array.shape, wanted.shape)
            if name == "latents" and np.array_equal(wanted, wanted.astype(ml_dtypes.bfloat16)):
                array = array.astype(ml_dtypes.bfloat16).astype(
                    np.float32
                )  # As Ideogram 4's cache is rounded.
            errors[name].append(rms(array - wanted) / (rms(wanted) or 1))
            noises[name].append(rms(again[key][name] - wanted) / (rms(wanted) or 1))
    lines = []
    for name in errors:
        error, noise = max(errors[name]), max(noises[name])
        is_right = 0.5 * noise - ROUNDING <= error <= 1.5 * noise + ROUNDING
        lines.append(
            f"{name} {error:.1e}" + f" (noise {noise:.1e})" * bool(noise) + " WRONG" * (not is_right)
        )
    return ", ".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("format", choices=ROWS)
    parser.add_argument("checkout", type=os.path.abspath)
    parser.add_argument("python")
    parser.add_argument("--work", type=os.path.abspath)
    parser.add_argument("--rows", nargs="+", help="By default, all.")
    arguments = parser.parse_args()
    format, client = arguments.format, ROOT / f"scripts/{arguments.format.replace('-', '_')}_client.py"

    def in_trainer(step: str, path: Path) -> None:
        command = [arguments.python, "-Wignore", str(client), arguments.checkout, step, str(path)]
        subprocess.run(command, env=os.environ | OFFLINE, check=True)

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(arguments.work or temporary) / format
        models, jobs = work / "models", {}
        if not (models / "done").exists():
            write_text_models(format, models)
            if format == "sd-scripts":
                for name in ("config.json", "diffusion_pytorch_model.safetensors"):
                    (models / "vae/sdxl").mkdir(parents=True, exist_ok=True)
                    shutil.copy(
                        huggingface_hub.hf_hub_download("stabilityai/sdxl-vae", name), models / "vae/sdxl"
                    )
            in_trainer("models", models)
            (models / "done").touch()
        for name in arguments.rows or ROWS[format]:
            row = ROWS[format][name]
            printed = export(format, row, work / name, models)
            jobs[name] = row._asdict() | {
                "folder": str(work / name),
                "models": str(models),
                "printed": printed,
            }
        (work / "jobs.json").write_text(json.dumps(jobs))
        in_trainer("batches", work / "jobs.json")
        results = [f"{name}: {compare(pickle.loads((work / name / 'drawn').read_bytes()))}" for name in jobs]
    print("The largest error of each tensor, over its root mean square:", *results, sep="\n")
    return int(any("WRONG" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
