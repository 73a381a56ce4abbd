"""Launch, preemption, relaunch, completion and deletion, with real jobs writing to an emulated bucket."""

import io
import json
import shlex
import socket
import subprocess
import sys
import tarfile
import urllib.request

import numpy as np
import pytest
import standin_cloud
from PIL import Image
from standin_cloud import TWO_HOSTS, wait_until

import jaxenc
from jaxenc.job.receipts import receipt_name

cloud = standin_cloud.cloud

_EMULATOR = """
import sys
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="codes").start()
print("up", flush=True)
sys.stdin.read()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Bucket:
    def __init__(self, url):
        self.url = url

    def _get(self, path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.url + path) as answer:
            return answer.read()

    def objects(self):
        listed = json.loads(self._get("/storage/v1/b/codes/o")).get("items", ())
        return {item["name"].removeprefix("run/"): item for item in listed}

    def receipts(self):
        names = {receipt_name(unit) for unit in range(6)}
        return {name: item["timeCreated"] for name, item in self.objects().items() if name in names}

    def download(self, folder):
        for name in self.objects():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self._get(f"/codes/run/{name}"))
        return folder


@pytest.fixture
def bucket(tmp_path):
    port = free_port()
    command = [sys.executable, "-c", _EMULATOR, str(port)]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"up\n"
            yield Bucket(f"http://127.0.0.1:{port}")
        finally:
            server.kill()


def write_shard(path, pictures):
    with tarfile.open(path, "w") as archive:
        for index, picture in enumerate(pictures):
            data = io.BytesIO()
            Image.fromarray(picture).save(data, "png")
            member = tarfile.TarInfo(f"{path.stem}-{index}.png")
            member.size = data.tell()
            archive.addfile(member, io.BytesIO(data.getvalue()))


@pytest.mark.slow
def test_a_preempted_job_resumes_on_a_new_slice_which_is_then_deleted(cloud, bucket, tmp_path, capsys):
    pictures = np.random.default_rng(0).integers(0, 256, (6, 30, 16, 16, 3), np.uint8)
    for index, shard in enumerate(pictures):
        write_shard(tmp_path / f"{index}.tar", shard)
    # The last shard holds back until the gate opens, so the job can't finish before its preemption.
    source, gate = shlex.quote(str(tmp_path)), shlex.quote(str(cloud.root / "gate"))
    config = tmp_path / "job.yaml"
    inputs = [
        f"pipe:cat {source}/{{0..4}}.tar",
        f"pipe:until [ -f {gate} ]; do sleep 0.2; done; cat {source}/5.tar",
    ]
    settings = {"output": "gs://codes/run", "model": "pixels", "resolution": 16, "loader_workers": 0}
    config.write_text(json.dumps({"input": inputs, "read_timeout": 900, "spot": True, **settings}))

    def new_coordinator():
        cloud.set_on_workers(
            STORAGE_EMULATOR_HOST=bucket.url,
            CLOUD_STORAGE_EMULATOR_ENDPOINT=bucket.url,
            PORT=str(free_port()),
        )

    # Loopback flags take the place of --distributed, whose detection would ask the cloud's metadata server.
    cloud.job(f"""
        [ $# = 5 ] && [ "$5" = --distributed ] || exit 2
        {shlex.quote(sys.executable)} "$1" "$2" "$3" "$4" --coordinator_address="127.0.0.1:$PORT" \\
            --process_count="$STANDIN_HOSTS" --process_id="$STANDIN_INDEX"
        status=$?; touch "$HOME/ended"; exit $status""")
    before = {}

    def has_ended():
        return any((home / "ended").exists() for home in cloud.homes())

    def preempt():
        wait_until(lambda: bucket.receipts() or has_ended())
        cloud.preempt()
        before.update(bucket.receipts())
        new_coordinator()
        cloud.open_gate()

    new_coordinator()
    events = [preempt, lambda: None, lambda: wait_until(has_ended)]
    status = cloud.launch(TWO_HOSTS, "--max_restarts=1", job=[f"--config={config}"], events=events)
    said = capsys.readouterr().err
    assert status == 0, said

    changes = [call[3] for call in cloud["calls"] if call[3] in ("create", "delete")]
    assert changes == ["create", "delete", "create", "delete"] and not cloud["nodes"]
    assert len(cloud.starts()) == 4
    assert "pod was lost (PREEMPTED)" in said and "worker 0: Complete: 180 written" in said
    assert 0 < len(before) < 6 and before.items() <= bucket.receipts().items()
    dataset = jaxenc.open_dataset(bucket.download(tmp_path / "copy"))
    codes = np.stack([dataset[index]["image_codes"] for index in range(len(dataset))])
    np.testing.assert_array_equal(codes, pictures.reshape(-1, 16, 16, 3))
