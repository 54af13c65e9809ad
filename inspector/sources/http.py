"""HTTP with our rules: no cookies, redirects by hand, the token for one origin, retries that can be stopped."""

import ssl
import weakref
from collections.abc import Callable
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import TypeVar
from urllib.request import getproxies

import httpx2

from inspector import words
from inspector.errors import NetworkError, RateLimitError, SourceError
from inspector.job import Job
from inspector.sources.transport import DirectTransport

Result = TypeVar("Result")
Refuse = Callable[[httpx2.Response], SourceError]
"""Turns a final error reply into the error that the user should see."""

_KEPT_CONNECTIONS = 64
_PAUSES = (0.1, 0.3, 0.8, 2.0, 4.0)
_CONNECT_ATTEMPTS = 3
_LONGEST_WAIT = 20.0
_MOST_REDIRECTS = 10
_TIMEOUT = httpx2.Timeout(30, connect=8, pool=None)
_MALFORMED = "The URL, or one that it redirects to, is malformed. Check the address."


class RetryError(Exception):
    """A failure that may pass. With `progressed`, the attempt moved forward and is not held against it."""

    def __init__(self, final: SourceError, wait: float = 0, progressed: bool = False) -> None:
        self.final = final
        self.wait = wait
        self.progressed = progressed


def origin(url: str) -> tuple[str, str, int | None]:
    parsed = httpx2.URL(url)
    return parsed.scheme, parsed.host, parsed.port


def connection_failure(error: Exception, url: str) -> NetworkError:
    # The library's own message may quote a signed URL.
    problem = "timed out" if isinstance(error, httpx2.TimeoutException) else "failed"
    if "CERTIFICATE" in str(error).upper():
        problem = "failed because its certificate is not trusted"
    return NetworkError(f"The connection to {origin(url)[1]} {problem}. Check the network or proxy, then try again.")


def retrying(attempt: Callable[[], Result], url: str, job: Job) -> Result:
    failures = 0
    while True:
        job.check()
        try:
            return attempt()
        except (httpx2.TransportError, httpx2.DecodingError) as error:
            retry = RetryError(connection_failure(error, url))
            if isinstance(error, httpx2.ConnectError | httpx2.TimeoutException) and failures >= _CONNECT_ATTEMPTS - 1:
                raise retry.final from None
        except RetryError as error:
            retry = error
        failures = 0 if retry.progressed else failures
        if failures >= len(_PAUSES) or retry.wait > _LONGEST_WAIT:
            raise retry.final from None
        pause = max(_PAUSES[failures], retry.wait)
        job.warn(f"{str(retry.final).split('. ')[0]}; retrying in {pause:.1f} s")
        job.sleep(pause)
        failures += 1


@cache
def _trusted_certificates() -> ssl.SSLContext:
    """Loading them takes longer than a small request."""
    return httpx2.create_ssl_context()


class Client:
    """`token` goes to `token_url`'s origin and nowhere else."""

    def __init__(self, token: str | None = None, token_url: str | None = None) -> None:
        self.credentials = (token, token_url)
        self._token = token
        self._token_origin = origin(token_url) if token_url else None
        # Only httpx's own transport knows all that the environment can say about proxies.
        proxied = getproxies().keys() & {"http", "https", "all"}
        self._direct = None if proxied else DirectTransport(_trusted_certificates, _KEPT_CONNECTIONS)
        self._http = httpx2.Client(
            transport=self._direct,
            verify=_trusted_certificates() if proxied else True,
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=_KEPT_CONNECTIONS),
        )
        self.close = weakref.finalize(self, self._http.close)

    def get(self, url: str, byte_range: tuple[int, int] | None = None, compressed: bool = False) -> httpx2.Response:
        """Send one request. The body is left unread, and the caller closes the reply."""
        if self._http.is_closed:
            raise SourceError("This checkpoint was closed. Open it again.")
        # A CDN that compresses a reply may ignore its Range.
        headers = {"User-Agent": "weight-inspector", "Accept": "*/*"}
        headers["Accept-Encoding"] = "gzip" if compressed else "identity"
        if byte_range:
            headers["Range"] = f"bytes={byte_range[0]}-{byte_range[1] - 1}"
        try:
            if self._token and origin(url) == self._token_origin:
                headers["Authorization"] = f"Bearer {self._token}"
            request = httpx2.Request("GET", url, headers=headers, extensions={"timeout": _TIMEOUT.as_dict()})
            # The client costs as much again as the request, and is needed only for a proxy or a URL's own login.
            if self._direct and not request.url.userinfo:
                return self._direct.handle_request(request)
            return self._http.send(request, stream=True)
        except (httpx2.InvalidURL, httpx2.UnsupportedProtocol, UnicodeError):
            raise SourceError(_MALFORMED) from None

    def follow(self, url: str, refuse: Refuse, compressed: bool = False) -> httpx2.Response:
        """The successful reply at the end of the redirects from `url`."""
        for _ in range(_MOST_REDIRECTS):
            response = self.get(url, compressed=compressed)
            if not response.has_redirect_location:
                check_status(response, refuse)
                return response
            url = redirect_target(response)
        raise too_many_redirects(url)

    def fetch(self, url: str, limit: int, refuse: Refuse, job: Job) -> bytes | None:
        """A whole small document, or None if it is longer than `limit`."""

        def attempt() -> bytes | None:
            response = self.follow(url, refuse, compressed=True)
            try:
                body, counted = bytearray(), 0
                for data in response.iter_bytes():
                    job.count(response.num_bytes_downloaded - counted)
                    counted = response.num_bytes_downloaded
                    body += data
                    if len(body) > limit:
                        return None
                return bytes(body)
            finally:
                response.close()

        return retrying(attempt, url, job)


def too_many_redirects(url: str) -> SourceError:
    return SourceError(f"{origin(url)[1]} redirects in circles. Check the address.")


def discard(response: httpx2.Response) -> None:
    """Finish with a reply. Reading a short body to its end keeps the connection reusable."""
    try:
        length = response.headers.get("Content-Length", "")
        if length.isdecimal() and int(length) <= 16_384:
            response.read()
    finally:
        response.close()


def redirect_target(response: httpx2.Response) -> str:
    discard(response)
    try:
        return str(response.url.join(response.headers["Location"]))
    except (httpx2.InvalidURL, ValueError):
        raise SourceError(_MALFORMED) from None


def check_status(response: httpx2.Response, refuse: Refuse) -> None:
    """Return if the reply is a success; otherwise close it and raise."""
    status, host = response.status_code, response.url.host
    if response.is_success:
        return
    discard(response)
    if status == 429 and response.headers.get("X-Error-Code") != "EgressLimitReached":
        wait = _seconds_to_wait(response)
        when = f"in {words.duration(wait)}" if wait else "in a few minutes"
        message = f"{host} has reached its rate limit for you. Try again {when}, or sign in for a higher limit."
        raise RetryError(RateLimitError(message), wait)
    if status >= 500 or status == 408:
        final = NetworkError(f"{host} is failing with HTTP {status}. Try again later.")
        raise RetryError(final, min(_seconds_to_wait(response), _LONGEST_WAIT) if status == 503 else 0)
    raise refuse(response)


def _seconds_to_wait(response: httpx2.Response) -> float:
    from huggingface_hub.utils import parse_ratelimit_headers

    if (after := response.headers.get("Retry-After", "")).isdecimal():
        return float(after)
    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds if limit and limit.remaining == 0 else 0
