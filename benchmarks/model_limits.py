"""How close a job on a CPU comes to its limits: in its rate, its start, and what buckets cost it.

    python benchmarks/model_limits.py --photos=FOLDER --peer_python=PYTHON [--rows cold start ...]

PYTHON needs the packages that scripts/originals.py lists. f16 and Wan are full size, with seeded weights.

cold      A first job on 24 photographs in 7 buckets with SDXL's trained VAE and empty caches, against
          model_script_diffusers.py. Each is a whole process.
start     A two-image f16 job with warm caches, against model_script.py. Each is a whole process.
rate      A whole f16 job's arithmetic, from tar to records, against XLA's on a large matrix product.
programs  The programs that --buckets=auto needs at 1,024 px. They are the same on any device.
pixel     A pixel's time in the steps of a job with --buckets=auto, over its time in the square job's.
"""

import argparse
import compileall
import contextlib
import io
import itertools
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from bucket_speed import write_tar
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model_work import (
    JobStep,
    checkpoint,
    encode_seconds,
    items_of,
    process_seconds,
    seconds,
    summary,
    type_of,
)
from PIL import Image, ImageOps

import jaxenc
from jaxenc.change.commands import run_encode
from jaxenc.cli import flags as command_line
from jaxenc.cli.backend import start_backend
from jaxenc.cli.display import Display
from jaxenc.job.settings import EncodeSettings
from jaxenc.models.encoders.pictures import PictureEncoder
from jaxenc.pipeline.meter import Meter
from jaxenc.transforms import buckets

GFLOP_AN_IMAGE = 44
"""Of f16's encoder at 256 px, by Winograd's algorithm. Direct convolutions would take 139."""
MATRIX_SIDE = 2048
COLD_BUCKETS = "256x256,224x288,288x224,192x320,320x192,160x384,384x160"
MODELS = ["f16", "sd-vae", "wan2.1"]
HERE = Path(__file__).parent


