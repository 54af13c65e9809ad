"""What the Hub's API says of a repo or a bucket: its files, their sizes and hashes, and the commit."""

import json
import posixpath
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

from inspector.core import limits
from inspector.core.job import Job
from inspector.errors import NetworkError, NotFoundError
from inspector.sources.address import HubAddress
from inspector.sources.base import sibling
from inspector.sources.http.client import Client
from inspector.sources.hub.refusals import refusal

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_NEXT_PAGE = re.compile(r'<[^>?]*\?([^>]*)>\s*;\s*rel="?next')
_SURELY_WHOLE = 1000
"""A repo's description may leave out files once it lists this many."""
_MOST_PAGES = 100


@dataclass
class HubListing:
    commit: str = ""
    sizes: dict[str, int | None] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    open_to_all: bool = False
    complete: bool = True

    def add(self, path: str, size: int | None, digest: str | None) -> None:
        if sibling("", path) == path:
            self.sizes[path] = size
            # A gated repo may mask its hashes with asterisks, which are the same for every file.
            if _SHA256.fullmatch(digest or ""):
                self.digests[path] = str(digest)


class Lister:
    def __init__(self, client: Client, address: HubAddress, job: Job) -> None:
        token, self._endpoint = client.credentials
        self._client, self._address, self._job = client, address, job
        self._refuse = partial(refusal, address, token is not None, None)
        self._api = f"{self._endpoint}/api/{address.kind}s/{address.repo}"

    def listing(self) -> HubListing:
        try:
            return self._bucket() if self._address.kind == "bucket" else self._repo()
        except (AttributeError, KeyError, TypeError, ValueError):
            raise NetworkError(
                f"{self._endpoint} did not answer as the Hub does. Check HF_ENDPOINT and any proxy."
            ) from None

    def _repo(self) -> HubListing:
        address = self._address
        revision = f"/revision/{quote(address.revision, safe='')}" if address.revision else ""
        info, _ = self._page(f"{self._api}{revision}?blobs=true")
        if not _COMMIT.fullmatch(info["sha"]):
            raise ValueError
        listing = HubListing(info["sha"], open_to_all=info.get("private") is False and info.get("gated") is False)
        files = info.get("siblings") or ()
        for file in files:
            listing.add(file["rfilename"], file.get("size"), (file.get("lfs") or {}).get("sha256"))
        if not 0 < len(files) < _SURELY_WHOLE:
            is_folder = any(path.startswith(f"{address.path}/") for path in listing.sizes)
            try:
                self._add_tree(listing, f"tree/{listing.commit}", address.path, is_folder)
            except NotFoundError:  # Not every mirror has the tree.
                listing.complete = False
        return listing

    def _bucket(self) -> HubListing:
        listing = HubListing()
        path = self._address.path
        self._add_tree(listing, "tree", path, is_folder="." not in posixpath.basename(path))
        return listing

    def _add_tree(self, listing: HubListing, route: str, path: str, is_folder: bool) -> None:
        """Everything in the folder at `path`, or beside what may be a file."""
        folder = path if is_folder else posixpath.dirname(path)
        url, query = f"{self._api}/{route}/{quote(folder, safe='')}".rstrip("/"), "recursive=true"
        for _ in range(_MOST_PAGES):
            items, query = self._page(f"{url}?{query}")
            for item in items:
                if item["type"] == "file":
                    listing.add(item["path"], item.get("size"), (item.get("lfs") or {}).get("oid"))
            if not query:
                return
        listing.complete = False
        self._job.warn(f"Only the first {len(listing.sizes):,} files of {self._address.repo} were listed")

    def _page(self, url: str) -> tuple[Any, str]:
        """Its content, and the next page's query. A mirror's link to that page may name the Hub instead of itself."""
        body, headers = self._client.fetch(url, limits.JSON_BYTES, self._refuse, self._job)
        following = _NEXT_PAGE.search(headers.get("Link", ""))
        return json.loads(body or b""), following[1] if following else ""
