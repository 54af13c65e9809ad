"""Runs a handler's work on a thread of its own, and streams its updates, progress and log to the page."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from inspector.core import words
from inspector.core.job import Job
from inspector.errors import CancelledError, ChangedError, InspectorError, QuotaError
from inspector.web.visitor import LANES_OF_THEIR_OWN, LANES_THAT_RESTART, Visitor

Updates = dict[Any, Any]
"""New values by component."""

_TICK_SECONDS = 0.2
_QUIET_SECONDS = 0.06
"""Work that ends this soon is drawn once, without the steps on its way."""


@dataclass(frozen=True)
class Task:
    """`work` yields updates as they become known; `failed` says where and how its error shows."""

    lane: str
    work: Callable[[Job], Iterator[Updates]]
    failed: Callable[[InspectorError], Updates]
    command: str = ""
    """Does the same on the visitor's own machine; offered when a limit is met."""
    unasked: bool = False
    """It started by itself, so the dock goes on telling how the visitor's own last job ended."""


def explained(error: Exception, way_out: str = "") -> InspectorError:
    if isinstance(error, QuotaError) and way_out:
        return QuotaError(f"{str(error).removesuffix('.')}; {way_out}.")
    if isinstance(error, InspectorError):
        return error
    # The text of an unforeseen error may hold a path of the server, so only the operator's log gets it.
    logging.getLogger("inspector").error("Unexpected error", exc_info=error)
    return InspectorError(f"Something went wrong on our side ({type(error).__name__}). Try again, or report it.")


async def run(task: Task, visitor: Visitor, dock: Callable[[Visitor, str], Updates]) -> AsyncGenerator[Updates, None]:
    """Waiting here holds no thread of Gradio's, so no visitor's job can hold up another's.

    Raises CancelledError at the end if the task was stopped or replaced, so that nothing follows it.
    """
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[Updates | InspectorError | None] = asyncio.Queue()
    job, started = Job(visitor.note), time.monotonic()

    def post(message: Updates | InspectorError | None) -> None:
        with suppress(RuntimeError):  # The server has shut down.
            loop.call_soon_threadsafe(inbox.put_nowait, message)

    def work() -> None:
        try:
            with visitor.server.gate.admitted(visitor.owner, job):
                for updates in task.work(job):
                    job.check()
                    post(updates)
        except Exception as error:
            way_out = task.command and visitor.settings.at_home(task.command)
            post(CancelledError("Stopped.") if job.cancelled else explained(error, way_out))
        else:
            post(None)

    visitor.dismiss(task.lane)
    visitor.jobs[task.lane] = job
    threading.Thread(target=work, name=f"inspector-{task.lane}", daemon=True).start()
    try:
        updates: Updates = {}
        quiet_until = loop.time() + _QUIET_SECONDS
        while True:
            message: Updates | InspectorError | None = {}
            quiet_for = quiet_until - loop.time()
            with suppress(TimeoutError):
                message = await asyncio.wait_for(inbox.get(), quiet_for if quiet_for > 0 else _TICK_SECONDS)
            if visitor.jobs.get(task.lane) is not job:
                if not visitor.jobs:
                    # Nothing took its place, so nothing else would take its progress off the page.
                    yield dock(visitor, visitor.resting)
                raise CancelledError("Replaced by another job.")
            if job.cancelled:
                message = CancelledError("Stopped before it was finished.")
            if not isinstance(message, dict):
                break
            updates |= message
            if inbox.empty() and loop.time() >= quiet_until:
                yield updates | dock(visitor, "")
                updates = {}
        del visitor.jobs[task.lane]
        outcome = "Stopped" if job.cancelled else "Failed" if message else "Done"
        resting = f"{outcome}: read {words.size(job.bytes_read)} in {time.monotonic() - started:.1f} s"
        visitor.note(resting if not message or job.cancelled else f"Failed: {message}")
        if not task.unasked or job.cancelled:
            visitor.resting = resting
        if visitor.opened and task.lane not in LANES_OF_THEIR_OWN:
            visitor.opened.bytes_read += job.bytes_read
            visitor.opened.has_changed |= isinstance(message, ChangedError)
        yield updates | (task.failed(message) if message else {}) | dock(visitor, visitor.resting)
        job.check()
    finally:
        # Gradio closes this generator when the connection ends, but knows nothing of the thread.
        job.cancel()
        if visitor.jobs.get(task.lane) is job:
            del visitor.jobs[task.lane]
            visitor.was_interrupted |= task.lane not in LANES_THAT_RESTART
