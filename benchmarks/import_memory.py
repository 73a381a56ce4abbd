"""Time and peak memory of importing many rows of codes with `--encoded_field`.

    python benchmarks/import_memory.py [--count=1000000] [--formats parquet hdf5]

A row has 256 codes, a caption and a label, as in DALL·E mini's files. The model is `tiny` at 128 px, and
a larger one adds its weights. The memory is the sum over the job's process and its children. The script
needs the `test` extra, and 2 GB of temporary space for a million rows.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from large_tables import encode, records

_GROUP = 50_000
_LIMIT = 500e6


def groups(count: int) -> Iterator[tuple[range, np.ndarray]]:
    for start in range(0, count, _GROUP):
        rows = range(start, min(count, start + _GROUP))
        yield rows, np.random.default_rng(start).integers(0, 1024, (len(rows), 256), np.int32)


def write_parquet(path: Path, count: int) -> None:
    schema = pa.schema({"encoding": pa.list_(pa.int32()), "caption": pa.string(), "label": pa.int64()})
    with pyarrow.parquet.ParquetWriter(path, schema) as file:
        for rows, codes in groups(count):
            lists = pa.ListArray.from_arrays(np.arange(len(rows) + 1) * 256, codes.ravel())
            file.write(
                pa.table([lists, [f"picture {n}" for n in rows], [n % 1000 for n in rows]], schema=schema)
            )


def write_hdf5(path: Path, count: int) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("encoding", (count, 16, 16), np.int32, chunks=(64, 16, 16))
        file.create_dataset("caption", (count,), h5py.string_dtype())
        file["cls_id"] = np.arange(count) % 1000
        for rows, codes in groups(count):
            file["encoding"][rows.start : rows.stop] = codes.reshape(-1, 16, 16)
            file["caption"][rows.start : rows.stop] = [f"picture {n}" for n in rows]


def main() -> None:
    writers = {"parquet": write_parquet, "hdf5": write_hdf5}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=writers, default=list(writers))
    flags = parser.parse_args()
    for format in flags.formats:
        with tempfile.TemporaryDirectory() as folder:
            writers[format](path := Path(folder, f"codes.{format}"), flags.count)
            run = encode(Path(folder), f"--input={path}", "--encoded_field=encoding", model="tiny", side=128)
            dataset, last = records(run), flags.count - 1
            assert len(dataset) == flags.count
            for rows, codes in groups(flags.count):
                assert np.array_equal(dataset[rows[-1]]["image_codes"].ravel(), codes[-1])
            assert (dataset[last]["caption"], dataset[last]["label"]) == (f"picture {last}", last % 1000)
            print(
                f"{flags.count:,} rows of {format}: {run.seconds:.0f} s, {run.peak / 1e6:.0f} MB", flush=True
            )
            assert run.peak < _LIMIT, f"over {_LIMIT / 1e6:.0f} MB"


if __name__ == "__main__":
    main()
