"""Downloads the URLs that data names. They aren't trusted: neither where they lead, nor to ever end."""

import contextlib
import dataclasses
import email.utils
import functools
import hashlib
import http.client
import ipaddress
import os
import socket
import ssl
import threading
import time
import urllib.parse
import zlib
from collections.abc import Iterator

from jaxenc.errors import RequestError, SampleError, describe
from jaxenc.options import option
from jaxenc.sources.sample import sniff
from jaxenc.storage.scratch import Scratch
from jaxenc.version import __version__

_AGENT = "jaxenc"
_OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex", "none"}
_MAX_REDIRECTS = 8
_MAX_WAIT = 60.0
_GONE = b"jaxenc: gone: "  # How a cache entry that records a lasting failure starts.
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


@dataclasses.dataclass(frozen=True)
class Downloads:
    download_threads: int = option(32, "Downloads in flight in each loader worker.")
    download_timeout: float = option(20.0, "Seconds for one whole request, redirects and body included.")
    download_max_bytes: int = option(100_000_000, "A larger download is skipped.")
    download_cache: str | None = option(None, "Keep downloads, and lasting failures, in this folder.")
    allow_private_urls: bool = option(False, "Let URLs in the data reach private and loopback addresses.")

    def __post_init__(self) -> None:
        if min(self.download_threads, self.download_timeout, self.download_max_bytes) <= 0:
            raise RequestError(
                "--download_threads, --download_timeout and --download_max_bytes must be above 0"
            )


class _Passing(Exception):
    """A failure that another try may cure."""

    def __init__(self, reason: str, wait: float | None = None) -> None:
        super().__init__(reason)
        self.wait = wait


def download(url: str, settings: Downloads, retries: int) -> bytes:
    """The body, or a SampleError. That is `expected` if the file is gone for good or has opted out."""
    if settings.download_cache is None:
        return _with_retries(url, settings, retries)
    folder = os.path.expanduser(settings.download_cache)
    name = hashlib.sha256(url.encode(errors="replace")).hexdigest()
    path = os.path.join(folder, name[:3], name)
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if (data := file.read()).startswith(_GONE):
            raise SampleError(data.removeprefix(_GONE).decode(errors="replace"), expected=True)
        if data:
            return data
    try:
        data = _with_retries(url, settings, retries)
    except SampleError as error:
        if error.expected:
            _remember(folder, path, _GONE + str(error).encode())
        raise
    if sniff(data[:16]):  # An outage may well answer 200, with a page of apology.
        _remember(folder, path, data)
    return data


def _remember(folder: str, path: str, data: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with Scratch(os.path.join(folder, "jaxenc-staging")) as scratch:
        with open(scratch.path, "wb") as file:
            file.write(data)
        os.replace(scratch.path, path)


def _with_retries(url: str, settings: Downloads, retries: int) -> bytes:
    attempt = 0
    while True:
        try:
            return _follow(url, settings)
        except _Passing as failure:
            wait = 0.5 * 2**attempt if failure.wait is None else failure.wait
            if attempt >= retries or (failure.wait or 0) > _MAX_WAIT:
                raise SampleError(f"the download failed: {failure}") from None
        attempt += 1
        time.sleep(min(wait, _MAX_WAIT))


def _follow(url: str, settings: Downloads) -> bytes:
    deadline = time.monotonic() + settings.download_timeout
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            with _request(url, settings, deadline) as reply:
                if reply.status not in (301, 302, 303, 307, 308) or not reply.getheader("Location"):
                    return _body(reply, settings.download_max_bytes)
                url = urllib.parse.urljoin(
                    url, reply.headers["Location"].encode("latin-1").decode(errors="replace")
                )
    except (
        ValueError,
        http.client.InvalidURL,
        zlib.error,
    ) as error:  # A bad certificate is a ValueError, too.
        raise SampleError(f"the download failed: {describe(error)}") from None
    except (OSError, http.client.HTTPException) as error:
        if time.monotonic() >= deadline:
            raise _Passing(f"no whole reply in --download_timeout={settings.download_timeout:g} s") from None
        raise _Passing(describe(error)) from None
    raise SampleError(f"the download failed: more than {_MAX_REDIRECTS} redirects")


@contextlib.contextmanager
def _request(url: str, settings: Downloads, deadline: float) -> Iterator[http.client.HTTPResponse]:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise SampleError("a URL in the data must be http or https")
    host, secure = parts.hostname.encode("idna").decode(), parts.scheme == "https"
    port = parts.port or (443 if secure else 80)
    plain = _connect(host, port, settings.allow_private_urls, deadline)
    # A socket's timeout starts again with each byte. To stop a dripping reply, the line must be cut.
    with plain, plain.dup() as handle:
        timer = threading.Timer(deadline - time.monotonic(), _cut, [handle])
        timer.daemon = True
        timer.start()
        connection = http.client.HTTPConnection(host, port)
        connection.default_port = 443 if secure else 80
        try:
            connection.sock = _tls().wrap_socket(plain, server_hostname=host) if secure else plain
            target = urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, ""))
            headers = {"User-Agent": f"{_AGENT}/{__version__}", "Accept": "*/*", "Connection": "close"}
            connection.request("GET", urllib.parse.quote(target, safe="%/?:@!$&'()*+,;=[]"), headers=headers)
            with connection.getresponse() as reply:
                yield reply
            if time.monotonic() >= deadline:  # A cut line looks like the end of a body without a length.
                raise TimeoutError
        finally:
            timer.cancel()
            connection.close()


