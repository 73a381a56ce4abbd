"""What the models' benchmarks share: checkpoints, whole processes, and the step that a job runs."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import huggingface_hub
import numpy as np

from jaxenc.models.encoders.pictures import PictureEncoder
from jaxenc.models.encoders.protocol import CutSample, ItemType, Picture
from jaxenc.pipeline.chunks import StepKey
from jaxenc.pipeline.step import Devices

TRAINED = {"sd-vae": "stabilityai/sd-vae-ft-mse", "sdxl-vae": "stabilityai/sdxl-vae"}


def checkpoint(name: str, work: Path, peer_python: str) -> Path:
    """A trained model from the Hub, or one of scripts/originals.py's at full size with seeded weights."""
    if name in TRAINED:
        huggingface_hub.hf_hub_download(TRAINED[name], "config.json")
        weights = huggingface_hub.hf_hub_download(TRAINED[name], "diffusion_pytorch_model.safetensors")
        return Path(weights).parent
    if not (folder := work.absolute() / name).exists():
        code = f"from originals import *; c = FULL_SIZE[{name!r}]; save(build(c, {{}}), c, Path(sys.argv[1]))"
        scripts, draft = Path(__file__).parents[1] / "scripts", folder.with_name(f"{name}.draft")
        subprocess.run([peer_python, "-c", code, draft], check=True, cwd=scripts, stdout=subprocess.DEVNULL)
        draft.rename(folder)
    return folder


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def summary(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def process_seconds(*command: object, env: dict[str, str] | None = None) -> float:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def encode_seconds(env: dict[str, str] | None = None, **flags: object) -> float:
    """Of `jaxenc encode`, as a whole process."""
    given = (f"--{name}={value}" for name, value in flags.items())
    return process_seconds(sys.executable, "-m", "jaxenc", "encode", *given, env=env)


def items_of(encoder: PictureEncoder, frames: np.ndarray) -> Sequence[np.ndarray]:
    """What a job's step is given for uint8 `[T, H, W, 3]`. One frame is a still."""
    picture = Picture("image", [list(frames)], has_view_axis=False, is_clip=len(frames) > 1)
    (task,) = encoder.prepare(CutSample([picture], lambda _: None, []))
    return task.items


def type_of(item: np.ndarray) -> ItemType:
    return ItemType(item.shape, item.dtype.name)


class JobStep:
    """The step that a job runs on items like `item`. It is compiled, and has run once."""

    def __init__(self, encoder: PictureEncoder, item: np.ndarray) -> None:
        self._step = Devices([encoder]).step(StepKey(0, type_of(item)))
        self.size = self._step.size
        self([item])

    def __call__(self, items: Sequence[np.ndarray], calls: int = 1) -> np.ndarray:
        """The results for a full batch, which repeats `items` as needed."""
        batch = np.stack([items[number % len(items)] for number in range(self.size)])
        submitted = [self._step.submit(batch) for _ in range(calls)]
        return [self._step.collect(one) for one in submitted][-1][0][0]
