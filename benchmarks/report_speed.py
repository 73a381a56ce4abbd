"""The time and memory of `jaxenc report` on a million records, beside one pass of `open_dataset` over them.

    python benchmarks/report_speed.py [--records=1000000] [--each=1000] [--moments] [--keep=FOLDER]

A record has a key, a caption, one of 1,000 classes, and random 16x16 codes of `tiny`. A fifth of the input
was skipped. Every shard is a copy of the first, and is dropped from the page cache before each run.
With --moments a record holds an SD-sized float32 `[32, 32, 8]`, and the shards are hard links, to spare
33 GB of disk; the page cache then serves most reads.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import jaxenc
from jaxenc.format import records, shards
from jaxenc.format.manifest import MANIFEST, header

TARGET_SECONDS, TARGET_BYTES = 60, 1e9
CLASSES = 1000
PASS_RECORDS = 20_000


def write_first_shard(path: Path, count: int, moments: bool) -> dict[str, Any]:
    """Returns the manifest's `fields` for it."""
    random, schema, writer = np.random.default_rng(0), records.Schema(), shards.open_writer(str(path))
    name = "image_moments" if moments else "image_codes"
    for number in range(count):
        values: dict[str, Any] = {"key": f"{number:09d}", "label": int(random.integers(CLASSES))}
        values["caption"] = "a fox in snow " * int(random.gamma(3, 2))
        if moments:
            values[name] = random.normal(np.arange(8) - 3, size=(32, 32, 8)).astype(np.float32)
        else:
            values[name] = random.integers(1024, size=(16, 16), dtype=np.uint16)
        data, signature = records.serialize(values)
        writer.write(data)
        schema.add(signature, 1)
    writer.close()
    schema.fields[name]["role"] = "codes"
    return schema.fields


def write_dataset(folder: Path, count: int, each: int, moments: bool) -> None:
    (folder / "skipped").mkdir(parents=True)
    first, skipped, listed = folder / shards.shard_name(0, count), each // 4, []
    fields = write_first_shard(first, each, moments)
    for unit in range(count):
        name, skips = shards.shard_name(unit, count), f"skipped/{unit:06d}-0.jsonl"
        if unit:
            (os.link if moments else shutil.copyfile)(first, folder / name)
        reasons = itertools.cycle(["url: the download failed: HTTP 404", "jpg: {}x9 pixels are too few"])
        lines = (
            json.dumps({"key": f"{unit}/{n}", "reason": next(reasons).format(n)}) for n in range(skipped)
        )
        (folder / skips).write_text("".join(f"{line}\n" for line in lines))
        counts = {"read": each + skipped, "written": each, "filtered": 0, "skipped": skipped}
        about = {"file": name, "unit": unit, "input": f"{unit}.tar", "bytes": first.stat().st_size}
        listed.append(about | counts | {"skips": skips, "lost": None})
    tiny = jaxenc.load_tokenizer("tiny")
    model = {"name": "tiny", "config": None, "kind": "kl" if moments else "vq", "view_shape": []}
    kept = ("weights_hash", "pixel_range", "precision", "stride", "codebook_size", "scale", "shift")
    manifest = header(1) | {
        "job": {"command": "encode", "settings": {}},
        "model": model | {name: getattr(tiny, name) for name in kept},
        **{"written": count * each, "filtered": 0, "skipped": count * skipped},
        "fields": {name: field | {"count": count * each} for name, field in fields.items()},
        "classes": [f"class {number}" for number in range(CLASSES)],
        "shards": listed,
    }
    manifest["model"]["frame_shape"] = [32, 32, 8] if moments else [16, 16]
    (folder / MANIFEST).write_text(json.dumps(manifest))


def drop_from_cache(folder: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_report(folder: Path, samples: int) -> float:
    drop_from_cache(folder)
    flags = [f"--input={folder}", f"--output={folder}.html", f"--samples={samples}"]
    # A small process in between measures the memory, since a child's peak includes its parent's at the fork.
    script = (
        "import os, sys; _, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)"
    )
    script += "; print(used.ru_maxrss * 1024); sys.exit(bool(status))"
    started = time.perf_counter()
    command = [sys.executable, "-c", script, sys.executable, "-m", "jaxenc", "report", *flags]
    peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    seconds = time.perf_counter() - started
    verdict = "met" if seconds < TARGET_SECONDS and peak < TARGET_BYTES else "missed"
    print(f"--samples={samples}: {seconds:.1f} s, {peak / 1e6:,.0f} MB; under a minute and 1 GB: {verdict}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--each", type=int, default=1000, help="Records to a shard.")
    parser.add_argument("--moments", action="store_true")
    parser.add_argument("--keep", help="A new folder for the dataset. The report is written beside it.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or f"{scratch}/dataset")
        write_dataset(folder, options.records // options.each, options.each, options.moments)
        dataset, started = jaxenc.open_dataset(folder), time.perf_counter()
        read = sum(1 for _ in itertools.islice(dataset, PASS_RECORDS))
        one_pass = (time.perf_counter() - started) * len(dataset) / read
        print(f"{len(dataset):,} records. A pass would take {one_pass:.0f} s, going by the first {read:,}.")
        print(f"That is {run_report(folder, 0) / one_pass:.2f} of a pass.")
        if not options.moments:  # `tiny` can't decode those.
            run_report(folder, 16)


if __name__ == "__main__":
    main()
