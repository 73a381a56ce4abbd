"""Full-size Wan 2.1 on a CPU, beside diffusers in float32 at the best of its settings.

    python benchmarks/model_wan_speed.py --peer_python=PYTHON [--rows stills clips] [--compile]

PYTHON needs the packages that scripts/originals.py lists. Both sides get the same seeded weights, and one
picture or clip for each core. diffusers tries each memory layout with one item a core and with all cores on
an item; then its fastest setting and jaxenc take turns. Exits 1 if their moments disagree.
"""

import argparse
import copy
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from check_full_size import photographs

ROWS = {"stills": (1, 256), "clips": (17, 128)}
"""Frames and side."""
MODEL = "wan2.1"


def clips_for(row: str, count: int) -> np.ndarray:
    frames, side = ROWS[row]
    photos = np.resize(photographs(side + frames - 1), (count, side + frames - 1, side + frames - 1, 3))
    return np.stack([photos[:, i : i + side, i : i + side] for i in range(frames)], axis=1)


def serve_peer(work: Path) -> None:
    """Answers each line `[row, cores, layout, threads]` with the seconds of one turn."""
    import torch
    from diffusers import AutoencoderKLWan

    contiguous = AutoencoderKLWan.from_pretrained(work / MODEL)
    models = {"contiguous": contiguous, "channels last": copy.deepcopy(contiguous)}
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for weight in models["channels last"].parameters():
        if weight.ndim in layouts:
            weight.data = weight.data.contiguous(memory_format=layouts[weight.ndim])
    models["channels last, torch.compile"] = copy.deepcopy(models["channels last"])
    models["channels last, torch.compile"].encoder.compile(dynamic=False)
    print("ready", flush=True)
    for line in sys.stdin:
        row, cores, layout, threads = json.loads(line)

        @torch.no_grad()
        def encode(clip: np.ndarray, layout: str = layout, threads: int = threads) -> np.ndarray:
            torch.set_num_threads(threads)
            pixels = torch.from_numpy(clip[None]).movedim(-1, 1) / 127.5 - 1
            model = copy.copy(models[layout])  # It keeps a clip's earlier frames in attributes.
            posterior = model.encode(pixels.contiguous() if layout == "contiguous" else pixels).latent_dist
            return posterior.parameters.movedim(1, -1)[0].numpy()

        clips, start = clips_for(row, cores), time.perf_counter()
        with ThreadPoolExecutor(cores // threads) as pool:
            moments = list(pool.map(encode, clips))
        seconds = time.perf_counter() - start
        np.save(work / "moments.npy", moments)
        print(seconds, flush=True)


def job_step(work: Path, row: str, count: int) -> Callable[[], tuple[np.ndarray, float]]:
    """Runs a job's step on `count` clips or stills. Returns their moments, and the seconds."""
    from model_work import JobStep, items_of

    import jaxenc
    from jaxenc.models.encoders.pictures import PictureEncoder

    frames, side = ROWS[row]
    tokenizer = jaxenc.load_tokenizer(work / MODEL, precision="exact")
    encoder = PictureEncoder(tokenizer, [(side, side)], frames=frames)
    items = [item for clip in clips_for(row, count) for item in items_of(encoder, clip)]
    step = JobStep(encoder, items[0])

    def run() -> tuple[np.ndarray, float]:
        start = time.perf_counter()
        moments = step(items)[: len(items)]
        return moments, (time.perf_counter() - start) * len(items) / step.size

    return run


def compare(row: str, work: Path, ask: Callable[..., float], cores: int, flags: argparse.Namespace) -> bool:
    print(f"\n{row}: {ROWS[row][0]} x {ROWS[row][1]} px, {cores} at a time")
    settings = list(itertools.product(("contiguous", "channels last"), sorted({1, cores})))
    if flags.quick:
        settings = [("channels last", 1)]
    if flags.compile:
        settings.append(("channels last, torch.compile", 1))
        ask(row, 1, *settings[-1])
    ask("stills", 1, *settings[0])  # PyTorch's first call is slower.
    trials = {setting: ask(row, cores, *setting) for setting in settings}
    for (layout, threads), seconds in trials.items():
        print(f"  trial of diffusers, {layout}, threads an item {threads}: {seconds:.2f} s")
    best, step = min(trials, key=trials.__getitem__), job_step(work, row, cores)
    ours, theirs = [], [trials[best]]
    for turn in range(flags.rounds):
        if turn:
            theirs.append(ask(row, cores, *best))
        got, taken = step()
        ours.append(taken)
    want = np.load(work / "moments.npy").ravel()
    error = np.abs(got.ravel() - want).max() / np.abs(want).max()
    for name, seconds in (("diffusers", theirs), ("jaxenc", ours)):
        print(f"  {name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"  jaxenc is {ratio:.2f}x; moments differ by {error:.1e} of the largest")
    return bool(error < 1e-3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also try torch.compile, which takes minutes")
    parser.add_argument("--quick", action="store_true", help="try only channels last, with an item a core")
    parser.add_argument("--work", type=Path, help="keeps the checkpoint between runs")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        serve_peer(flags.serve)
        return 0

    import jax
    from model_work import checkpoint

    from jaxenc.models import backend

    sys.stdout.reconfigure(line_buffering=True)
    jax.config.update("jax_platforms", "cpu")
    backend.prepare_backend()
    print(f"jax {jax.__version__} on {jax.device_count()} CPU devices")
    with tempfile.TemporaryDirectory() as scratch:
        work = flags.work or Path(scratch)
        checkpoint(MODEL, work, flags.peer_python)
        command = [flags.peer_python, __file__, f"--serve={work}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def answer() -> str:
                return peer.stdout.readline() or sys.exit("The peer's process failed.")

            def ask(*request: Any) -> float:
                print(json.dumps(request), file=peer.stdin, flush=True)
                return float(answer())

            answer()
            return int(not all([compare(row, work, ask, jax.device_count(), flags) for row in flags.rows]))


if __name__ == "__main__":
    sys.exit(main())