class Bench:
    def __init__(self, flags: argparse.Namespace, work: Path, scratch: Path) -> None:
        self.flags, self.work, self.scratch = flags, work, scratch
        self.photos = sorted(flags.photos.glob("*.jpg"))
        if len(self.photos) < 2:
            sys.exit(f"{flags.photos} must hold at least two .jpg files")
        compileall.compile_dir(Path(jaxenc.__file__).parent, quiet=1)  # As installing it does.

    def model(self, name: str) -> Path:
        return checkpoint(name, self.work, self.flags.peer_python)

    def job(self, count: int, *arguments: str) -> Meter:
        pictures = (path.read_bytes() for path in itertools.islice(itertools.cycle(self.photos), count))
        tar = write_tar(self.scratch / "photos.tar", pictures)
        given = [
            f"--input={tar}",
            f"--output={self.new_output()}",
            f"--model={self.model('f16')}",
            *arguments,
        ]
        with contextlib.redirect_stderr(io.StringIO()), contextlib.closing(Display()) as shown:
            return run_encode(command_line.parse(EncodeSettings, "encode", given), shown).meter

    def new_output(self) -> Path:
        shutil.rmtree(self.scratch / "output", ignore_errors=True)
        return self.scratch / "output"

    def rate(self) -> None:
        mesh = Mesh(jax.devices(), ["data"])
        square = jax.jit(jax.shard_map(lambda x: x @ x, mesh=mesh, in_specs=P("data"), out_specs=P("data")))
        values = np.random.default_rng(0).random((mesh.size * MATRIX_SIDE, MATRIX_SIDE), np.float32)
        matrices = jax.device_put(values, NamedSharding(mesh, P("data")))
        square(matrices).block_until_ready()

        def product_rate(calls: int = 8) -> float:
            taken = seconds(lambda: [square(matrices).block_until_ready() for _ in range(calls)])
            return calls * mesh.size * 2 * MATRIX_SIDE**3 / 1e9 / taken

        self.job(1, "--resolution=256")  # Fills the caches.
        products, images = [product_rate()], []
        for _ in range(self.flags.rounds):
            images.append(self.job(self.flags.images_a_core * mesh.size, "--resolution=256").rate)
            products.append(product_rate())
        around = map(statistics.mean, itertools.pairwise(products))
        shares = [GFLOP_AN_IMAGE * ours / bound for ours, bound in zip(images, around, strict=True)]
        print(f"  the job: {summary(images)} images/s\n  the matrix product: {summary(products)} GFLOP/s")
        print(f"  the job's share of that: {summary(shares)}")

    def take_turns(self, ours: Callable[[], float], theirs: Callable[[], float]) -> None:
        turns = [(ours(), theirs()) for _ in range(self.flags.rounds)]
        for name, taken in zip(("jaxenc", "the PyTorch script"), zip(*turns, strict=True), strict=True):
            print(f"  {name}: {summary(taken)} s")
        print(f"  jaxenc's share of the script's time: {summary([a / b for a, b in turns])}")

    def start(self) -> None:
        model, pictures = self.model("f16"), self.scratch / "two"
        pictures.mkdir()
        for photo in self.photos[:2]:
            shutil.copy(photo, pictures)

        def ours() -> float:
            return encode_seconds(input=pictures, output=self.new_output(), model=model, resolution=256)

        def theirs() -> float:
            script = self.flags.peer_python, HERE / "model_script.py"
            return process_seconds(*script, model, pictures, self.scratch / "codes.npy")

        ours(), theirs()
        self.take_turns(ours, theirs)

    def cold(self) -> None:
        model, pictures, given = self.model("sdxl-vae"), self.scratch / "cold", self.flags.cold_buckets
        sizes, moments = itertools.cycle(given.split(",")), self.scratch / "moments.npz"
        pictures.mkdir()
        for number, photo in zip(range(self.flags.cold_images), itertools.cycle(self.photos)):
            height, width = map(int, next(sizes).split("x"))  # Cropped so, any photographs fill every bucket.
            cropped = ImageOps.fit(Image.open(photo).convert("RGB"), (3 * width, 3 * height))
            cropped.save(pictures / f"{number:04d}.jpg", quality=90)

        def ours() -> float:
            empty = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=self.scratch)}
            empty.pop("JAX_COMPILATION_CACHE_DIR", None)
            return encode_seconds(empty, input=pictures, output=self.new_output(), model=model, buckets=given)

        def theirs() -> float:
            script = self.flags.peer_python, HERE / "model_script_diffusers.py"
            return process_seconds(*script, model, pictures, given, moments)

        # Neither side should wait for the disk.
        process_seconds(self.flags.peer_python, "-c", "from diffusers import AutoencoderKL")
        (model / "diffusion_pytorch_model.safetensors").read_bytes()
        self.take_turns(ours, theirs)
        shapes = [record["image_moments"].shape for record in jaxenc.open_dataset(self.scratch / "output")]
        if shapes != [array.shape for array in np.load(moments).values()]:
            sys.exit("The two sides made moments of different shapes.")
        print(f"  Each side encoded {len(shapes)} pictures in the same {len(set(shapes))} buckets.")

    def programs(self) -> None:
        for name in MODELS:
            tokenizer = jaxenc.load_tokenizer(self.model(name))
            for flag in ("--buckets=auto", "--buckets=auto --no_upscale"):
                sizes = sorted(set().union(*buckets.automatic(1024**2, with_smaller="upscale" in flag)))
                encoder = PictureEncoder(tokenizer, sizes)
                stills = (np.zeros((1, *size, 3), np.uint8) for size in sizes)
                types = {type_of(item) for still in stills for item in items_of(encoder, still)}
                print(f"  {name}, {flag}: {len(types)} for {len(sizes)} buckets")

    def pixel(self) -> None:
        tokenizer, side = jaxenc.load_tokenizer(self.model(self.flags.pixel_model)), self.flags.resolution
        sizes = sorted(buckets.automatic(side**2, with_smaller=False)[0], key=lambda size: size[0] / size[1])
        square, bucketed = PictureEncoder(tokenizer, [(side, side)]), PictureEncoder(tokenizer, sizes)
        photo, steps = Image.open(self.photos[0]).convert("RGB"), {}

        def cost(encoder: PictureEncoder, height: int, width: int) -> float:
            items = items_of(encoder, np.asarray(photo.resize((width, height)))[None])
            if (key := (encoder, type_of(items[0]))) not in steps:
                steps[key] = JobStep(encoder, items[0])
            return seconds(lambda: steps[key](items)) / steps[key].size * len(items) / (height * width)

        places = np.linspace(0, len(sizes) - 1, self.flags.pixel_buckets).round().astype(int)
        ratios: dict[tuple[int, int], list[float]] = {sizes[place]: [] for place in places}
        before = cost(square, side, side)
        for _, size in itertools.product(range(self.flags.rounds), ratios):
            ours, after = cost(bucketed, *size), cost(square, side, side)
            ratios[size].append(2 * ours / (before + after))
            before = after
        for (height, width), found in ratios.items():
            print(f"  {height}x{width}: {summary(found)}")
        medians = [statistics.median(found) for found in ratios.values()]
        print(f"  {self.flags.pixel_model}, {len(ratios)} of {len(sizes)} buckets: {summary(medians)}")


def main() -> None:
    rows = ["cold", "start", "rate", "programs", "pixel"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photographs")
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--rounds", type=int, choices=range(1, 8), default=3)
    parser.add_argument("--cold_images", type=int, default=24)
    parser.add_argument("--cold_buckets", default=COLD_BUCKETS)
    parser.add_argument("--images_a_core", type=int, default=12, help="the size of the job in `rate`")
    parser.add_argument("--resolution", type=int, default=1024, help="of `pixel`")
    parser.add_argument("--pixel_model", choices=MODELS, default="f16")
    parser.add_argument("--pixel_buckets", type=int, default=5, help="how many to time, widest to tallest")
    parser.add_argument("--work", type=Path, help="keeps the checkpoints and the caches between runs")
    flags = parser.parse_args()

    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        work = flags.work or Path(scratch)
        os.environ.update(JAX_PLATFORMS="cpu", XDG_CACHE_HOME=str(work.absolute() / "cache"))
        jax.config.update("jax_platforms", "cpu")
        start_backend()
        print(f"jax {jax.__version__} on {jax.device_count()} CPU devices. Each figure: the median (range).")
        bench = Bench(flags, work, Path(scratch))
        for row in dict.fromkeys(flags.rows):
            print(row)
            getattr(bench, row)()


if __name__ == "__main__":
    main()
