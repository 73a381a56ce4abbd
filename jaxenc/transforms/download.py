"""Downloads the URLs that data names. They aren't trusted: neither where they lead, nor to ever end."""

import dataclasses
import functools
import ipaddress
import time
import zlib

from jaxenc.errors import GoneForGood, RequestError, SampleError, describe
from jaxenc.options import option
from jaxenc.sources.sample import sniff
from jaxenc.storage import client, failures
from jaxenc.storage.cache import Cache, download_entry
from jaxenc.storage.connections import Timer
from jaxenc.storage.spill import BLOCK, Body

_OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex", "none"}
_GONE = b"jaxenc: gone: "  # How a cache entry that records a lasting failure starts.
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


@dataclasses.dataclass(frozen=True)
class Downloads:
    download_threads: int = option(32, "Downloads in progress in each loader, not counting stalled ones.")
    download_timeout: float = option(20.0, "Seconds for one whole request, redirects and body included.")
    download_max_bytes: int = option(100_000_000, "A larger download is skipped.")
    download_cache: str | None = option(None, "Keep downloads, and lasting failures, in this folder.")
    allow_private_urls: bool = option(False, "Let URLs in the data reach private and loopback addresses.")
    retry_urls: bool = option(
        False, "Ask again for URLs that --reuse or --download_cache knows to be gone, as by a 404."
    )

    def __post_init__(self) -> None:
        if min(self.download_threads, self.download_timeout, self.download_max_bytes) <= 0:
            raise RequestError(
                "--download_threads, --download_timeout and --download_max_bytes must be above 0"
            )


def download(url: str, settings: Downloads, retries: int) -> bytes:
    """The body, or a SampleError. That is `expected` if the file is gone for good or has opted out."""

    def attempt() -> bytes:
        body = Body()
        try_once(url, settings, start_timer(settings), body)
        return body.take()

    try:
        return failures.retried(attempt, retries)
    except failures.TransientError as failure:
        raise given_up(failure) from None


def start_timer(settings: Downloads) -> Timer:
    return Timer(silence=settings.download_timeout, deadline=time.monotonic() + settings.download_timeout)


def given_up(failure: failures.TransientError) -> SampleError:
    return SampleError(f"the download failed: {failure}")


def try_once(url: str, settings: Downloads, timer: Timer, body: Body) -> None:
    """Fills `body`. Raises TransientError if another try may succeed, and otherwise as `download` does."""
    if settings.download_cache is None:
        _request(url, settings, timer, body)
        return
    cache, entry = _cache(settings.download_cache), download_entry(url)
    if copy := cache.open(entry):
        with copy:
            while block := copy.read(BLOCK):
                if not body.size and block.startswith(_GONE):
                    if settings.retry_urls:
                        break
                    raise GoneForGood(block.removeprefix(_GONE).decode(errors="replace"))
                body.append(block)
        if body.size:
            return
    try:
        _request(url, settings, timer, body)
    except GoneForGood as error:
        cache.put(entry, [_GONE, str(error).encode()])
        raise
    if sniff(next(body.blocks(), b"")[:16]):  # An outage may well answer 200, with a page of apology.
        cache.put(entry, body.blocks())


@functools.lru_cache(4)
def _cache(folder: str) -> Cache:
    cache = Cache(folder)
    cache.sweep()
    return cache


def _request(url: str, settings: Downloads, timer: Timer, body: Body) -> None:
    def check(host: str, addresses: list[str]) -> None:
        if not settings.allow_private_urls and not all(map(is_public, addresses)):
            raise SampleError(
                f"{host} is a private address; give --allow_private_urls if you mean to reach it"
            )

    try:
        with client.get(url, timer, check=check) as reply:
            _require_success(reply)
            _read_body(reply, settings.download_max_bytes, body)
    except (client.BadAddress, zlib.error) as error:
        raise SampleError(f"the download failed: {describe(error)}") from None
    except client.TimedOut:
        raise client.TimedOut(
            f"no whole reply in --download_timeout={settings.download_timeout:g} s"
        ) from None


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):  # An IPv4 address can travel inside one.
        inner = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 or int(ip) >> 32 == 0 else None
        if ip.is_site_local:
            return False
        ip = ip.ipv4_mapped or ip.sixtofour or inner or ip
    return ip.is_global and not ip.is_multicast


def _require_success(reply: client.Reply) -> None:
    status = f"HTTP {reply.status}"
    if failures.is_transient(reply.status):
        wait = failures.seconds_to_wait(reply.headers.get("Retry-After"))
        raise failures.TransientError(status, wait=wait, status=reply.status)
    if reply.status != 200:
        raise (GoneForGood if reply.status in (404, 410, 451) else SampleError)(
            f"the download failed: {status}"
        )
    if directive := _opt_out(reply.headers.get_all("X-Robots-Tag", [])):
        raise GoneForGood(f"the site opts out with X-Robots-Tag: {directive}")


def _read_body(reply: client.Reply, limit: int, body: Body) -> None:
    def require_within_limit(size: int) -> None:
        if size > limit:
            raise SampleError(f"the download is larger than --download_max_bytes={limit}")

    require_within_limit(reply.length or 0)
    is_zipped = reply.headers.get("Content-Encoding") == "gzip"  # Though we didn't ask for it.
    unzip, received = zlib.decompressobj(31) if is_zipped else None, 0
    while block := reply.read(BLOCK):
        received += len(block)
        require_within_limit(received)
        if unzip is None:
            body.append(block)
            continue
        while not unzip.eof and (piece := unzip.decompress(block, BLOCK)):
            body.append(piece)
            require_within_limit(body.size)
            block = unzip.unconsumed_tail
    if unzip and not unzip.eof:
        raise failures.TransientError("the compressed reply was cut short")


def _opt_out(headers: list[str]) -> str | None:
    """A header is `directive, ...`, or `agent: directive, ...` when it is meant for one crawler."""
    for header in headers:
        ours = True
        for item in header.lower().split(","):
            agent, colon, directive = (piece.strip() for piece in item.rpartition(":"))
            if colon and agent.startswith(("max-", "unavailable_after")):
                continue
            ours = agent in (client.AGENT, "*") if colon else ours
            if ours and directive in _OPT_OUTS:
                return directive
    return None
