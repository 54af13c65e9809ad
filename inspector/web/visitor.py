"""What the server remembers about each open page. It lives in memory and never reaches the browser."""

import itertools
import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.job import Job
from inspector.errors import InspectorError, NotFoundError, OutputError, QuotaError, UsageError
from inspector.operations.check.result import Check
from inspector.sources.access import Access
from inspector.sources.cache import Cache, ScopedCache
from inspector.sources.disk_usage import Exports
from inspector.web.browse import NameIndex
from inspector.web.downloads import Downloads
from inspector.web.files import Files
from inspector.web.gate import Gate
from inspector.web.order import Order
from inspector.web.settings import Settings

_IDLE_SECONDS, _IDLE_IN_PUBLIC, _SILENT_IN_PUBLIC = 24 * 3600, 3600, 600
_RELOAD_SECONDS = 12
"""A page that goes cannot tell whether it is being closed or reloaded."""
_TIDY_SECONDS, _EXPIRE_EVERY = 2, 15
_MOST_VISITORS = 2000
_LOG_LINES = 200
_FEW_HEADERS = 8
LANES_OF_THEIR_OWN = ("compare", "pair", "history", "trace")
"""Jobs that have nothing to do with the open model."""
LANES_THAT_RESTART = ("open", "view", "overview", "pair", "suggest", "check")
"""Jobs that the address alone starts again after a reload."""
PARAMETERS = (
    "source",
    "tensor",
    "slice",
    "raw",
    "tab",
    "a",
    "b",
    "pattern",
    "budget",
    "rename",
    "pair",
    "base",
    "max_error",
    "weights_only",
    "run",
    "revisions",
    "commits",
    "metric",
    "layer",
)
"""Ours, in the page's address. Others there may be secrets."""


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
    zoomed_from: list[str] = field(default_factory=list)
    has_changed: bool = False
    """Its files are no longer those that were opened."""
    results: dict[str, Any] = field(default_factory=dict)
    """Each tab's last result, for its downloads."""
    check: Check | None = None
    is_checking: bool = False
    check_failure: InspectorError | None = None
    """Ours, not the model's."""

    @property
    def unread_headers(self) -> int:
        files = self.checkpoint.files
        return len(files.shards) - len(files.manifests) - len(files.unreadable)

    @property
    def check_is_costly(self) -> bool:
        """It then waits for a click."""
        return self.unread_headers > _FEW_HEADERS

    def link(self) -> dict[str, str]:
        """The query of an address that opens this view. A plain URL loses its secrets on the way."""
        source = self.typed if self.checkpoint.files.source.commit else self.checkpoint.source
        query = {"source": source, "tensor": self.name, "slice": self.part, "raw": self.checkpoint.raw and "1"}
        return {key: value for key, value in query.items() if value}


