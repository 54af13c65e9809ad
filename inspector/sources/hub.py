"""A Hub repo, pinned to one commit."""

import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants

from inspector import limits, words
from inspector.bytefile import ByteFile
from inspector.errors import NetworkError, NotFoundError, OfflineError, SourceError, TokenError
from inspector.job import Job
from inspector.sources import hub_cache
from inspector.sources.access import Access
from inspector.sources.address import HubAddress
from inspector.sources.base import ListedSource, Listing, Source, sibling
from inspector.sources.http import Client
from inspector.sources.hub_errors import bad_token, refusal
from inspector.sources.local import LocalFile
from inspector.sources.ranges import RangedFile
from inspector.sources.remote import RemoteFile

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_STREAMED_HEADER_BYTES = 32 << 20


@dataclass(frozen=True)
class _Repo:
    commit: str
    sizes: Listing
    open_to_all: bool
    digests: Mapping[str, str | None]


def open_hub(address: HubAddress, access: Access, job: Job) -> Source:
    try:
        if constants.is_offline_mode():
            raise OfflineError("Offline mode is on (HF_HUB_OFFLINE). Unset it to reach the Hub.")
        with job.phase(f"Asking the Hub for the files of {address.repo}"):
            return _connect(address, access, job)
    except NetworkError as error:
        if access.public:
            raise
        if cached := hub_cache.open_snapshot(address):
            job.log("The Hub is out of reach; using the files in its local cache")
            return cached
        raise OfflineError(
            f"{address.repo} is not cached and the Hub is out of reach, so you may be offline. {error}"
        ) from None


def _connect(address: HubAddress, access: Access, job: Job) -> "HubSource":
    own = access.own_token()
    token = own or access.fallback_token()
    if token and not own and access.public and not access.share_token:
        # The operator's token may raise the rate limit, but no answer that it alone can get may reach a visitor.
        try:
            source = HubSource(address, access, token, job)
            if source.open_to_all:
                return source
        except NetworkError:
            raise
        except SourceError:
            pass
        token = None
    return HubSource(address, access, token, job)


def _fetch_json(client: Client, url: str, address: HubAddress, signed_in: bool, job: Job) -> Any:
    body = client.fetch(url, limits.JSON_BYTES, partial(refusal, address, signed_in, None), job)
    try:
        return json.loads(body or b"")
    except ValueError:
        return None


def _describe(client: Client, endpoint: str, address: HubAddress, signed_in: bool, job: Job) -> _Repo:
    revision = f"/revision/{quote(address.revision, safe='')}" if address.revision else ""
    url = f"{endpoint}/api/{address.kind}s/{address.repo}{revision}?blobs=true"
    info = _fetch_json(client, url, address, signed_in, job)
    try:
        sizes = {file["rfilename"]: file.get("size") for file in info.get("siblings") or ()}
        if _COMMIT.fullmatch(info["sha"]):
            safe = {path: size for path, size in sizes.items() if sibling("", path) == path}
            digests = {file["rfilename"]: (file.get("lfs") or {}).get("sha256") for file in info.get("siblings") or ()}
            return _Repo(info["sha"], safe, info.get("private") is False and info.get("gated") is False, digests)
    except (AttributeError, KeyError, TypeError):
        pass
    raise NetworkError(f"{endpoint} did not answer as the Hub does. Check HF_ENDPOINT and any proxy.")


def whoami(token: str, endpoint: str, job: Job) -> str:
    """The name of the account that `token` belongs to."""
    if constants.is_offline_mode():
        raise OfflineError("Offline mode is on (HF_HUB_OFFLINE), so the token cannot be checked.")
    body = Client(token, endpoint).fetch(f"{endpoint}/api/whoami-v2", 1 << 20, lambda _: bad_token(), job)
    try:
        return str(json.loads(body or b"")["name"])
    except (ValueError, KeyError, TypeError):
        raise TokenError("The Hub did not say whose token that is. Try again later.") from None


