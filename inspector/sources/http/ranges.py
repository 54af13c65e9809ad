"""Exact byte ranges of a remote file: resolved once, checked, retried and resumed."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

from inspector.core.bytefile import REMOTE_LINK, ByteFile
from inspector.core.job import Job
from inspector.errors import ChangedError, MissingFileError, NetworkError, SourceError
from inspector.sources.http.client import (
    MOST_REDIRECTS,
    Client,
    Refuse,
    Reply,
    RetryError,
    origin,
    retrying,
    too_many_redirects,
)
from inspector.sources.spool import SpooledFile

_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-(\d+)|\*)/(\d+|\*)")
_NETWORK_READ = 64 << 10
_EXPIRED = (400, 401, 403, 410)
_MOVED_FOR_GOOD = (301, 308)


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
        self, name: str, url: str, client: Client, refuse: Refuse, size: int | None, resolve_first: bool
    ) -> None:
        self.name = name
        self.known_size = size
        self._url = url
        self._client = client
        self._explain = refuse
        self._is_listed = resolve_first
        self._size_confirmed = False
        self._location = None if resolve_first else _Location(url, signed=False)
        self._resolve_from = url
        self._resolve_failure: RetryError | None = None
        # The Hub's files are pinned or have an ETag, and a mirror may date them by the hour of the request.
        self._validators = ("ETag",) if resolve_first else ("ETag", "Last-Modified")
        self._versions: dict[tuple[str, str], str] = {}
        self._lock = threading.Lock()

    @property
    def etag(self) -> str | None:
        return self._versions.get(("ETag", "identity"))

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
        data, headers = self._client.fetch(self._url, limit, self._refuse, job)
        self._refuse_impostor(len(data) if data is not None else None, headers)
        return data

    def resolve(self, job: Job) -> None:
        retrying(self._located, job)

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        job.reserve(len(buffer))
        filled, renewals = 0, 0

        def attempt() -> None:
            nonlocal filled, renewals
            while (start := offset + filled) < (stop := self._clipped(offset + len(buffer))):
                location = self._located()
                reply = self._client.get(location.url, (start, stop))
                if (reply.is_redirect or (location.signed and reply.status in _EXPIRED)) and renewals < 3:
                    renewals += 1
                    self._renew(reply, location, job)
                    continue
                with closing(reply):
                    for data in self._body(reply, start, stop):
                        buffer[filled : filled + len(data)] = data
                        filled += len(data)
                        job.count(len(data))
                        renewals = 0
                if offset + filled == start and start < self._clipped(stop):
                    raise RetryError(self._wrong_bytes())

        retrying(attempt, job, lambda: filled)
        return filled

    def streamed(self) -> ByteFile:
        """The same file for a server that ignores Range: read from the start, only as far as needed."""
        return SpooledFile(self.name, _Download(self._whole_body).pull, self.known_size)

    def _whole_body(self) -> Iterator[bytes]:
        with closing(self._client.follow(self._url, self._refuse)) as reply:
            self._confirm_version(reply)
            yield from reply.pieces()

    def _clipped(self, stop: int) -> int:
        return min(stop, self.known_size) if self._size_confirmed and self.known_size is not None else stop

    def _located(self) -> _Location:
        earlier = self._resolve_failure
        with self._lock:
            if self._location:
                return self._location
            # Threads that waited for a failed attempt share its failure, or each would sit out a hang in turn.
            if self._resolve_failure and self._resolve_failure is not earlier:
                raise self._resolve_failure
            try:
                self._location = self._resolve()
            except RetryError as failure:
                self._resolve_failure = failure
                raise
            return self._location

    def _resolve(self) -> _Location:
        # Sent without Range, because a signature made for one range is refused for every other.
        url, self._resolve_from = self._resolve_from, self._url
        for _ in range(MOST_REDIRECTS):
            reply = self._client.get(url)
            if not reply.is_redirect:
                reply.check_status(self._refuse)
                reply.discard()
                return _Location(url, signed=url != self._url)
            url = reply.redirect_target()
            at_home = origin(url) in {origin(reply.url), *self._client.hub_origins}
            if "X-Linked-Etag" in reply.headers or not (at_home or reply.status in _MOVED_FOR_GOOD):
                if (size := reply.headers.get("X-Linked-Size", "")).isdecimal() and self.known_size is None:
                    self.known_size = int(size)
                return _Location(url, signed=True)
        raise too_many_redirects(url)

    def _renew(self, reply: Reply, stale: _Location, job: Job) -> None:
        reply.discard()
        with self._lock:
            # Threads that meet the same expired link share one new one.
            if self._location is stale:
                self._location = None
                if reply.is_redirect:
                    self._resolve_from = stale.url
                else:
                    job.log(f"The link to {self.name} has expired; asking for a new one")

    def _body(self, reply: Reply, start: int, stop: int) -> Iterator[bytes]:
        """The reply's bytes, once it is certain that they begin at `start` of the same file as before."""
        claimed = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", "").strip())
        if reply.status == 416:
            self._confirm_size(int(claimed[3]) if claimed and claimed[3] != "*" else start)
            return
        reply.check_status(self._refuse)
        plain = reply.headers.get("Content-Encoding", "identity") == "identity"
        length = reply.headers.get("Content-Length", "")
        whole = int(length) if plain and length.isdecimal() else None
        if reply.status != 206:
            self._refuse_impostor(whole, reply.headers)
        self._confirm_version(reply)
        if reply.status != 206 or not plain:
            if whole is not None:
                self._confirm_size(whole)
            raise RangeIgnoredError
        if not claimed or claimed[1] is None or int(claimed[1]) != start or not start <= int(claimed[2]) < stop:
            raise RetryError(self._wrong_bytes())
        left = int(claimed[2]) + 1 - start
        if reply.headers.get("Content-Length", str(left)) != str(left):
            raise RetryError(self._wrong_bytes())
        if claimed[3] != "*":
            self._confirm_size(int(claimed[3]))
        for data in reply.pieces():
            if len(data) > left:
                raise self._wrong_bytes()
            left -= len(data)
            yield data

    def _refuse_impostor(self, size: int | None, headers: Mapping[str, str]) -> None:
        """A proxy or a Wi-Fi login may answer in the Hub's place. What it sends is not the file's damage."""
        if self.known_size is not None and size is not None:
            is_other = size != self.known_size and not self._size_confirmed
        else:
            is_other = size == 0 or headers.get("Content-Type", "").startswith("text/html")
        if self._is_listed and is_other:
            raise NetworkError(
                f"The server sent something else in place of {self.name}. "
                "Check for a proxy or a network's login page, then try again."
            )

    def _confirm_size(self, size: int) -> None:
        if self._size_confirmed and size != self.known_size:
            raise self._changed()
        self.known_size, self._size_confirmed = size, True

    def _confirm_version(self, reply: Reply) -> None:
        if validator := next((name for name in self._validators if reply.headers.get(name)), None):
            version, encoding = reply.headers[validator], reply.headers.get("Content-Encoding", "identity")
            if self._versions.setdefault((validator, encoding), version) != version:
                raise self._changed()

    def _refuse(self, reply: Reply) -> SourceError:
        error = self._explain(reply)
        was_there = self._size_confirmed and isinstance(error, MissingFileError)
        return self._changed() if was_there else error

    def _changed(self) -> SourceError:
        return ChangedError(f"{self.name} changed on the server while it was being read. Open it again.")

    def _wrong_bytes(self) -> NetworkError:
        return NetworkError(
            f"The server sent other bytes of {self.name} than the range asked for. "
            "A proxy may be at fault: download the file, or pass --whole-shard."
        )


class _Download:
    """One GET of a whole file, kept open between reads. After a drop it starts over and skips what we have."""

    def __init__(self, start: Callable[[], Iterator[bytes]]) -> None:
        self._start = start
        self._body: Iterator[bytes] | None = None
        self._position = 0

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

        return retrying(attempt, job)