class Visitor:
    def __init__(self, server: "Visitors") -> None:
        self.server = server
        self.settings = server.settings
        self._id = secrets.token_hex(16)
        shared = server.files.exports
        self.exports = Exports(shared.folder / self._id) if server.settings.public else shared
        self.downloads = Downloads(server.settings.public)
        self.token: str | None = None
        self.account: str | None = None
        self.shares_login = False
        """The token came from the browser's cookie, as it does for its other tabs."""
        self.opened: Opened | None = None
        self.results: dict[str, Any] = {}
        """Results that belong to no one open model."""
        self.whole_shards = False
        self.report_stats = False
        self.tab = "tensors"
        self.comparison: dict[str, str] = {}
        """The Compare tab's part of the address."""
        self.run: dict[str, str] = {}
        """The History tab's part of it."""
        self.typed: dict[str, str] = {}
        self.drawn: set[str] = set()
        """The parts of the page that show their results already."""
        self.resting = "Ready"
        """What the dock says while nothing runs."""
        self.was_interrupted = False
        self.order = Order()
        self.turn = 0
        """How often the page has gone Back or Forward, by its latest event."""
        self.unopened: dict[str, str] = {}
        """The link that last failed to open, for another try."""
        self.uploads = Exports(server.files.uploads.folder / self._id)
        self._batches = itertools.count(1)
        self.jobs: dict[str, Job] = {}
        """The running job of each lane. A new job takes the lane from the old one."""
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self.last_used = self.last_heard = time.monotonic()
        self.has_arrived = self.is_leaving = False

    @property
    def owner(self) -> str:
        """Whose jobs and cached results these are: the login's, or else this page's."""
        return f"login {self.account}" if self.account else f"page {self._id}"

    @property
    def access(self) -> Access:
        return replace(self.server.access(self.token, self.owner), uploads=self.uploads.folder)

    @property
    def has_ended(self) -> bool:
        silent, idle = (time.monotonic() - last for last in (self.last_heard, self.last_used))
        if self.is_leaving:
            return silent > _RELOAD_SECONDS
        expired = idle > _IDLE_IN_PUBLIC or silent > _SILENT_IN_PUBLIC if self.settings.public else idle > _IDLE_SECONDS
        return expired and not self.jobs

    def link(self) -> dict[str, str]:
        """The query of an address that opens this view."""
        tab = {} if self.tab == "tensors" else {"tab": self.tab}
        own = {"compare": self.comparison, "history": self.run}.get(self.tab, {})
        return (self.opened.link() if self.opened else {}) | tab | own

    def begin_page(self) -> None:
        """A new page shows nothing yet, and no job of the old one can reach it."""
        self.stop()
        self.jobs.clear()
        self.drawn.clear()
        if self.opened:
            self.opened.is_checking, self.opened.check_failure = False, None
        self.was_interrupted = self.whole_shards = self.report_stats = False

    def must_draw(self, part: str) -> bool:
        """True once, until the page or the model is new."""
        if part in self.drawn:
            return False
        self.drawn.add(part)
        return True

    def new_export(self, name: str, nbytes: int = 0) -> Path:
        self.server.files.make_room(nbytes, "export")
        path = self.exports.new_path(name)
        try:
            path.parent.mkdir(parents=True)
        except OSError as error:
            raise OutputError(f"Cannot write {name}: {error.strerror}. Free some space, then try again.") from error
        return path

    def new_upload(self) -> Path:
        return self.uploads.folder / str(next(self._batches))

    def require_opened(self) -> Opened:
        if not self.opened:
            raise UsageError("No model is open. Enter a source above and press Open.")
        upload = self.opened.typed.removeprefix("upload:")
        if upload != self.opened.typed and not (self.uploads.folder / upload).exists():
            raise NotFoundError("That upload was cleared, or has expired. Upload it again.")
        return self.opened

    def note(self, line: str) -> None:
        self.log.append(f"{time.strftime('%H:%M:%S')}  {line}")

    def stop(self) -> None:
        for job in list(self.jobs.values()):
            job.cancel()

    def dismiss(self, lane: str) -> bool:
        """End a lane's job, and let it draw no more. False if there was none."""
        if job := self.jobs.pop(lane, None):
            job.cancel()
        return job is not None

    def close_model(self, keep: Job | None = None) -> None:
        """End every job on the open model, and let none of them draw on the page again."""
        for lane, job in list(self.jobs.items()):
            if job is not keep and lane not in LANES_OF_THEIR_OWN:
                self.dismiss(lane)
        opened, self.opened = self.opened, None
        self.drawn &= {"compare", "history", "trace"}
        if opened:
            opened.checkpoint.close()

    def sign_out(self) -> None:
        """What was opened with the token closes with it."""
        self.token = self.account = None
        self.shares_login = False
        self.stop()
        self.close_model()
        self.jobs.clear()
        self.results.clear()
        self.comparison, self.run, self.unopened = {}, {}, {}
        self.downloads.revoke()
        self.log.clear()

    def leave(self) -> None:
        self.stop()
        self.close_model()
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

    def get(self, key: str) -> Visitor:
        """The visitor whose page made up this secret `key`."""
        with self._lock:
            if key not in self._present:
                if len(self._present) >= _MOST_VISITORS:
                    raise QuotaError("This server is full. Try again later.")
                self._present[key] = Visitor(self)
            visitor = self._present[key]
            visitor.last_used = visitor.last_heard = time.monotonic()
            visitor.is_leaving = False
        return visitor

    def present(self) -> list[Visitor]:
        with self._lock:
            return list(self._present.values())

    def hear(self, key: str, leaving: bool) -> bool:
        """A page says that it is still there, or is going. False if its visit has ended."""
        with self._lock:
            if not (visitor := self._present.get(key)):
                return False
            visitor.last_heard, visitor.is_leaving = time.monotonic(), leaving
        if leaving:
            visitor.was_interrupted |= bool(visitor.jobs.keys() - set(LANES_THAT_RESTART))
            visitor.stop()
        return True

    def end_visits(self) -> None:
        with self._lock:
            ended = [self._present.pop(key) for key, visitor in list(self._present.items()) if visitor.has_ended]
        for visitor in ended:
            visitor.leave()

    def keep_tidy(self) -> None:
        """Runs for as long as the server does."""
        for turn in itertools.count(1):
            time.sleep(_TIDY_SECONDS)
            self.end_visits()
            if turn % _EXPIRE_EVERY == 0:
                self.files.expire()
