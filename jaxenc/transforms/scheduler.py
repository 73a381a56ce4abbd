"""Decides which remote file is fetched next: the earliest one whose host has room.

No thread ever sleeps on a URL's behalf. A request that must wait goes back into a queue, and one that has
stalled stops counting towards `--download_threads`.
"""

import contextlib
import dataclasses
import heapq
import itertools
import queue
import resource
import shutil
import tempfile
import threading
import time
import urllib.parse

from jaxenc.errors import SampleError
from jaxenc.sources.sample import File
from jaxenc.storage import failures
from jaxenc.storage.connections import Timer
from jaxenc.storage.spill import Body, Spill
from jaxenc.transforms import download, fetch, hosts
from jaxenc.transforms.download import Downloads

MEMORY_BYTES = 48 << 20
DISK_BYTES = 2 << 30
_TICK_SECONDS = 0.05
_STALL_SECONDS = 0.5  # Of silence at the least, and several times the usual duration of a request.
_REMEMBERED_HOSTS = 1000


@dataclasses.dataclass(slots=True, order=True)
class Request:
    number: int
    location: fetch.Location = dataclasses.field(compare=False)
    server: str
    body: Body
    refusals: hosts.Refusals = dataclasses.field(default_factory=hosts.Refusals)
    tries: int = 0
    done: bool = False
    error: Exception | None = None
    clip: File | None = None


