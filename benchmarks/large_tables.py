"""Time and peak memory of whole jobs on large tables, joins and pictures.

    python benchmarks/large_tables.py [--rows join json lines pictures]

Each job is `jaxenc encode --model=pixels --resolution=16` in a process of its own, with an empty cache.
Its memory is the sum over that process and its children. The script needs the `test` extra, and 3 GB
of temporary space.
"""

import argparse
import base64
import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from PIL import Image

import jaxenc


class Run(NamedTuple):
    seconds: float
    peak: int
    code: int
    said: str
    output: Path

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak / 1e9:.2f} GB, exit {self.code}"


def encode(folder: Path, *flags: str, model: str = "pixels", side: int = 16) -> Run:
    home = Path(tempfile.mkdtemp(dir=folder))
    fixed = [f"--output={home}/out", f"--model={model}", f"--resolution={side}"]
    environment = os.environ | {"XDG_CACHE_HOME": str(home), "JAX_PLATFORMS": "cpu"}
    start, peak = time.monotonic(), 0
    with open(home / "log", "w") as log:
        command = [sys.executable, "-m", "jaxenc", "encode", *fixed, *flags]
        job = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(it.memory_info().rss for it in (job, *job.children(recursive=True))))
            time.sleep(0.1)
    peak = max(peak, 1024 * ended[2].ru_maxrss)  # One process's exact peak, which sampling may miss.
    code = os.waitstatus_to_exitcode(ended[1])
    return Run(time.monotonic() - start, peak, code, (home / "log").read_text(), home / "out")


def records(run: Run) -> Any:
    assert run.code == 0, run.said
    return jaxenc.open_dataset(str(run.output))


def noise(side: int, format: str = "JPEG") -> bytes:
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def join(folder: Path) -> None:
    """A CSV of captions in shuffled order, joined to a tar that has a picture for one row in a hundred."""
    picture, runs = noise(16), []
    for count in (300_000, 3_000_000):
        with open(folder / "table.csv", "w") as table:
            table.write("file_name,caption,score\n")
            for n in (n * 7919 % count for n in range(count)):
                table.write(f'{n:09d}.jpg,"a photograph, number {n}, of something",{n % 997 / 997:.4f}\n')
        with tarfile.open(folder / "pictures.tar", "w") as tar:
            for n in range(0, count, 100):
                member = tarfile.TarInfo(f"{n:09d}.jpg")
                member.size = len(picture)
                tar.addfile(member, io.BytesIO(picture))
        runs.append(encode(folder, "--input=pictures.tar", "--join=table.csv"))
        dataset = records(runs[-1])
        assert len(dataset) == count // 100 and all(f" {int(r['key'])}," in r["caption"] for r in dataset)
        print(f"join, {count:,} rows: {runs[-1]}")
    print(f"ten times the rows take {runs[1].seconds / runs[0].seconds:.1f} times as long")


def json_array(folder: Path) -> None:
    """One line that holds an array of rows, each with a 160 px BMP in base64."""
    cell, runs = base64.b64encode(noise(160, "BMP")).decode(), []
    for size in (200_000_000, 2_000_000_000):
        count = size // len(cell)
        with open(folder / "rows.json", "w") as file:
            for n in range(count):
                file.write(f'{"," if n else "["}{{"image": "{cell}", "caption": "number {n}"}}')
            file.write("]")
        runs.append(encode(folder, "--input=rows.json"))
        dataset = records(runs[-1])
        assert len(dataset) == count and dataset[count - 1]["caption"] == f"number {count - 1}"
        print(f"JSON array, {size / 1e9} GB, {count:,} rows: {runs[-1]}")
    print(f"ten times the rows take {runs[1].seconds / runs[0].seconds:.1f} times as long")


def lines(folder: Path) -> None:
    """A line of 1.5 GB between two good ones."""
    (folder / "a.jpg").write_bytes(noise(16))
    row = json.dumps({"path": "a.jpg"})
    for name, before, after in (
        ("x.jsonl", f'{row}\n{{"path": "a.jpg", "caption": "', f'"}}\n{row}\n'),
        ("x.csv", "path,caption\na.jpg,one\na.jpg,", "\na.jpg,three\n"),
    ):
        with open(folder / name, "w") as file:
            file.writelines([before, *["x" * 1_000_000] * 1500, after])
        run = encode(folder, f"--input={name}")
        assert "over the limit" in run.said if run.code else len(records(run)) == 2
        print(f"{name} with a line of 1.5 GB: {run}")
        (folder / name).unlink()


def pictures(folder: Path) -> None:
    """Two half-transparent PNGs of 12,000 px a side, each 0.58 GB when decoded."""
    (folder / "large").mkdir()
    # In a process of its own, since a child's peak memory starts from its parent's.
    make = "from PIL import Image; Image.new('RGBA', (12000, 12000), (0, 0, 0, 128)).save('a.png')"
    subprocess.run([sys.executable, "-c", make], cwd=folder / "large", check=True)
    os.link(folder / "large/a.png", folder / "large/b.png")
    run = encode(folder, "--input=large")
    assert [int(record["image_codes"].mean()) for record in records(run)] == [127, 127]
    print(f"two 12,000 px RGBA PNGs: {run}")


ROWS = {"join": join, "json": json_array, "lines": lines, "pictures": pictures}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    for name in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as scratch:
            ROWS[name](Path(scratch))
