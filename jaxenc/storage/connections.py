"""Connections to web servers: opened within a deadline, and kept open between requests."""

import base64
import contextlib
import dataclasses
import functools
import http.client
import io
import os
import socket
import ssl
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import Any, NamedTuple

_MAX_IDLE = 48  # In one process. Each holds a descriptor.
_IDLE_SECONDS = 30.0
_POLL_SECONDS = 0.25


class Origin(NamedTuple):
    host: str
    port: int
    secure: bool
    proxy: str | None = None


class Cancelled(Exception):
    """The reply is no longer wanted."""


@dataclasses.dataclass
class Timer:
    """The time limits of one request. Another thread may watch it, or cancel it."""

    silence: float
    """The most seconds to wait for the server at any one point."""
    deadline: float = float("inf")
    """For the whole request. A socket's own timeout restarts with each byte, so a reply could drip on."""
    cancelled: bool = False
    last_heard: float = dataclasses.field(default_factory=time.monotonic)

    def seconds_left(self, waiting_since: float | None = None) -> float:
        if self.cancelled:
            raise Cancelled
        now = time.monotonic()
        left = min(self.deadline, (waiting_since or now) + self.silence) - now
        if left <= 0:
            raise TimeoutError("timed out")
        return left


AddressCheck = Callable[[str, list[str]], None]
"""Given a host's name and addresses, raises if they must not be contacted."""


class Connection:
    """Stands in for the socket of an `http.client` connection, so that each wait obeys `timer`."""

    def __init__(self, origin: Origin, timer: Timer, check: AddressCheck | None) -> None:
        self.origin, self.timer, self.idle_since = origin, timer, 0.0
        proxy = urllib.parse.urlsplit(origin.proxy or "")
        proxy_port = proxy.port or (443 if proxy.scheme == "https" else 80)
        host, port = (proxy.hostname or "", proxy_port) if origin.proxy else origin[:2]
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # We connect to the very addresses that were checked, so a second look-up can't give others.
        self.addresses = [str(entry[4][0]) for entry in found]
        if check:
            check(origin.host, self.addresses)
        self._socket: Any = _connect(self.addresses, port, timer)
        try:
            if proxy.scheme == "https":
                self._start_tls(host)
            if origin.secure:
                if origin.proxy:
                    self._tunnel()
                self._start_tls(origin.host)
        except BaseException:
            self.disconnect()
            raise

    def request(self, method: str, target: str, headers: dict[str, str]) -> http.client.HTTPResponse:
        protocol = http.client.HTTPConnection(self.origin.host, self.origin.port)
        protocol.default_port = 443 if self.origin.secure else 80
        protocol.sock = self
        protocol.request(method, target, headers=headers)
        return protocol.getresponse()

    def disconnect(self) -> None:
        self._socket.close()

    def _start_tls(self, host: str) -> None:
        self._socket.settimeout(self.timer.seconds_left())
        if isinstance(self._socket, ssl.SSLSocket):  # Inside a proxy's own TLS, which `ssl` can't nest.
            from urllib3.util.ssltransport import SSLTransport

            self._socket = SSLTransport(self._socket, _tls(), host)
        else:
            self._socket = _tls().wrap_socket(self._socket, server_hostname=host)

    def _tunnel(self) -> None:
        host, port, _, proxy = self.origin
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        with self.request("CONNECT", target, login_header("Proxy-Authorization", proxy or "")) as reply:
            if reply.status != 200:
                raise OSError(f"the proxy answered HTTP {reply.status} {reply.reason}")

    # What `http.client` asks of a socket.

    def sendall(self, data: bytes) -> None:
        self._socket.settimeout(self.timer.seconds_left())
        self._socket.sendall(data)

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Incoming(self._receive))

    def close(self) -> None:
        """Does nothing: `http.client` calls it before the body of a connection's last reply is read."""

    def _receive(self, buffer: Any) -> int:
        start = time.monotonic()
        while True:
            self._socket.settimeout(min(self.timer.seconds_left(start), _POLL_SECONDS))
            try:
                count = self._socket.recv_into(buffer)
            except TimeoutError as error:
                if error.errno:  # The kernel gave up on the connection; our own poll has no errno.
                    raise
            else:
                self.timer.last_heard = time.monotonic()
                return count


class _Incoming(io.RawIOBase):
    def __init__(self, receive: Callable[[Any], int]) -> None:
        self._receive = receive

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._receive(buffer)


def login_header(name: str, url: str) -> dict[str, str]:
    """Basic authentication with the user and password in `url`, if it has any."""
    login = urllib.parse.urlsplit(url).netloc.rpartition("@")[0]
    if not login:
        return {}
    credentials = urllib.parse.unquote_to_bytes(login if ":" in login else f"{login}:")
    return {name: f"Basic {base64.b64encode(credentials).decode()}"}


def _connect(addresses: list[str], port: int, timer: Timer) -> socket.socket:
    for address in addresses[:-1]:
        with contextlib.suppress(OSError):
            return socket.create_connection((address, port), timer.seconds_left() / 3)
    return socket.create_connection((addresses[-1], port), timer.seconds_left())


@functools.cache
def _tls() -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    if own := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        context.load_verify_locations(*((None, own) if os.path.isdir(own) else (own, None)))
    return context


class _Pool:
    """Idle connections, the oldest first."""

    def __init__(self) -> None:
        self._idle: list[Connection] = []
        self._lock = threading.Lock()

    def take(self, origin: Origin) -> Connection | None:
        with self._lock:
            self._trim()
            for index in reversed(range(len(self._idle))):
                if self._idle[index].origin == origin:
                    return self._idle.pop(index)
        return None

    def keep(self, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(connection)
            self._trim()

    def clear(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().disconnect()

    def after_fork(self) -> None:
        """A child must not talk on its parent's connections. Closing its copies sends nothing."""
        self._lock = threading.Lock()
        self.clear()

    def _trim(self) -> None:
        oldest = time.monotonic() - _IDLE_SECONDS
        while self._idle and (len(self._idle) > _MAX_IDLE or self._idle[0].idle_since < oldest):
            self._idle.pop(0).disconnect()


pool = _Pool()
os.register_at_fork(after_in_child=pool.after_fork)