class HubSource(ListedSource):
    remote = True

    def __init__(self, address: HubAddress, access: Access, token: str | None, job: Job) -> None:
        self._client = Client(token, access.endpoint)
        repo = _describe(self._client, access.endpoint, address, token is not None, job)
        super().__init__(repo.sizes)
        self.title, self.target, self.commit = address.repo, address.path, repo.commit
        self.open_to_all = repo.open_to_all
        self._digests = repo.digests
        self._pin = _Pin(address, repo.commit, access, token)
        job.log(f"Pinned {address.repo} to commit {repo.commit[:7]}: {words.plural(len(repo.sizes), 'file')}")
        if address.path and not self.has(address.path, job) and not self.listing(address.path, deep=True):
            from inspector.names import nearest

            close = nearest(address.path, repo.sizes.keys())
            hint = f"Did you mean {' or '.join(close)}?" if close else "Check the path."
            raise NotFoundError(f"{address.repo} has no file or folder {address.path}. {hint}")

    def address(self, path: str) -> str:
        return hub_cache.pinned_address(replace(self._pin.address, path=path), self._pin.commit)

    def digest(self, path: str) -> str | None:
        return self._digests.get(path)

    def close(self) -> None:
        super().close()
        self._client.close()

    def _open(self, path: str) -> ByteFile:
        pin = self._pin
        if not pin.access.public and (cached := hub_cache.find(pin.address, pin.commit, path)):
            return _CachedHubFile(path, cached, pin)
        refuse = partial(refusal, pin.address, pin.token is not None, path)
        ranged = RangedFile(path, pin.url(path), self._client, refuse, self._sizes.get(path), resolve_first=True)
        return _HubFile(ranged, pin)


class _Pin:
    """What the files of one pinned repo share."""

    def __init__(self, address: HubAddress, commit: str, access: Access, token: str | None) -> None:
        self.address = address
        self.commit = commit
        self.access = access
        self.token = token
        self.access_proved = False

    def url(self, path: str) -> str:
        kind = "" if self.address.kind == "model" else f"{self.address.kind}s/"
        return f"{self.access.endpoint}/{kind}{self.address.repo}/resolve/{self.commit}/{quote(path)}"


class _CachedHubFile(LocalFile):
    def __init__(self, name: str, path: Path, pin: _Pin) -> None:
        super().__init__(name, path)
        self._pin = pin

    def keep_offline(self, job: Job) -> None:
        hub_cache.remember_revision(self._pin.address, self._pin.commit)


class _HubFile(RemoteFile):
    def __init__(self, ranged: RangedFile, pin: _Pin) -> None:
        super().__init__(ranged)
        self._pin = pin
        self._download_lock = threading.Lock()

    def identity(self, job: Job) -> str | None:
        return self._pin.url(self.name)

    def prove_access(self, job: Job) -> None:
        # A gated repo lists its files to everyone; only resolving one of them proves access.
        if not self._pin.access_proved:
            self._ranged.resolve(job)
            self._pin.access_proved = True

    def peek(self, offset: int, length: int, job: Job) -> bytes:
        if offset + length > _STREAMED_HEADER_BYTES:
            return self.read(offset, length, job)
        return self._attempt(lambda file: file.read(offset, length, job), job)

    def _for_data(self, file: ByteFile, job: Job) -> ByteFile:
        if file is self._ranged or self._pin.access.public or job.is_limited:
            return file
        self.keep_offline(job)
        return self._current

    def keep_offline(self, job: Job) -> None:
        pin = self._pin
        if pin.access.public:
            raise SourceError("A public server keeps no shards. Use --whole-shard on your own machine.")
        with self._download_lock:
            if not isinstance(self._current, LocalFile):
                size = self._ranged.known_size
                with job.phase(f"Downloading {self.name} ({words.size(size)}) into the Hub's cache", size):
                    path = hub_cache.download(pin.address, pin.commit, self.name, pin.access.endpoint, pin.token, job)
                self._current = LocalFile(self.name, path)
