"""The branches, tags and commits of a Hub repo."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import constants

from inspector.core.job import Job
from inspector.errors import LimitError, NetworkError, OfflineError
from inspector.sources.access import Access
from inspector.sources.address import HubAddress
from inspector.sources.http.client import Client
from inspector.sources.hub import hub_cache
from inspector.sources.hub.listing import Lister

_MOST_PAGES = 100


class Revision(NamedTuple):
    """`name` is a branch's or tag's, or a commit's title. `source` is pinned to the commit, but for a tag."""

    name: str
    commit: str
    source: str


def named(address: HubAddress, access: Access, job: Job) -> list[Revision]:
    with _asking(address, access, job) as lister:
        return lister.refs()


def commits(address: HubAddress, access: Access, job: Job) -> list[Revision]:
    """Of the address's branch, oldest first."""
    with _asking(address, access, job) as lister:
        return lister.commits()[::-1]


class _RevisionLister(Lister):
    def refs(self) -> list[Revision]:
        refs, _ = self._page(f"{self._api}/refs")
        branches = [self._pinned(each["name"], each["targetCommit"]) for each in refs["branches"]]
        # An annotated tag has a hash of its own, which is no commit's, so the Hub is left to resolve its name.
        tags = [
            Revision(each["name"], each["targetCommit"], hub_cache.pinned_address(self._address, each["name"]))
            for each in refs["tags"]
        ]
        return branches + tags

    def commits(self) -> list[Revision]:
        url, query = f"{self._api}/commits/{quote(self._address.revision or 'main', safe='')}", ""
        found: list[Revision] = []
        for _ in range(_MOST_PAGES):
            items, query = self._page(f"{url}?{query}".rstrip("?"))
            found += [self._pinned(each["title"], each["id"]) for each in items]
            if not query:
                return found
        raise LimitError(f"{self._address.repo} has over {len(found):,} commits. Name the revisions as sources.")

    def _pinned(self, name: str, commit: str) -> Revision:
        if not commit.isalnum():
            raise ValueError
        source = hub_cache.pinned_address(replace(self._address, revision=commit), commit)
        return Revision(str(name), commit, source)


@contextmanager
def _asking(address: HubAddress, access: Access, job: Job) -> Iterator[_RevisionLister]:
    if constants.is_offline_mode():
        raise OfflineError("Offline mode is on (HF_HUB_OFFLINE), so revisions cannot be listed. Unset it.")
    # No answer that only the operator's token can get may reach a visitor.
    may_fall_back = not access.public or access.share_token
    client = Client(access.own_token() or (access.fallback_token() if may_fall_back else None), access.endpoint)
    try:
        with job.phase(f"Asking the Hub for the revisions of {address.repo}"):
            yield _RevisionLister(client, address, job)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise NetworkError(
            f"{access.endpoint} did not answer as the Hub does. Check HF_ENDPOINT and any proxy."
        ) from None
    finally:
        client.close()
