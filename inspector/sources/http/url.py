"""A file at a plain URL, and the files beside it. No Hub token is ever sent."""

import posixpath
from functools import partial
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import MissingFileError, NotFoundError, SourceError
from inspector.sources.base import Listing, Source
from inspector.sources.http.client import Client, Reply
from inspector.sources.http.ranges import RangedFile
from inspector.sources.http.remote import RemoteFile


class UrlFile(RemoteFile):
    def __init__(self, ranged: RangedFile, url: str) -> None:
        super().__init__(ranged)
        self._url = url

    def identity(self, job: Job) -> str | None:
        """Only a strong ETag pins a URL."""
        size, etag = self.size(job), self._ranged.etag
        return f"{self._url}\0{etag}\0{size}" if etag and not etag.startswith("W/") else None


class UrlSource(Source):
    complete = False
    remote = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = urlsplit(url)._replace(fragment="")
        self._client = Client()
        self.target = self.title = unquote(posixpath.basename(self._url.path)).replace("/", "_") or "file"

    def address(self, path: str) -> str:
        """Without password or query, which often hold a secret and would end up in reports."""
        url = urlsplit(self._url_of(path))
        return urlunsplit((url.scheme, url.netloc.rpartition("@")[2], url.path, "", ""))

    def listing(self, folder: str, *, deep: bool = False) -> Listing:
        return {self.target: None}

    def has(self, path: str, job: Job) -> bool:
        if path == self.target:
            return True
        try:
            self.file(path).size(job)
        except NotFoundError:
            # Object stores answer 403 for an absent file too. It is absent only if the one we know is still served.
            self.file(self.target).peek(0, 1, job)
            return False
        return True

    def close(self) -> None:
        super().close()
        self._client.close()

    def _url_of(self, path: str) -> str:
        if path == self.target:
            return self._url.geturl()
        return self._url._replace(path=posixpath.join(posixpath.dirname(self._url.path), quote(path))).geturl()

    def _open(self, path: str) -> ByteFile:
        url = self._url_of(path)
        refuse = partial(_refusal, self.address(path))
        return UrlFile(RangedFile(path, url, self._client, refuse, size=None, resolve_first=False), url)


def _refusal(address: str, reply: Reply) -> SourceError:
    status = reply.status
    if status in (401, 403):
        return NotFoundError(f"The server refuses {address} (HTTP {status}). If the link is signed, get a fresh one.")
    kind = MissingFileError if status in (404, 410) else NotFoundError
    return kind(f"The server has no file at {address} (HTTP {status}). Check the URL.")