def _cut(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


@functools.cache
def _tls() -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):  # An IPv4 address can travel inside one.
        inner = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 or int(ip) >> 32 == 0 else None
        if ip.is_site_local:
            return False
        ip = ip.ipv4_mapped or ip.sixtofour or inner or ip
    return ip.is_global and not ip.is_multicast


def _connect(host: str, port: int, allow_private: bool, deadline: float) -> socket.socket:
    """Connects to the very addresses that it checked, so a second look-up can't give another answer."""
    addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if not allow_private and not all(map(is_public, addresses)):
        raise SampleError(f"{host} is a private address; give --allow_private_urls if you mean to reach it")
    for address in addresses[:-1]:
        with contextlib.suppress(OSError):
            line = socket.create_connection((address, port), max(0.001, (deadline - time.monotonic()) / 3))
            line.settimeout(max(0.001, deadline - time.monotonic()))
            return line
    return socket.create_connection((addresses[-1], port), max(0.001, deadline - time.monotonic()))


def _body(reply: http.client.HTTPResponse, limit: int) -> bytes:
    status = f"HTTP {reply.status}"
    if reply.status in (408, 425, 429) or reply.status >= 500:
        raise _Passing(status, _retry_after(reply.getheader("Retry-After", "")))
    if reply.status != 200:
        raise SampleError(f"the download failed: {status}", expected=reply.status in (404, 410, 451))
    if directive := _opt_out(reply.headers.get_all("X-Robots-Tag", [])):
        raise SampleError(f"the site opts out with X-Robots-Tag: {directive}", expected=True)
    too_large = SampleError(f"the download is larger than --download_max_bytes={limit}")
    if (reply.length or 0) > limit:
        raise too_large
    data = bytearray()
    while len(data) <= limit and (block := reply.read(1 << 16)):
        data += block
    if len(data) <= limit and reply.length:
        raise http.client.IncompleteRead(b"", reply.length)
    if len(data) <= limit and reply.getheader("Content-Encoding") == "gzip":  # Though we didn't ask for it.
        data = bytearray(zlib.decompressobj(31).decompress(data, limit + 1))
    if len(data) > limit:
        raise too_large
    return bytes(data)


def _opt_out(headers: list[str]) -> str | None:
    """A header is `directive, ...`, or `agent: directive, ...` when it is meant for one crawler."""
    for header in headers:
        ours = True
        for item in header.lower().split(","):
            agent, colon, directive = (piece.strip() for piece in item.rpartition(":"))
            if colon and agent.startswith(("max-", "unavailable_after")):
                continue
            ours = agent in (_AGENT, "*") if colon else ours
            if ours and directive in _OPT_OUTS:
                return directive
    return None


def _retry_after(value: str) -> float | None:
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return None
