"""gs://, on an emulator that these tests start on loopback."""

import http.server
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pytest
import soak
from gcp_storage_emulator.server import create_server
from making import assert_same_records, captioned, column, write, write_shards

import jaxenc
from jaxenc.storage import locations


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT"):
            patch.setenv(name, f"http://127.0.0.1:{port}")
        # It prints a traceback whenever a client hangs up without reading a reply's body.
        patch.setattr(http.server.HTTPServer, "handle_error", lambda *_: None)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        yield locations.filesystem("gs://any")[0]
    server.stop()


@pytest.fixture
def bucket(emulator):
    name = f"b{uuid.uuid4().hex}"
    emulator.mkdir(name)
    return f"gs://{name}"


def test_a_job_resumes_in_a_bucket_and_is_read_from_it(emulator, bucket, pixels, cli, status):
    write_shards(3, 2)
    for name in ("s-0.tar", "s-1.tar", "s-2.tar"):
        emulator.put_file(name, f"{bucket}/in/{name}")
    output = f"--output={bucket}/out"
    pixels(f"{bucket}/in/s-{{0..2}}.tar", output, "--worker_index=1", "--worker_count=2")
    assert (status(f"{bucket}/out")["written"], len(emulator.glob(f"{bucket}/out/**/progress.json"))) == (
        4,
        1,
    )
    assert "to do: 1" in pixels(f"{bucket}/in/*.tar", output)
    assert "--seed was 0" in pixels(f"{bucket}/in", output, "--seed=1", exit=2)
    pixels("s-*.tar")
    for name, content in soak.published(Path("out")).items():
        assert emulator.cat_file(f"{bucket}/out/{name}") == content
    remote = jaxenc.open_dataset(f"{bucket}/out")
    assert_same_records([remote[index] for index in range(6)], jaxenc.open_dataset("out"))
    cli("verify", f"--input={bucket}/out")
    cli("export", f"--input={bucket}/out", f"--output={bucket}/parquet", "--format=parquet")
    assert emulator.exists(f"{bucket}/parquet/part-00000.parquet")


def test_folders_and_tables_in_a_bucket(emulator, bucket, encode):
    write(captioned(range(3)) | {"x.csv": "path,n\n../d/0001.png,5\n"}, "d")
    for path in Path("d").iterdir():
        emulator.put_file(str(path), f"{bucket}/{path}")
    assert column(encode(f"{bucket}/d"), "caption") == ["caption 0", "caption 1", "caption 2"]
    assert column(encode(f"{bucket}/d/x.csv"), "n") == [5]


def test_reuse_and_rewrite_in_a_bucket(emulator, bucket, pixels, cli, status):
    pixels(write_shards(2, 2), f"--output={bucket}/old")
    emulator.rm_file(f"{bucket}/old/jaxenc-train.array_record-00001-of-00002")
    pixels(write_shards(3, 2), f"--output={bucket}/new", f"--reuse={bucket}/old")
    assert status(f"{bucket}/new")["reused"] == 2
    cli(
        "rewrite",
        f"--input={bucket}/new",
        f"--output={bucket}/less",
        "--where=key != '0000'",
        "--shard_size=4",
    )
    pixels("s-*.tar")
    assert_same_records(jaxenc.open_dataset(f"{bucket}/less"), jaxenc.open_dataset("out")[1:])


FORKING = """
import os, signal, sys
import jaxenc
from jaxenc.storage import locations

def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        os._exit(9)

sys.addaudithook(stay_on_loopback)
import gcsfs.extended_gcsfs

# Its gRPC client can't be kept on loopback, so it must never be made.
gcsfs.extended_gcsfs.ExtendedGcsFileSystem.__init__ = lambda *_, **__: os._exit(8)
dataset = jaxenc.open_dataset(sys.argv[1])
assert dataset[0]["key"] == "0000"
if not os.fork():
    signal.alarm(60)
    os._exit(0 if dataset[3]["key"] == "0003" and locations.is_folder(sys.argv[1]) else 1)
assert os.wait()[1] == 0 and dataset[5]["key"] == "0005"
"""


def test_a_forked_reader_with_the_defaults_of_gcsfs(bucket, pixels):
    pixels(write_shards(3, 2), f"--output={bucket}/out")
    environment = {name: value for name, value in os.environ.items() if "ZB_HNS" not in name}
    subprocess.run([sys.executable, "-c", FORKING, f"{bucket}/out"], env=environment, check=True, timeout=120)


def test_a_destination_that_cannot_be_written_is_found_at_the_start(emulator, pixels):
    assert "can't write to gs://no-such-bucket" in pixels(
        write_shards(1, 1), "--output=gs://no-such-bucket/x", exit=2
    )


def test_remote_shuffling_downloads_each_shard_once_an_epoch(bucket, pixels, monkeypatch):
    from jaxenc.storage import streams

    pixels(write_shards(10, 6), f"--output={bucket}/out")
    opened, original = [], streams.open_stream
    monkeypatch.setattr(
        streams, "open_stream", lambda url, access: opened.append(url) or original(url, access)
    )
    keys = []
    for host in range(2):
        batches = jaxenc.training_batches(f"{bucket}/out", 5, epochs=1, host_index=host, host_count=2)
        keys += [int(key) for batch in batches for key in batch["key"]]
    assert sorted(keys) == list(range(60))
    assert len(opened) == 10
    assert len({key // 6 for key in keys[:10]}) > 2
