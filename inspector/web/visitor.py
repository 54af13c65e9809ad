"""What the server remembers about each open page. It lives in memory and never reaches the browser."""

import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inspector.checkpoint import Checkpoint
from inspector.errors import UsageError
from inspector.job import Job
from inspector.sources.access import Access
from inspector.sources.cache import Cache
from inspector.storage import Exports
from inspector.web.browse import NameIndex
from inspector.web.settings import Settings

_IDLE_SECONDS = 4 * 3600
_LOG_LINES = 200
_LANES_OF_THEIR_OWN = ("compare", "pair", "trace")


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
    def __init__(self, settings: Settings, cache: Cache, exports: Exports) -> None:
        self.settings = settings
        self.exports = exports
        self.cache = cache
        self.token: str | None = None
        self.account: str | None = None
        self.opened: Opened | None = None
        self.results: dict[str, Any] = {}
        """Results that belong to no one open model."""
        self.whole_shards = False
        self.report_stats = False
        self.tab: Callable[[Visitor], Any] | None = None
        """Fills the tab in view, when it is chosen and again when another model opens."""
        self.uploads = Exports(Exports.default().folder.parent / "weight-inspector-uploads" / secrets.token_hex(16))
        self._batches = itertools.count(1)
        self.jobs: dict[str, Job] = {}
        """The running job of each lane. A new job takes the lane from the old one."""
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self.last_seen = time.monotonic()

    @property
    def access(self) -> Access:
        public, shared = self.settings.public, self.settings.share_token
        return Access(self.token, public=public, share_token=shared, cache=self.cache, uploads=self.uploads.folder)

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
            if job is not keep and lane not in _LANES_OF_THEIR_OWN:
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
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._cache = Cache()
        self._exports = Exports.default()
        self._present: dict[str, Visitor] = {}
        self._lock = threading.Lock()

    def get(self, session: str | None) -> Visitor:
        if not session:
            raise UsageError("This request belongs to no page. Reload the page.")
        with self._lock:
            now = time.monotonic()
            idle = [
                key for key, each in self._present.items() if now - each.last_seen > _IDLE_SECONDS and not each.jobs
            ]
            visitor = self._present.get(session) or self._present.setdefault(session, self._new())
            visitor.last_seen = now
        for key in idle:
            if key != session:
                self.forget(key)
        return visitor

    def forget(self, session: str | None) -> None:
        with self._lock:
            visitor = self._present.pop(session or "", None)
        if visitor:
            visitor.leave()

    def _new(self) -> Visitor:
        own = Exports(self._exports.folder / secrets.token_hex(8))
        return Visitor(self.settings, self._cache, own if self.settings.public else self._exports)
