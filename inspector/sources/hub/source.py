"""A Hub repo, pinned to one commit, or a bucket."""

import json
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar
from urllib.parse import quote

from huggingface_hub import constants

from inspector.core import words
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import ChangedError, NetworkError, NotFoundError, OfflineError, SourceError, TokenError
from inspector.sources.access import Access
from inspector.sources.address import HubAddress
from inspector.sources.base import ListedSource, Source
from inspector.sources.http.client import Client
from inspector.sources.http.ranges import RangedFile
from inspector.sources.http.remote import RemoteFile
from inspector.sources.http.url import UrlFile
from inspector.sources.hub import hub_cache
from inspector.sources.hub.listing import HubListing, Lister
from inspector.sources.hub.refusals import bad_token, refusal
from inspector.sources.local import LocalFile

Result = TypeVar("Result")

_STREAMED_HEADER_BYTES = 32 << 20


def open_hub(address: HubAddress, access: Access, job: Job) -> Source:
    try:
        if constants.is_offline_mode():
            raise OfflineError("Offline mode is on (HF_HUB_OFFLINE). Unset it to reach the Hub.")
        with job.phase(f"Asking the Hub for the files of {address.repo}"):
            return _connect(address, access, job)
    except NetworkError as error:
        if access.public:
            raise
        outage = OfflineError(
            f"{address.repo} is not cached and the Hub is out of reach, so you may be offline. {error}"
        )
    if not (snapshot := hub_cache.open_snapshot(address)):
        raise outage
    source: Source = snapshot
    if constants.is_offline_mode():
        job.log("Offline mode is on; using the files in the Hub's cache")
    else:
        # What is not cached is asked of the Hub again, so that an outage is neither a finding nor remembered.
        job.warn("The Hub is out of reach; using its local cache. With HF_HUB_OFFLINE=1 nothing else is tried")
        cached = HubListing(snapshot.commit or "", dict(snapshot.listing("", deep=True)), complete=False)
        client = Client(access.own_token() or access.fallback_token(), access.endpoint)
        source = HubSource(address, access, client, cached)
    source.outage = outage
    return source


def _connect(address: HubAddress, access: Access, job: Job) -> "HubSource":
    own = access.own_token()
    token = own or access.fallback_token()
    if token and not own and access.public and not access.share_token:
        # The operator's token may raise the rate limit, but no answer that it alone can get may reach a visitor.
        try:
            source = _listed(address, access, token, job)
            if source.open_to_all:
                return source
        except NetworkError:
            raise
        except SourceError:
            pass
        token = None
    return _listed(address, access, token, job)


def _listed(address: HubAddress, access: Access, token: str | None, job: Job) -> "HubSource":
    client = Client(token, access.endpoint)
    listing = Lister(client, address, job).listing()
    source = (_BucketSource if address.kind == "bucket" else HubSource)(address, access, client, listing)
    found = f"Pinned {address.repo} to commit {listing.commit[:7]}" if listing.commit else f"Listed {address.repo}"
    job.log(f"{found}: {words.plural(len(listing.sizes), 'file')}")
    if address.path and not source.has(address.path, job) and not source.listing(address.path, deep=True):
        from inspector.core.names import nearest

        close = nearest(address.path, listing.sizes.keys())
        hint = f"Did you mean {' or '.join(close)}?" if close else "Check the path."
        raise NotFoundError(f"{address.repo} has no file or folder {address.path}. {hint}")
    return source


def whoami(token: str, endpoint: str, job: Job) -> str:
    """The name of the account that `token` belongs to."""
    if constants.is_offline_mode():
        raise OfflineError("Offline mode is on (HF_HUB_OFFLINE), so the token cannot be checked.")
    body, _ = Client(token, endpoint).fetch(f"{endpoint}/api/whoami-v2", 1 << 20, lambda _: bad_token(), job)
    try:
        return str(json.loads(body or b"")["name"])
    except (ValueError, KeyError, TypeError):
        raise TokenError("The Hub did not say whose token that is. Try again later.") from None


