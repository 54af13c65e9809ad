"""Spreads a scan or a comparison over a Dask cluster.

A task is a few lazy tensors with the function that the local threads would run on them. They already know their
byte ranges in the pinned commit, so a worker reads no listing or header, and sends back summaries only.
"""

import pickle
import secrets
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import accumulate
from typing import Any, TypeVar

from inspector.core import optional
from inspector.core.job import Job
from inspector.engine.cluster.packing import OnlyHereError, pack
from inspector.engine.cluster.worker import Parcel, run_task
from inspector.engine.reducer import Planned, Subject
from inspector.errors import InspectorError, NetworkError

Result = TypeVar("Result")
Work = Callable[[Sequence[Planned[Subject]], Job], Iterable[tuple[int, Result]]]

_LARGEST_TASK, _LEAST_COST = 256 << 20, 64 << 10
_CONNECT_SECONDS, _WORKER_SECONDS, _POLL_SECONDS = 8, 120, 0.05


def spread(
    work: Work[Subject, Result], plan: Sequence[Planned[Subject]], job: Job, scheduler: Any
) -> Iterator[tuple[int, Result]]:
    """`work` over `plan`: here if `scheduler` is None, else in parts on that Dask client or address, in any order."""
    if scheduler is None:
        yield from work(plan, job)
        return
    with _connected(scheduler, job) as client:
        try:
            seen = set()
            with closing(_distribute(client, work, plan, job)) as results:
                for number, result in results:
                    # A killed worker's task runs again from its start.
                    if number not in seen:
                        seen.add(number)
                        yield number, result
        except InspectorError:
            raise
        except Exception as error:  # Dask has many errors for a lost scheduler or a worker that keeps dying.
            raise NetworkError(
                f"The Dask cluster failed ({type(error).__name__}). Check that the scheduler is up, "
                "and that every worker has this version of weight-inspector."
            ) from error


@contextmanager
def _connected(scheduler: Any, job: Job) -> Iterator[Any]:
    distributed = optional.require("distributed", "dask", "Using a cluster")
    with ExitStack() as stack:
        client = scheduler
        if isinstance(scheduler, str):
            try:
                client = stack.enter_context(
                    distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
                )
            except (OSError, ValueError):
                raise NetworkError(
                    f"No Dask scheduler answers at {scheduler}. Start one with `dask scheduler`, or check the address."
                ) from None
        _wait_for_workers(client, job)
        yield client


def _wait_for_workers(client: Any, job: Job) -> None:
    deadline = time.monotonic() + _WORKER_SECONDS
    while not client.nthreads():
        if time.monotonic() > deadline:
            raise NetworkError("The Dask scheduler has no workers. Start some with `dask worker ADDRESS`.")
        job.sleep(0.5)


def _tasks(plan: Sequence[Planned[Subject]], threads: int) -> Iterable[list[Planned[Subject]]]:
    """Equal parts, the same number for each thread, and as long as may be: connections fall idle at a task's end."""
    costs = [max(each.cost, _LEAST_COST) for each in plan]
    total = sum(costs)
    count = threads * -(-total // (threads * _LARGEST_TASK))
    tasks: dict[int, list[Planned[Subject]]] = {}
    for each, cost, end in zip(plan, costs, accumulate(costs), strict=True):
        tasks.setdefault((end - cost // 2) * count // total, []).append(each)
    return tasks.values()


def _distribute(
    client: Any, work: Work[Subject, Result], plan: Sequence[Planned[Subject]], job: Job
) -> Generator[tuple[int, Result], None, None]:
    from distributed import Event, Queue

    threads, total = sum(client.nthreads().values()), max(sum(each.cost for each in plan), 1)
    tasks, left, run = deque(_tasks(plan, threads)), job.allowance, f"inspector-{secrets.token_hex(6)}"
    pending: list[Any] = []
    told: set[str] = set()
    queue, checked = Queue(run, client), time.monotonic()
    try:
        while tasks or pending:
            while tasks and len(pending) < 2 * threads + 2:
                try:
                    content = pack((work, task := tasks.popleft()))
                except OnlyHereError as what:
                    if str(what) not in told:
                        told.add(str(what))
                        job.warn(f"Dask workers cannot read {what}, so this process reads those tensors itself")
                    yield from work(task, job)
                    continue
                share = sum(each.cost for each in task) / total
                allowance = None if left is None else min(int(left * share), job.allowance or 0)
                job.reserve(allowance or 0)
                key = f"{run}-{secrets.token_hex(6)}"
                pending.append(client.submit(run_task, Parcel(content, allowance, run), key=key))
            job.sleep(_POLL_SECONDS)
            # In this order, so that all the reports of a finished task are in the queue by now.
            finished = [future for future in pending if future.done()]
            reports = [*map(pickle.loads, queue.get(batch=True)), *(future.result() for future in finished)]
            pending = [future for future in pending if future not in finished]
            for report in reports:
                yield from report.results
                job.count(report.nbytes)
                for line in report.warnings:
                    job.warn(line)
                if report.error:
                    raise report.error
            if time.monotonic() > checked + 5:
                # Workers may join or leave, as they do under Slurm.
                _wait_for_workers(client, job)
                threads, checked = sum(client.nthreads().values()), time.monotonic()
    finally:
        with suppress(Exception):
            if pending:
                Event(run, client).set()
                client.cancel(pending)
            queue.close()
