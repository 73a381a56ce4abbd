"""Peak memory must not follow the size of a shard or the length of a clip."""

import multiprocessing
import os
import resource

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soak
from making import clip, noise, saved, tar_bytes, write

from jaxenc.format import records


def make_tar(count):
    picture = saved(noise(0, 160, 160), "BMP")
    write({"x.tar": tar_bytes({f"{n}.bmp": picture for n in range(count)})})
    return "x.tar"


def make_parquet(count):
    table = pa.table({"image": [saved(noise(0, 160, 160), "BMP")] * count})
    pq.write_table(table, "x.parquet", compression=None, use_dictionary=False, write_batch_size=16)
    return "x.parquet"


def make_clip(count):
    write({"x.mkv": clip([n % 256 for n in range(count)], side=160)})
    return "x.mkv"


def report_peak(arguments, peak):
    from jaxenc.cli.main import main

    code = main(arguments)
    peak.value = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    os._exit(code)


@pytest.mark.parametrize("make", [make_tar, make_parquet, make_clip])
def test_ten_times_the_samples_take_no_more_memory(cli, tmp_path, make):
    context, peaks = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(soak._LIBRARIES)
    for count in (300, 3000):  # 23 MB and 230 MB of pixels, in one unit.
        flags = [
            f"--input={tmp_path / make(count)}",
            f"--output={tmp_path}/out{count}",
            f"--frame_stride={count // 16}",
        ]
        peak = context.Value("q")
        process = context.Process(
            target=report_peak, args=(["encode", "--model=pixels", "--resolution=160", *flags], peak)
        )
        process.start()
        assert soak.exit_codes([process]) == [0]
        peaks.append(peak.value)
    print(f"peaks: {peaks}")
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("size", [100, 127, 128, 20_000])
def test_a_large_value_is_spliced_in_with_protobufs_own_bytes(monkeypatch, size):
    values = {"key": "k", "a": b"x" * size, "label": 3, "é" * 70: b"y" * 300, "z": b"small"}
    wanted = records.serialize(values)
    monkeypatch.setattr(records, "LARGE_BYTES", 100)
    assert records.serialize(values) == wanted
