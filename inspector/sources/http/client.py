"""HTTP with our rules: no cookies, redirects by hand, the token for the Hub alone, retries that can be stopped."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import urllib3
from urllib3 import exceptions

from inspector.core import words
from inspector.core.job import Job
from inspector.errors import NetworkError, RateLimitError, SourceError
from inspector.sources.http import transport

Result = TypeVar("Result")
Origin = tuple[str, str, int]
Refuse = Callable[["Reply"], SourceError]
"""Turns a final error reply into the error that the user should see."""

MOST_REDIRECTS = 10
_HUB = ("https", "huggingface.co", 443)
_PORTS = {"http": 80, "https": 443}
_PAUSES = (0.1, 0.3, 0.8, 2.0, 4.0)
_SILENT_SECONDS, _SILENT_ATTEMPTS = 8, 3
_LONGEST_WAIT = 20.0
_PIECE_BYTES, _PIECE_SECONDS = 512 << 10, 0.02
_MALFORMED = "The URL, or one that it redirects to, is malformed. Check the address."


class RetryError(Exception):
    """A failure that may pass. One that is `silent`, with no answer at all, gets fewer attempts."""

    def __init__(self, final: SourceError, wait: float = 0, silent: bool = False) -> None:
        self.final = final
        self.wait = wait
        self.silent = silent


def retrying(attempt: Callable[[], Result], job: Job, progress: Callable[[], int] = lambda: 0) -> Result:
    """An attempt that moved `progress` forward is not held against the server."""
    failures = 0
    while True:
        job.check()
        before = progress()
        try:
            return attempt()
        except RetryError as error:
            retry = error
        job.check()
        failures = 0 if progress() > before else failures
        if failures >= (_SILENT_ATTEMPTS - 1 if retry.silent else len(_PAUSES)) or retry.wait > _LONGEST_WAIT:
            raise retry.final from None
        pause = max(_PAUSES[failures], retry.wait)
        job.warn(f"{str(retry.final).split('. ')[0]}; retrying in {pause:.1f} s")
        job.sleep(pause)
        failures += 1


def origin(url: str) -> Origin:
    try:
        parts = urlsplit(url)
        if parts.scheme in _PORTS and parts.hostname:
            return parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme]
    except ValueError:
        pass
    raise SourceError(_MALFORMED)


class Reply:
    """Its body is still unread. Whoever gets one closes or discards it."""

    def __init__(self, url: str, response: urllib3.BaseHTTPResponse) -> None:
        self.url, self.status, self.headers = url, response.status, response.headers
        self.is_redirect = bool(response.get_redirect_location())
        self._response = response

    @property
    def received(self) -> int:
        """Bytes of the body so far, as they were on the wire."""
        return self._response.tell()

    def pieces(self) -> Iterator[bytes]:
        """TLS delivers 16 KB at a time, so what arrives close together is passed on together."""
        parts: list[bytes] = []
        size, due, failure = 0, 0.0, None
        # urllib3's decoding copies the bytes even when there is nothing to decode.
        encoded = self.headers.get("Content-Encoding", "identity") != "identity"
        try:
            while part := self._response.read1(_PIECE_BYTES, decode_content=encoded):
                parts.append(part)
                if (size := size + len(part)) >= _PIECE_BYTES // 2 or time.monotonic() > due:
                    yield b"".join(parts)
                    parts, size, due = [], 0, time.monotonic() + _PIECE_SECONDS
        except exceptions.HTTPError as error:
            failure = _connection_failure(error, self.url)
        if parts:
            yield b"".join(parts)
        if failure:
            raise failure

    def close(self) -> None:
        # A body that was read to its end has given its connection back already, and that one stays open.
        self._response.close()
        self._response.release_conn()

    def discard(self) -> None:
        """Reading a short body to its end keeps the connection reusable."""
        length = self.headers.get("Content-Length", "")
        if length.isdecimal() and int(length) <= 16_384:
            self._response.drain_conn()
        self.close()

    def redirect_target(self) -> str:
        self.discard()
        try:
            return urljoin(self.url, self.headers["Location"].encode("latin-1").decode(errors="replace"))
        except ValueError:
            raise SourceError(_MALFORMED) from None

    def check_status(self, refuse: Refuse) -> None:
        """Return if it is a success; otherwise close it and raise."""
        if 200 <= self.status < 300:
            return
        self.discard()
        status, host = self.status, origin(self.url)[1]
        if status == 429 and self.headers.get("X-Error-Code") != "EgressLimitReached":
            wait = self._seconds_to_wait()
            when = f"in {words.duration(wait)}" if wait else "in a few minutes"
            message = f"{host} has reached its rate limit for you. Try again {when}, or sign in for a higher limit."
            raise RetryError(RateLimitError(message), wait)
        if status >= 500 or status == 408:
            final = NetworkError(f"{host} is failing with HTTP {status}. Try again later.")
            raise RetryError(final, min(self._seconds_to_wait(), _LONGEST_WAIT) if status == 503 else 0)
        if status == 407:
            raise NetworkError("The proxy wants a login (HTTP 407). Give it as http://USER:PASSWORD@HOST:PORT.")
        raise refuse(self)

    def _seconds_to_wait(self) -> float:
        from huggingface_hub.utils import parse_ratelimit_headers

        if (after := self.headers.get("Retry-After", "")).isdecimal():
            return float(after)
        limit = parse_ratelimit_headers(self.headers)
        return limit.reset_in_seconds if limit and limit.remaining == 0 else 0


class Client:
    """`token` goes to `endpoint`, and to the Hub itself where a mirror redirects there. It goes nowhere else."""

    def __init__(self, token: str | None = None, endpoint: str | None = None) -> None:
        self.credentials = (token, endpoint)
        self.hub_origins = {origin(endpoint), _HUB} if endpoint else set()
        self._token = token
        self._range_timeout, self._other_timeout = map(_patience, ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"))
        self._is_slow = False
        self._connections: dict[Origin, urllib3.PoolManager] = {}
        self.close = weakref.finalize(self, _close_all, self._connections)

    def get(self, url: str, byte_range: tuple[int, int] | None = None, compressed: bool = False) -> Reply:
        if not self.close.alive:
            raise SourceError("This checkpoint was closed. Open it again.")
        # A CDN that compresses a reply may ignore its Range.
        headers = {"User-Agent": "weight-inspector", "Accept": "*/*"}
        headers["Accept-Encoding"] = "gzip" if compressed else "identity"
        if byte_range:
            headers["Range"] = f"bytes={byte_range[0]}-{byte_range[1] - 1}"
        server, login = origin(url), urlsplit(url).netloc.rpartition("@")[0]
        if login:
            headers["Authorization"] = transport.login_header(login)
        elif self._token and server in self.hub_origins:
            headers["Authorization"] = f"Bearer {self._token}"
        if server not in self._connections:
            self._connections.setdefault(server, transport.connections_to(*server))
        try:
            response = self._connections[server].urlopen(
                "GET",
                url.replace(f"{login}@", "", 1) if login else url,
                headers=headers,
                retries=False,
                redirect=False,
                timeout=self._timeout(self._range_timeout if byte_range else self._other_timeout),
                preload_content=False,
            )
        except (exceptions.LocationValueError, UnicodeError):
            raise SourceError(_MALFORMED) from None
        except exceptions.HTTPError as error:
            self._is_slow |= isinstance(error, exceptions.TimeoutError)
            raise _connection_failure(error, url) from None
        return Reply(url, response)

    def _timeout(self, patience: float) -> urllib3.Timeout:
        """The first silence is cut short, so that a hang soon shows as a retry. A slow server then gets its time."""
        seconds = patience if self._is_slow else min(patience, _SILENT_SECONDS)
        # Each of a host's addresses gets the time to connect anew.
        return urllib3.Timeout(connect=seconds / 2, read=seconds)

    def follow(self, url: str, refuse: Refuse, compressed: bool = False) -> Reply:
        """The successful reply at the end of the redirects from `url`."""
        for _ in range(MOST_REDIRECTS):
            reply = self.get(url, compressed=compressed)
            if not reply.is_redirect:
                reply.check_status(refuse)
                return reply
            url = reply.redirect_target()
        raise too_many_redirects(url)

    def fetch(self, url: str, limit: int, refuse: Refuse, job: Job) -> tuple[bytes | None, Mapping[str, str]]:
        """A whole small document, or None if it is longer than `limit`; and its headers."""

        def attempt() -> tuple[bytes | None, Mapping[str, str]]:
            with closing(self.follow(url, refuse, compressed=True)) as reply:
                body, counted = bytearray(), 0
                for data in reply.pieces():
                    job.count(reply.received - counted)
                    counted = reply.received
                    body += data
                    if len(body) > limit:
                        return None, reply.headers
                return bytes(body), reply.headers

        return retrying(attempt, job)


def too_many_redirects(url: str) -> SourceError:
    return SourceError(f"{origin(url)[1]} redirects in circles. Check the address.")


def _patience(variable: str) -> float:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() and int(text) else 2.5 * _SILENT_SECONDS


def _connection_failure(error: Exception, url: str) -> RetryError:
    """The library's own message may quote a signed URL."""
    cause = error.original_error if isinstance(error, exceptions.ProxyError) else error
    problem, way_out, silent = "failed", "Check the network or proxy, then try again.", True
    if isinstance(cause, exceptions.SSLError) and "CERTIFICATE" in str(cause).upper():
        problem = "failed because its certificate is not trusted"
    elif not isinstance(cause, exceptions.TimeoutError):
        silent = False
    elif not isinstance(cause, exceptions.NewConnectionError):
        problem = "timed out"
        way_out += " For a slow server, raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT."
    return RetryError(NetworkError(f"The connection to {origin(url)[1]} {problem}. {way_out}"), silent=silent)


def _close_all(connections: Mapping[Origin, urllib3.PoolManager]) -> None:
    for manager in list(connections.values()):
        for pool in filter(None, map(manager.pools.get, manager.pools.keys())):
            pool.close()
