"""One task on a Dask worker."""

import pickle
import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from inspector.core.job import Job
from inspector.engine.cluster.packing import unpack
from inspector.errors import InspectorError

_REPORT_SECONDS = 0.3


@dataclass(frozen=True)
class Parcel:
    """Opaque, because Dask prints a task's arguments in its logs and dashboard, and `content` holds the token.

    `run` names the Dask queue that takes reports, and the Dask event that means Stop.
    """

    content: bytes = field(repr=False)
    allowance: int | None
    run: str


class TaskNews(NamedTuple):
    """What a task has finished and read since its last report."""

    results: list[tuple[int, Any]]
    nbytes: int
    warnings: list[str]
    error: InspectorError | None = None


def run_task(parcel: Parcel) -> TaskNews:
    from distributed import Event, Queue

    warnings: list[str] = []
    job, done, stop = Job(on_warning=warnings.append), threading.Event(), Event(parcel.run)
    results: list[tuple[int, Any]] = []
    told_results = told_bytes = told_warnings = 0

    def news() -> TaskNews:
        nonlocal told_results, told_bytes, told_warnings
        report = TaskNews(results[told_results:], job.bytes_read - told_bytes, warnings[told_warnings:])
        told_results += len(report.results)
        told_bytes += report.nbytes
        told_warnings += len(report.warnings)
        return report

    def keep_in_touch(reports: Any) -> None:
        while not done.wait(_REPORT_SECONDS):
            if any(report := news()):
                reports.put(pickle.dumps(report))
            # Dask cannot interrupt a running task.
            if stop.is_set():
                job.cancel()

    error = None
    with ExitStack() as stack, job.limited(parcel.allowance):
        reports = stack.enter_context(closing(Queue(parcel.run)))
        thread = threading.Thread(target=keep_in_touch, args=[reports], daemon=True)
        thread.start()
        try:
            work, items = unpack(parcel.content, job, stack)
            for result in work(items, job):
                results.append(result)
        except InspectorError as failure:
            error = failure.with_traceback(None)
        finally:
            done.set()
            thread.join()
    return news()._replace(error=error)
