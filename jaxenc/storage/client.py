"""The HTTP client, for shards, models and the URLs in data. It makes one try; callers retry."""

import contextlib
import errno
import http.client
import http.cookiejar
import ssl
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Self

from jaxenc.errors import StorageError, describe
from jaxenc.storage.connections import AddressCheck, Connection, Origin, Timer, login_header, pool
from jaxenc.storage.failures import TransientError
from jaxenc.version import __version__

AGENT = "jaxenc"
_MAX_REDIRECTS = 8
_REDIRECTS = (301, 302, 303, 307, 308)
_WORTH_DRAINING = 1 << 14  # The bytes of an unwanted body that cost less than a new connection.
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


class BadAddress(StorageError):
    """The URL can't be followed: it is malformed, redirects in a circle, or has a bad certificate."""


class TimedOut(TransientError):
    """The server was silent for too long, or the deadline passed."""


class ConnectionLost(TransientError):
    """The server refused the connection or dropped it, as an overloaded one does."""


class Reply:
    """A reply whose body has yet to be read. Closing it frees its connection for the next request."""

    def __init__(self, connection: Connection, response: http.client.HTTPResponse) -> None:
        self._connection: Connection | None = connection
        self._response, self._intact = response, True
        self.status, self.reason, self.headers = response.status, response.reason, response.headers
        self.length = response.length
        """The body's declared size."""

    def read(self, count: int) -> bytes:
        """`count` bytes, or fewer at the end of the body. Raises if the body is cut short."""
        self._intact = False
        with _typed():
            data = self._response.read(count)
        if len(data) < count and self.length and (missing := self._response.length):
            raise TransientError(
                f"the reply stopped after {self.length - missing:,} of {self.length:,} bytes"
            )
        self._intact = True
        return data

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        response = self._response
        reusable = self._intact and not response.will_close
        if reusable and response.length is not None and response.length <= _WORTH_DRAINING:
            connection.timer = Timer(silence=0.05, deadline=connection.timer.last_heard + 0.05)
            with contextlib.suppress(StorageError):
                self.read(_WORTH_DRAINING)
        reusable = reusable and self._intact and response.isclosed()
        response.close()
        if reusable:
            pool.keep(connection)
        else:
            connection.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def get(
    url: str, timer: Timer, headers: dict[str, str] | None = None, *, check: AddressCheck | None = None
) -> Reply:
    """Follows redirects, and returns the last reply, whatever its status.

    A URL from data comes with a `check` of where it leads. It gets no proxy, credentials or cookies.
    """
    headers = {"User-Agent": f"{AGENT}/{__version__}", "Accept": "*/*"} | (headers or {})
    session = None if check else _Session()
    with _typed():
        for _ in range(_MAX_REDIRECTS + 1):
            origin, target = _split(url)
            extra: dict[str, str] = {}
            if session:
                origin, target, extra = session.prepare(url, origin, target)
            connection, response = _send(origin, target, headers | extra, timer, check)
            reply = Reply(connection, response)
            if reply.status not in _REDIRECTS or not (location := reply.headers.get("Location")):
                return reply
            with reply:
                if session:
                    session.keep_cookies(response)
            url = urllib.parse.urljoin(url, location.encode("latin-1").decode(errors="replace"))
    raise BadAddress(f"more than {_MAX_REDIRECTS} redirects")


def _split(url: str) -> tuple[Origin, str]:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise BadAddress("the URL must be http or https, and name a host")
    secure = parts.scheme == "https"
    origin = Origin(parts.hostname.encode("idna").decode(), parts.port or (443 if secure else 80), secure)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return origin, urllib.parse.quote(target, safe="%/?:@!$&'()*+,;=[]")


def _send(
    origin: Origin, target: str, headers: dict[str, str], timer: Timer, check: AddressCheck | None
) -> tuple[Connection, http.client.HTTPResponse]:
    if connection := pool.take(origin):
        connection.timer = timer
        # The server may have closed it while it was idle. That isn't a failed try.
        with contextlib.suppress(ConnectionError, ssl.SSLError), _disconnect_on_failure(connection):
            if check:
                check(origin.host, connection.addresses)
            return connection, connection.request("GET", target, headers)
    connection = Connection(origin, timer, check)
    with _disconnect_on_failure(connection):
        return connection, connection.request("GET", target, headers)


@contextlib.contextmanager
def _disconnect_on_failure(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.disconnect()
        raise


@contextlib.contextmanager
def _typed() -> Iterator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise BadAddress(describe(error)) from None
    except (ValueError, http.client.InvalidURL):  # Their messages would repeat the URL's secrets.
        raise BadAddress("this is not a valid URL") from None
    except TimeoutError:
        raise TimedOut("the request timed out") from None
    except (ConnectionError, ssl.SSLEOFError) as error:
        raise ConnectionLost(describe(error)) from None
    except (OSError, http.client.HTTPException) as error:
        if getattr(error, "errno", None) in _OUT_OF_RESOURCES and not isinstance(error, ssl.SSLError):
            raise StorageError(f"this machine can't open a connection: {describe(error)}") from None
        raise TransientError(describe(error)) from None


class _Session:
    """What the user's own URLs get along their redirects: the usual proxies, logins and cookies."""

    def __init__(self) -> None:
        self._cookies = http.cookiejar.CookieJar()
        self._logins: dict[Origin, dict[str, str]] = {}

    def prepare(self, url: str, origin: Origin, target: str) -> tuple[Origin, str, dict[str, str]]:
        import requests.utils  # For its reading of NO_PROXY and ~/.netrc.

        scheme, usual_port = ("https", 443) if origin.secure else ("http", 80)
        site = f"[{origin.host}]" if ":" in origin.host else origin.host
        if origin.port != usual_port:
            site += f":{origin.port}"
        address = f"{scheme}://{site}{target}"
        if login := login_header("Authorization", url):
            self._logins[origin] = login  # It never follows a redirect to another server.
        elif origin not in self._logins and (stored := requests.utils.get_netrc_auth(address)):
            user, password = (urllib.parse.quote(part, safe="") for part in stored)
            self._logins[origin] = login_header("Authorization", f"//{user}:{password}@{site}")
        self._request = urllib.request.Request(address)
        self._cookies.add_cookie_header(self._request)
        headers = self._logins.get(origin, {}) | dict(self._request.header_items())
        proxy = requests.utils.select_proxy(address, requests.utils.get_environ_proxies(address))
        if not proxy:
            return origin, target, headers
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if not proxy.lower().startswith(("http://", "https://")):
            raise BadAddress("a proxy must be http:// or https://; for another, use `pipe:curl ...`")
        if origin.secure:
            return origin._replace(proxy=proxy), target, headers
        return origin._replace(proxy=proxy), address, headers | login_header("Proxy-Authorization", proxy)

    def keep_cookies(self, response: http.client.HTTPResponse) -> None:
        self._cookies.extract_cookies(response, self._request)
