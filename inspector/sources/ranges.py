"""Exact byte ranges of a remote file: resolved once, checked, retried and resumed."""

import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import httpx2

from inspector.bytefile import REMOTE_LINK, ByteFile
from inspector.errors import ChangedError, MissingFileError, NetworkError, SourceError
from inspector.job import Job
from inspector.sources import http
from inspector.sources.spool import SpooledFile

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)")
_NETWORK_READ = 64 << 10
_EXPIRED = (400, 401, 403, 410)


class RangeIgnoredError(Exception):
    """The server answered a range request with the whole file."""


@dataclass(frozen=True, eq=False)
class _Location:
    url: str
    signed: bool


class RangedFile(ByteFile):
    """With `resolve_first`, `url` is expected to redirect to a signed URL, which then serves every range."""

    link = REMOTE_LINK

    def __init__(
        self, name: str, url: str, client: http.Client, refuse: http.Refuse, size: int | None, resolve_first: bool
    ) -> None:
        self.name = name
        self.etag: str | None = None
        self.known_size = size
        self._url = url
        self._client = client
        self._refuse = refuse
        self._size_confirmed = False
        self._location = None if resolve_first else _Location(url, signed=False)
        self._lock = threading.Lock()

    def size(self, job: Job) -> int:
        if self.known_size is None:
            self.read(0, 1, job)
        if self.known_size is None:
            raise RangeIgnoredError
        return self.known_size

    def read_all(self, limit: int, job: Job) -> bytes | None:
        if self.known_size is not None and self.known_size > limit:
            return None
        job.reserve(self.known_size or (self.size(job) if job.is_limited else 0))
        return self._client.fetch(self._url, limit, self._refuse, job)

    def resolve(self, job: Job) -> None:
        http.retrying(self._located, self._url, job)

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        job.reserve(len(buffer))
        filled, renewals = 0, 0

        def attempt() -> None:
            nonlocal filled, renewals
            while (start := offset + filled) < (stop := self._clipped(offset + len(buffer))):
                location = self._located()
                response = self._client.get(location.url, (start, stop))
                if self._must_resolve(response, location) and renewals < 3:
                    renewals += 1
                    self._renew(response, location, job)
                    continue
                try:
                    for data in self._body(response, start, stop):
                        buffer[filled : filled + len(data)] = data
                        filled += len(data)
                        job.count(len(data))
                        renewals = 0
                except httpx2.TransportError as error:
                    failure = http.connection_failure(error, location.url)
                    raise http.RetryError(failure, progressed=offset + filled > start) from None
                finally:
                    response.close()
                if offset + filled == start and start < self._clipped(stop):
                    raise http.RetryError(self._wrong_bytes())

        try:
            http.retrying(attempt, self._url, job)
        except MissingFileError:
            if self._size_confirmed:
                raise self._changed() from None
            raise
        return filled

    def streamed(self) -> ByteFile:
        """The same file for a server that ignores Range: read from the start, only as far as needed."""
        return SpooledFile(self.name, _Download(self._url, self._client, self._refuse).pull, self.known_size)

    def _clipped(self, stop: int) -> int:
        return min(stop, self.known_size) if self._size_confirmed and self.known_size is not None else stop

    def _located(self) -> _Location:
        with self._lock:
            self._location = self._location or self._resolve()
            return self._location

    def _resolve(self) -> _Location:
        # Sent without Range, because a signature made for one range is refused for every other.
        url = self._url
        for _ in range(10):
            response = self._client.get(url)
            if not response.has_redirect_location:
                http.check_status(response, self._refuse)
                http.discard(response)
                return _Location(url, signed=url != self._url)
            url = http.redirect_target(response)
            if "X-Linked-Etag" in response.headers or http.origin(url) != http.origin(self._url):
                if (size := response.headers.get("X-Linked-Size", "")).isdecimal() and self.known_size is None:
                    self.known_size = int(size)
                return _Location(url, signed=True)
        raise http.too_many_redirects(url)

    def _must_resolve(self, response: httpx2.Response, location: _Location) -> bool:
        return response.has_redirect_location or (location.signed and response.status_code in _EXPIRED)

    def _renew(self, response: httpx2.Response, stale: _Location, job: Job) -> None:
        onward = response.has_redirect_location and stale.signed
        target = http.redirect_target(response) if onward else None
        if not onward:
            http.discard(response)
        with self._lock:
            # Threads that meet the same expired link share one new one.
            if self._location is stale:
                if stale.signed and not onward:
                    job.log(f"The link to {self.name} has expired; asking for a new one")
                self._location = _Location(target, signed=True) if target else None

    def _body(self, response: httpx2.Response, start: int, stop: int) -> Iterator[bytes]:
        """The reply's bytes, once it is certain that they begin at `start` of the same file as before."""
        claimed = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "").strip())
        if response.status_code == 416:
            self._confirm_size(int(claimed[3]) if claimed and claimed[3] != "*" else start)
            return
        http.check_status(response, self._refuse)
        plain = response.headers.get("Content-Encoding", "identity") == "identity"
        self._confirm_etag(response.headers.get("ETag") if plain else None)
        if response.status_code != 206 or not plain:
            if plain and (length := response.headers.get("Content-Length", "")).isdecimal():
                self._confirm_size(int(length))
            raise RangeIgnoredError
        if not claimed or claimed[1] is None or int(claimed[1]) != start or not start <= int(claimed[2]) < stop:
            raise http.RetryError(self._wrong_bytes())
        left = int(claimed[2]) + 1 - start
        if response.headers.get("Content-Length", str(left)) != str(left):
            raise http.RetryError(self._wrong_bytes())
        if claimed[3] != "*":
            self._confirm_size(int(claimed[3]))
        for data in response.iter_raw():
            if len(data) > left:
                raise self._wrong_bytes()
            left -= len(data)
            yield data

    def _confirm_size(self, size: int) -> None:
        if self._size_confirmed and size != self.known_size:
            raise self._changed()
        self.known_size, self._size_confirmed = size, True

    def _confirm_etag(self, etag: str | None) -> None:
        if etag and self.etag and etag != self.etag:
            raise self._changed()
        self.etag = self.etag or etag

    def _changed(self) -> SourceError:
        return ChangedError(f"{self.name} changed on the server while it was being read. Open it again.")

    def _wrong_bytes(self) -> NetworkError:
        return NetworkError(
            f"The server sent other bytes of {self.name} than the range asked for. "
            "A proxy may be at fault: download the file, or pass --whole-shard."
        )


class _Download:
    """One GET of a whole file, kept open between reads. After a drop it starts over and skips what we have."""

    def __init__(self, url: str, client: http.Client, refuse: http.Refuse) -> None:
        self._url = url
        self._client = client
        self._refuse = refuse
        self._body: Iterator[bytes] | None = None
        self._position = 0
        self._etag: str | None = None

    def pull(self, position: int, wanted: int, job: Job) -> bytes:
        def attempt() -> bytes:
            body, self._body = self._body, None
            if body is None or self._position > position:
                body, self._position = self._start(), 0
            job.reserve(_NETWORK_READ)
            for data in body:
                self._position += len(data)
                job.count(len(data))
                if self._position > position:
                    self._body = body
                    return data[position - self._position :]
            return b""

        return http.retrying(attempt, self._url, job)

    def _start(self) -> Iterator[bytes]:
        response = self._client.follow(self._url, self._refuse)
        try:
            etag = response.headers.get("ETag")
            if self._etag and etag != self._etag:
                raise ChangedError("The file changed on the server while it was being read. Open it again.")
            self._etag = etag
            yield from response.iter_bytes()
        finally:
            response.close()
