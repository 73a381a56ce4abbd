"""jaxenc's models beside taming and diffusers in PyTorch, torch.compile, ONNX Runtime and OpenVINO.

    python benchmarks/model_speed.py --photos=FOLDER --peer_python=PYTHON [--rows encode sd-vae ...]

PYTHON needs the packages that model_peers.py lists. The SD VAE is the trained one, and the others are full
size with seeded weights. All sides get the same weights and 256 px photographs, and take turns, so that a
noisy machine slows them alike. The first round finds each engine's best setting of threads. A GPU is used if
JAX finds one; otherwise every core that the process may use. Exits 1 if an `exact` encoding disagrees with a
peer's.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model_work import JobStep, checkpoint, encode_seconds, items_of, seconds

import jaxenc
from jaxenc.models import backend, steps
from jaxenc.models.encoders.pictures import PictureEncoder

SIDE = 256
Side = Callable[[], tuple[float, np.ndarray | None]]
"""Takes a turn. Returns its images a second, and its results for the first photographs."""


class Row(NamedTuple):
    title: str
    model: str
    precision: str = "exact"
    whole: bool = False
    """Times the command, from tar to records. The peers are always timed on their model alone."""
    decode: bool = False


ROWS = {
    "encode": Row("whole encode, f16, exact", "f16", whole=True),
    "encode-fast": Row("whole encode, f16, fast; peers in bfloat16", "f16", "fast", whole=True),
    "encode-sd-vae": Row("whole encode, SD VAE, exact", "sd-vae", whole=True),
    "f16": Row("f16 encoding, exact", "f16"),
    "vq-f8": Row("vq-f8 encoding, exact", "vq-f8"),
    "sd-vae": Row("SD VAE encoding, exact", "sd-vae"),
    "maskgit": Row("MaskGIT encoding, exact", "maskgit"),
    "ibq": Row("IBQ encoding with 262,144 codes, exact", "ibq"),
    "open-magvit2": Row("Open-MAGVIT2 encoding, exact", "open-magvit2"),
    "decode": Row("f16 decoding, exact", "f16", decode=True),
}


class Bench:
    def __init__(self, flags: argparse.Namespace, work: Path, peer: subprocess.Popen[str]) -> None:
        self.flags, self.work, self.peer = flags, work, peer
        self.photos = sorted(str(path) for path in flags.photos.iterdir() if path.suffix.lower() == ".jpg")
        if not self.photos:
            sys.exit(f"{flags.photos} holds no .jpg files")
        on_cpu = jax.default_backend() == "cpu"
        self.mesh = Mesh(jax.devices() if on_cpu else jax.devices()[:1], ["data"])
        self.turn = 2 * self.mesh.size if on_cpu else 256
        """Images in one turn of a peer."""
        self.run_command("pixels", "exact", len(self.photos))
        self.images = self.read_output()

    def ask(self, *request: Any) -> Any:
        assert self.peer.stdin and self.peer.stdout
        print(json.dumps(request, default=str), file=self.peer.stdin, flush=True)
        return json.loads(self.peer.stdout.readline() or sys.exit("The peers' process failed."))

    def run_command(self, model: Path | str, precision: str, count: int) -> float:
        """Seconds that `jaxenc encode` takes for a tar of `count` photographs."""
        tar, output = self.work / f"photos-{count}.tar", self.work / "output"
        self.ask("pack", tar, list(itertools.islice(itertools.cycle(self.photos), count)))
        shutil.rmtree(output, ignore_errors=True)
        return encode_seconds(input=tar, output=output, model=model, precision=precision, resolution=SIDE)

    def read_output(self) -> np.ndarray:
        """The last command's pixels, codes or moments."""
        records = itertools.islice(jaxenc.open_dataset(self.work / "output"), len(self.photos))
        return np.stack([record.get("image_moments", record.get("image_codes")) for record in records])

    def whole_command(self, row: Row, model: Path) -> Side:
        """The steady state: what more images add to a job, so that starting up cancels out."""
        few, more = self.turn, self.turn * self.flags.job_turns
        self.run_command(model, row.precision, few)  # Fills the compilation cache.

        def turn() -> tuple[float, np.ndarray]:
            short = self.run_command(model, row.precision, few)
            return more / (self.run_command(model, row.precision, few + more) - short), self.read_output()

        return turn

    def encoding(self, row: Row, model: Path) -> Side:
        encoder = PictureEncoder(jaxenc.load_tokenizer(model, precision=row.precision), [(SIDE, SIDE)])
        items = [item for image in self.images for item in items_of(encoder, image[None])]
        step = JobStep(encoder, items[0])
        calls = -(-2 * self.turn // step.size)

        def turn() -> tuple[float, np.ndarray]:
            start = time.perf_counter()
            results = step(items, calls)
            return calls * step.size / (time.perf_counter() - start), results

        return turn

    def decoding(self, row: Row, model: Path, codes: np.ndarray) -> Side:
        autoencoder = jaxenc.load_tokenizer(model).autoencoder
        fn, params = steps.decode_step(autoencoder, "signed", row.precision, jax.default_backend())
        params = jax.device_put(params, NamedSharding(self.mesh, P()))
        step = jax.jit(
            jax.shard_map(fn, mesh=self.mesh, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=False)
        )
        size = self.mesh.size if jax.default_backend() == "cpu" else 32
        batch, calls = codes[np.arange(size) % len(codes)], 2 * self.turn // size
        jax.block_until_ready(step(params, batch))

        def turn() -> tuple[float, None]:
            taken = seconds(lambda: jax.device_get([step(params, batch) for _ in range(calls)]))
            return calls * size / taken, None

        return turn

    def peer_turn(self, setting: str) -> tuple[float, np.ndarray]:
        return self.ask("rate", setting, self.turn, path := self.work / "outputs.npy"), np.load(path)

    def run(self, row: Row) -> bool:
        model, inputs = checkpoint(row.model, self.work, self.flags.peer_python), self.work / "inputs.npy"
        if row.decode:
            np.save(
                inputs, codes := np.random.default_rng(0).integers(16384, size=(64, 16, 16), dtype=np.int32)
            )
            sides = {"jaxenc": self.decoding(row, model, codes)}
        else:
            np.save(inputs, self.images)
            sides = {"jaxenc": (self.whole_command if row.whole else self.encoding)(row, model)}
        dtype = "float32" if row.precision == "exact" else "bfloat16"
        for setting in self.ask("load", row.model, model, row.decode, dtype, self.flags.engines, inputs):
            sides[setting] = functools.partial(self.peer_turn, setting)
        first = {name: side() for name, side in sides.items()}
        rates = {name: [rate] for name, (rate, _) in first.items()}
        best = {name.partition(",")[0]: name for name in sorted(rates, key=rates.__getitem__)}
        for _, name in itertools.product(range(self.flags.rounds - 1), sides):
            if name in best.values():
                rates[name].append(sides[name]()[0])

        print(f"\n{row.title}\n  {'':<30}{'images/s':>9}  {'range':<16}jaxenc is")
        medians = {name: statistics.median(values) for name, values in rates.items()}
        fastest, holds = max(list(medians)[1:], key=medians.__getitem__, default=None), True
        for name, values in rates.items():
            line = f"  {name:<30}{medians[name]:>9.2f}  {f'{min(values):.2f} to {max(values):.2f}':<16}"
            if name != "jaxenc":
                line += f"{medians['jaxenc'] / medians[name]:.2f}x"
                if not row.decode:
                    agrees, figure = agreement(first["jaxenc"][1], first[name][1])
                    line, holds = f"{line}  {figure}", holds and agrees
            print(line + "  (the fastest peer)" * (name == fastest))
        return holds or row.precision == "fast"


def agreement(ours: np.ndarray, theirs: np.ndarray) -> tuple[bool, str]:
    count = min(len(ours), len(theirs))
    ours, theirs = ours[:count].ravel(), theirs[:count].ravel()
    if ours.dtype.kind != "f":
        share = (ours == theirs).mean()
        return share >= 0.995, f"{share:.2%} of {ours.size} codes equal"
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    return error < 1e-3, f"moments differ by {error:.1e} of the largest"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    engines = ["eager", "compile", "onnx", "openvino"]
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photographs")
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job_turns", type=int, default=15, help="the timed job's size, in peers' turns")
    parser.add_argument("--work", type=Path, help="keeps the checkpoints and exports between runs")
    flags = parser.parse_args()

    sys.stdout.reconfigure(line_buffering=True)
    # All sides share one card, so none may claim its memory up front.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    backend.prepare_backend()
    if jax.default_backend() not in ("cpu", "gpu"):
        sys.exit("The peers run on a CPU or a GPU. Set JAX_PLATFORMS=cpu.")
    print(f"jax {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}")
    with contextlib.ExitStack() as stack:
        work = flags.work or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name("model_peers.py")
        device = "cpu" if jax.default_backend() == "cpu" else "cuda"
        command = [flags.peer_python, script, work, str(jax.device_count()), device]
        peer = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        bench = Bench(flags, work, peer)
        return int(not all([bench.run(ROWS[name]) for name in flags.rows]))


if __name__ == "__main__":
    sys.exit(main())
