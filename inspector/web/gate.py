"""Who may run what, and when. Heavy jobs wait for one of a few slots; light ones never wait."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from inspector.core import words
from inspector.core.job import Job
from inspector.errors import QuotaError
from inspector.models.authority import Transformers
from inspector.models.fit import Refusal, Undecided
from inspector.sources.cache import Cache
from inspector.web.settings import Limits

HEAVY_BYTES = 100_000_000
_MOST_JOBS = 200
_HEAVY_WORKERS = 4
"""Every busy thread is one more that a light job may have to wait behind for the interpreter."""


class _RationedTransformers(Transformers):
    """Its child takes some 400 MB, so it lives only while it has one of the server's `slots`."""

    def __init__(self, slots: threading.Semaphore) -> None:
        super().__init__()
        self._slots = slots

    def consult(
        self, question: Mapping[str, Any], about: str, cache: Cache, job: Job
    ) -> dict[str, Any] | Refusal | Undecided:
        if not self._slots.acquire(blocking=False):
            with job.phase("Waiting for other checks to finish"):
                while not self._slots.acquire(timeout=0.2):
                    job.check()
        try:
            with self:
                return super().consult(question, about, cache, job)
        finally:
            self._slots.release()


class Gate:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._running: dict[Job, str] = {}
        self._heavy: dict[Job, str] = {}
        self._waiting: dict[Job, str] = {}
        self._lock = threading.Lock()
        self._loaders = threading.Semaphore(limits.loaders or _MOST_JOBS)

    def transformers(self) -> Transformers:
        """For one job. It needs no closing."""
        return _RationedTransformers(self._loaders)

    @contextmanager
    def admitted(self, owner: str, job: Job) -> Iterator[None]:
        """`owner` is a login or a Gradio client. An address would lump a whole office together."""
        limits = self._limits
        with self._lock:
            # A job that was stopped or replaced is on its way out, and is not held against its owner.
            own = sum(whose == owner and not other.cancelled for other, whose in self._running.items())
            if limits.jobs_a_visitor is not None and own >= limits.jobs_a_visitor:
                raise QuotaError(
                    f"You may run {words.plural(limits.jobs_a_visitor, 'job')} at a time. Wait for one, or stop it."
                )
            if len(self._running) >= _MOST_JOBS:
                raise QuotaError("This server is at its limit of jobs. Try again in a minute.")
            self._running[job] = owner
        job.ceiling, job.before_phase = limits.job_bytes, self._weigher(owner, job)
        try:
            yield
        finally:
            job.before_phase = None
            with self._lock:
                del self._running[job]
                self._heavy.pop(job, None)

    def _weigher(self, owner: str, job: Job) -> Callable[[int], None]:
        def weigh(nbytes: int) -> None:
            if self._limits.heavy_jobs is not None and nbytes > HEAVY_BYTES and job not in self._heavy:
                self._wait_for_a_slot(owner, job)
                job.most_workers = _HEAVY_WORKERS

        return weigh

    def _take_slot(self, job: Job) -> bool:
        # First come, first served, except that whoever has no slot yet goes before whoever has one.
        turn = min(self._waiting, key=lambda each: self._waiting[each] in self._heavy.values())
        if turn is job and len(self._heavy) < (self._limits.heavy_jobs or 0):
            self._heavy[job] = self._waiting[job]
        return job in self._heavy

    def _wait_for_a_slot(self, owner: str, job: Job) -> None:
        try:
            with self._lock:
                self._waiting[job] = owner
                if self._take_slot(job):
                    return
                if self._limits.queue is not None and len(self._waiting) > self._limits.queue:
                    raise QuotaError("The queue for large jobs is full. Try again later, or set a budget under 100MB.")
            with job.phase("Waiting for other large jobs to finish"):
                while True:
                    job.sleep(0.2)
                    with self._lock:
                        if self._take_slot(job):
                            return
        finally:
            with self._lock:
                del self._waiting[job]
