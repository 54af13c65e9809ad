"""One visitor's download links, and who may follow them."""

import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from inspector.errors import NotFoundError

ROUTE = "/download/"
GONE = "That file has expired, was cleared, or is not yours. Download it again."
_OPEN_SECONDS = 60


@dataclass
class Download:
    """In a frame of another site, a download carries no cookie. So a link, which only its page has been told, is
    open for one request. That reply's `etag` is a secret too, and lets a broken transfer resume."""

    path: Path
    open_until: float = field(default_factory=lambda: time.monotonic() + _OPEN_SECONDS)
    etag: str = field(default_factory=lambda: f'"{secrets.token_urlsafe(18)}"')


class Downloads:
    def __init__(self, public: bool) -> None:
        self.browser: str | None = None
        """Our cookie, where the visitor's browser keeps it."""
        self._public = public
        self._links: dict[str, Download] = {}

    def link(self, path: Path) -> str:
        """A relative address that shows nothing of the server's paths, and cannot be guessed."""
        key = secrets.token_urlsafe(18)
        self._links[key] = Download(path)
        return f"{ROUTE[1:]}{key}/{quote(path.name)}"

    def behind(self, link: str) -> Path:
        found = self._links.get(key_of(link))
        if not found or not found.path.is_file():
            raise NotFoundError(GONE)
        return found.path

    def admit(self, key: str, browser: str | None, resumes: str | None) -> Download | None:
        if not (found := self._links.get(key)) or not found.path.is_file():
            return None
        is_first, found.open_until = time.monotonic() < found.open_until, 0
        is_ours = not self._public or resumes == found.etag or (browser is not None and browser == self.browser)
        return found if is_first or is_ours else None

    def revoke(self) -> None:
        """End every link, and delete its file."""
        links, self._links = self._links, {}
        for download in links.values():
            download.path.unlink(missing_ok=True)


def key_of(link: str) -> str:
    return link.partition(ROUTE[1:])[2].partition("/")[0]
