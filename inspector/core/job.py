"""One unit of work: its progress, log, cancellation and bytes read."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TypeVar

from inspector.core import words
from inspector.errors import BudgetError, CancelledError, QuotaError

Item = TypeVar("Item")
Result = TypeVar("Result")

_REPEAT_SECONDS = 2


@dataclass(eq=False)
class Progress:
    """How far one phase of a job has come, in bytes."""

    label: str
    total: int | None
    whole: bool = False
    done: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def speed(self) -> float:
        return self.done / max(time.monotonic() - self.started, 1e-3)

    @property
    def seconds_left(self) -> float | None:
        if not self.total or not self.done:
            return None
        return max(self.total - self.done, 0) / self.speed


class _Worker(threading.local):
    endings: tuple[threading.Event, ...] = ()
    """One for each `Job.map` that this thread works for. It is set once that map has no more use for the work."""


class Job:
    """Passed to everything that reads. Safe to share between threads."""

    def __init__(
        self, on_log: Callable[[str], None] | None = None, on_warning: Callable[[str], None] | None = None
    ) -> None:
        """Warnings, such as a retry, go to `on_log` too unless there is an `on_warning`."""
        self.bytes_read = 0
        self.ceiling: int | None = None
        """A server's limit on the bytes of one job. Unlike a budget, it ends the job."""
        self.before_phase: Callable[[int], None] | None = None
        """Is told how many bytes a phase expects, and may make it wait."""
        self.most_workers: int | None = None
        self._on_log = on_log
        self._on_warning = on_warning or on_log
        self._last_warning = ("", 0.0)
        self._worker = _Worker()
        self.allowance: int | None = None
        """What is left of a budget."""
        self._phases: list[Progress] = []
        self._lock = threading.Lock()
        self._cancelled = threading.Event()

    @property
    def progress(self) -> Progress | None:
        with self._lock:
            return self._phases[-1] if self._phases else None

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def cancel(self) -> None:
        self._cancelled.set()

    def check(self) -> None:
        if self._cancelled.is_set() or any(map(threading.Event.is_set, self._worker.endings)):
            raise CancelledError("Stopped before the work was finished.")

    def sleep(self, seconds: float) -> None:
        self._cancelled.wait(seconds)
        self.check()

    def log(self, line: str) -> None:
        if self._on_log:
            self._on_log(line)

    def warn(self, line: str) -> None:
        """Many threads meet the same trouble at once, and it is told once."""
        with self._lock:
            last, told_at = self._last_warning
            if line == last and time.monotonic() < told_at + _REPEAT_SECONDS:
                return
            self._last_warning = (line, time.monotonic())
        if self._on_warning:
            self._on_warning(line)

    @property
    def is_limited(self) -> bool:
        return self.allowance is not None

    @contextmanager
    def limited(self, nbytes: int | None) -> Iterator[None]:
        """Refuse, while inside, any read that would bring the total past `nbytes`."""
        self.allowance = nbytes
        try:
            yield
        finally:
            self.allowance = None

    def reserve(self, nbytes: int) -> None:
        """Called before a read, so that threads together cannot overshoot."""
        with self._lock:
            if self.allowance is not None:
                if nbytes > self.allowance:
                    raise BudgetError("That would read more than the budget allows. Raise the budget.")
                self.allowance -= nbytes

    def count(self, nbytes: int) -> None:
        """Record bytes that have just arrived. This is also where a stopped transfer ends."""
        with self._lock:
            self.bytes_read += nbytes
            if self._phases:
                self._phases[-1].done += nbytes
        self.check()
        self._stay_under_ceiling(self.bytes_read)

    def _stay_under_ceiling(self, nbytes: int) -> None:
        if self.ceiling is not None and nbytes > self.ceiling:
            raise QuotaError(
                f"That reads {words.size(nbytes)} or more, and this server's limit for a job is "
                f"{words.size(self.ceiling)}. Take a slice, or set a budget."
            )

    @contextmanager
    def phase(self, label: str, total: int | None = None, *, whole: bool = False) -> Iterator[Progress]:
        """A `whole` phase stands for all the phases inside it, which then go unreported."""
        self._stay_under_ceiling(total or 0)
        if total and self.before_phase:
            self.before_phase(total)
        progress = Progress(label, total, whole)
        with self._lock:
            covered = any(each.whole for each in self._phases)
            self._phases.insert(0 if covered else len(self._phases), progress)
        if not covered:
            self.log(label)
        try:
            yield progress
        finally:
            with self._lock:
                self._phases.remove(progress)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item], workers: int) -> Iterator[Result]:
        """Apply `work` on threads and yield in order, holding a bounded number of results.

        The first failure is raised at once and stops the other threads. The job itself can be used again.
        """
        remaining, workers = iter(items), min(workers, self.most_workers or workers)
        head = list(islice(remaining, 2))
        if workers <= 1 or len(head) < 2:
            for item in chain(head, remaining):
                self.check()
                yield work(item)
            return
        ending: Future[None] = Future()
        # Every read asks whether to go on, and asking a future takes its lock.
        ended = threading.Event()
        ending.add_done_callback(lambda _: ended.set())
        endings = (*self._worker.endings, ended)
        pool = ThreadPoolExecutor(workers, thread_name_prefix="inspector")
        pending: deque[Future[Result]] = deque()

        def run(item: Item) -> Result:
            self._worker.endings = endings
            try:
                self.check()
                return work(item)
            except BaseException as error:
                with suppress(InvalidStateError):
                    ending.set_exception(error)
                raise

        def next_result() -> Result:
            oldest = pending.popleft()
            if not oldest.done():
                wait((oldest, ending), return_when=FIRST_COMPLETED)  # type: ignore[misc]
            if not oldest.done() or oldest.exception():
                ending.result()
            return oldest.result()

        try:
            for item in chain(head, remaining):
                self.check()
                pending.append(pool.submit(run, item))
                if len(pending) >= 2 * workers:
                    yield next_result()
            while pending:
                yield next_result()
        finally:
            ending.cancel()
            pool.shutdown(wait=False, cancel_futures=True)
