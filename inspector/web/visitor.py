"""What the server remembers about each open page. It lives in memory and never reaches the browser."""

import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from inspector.checkpoint import Checkpoint
from inspector.errors import QuotaError, UsageError
from inspector.job import Job
from inspector.sources.access import Access
from inspector.sources.cache import Cache, ScopedCache
from inspector.storage import Exports
from inspector.web.browse import NameIndex
from inspector.web.files import Files
from inspector.web.gate import Gate
from inspector.web.settings import Settings

_IDLE_SECONDS, _IDLE_IN_PUBLIC, _TIDY_SECONDS = 24 * 3600, 3600, 30
_MOST_VISITORS = 2000
_LOG_LINES = 200
LANES_OF_THEIR_OWN = ("compare", "pair", "trace")
"""Jobs that have nothing to do with the open model."""


@dataclass(eq=False)
class Opened:
    """An open checkpoint and the place in it. `typed` is the source as the visitor gave it."""

    typed: str
    checkpoint: Checkpoint
    index: NameIndex
    bytes_read: int = 0
    query: str = ""
    name: str | None = None
    part: str = ""
    results: dict[str, Any] = field(default_factory=dict)
    """Each tab's last result, for its downloads."""

    def link(self) -> dict[str, str]:
        """The query of an address that opens this view. A plain URL loses its secrets on the way."""
        source = self.typed if self.checkpoint.catalog.source.commit else self.checkpoint.source
        query = {"source": source, "tensor": self.name, "slice": self.part, "raw": self.checkpoint.raw and "1"}
        return {key: value for key, value in query.items() if value}


class Visitor:
    def __init__(self, server: "Visitors") -> None:
        self.server = server
        self.settings = server.settings
        self._id = secrets.token_hex(16)
        shared = server.files.exports
        self.exports = Exports(shared.folder / self._id) if server.settings.public else shared
        self.browser: str | None = None
        self.token: str | None = None
        self.account: str | None = None
        self.opened: Opened | None = None
        self.results: dict[str, Any] = {}
        """Results that belong to no one open model."""
        self.whole_shards = False
        self.report_stats = False
        self.tab: Callable[[Visitor], Any] | None = None
        """Fills the tab in view, when it is chosen and again when another model opens."""
        self.uploads = Exports(server.files.uploads.folder / self._id)
        self._batches = itertools.count(1)
        self.jobs: dict[str, Job] = {}
        """The running job of each lane. A new job takes the lane from the old one."""
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self.last_seen = time.monotonic()

    @property
    def owner(self) -> str:
        """Whose jobs and cached results these are: the login's, or else this page's."""
        return f"login {self.account}" if self.account else f"page {self._id}"

    @property
    def access(self) -> Access:
        return replace(self.server.access(self.token, self.owner), uploads=self.uploads.folder)

    def new_export(self, name: str, nbytes: int = 0) -> Path:
        self.server.files.make_room(nbytes, "export")
        return self.exports.new_path(name)

    def new_upload(self) -> Path:
        return self.uploads.folder / str(next(self._batches))

    def require_opened(self) -> Opened:
        if not self.opened:
            raise UsageError("No model is open. Enter a source above and press Open.")
        return self.opened

    def note(self, line: str) -> None:
        self.log.append(f"{time.strftime('%H:%M:%S')}  {line}")

    def stop(self) -> None:
        for job in list(self.jobs.values()):
            job.cancel()

    def close_model(self, keep: Job | None = None) -> None:
        """End every job on the open model, and let none of them draw on the page again."""
        for lane, job in list(self.jobs.items()):
            if job is not keep and lane not in LANES_OF_THEIR_OWN:
                self.jobs.pop(lane, job).cancel()
        opened, self.opened = self.opened, None
        if opened:
            opened.checkpoint.close()

    def forget_results(self) -> None:
        self.stop()
        self.close_model()
        self.jobs.clear()
        self.results.clear()

    def leave(self) -> None:
        self.forget_results()
        self.token = self.account = None
        self.uploads.clear()
        if self.settings.public:
            self.exports.clear()


class Visitors:
    """Everyone who is here, and what they share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache = Cache()
        self.files = Files(settings)
        self.gate = Gate(settings.limits)
        self._present: dict[str, Visitor] = {}
        self._lock = threading.Lock()

    def access(self, token: str | None, owner: str) -> Access:
        public = self.settings.public
        cache = ScopedCache(self.cache, owner) if public else self.cache
        return Access(token, public=public, share_token=self.settings.share_token, cache=cache)

    def get(self, session: str | None, browser: str | None) -> Visitor:
        """`browser` is our cookie. A session's id travels in URLs, so alone it is not enough to be its visitor."""
        if not session:
            raise UsageError("This request belongs to no page. Reload the page.")
        with self._lock:
            if not (visitor := self._present.get(session)):
                if len(self._present) >= _MOST_VISITORS:
                    raise QuotaError("This server is full. Try again later.")
                visitor = self._present[session] = Visitor(self)
                visitor.browser = browser
        if self.settings.public and visitor.browser not in (None, browser):
            raise UsageError("This page belongs to another browser. Reload it.")
        visitor.last_seen = time.monotonic()
        return visitor

    def forget(self, session: str | None) -> None:
        with self._lock:
            visitor = self._present.pop(session or "", None)
        if visitor:
            visitor.leave()

    def keep_tidy(self) -> None:
        """Runs for as long as the server does."""
        while True:
            time.sleep(_TIDY_SECONDS)
            self.files.expire()
            for session, visitor in list(self._present.items()):
                idle = time.monotonic() - visitor.last_seen
                if idle > (_IDLE_IN_PUBLIC if self.settings.public else _IDLE_SECONDS) and not visitor.jobs:
                    self.forget(session)
