"""Whole jobs over a table of URLs, served from loopback addresses by this process.

    python benchmarks/download_speed.py [hanging] [strict] [memory]

hanging: 16 hosts with 200 ms of latency, with and without 1% of URLs that never answer.
strict:  one host that answers 429 (or 503) beyond 8 requests at once, shared by one job and by three.
memory:  the peak memory of a job in which one URL hangs among 5 MB pictures.
"""

import argparse
import asyncio
import contextlib
import io
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import jaxenc

LATENCY = 0.2
RETRIES = 2
JOB_SECONDS = 400


def noise(side: int, format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)).save(file, format)
    return file.getvalue()


class Servers:
    """A path that starts with /hang gets no answer. Beyond `allowed` requests at once, `refusal` is sent."""

    def __init__(self, picture: bytes, allowed: int = 10**9, refusal: int = 429) -> None:
        self.picture, self.allowed, self.refusal = picture, allowed, refusal
        self.urls: list[str] = []
        self.active = self.connections = self.refused = 0

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                if request.startswith(b"GET /hang"):
                    await reader.read()
                    return
                if self.active >= self.allowed:
                    self.refused += 1
                    writer.write(b"HTTP/1.1 %d Busy\r\nContent-Length: 0\r\n\r\n" % self.refusal)
                    continue
                self.active += 1
                await asyncio.sleep(LATENCY)
                self.active -= 1
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(self.picture) + self.picture
                )
                await writer.drain()

    @contextlib.contextmanager
    def running(self, count: int) -> Iterator["Servers"]:
        loop = asyncio.new_event_loop()
        starting = (
            asyncio.start_server(self._talk, f"127.0.0.{n + 1}", 0, backlog=512) for n in range(count)
        )
        servers = [loop.run_until_complete(server) for server in starting]
        self.urls = ["http://{}:{}".format(*server.sockets[0].getsockname()) for server in servers]
        threading.Thread(target=loop.run_forever, daemon=True).start()
        try:
            yield self
        finally:
            for server in servers:
                loop.call_soon_threadsafe(server.close)


def run_jobs(servers: Servers, names: list[str], timeout: float, jobs: int = 1) -> tuple[float, int, float]:
    """The seconds, the records written, and the peak memory in GB of all the jobs' processes together."""
    with tempfile.TemporaryDirectory() as folder:
        rows = (f"{servers.urls[n % len(servers.urls)]}/{name}{n}.jpg\n" for n, name in enumerate(names))
        Path(folder, "urls.csv").write_text("url\n" + "".join(rows))
        command = [sys.executable, "-m", "jaxenc", "encode", "--input=urls.csv", "--output=out"]
        command += ["--model=pixels", "--resolution=32", "--allow_private_urls"]
        command += [f"--download_timeout={timeout}", f"--retries={RETRIES}"]
        shares: list[list[str]] = [[]]
        if jobs > 1:
            command += [f"--shard_size={len(names) // jobs}", f"--worker_count={jobs}"]
            shares = [[f"--worker_index={index}"] for index in range(jobs)]
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        start, peak = time.monotonic(), 0
        with open(f"{folder}/log", "w") as log:
            running = [psutil.Popen(command + own, cwd=folder, env=environment, stderr=log) for own in shares]
        while any(job.poll() is None for job in running):
            if time.monotonic() - start > JOB_SECONDS:
                for job in running:
                    job.kill()
                raise subprocess.TimeoutExpired(command, JOB_SECONDS)
            with contextlib.suppress(psutil.Error):
                family = [process for job in running for process in (job, *job.children(recursive=True))]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.2)
        seconds = time.monotonic() - start
        if any(job.returncode for job in running):
            sys.exit(Path(folder, "log").read_text())
        return seconds, len(jaxenc.open_dataset(f"{folder}/out")), peak / 1e9


def hanging(timeout: float) -> None:
    count = 3000
    hangs = set(np.random.default_rng(0).choice(count, count // 100, replace=False).tolist())
    with Servers(noise(64, "JPEG")).running(16) as servers:
        clean, written, _ = run_jobs(servers, ["ok"] * count, timeout)
        print(f"clean: {written} records in {clean:.1f} s, over {servers.connections} connections")
        seconds, written, _ = run_jobs(
            servers, ["hang" if n in hangs else "ok" for n in range(count)], timeout
        )
    own_tries = (RETRIES + 1) * timeout + 0.5 * (2**RETRIES - 1)
    ratio = seconds / (clean + own_tries)
    print(
        f"1% hanging: {written} records in {seconds:.1f} s = {ratio:.2f} x (clean + {own_tries:g} s of tries)"
    )


def strict(timeout: float) -> None:
    for refusal, jobs in ((429, 1), (503, 3)):
        with Servers(noise(64, "JPEG"), 8, refusal).running(1) as servers:
            seconds, written, _ = run_jobs(servers, ["ok"] * 600, timeout, jobs)
        print(
            f"strict host, {refusal}, jobs: {jobs}: {written} of 600 in {seconds:.1f} s "
            f"(it can serve them in {600 / 8 * LATENCY:g} s), {servers.refused} refusals"
        )


def memory(timeout: float) -> None:
    picture = noise(1290, "BMP")
    with Servers(picture).running(16) as servers:
        seconds, written, peak = run_jobs(servers, ["hang" if n == 40 else "ok" for n in range(800)], timeout)
    print(
        f"one hanging URL among {written} of {len(picture) / 1e6:.1f} MB: peak {peak:.2f} GB, {seconds:.1f} s"
    )


def main() -> None:
    cases = {case.__name__: case for case in (hanging, strict, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--timeout", type=float, default=5.0, help="the jobs' --download_timeout")
    arguments = parser.parse_args()
    for name in arguments.cases:
        cases[name](arguments.timeout)


if __name__ == "__main__":
    main()