class HubSource(ListedSource):
    remote = True

    def __init__(self, address: HubAddress, access: Access, client: Client, listing: HubListing) -> None:
        super().__init__(listing.sizes)
        self.title, self.target, self.quant = address.repo, address.path, address.quant
        self.commit, self.complete, self.open_to_all = listing.commit or None, listing.complete, listing.open_to_all
        self._client = client
        self._digests = listing.digests
        self._pin = _Pin(address, listing.commit, access, client.credentials[0])

    def address(self, path: str) -> str:
        return hub_cache.pinned_address(replace(self._pin.address, path=path), self._pin.commit)

    def digest(self, path: str) -> str | None:
        return self._digests.get(path)

    def close(self) -> None:
        super().close()
        self._client.close()

    def _open(self, path: str) -> ByteFile:
        return _HubFile(self._ranged(path, self._pin.url(path), self._sizes.get(path)), self._pin)

    def _ranged(self, path: str, url: str, size: int | None) -> RangedFile:
        refuse = partial(refusal, self._pin.address, self._pin.token is not None, path)
        return RangedFile(path, url, self._client, refuse, size, resolve_first=True)


class _BucketSource(HubSource):
    """A bucket has no commits and its files can be overwritten, so each is pinned as a plain URL is."""

    def address(self, path: str) -> str:
        return f"hf://buckets/{self.title}/{path}".rstrip("/")

    def _open(self, path: str) -> ByteFile:
        url = f"{self._pin.access.endpoint}/buckets/{self.title}/resolve/{quote(path, safe='')}"
        return UrlFile(self._ranged(path, url, size=None), url)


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


class _HubFile(RemoteFile):
    """Read from the Hub's cache for as long as it is there, and otherwise from the Hub."""

    def __init__(self, ranged: RangedFile, pin: _Pin) -> None:
        super().__init__(ranged)
        self._pin = pin
        self._download_lock = threading.Lock()
        if not pin.access.public and (cached := hub_cache.find(pin.address, pin.commit, self.name)):
            self._current = LocalFile(self.name, cached)

    def identity(self, job: Job) -> str | None:
        return None if isinstance(self._current, LocalFile) else self._pin.url(self.name)

    def __getstate__(self) -> dict[str, object]:
        """Another machine does not have our Hub cache."""
        state = super().__getstate__()
        return state | {"_current": self._ranged} if isinstance(self._current, LocalFile) else state

    def prove_access(self, job: Job) -> None:
        # A gated repo lists its files to everyone; only resolving one of them proves access.
        if not self._pin.access_proved:
            self._ranged.resolve(job)
            self._pin.access_proved = True

    def peek(self, offset: int, length: int, job: Job) -> bytes:
        if offset + length > _STREAMED_HEADER_BYTES:
            return self.read(offset, length, job)
        return self._attempt(lambda file: file.read(offset, length, job), job)

    def _attempt(self, read: Callable[[ByteFile], Result], job: Job) -> Result:
        if isinstance(copy := self._current, LocalFile):
            try:
                return read(copy)
            except ChangedError:
                job.log(f"{self.name} is no longer in the Hub's cache; reading it from the Hub")
                self._current = self._ranged
        return super()._attempt(read, job)

    def _for_data(self, file: ByteFile, job: Job) -> ByteFile:
        if isinstance(file, RangedFile | LocalFile) or self._pin.access.public or job.is_limited:
            return file
        self.keep_offline(job)
        return self._current

    def keep_offline(self, job: Job) -> None:
        pin = self._pin
        if pin.access.public:
            raise SourceError("A public server keeps no shards. Use --whole-shard on your own machine.")
        with self._download_lock:
            if not (path := hub_cache.find(pin.address, pin.commit, self.name)):
                size = self._ranged.known_size
                with job.phase(f"Downloading {self.name} ({words.size(size)}) into the Hub's cache", size):
                    path = hub_cache.download(pin.address, pin.commit, self.name, pin.access.endpoint, pin.token, job)
            hub_cache.remember_revision(pin.address, pin.commit)
            self._current = LocalFile(self.name, path)