class Scheduler:
    """One thread submits requests and waits for them, in order."""

    def __init__(self, settings: Downloads, retries: int) -> None:
        self._settings, self._retries = settings, retries
        self._threads = settings.download_threads
        self._most_in_flight = self._threads + min(3 * self._threads, _spare_descriptors())
        self._spill = Spill(MEMORY_BYTES)
        self._disk_bytes = min(DISK_BYTES, _free_disk() // 16)
        self._numbers = itertools.count()
        self._changed = threading.Condition()

        # A request is in one of these four places until it is done. The lists are heaps.
        self._ready: list[Request] = []
        self._delayed: list[tuple[float, Request]] = []
        self._held_back: dict[str, list[Request]] = {}
        self._in_flight: dict[int, Timer] = {}

        self._hosts: dict[str, hosts.Host] = {}
        self._paused: set[str] = set()
        self._stalled: set[int] = set()
        self._usual_seconds: float | None = None
        self._awaited: Request | None = None
        self._work: queue.SimpleQueue[tuple[Request, Timer] | None] = queue.SimpleQueue()
        self._workers = 0
        self._closed = threading.Event()
        threading.Thread(target=self._tick, name="download-clock", daemon=True).start()

    def submit(self, location: fetch.Location) -> Request:
        request = Request(next(self._numbers), location, _server_of(location.url), Body(self._spill))
        with self._changed:
            if request.server not in self._hosts:
                # Twice the threads, so that a host's stalled requests leave room for its other ones.
                self._hosts[request.server] = hosts.Host(2 * self._threads, self._settings.download_timeout)
            self._hosts[request.server].unfinished += 1
            heapq.heappush(self._ready, request)
            self._dispatch()
        return request

    def wait(self, request: Request, *, or_for_idle_threads: bool) -> None:
        """Until `request` is done. Meanwhile later ones may fill the disk's budget as well as memory's."""
        with self._changed:
            self._awaited = request
            self._dispatch()
            self._changed.wait_for(lambda: request.done or (or_for_idle_threads and self._wants_work()))
            self._awaited = None

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            for timer in self._in_flight.values():
                timer.cancelled = True
            for _ in range(self._workers):
                self._work.put(None)
        self._spill.close()

    def _wants_work(self) -> bool:
        return not self._ready and self._has_thread() and self._has_bytes()

    def _has_thread(self) -> bool:
        count = len(self._in_flight)
        return count - len(self._stalled) < self._threads and count < self._most_in_flight

    def _has_bytes(self) -> bool:
        may_spill = self._awaited is not None and not self._spill.disk_failed
        return self._spill.held < MEMORY_BYTES + (self._disk_bytes if may_spill else 0)

    def _dispatch(self) -> None:
        now = time.monotonic()
        while self._ready and self._has_thread() and not self._closed.is_set():
            if not self._has_bytes() and self._ready[0] is not self._awaited:
                break
            request = heapq.heappop(self._ready)
            host = self._hosts[request.server]
            if host.room(now) <= 0:
                heapq.heappush(self._held_back.setdefault(request.server, []), request)
                continue
            host.started()
            self._in_flight[request.number] = timer = download.start_timer(self._settings)
            self._work.put((request, timer))
            if self._workers < len(self._in_flight):
                self._add_worker()
        if self._awaited is not None and (self._awaited.done or self._wants_work()):
            self._changed.notify()

    def _add_worker(self) -> None:
        try:
            threading.Thread(target=self._serve, name="download", daemon=True).start()
        except RuntimeError:  # The process may have no more threads, so those that it has must do.
            if not self._workers:
                raise
            self._most_in_flight = self._workers
        else:
            self._workers += 1

    def _release(self, server: str, now: float) -> None:
        """Lets as many held-back requests compete for threads again as their host has room for."""
        host, waiting = self._hosts[server], self._held_back.get(server, [])
        for _ in range(min(host.room(now), len(waiting))):
            heapq.heappush(self._ready, heapq.heappop(waiting))
        if not waiting:
            self._held_back.pop(server, None)
        if now < host.paused_until:
            self._paused.add(server)

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self._changed:
                now = time.monotonic()
                while self._delayed and self._delayed[0][0] <= now:
                    heapq.heappush(self._ready, heapq.heappop(self._delayed)[1])
                paused, self._paused = self._paused, set()
                for server in paused & self._hosts.keys():
                    self._release(server, now)
                if self._usual_seconds is not None:
                    long_ago = now - max(_STALL_SECONDS, 3 * self._usual_seconds)
                    self._stalled = {n for n, timer in self._in_flight.items() if timer.last_heard < long_ago}
                self._dispatch()

    def _serve(self) -> None:
        while work := self._work.get():
            request, timer = work
            start, error = time.monotonic(), None
            try:
                self._fetch(request, timer)
            except Exception as caught:
                # Its frames would keep buffers alive for as long as the sample waits.
                error = caught.with_traceback(None) if isinstance(caught, SampleError) else caught
                error.__context__ = None
                request.body.clear()
            with self._changed:
                self._settle(request, error, start)
                self._dispatch()

    def _fetch(self, request: Request, timer: Timer) -> None:
        place = request.location
        if place.is_download:
            download.try_once(place.url, place.settings(self._settings), timer, request.body)
        elif isinstance(content := fetch.read(place.url), File):
            request.clip = content
        else:
            request.body.append(content)

    def _settle(self, request: Request, error: Exception | None, start: float) -> None:
        now, host = time.monotonic(), self._hosts[request.server]
        del self._in_flight[request.number]
        self._stalled.discard(request.number)
        host.ended()
        pause = None
        if isinstance(error, failures.TransientError) and request.location.is_download:
            if hosts.is_refusal(error):
                pause = host.refused(error, request.refusals, now)
            if pause is None:
                request.tries += 1
                pause = failures.pause_after(error, request.tries, self._retries)
            error = download.given_up(error)
        else:
            host.answered(request.refusals)
            usual = self._usual_seconds or now - start
            self._usual_seconds = usual + 0.05 * (now - start - usual)
        self._release(request.server, now)
        if pause is not None:
            heapq.heappush(self._delayed, (now + pause, request))
            return
        request.error, request.done = error, True
        host.unfinished -= 1
        if not host.unfinished and not (host.has_refused and len(self._hosts) < _REMEMBERED_HOSTS):
            del self._hosts[request.server]


def _server_of(url: str) -> str:
    with contextlib.suppress(ValueError):  # Trying to fetch it will say what is wrong.
        return urllib.parse.urlsplit(url).netloc.rpartition("@")[2].lower()
    return ""


def _spare_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 4096 if limit == resource.RLIM_INFINITY else limit // 8


def _free_disk() -> int:
    with contextlib.suppress(OSError):
        return shutil.disk_usage(tempfile.gettempdir()).free
    return 0
