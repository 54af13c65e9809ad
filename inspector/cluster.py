"""Spreads a scan or a comparison over a Dask cluster.

A task is a few lazy tensors with the function that the local threads would run on them. They already know their
byte ranges in the pinned commit, so a worker reads no listing or header, and sends back summaries only.
"""

import io
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from inspector import optional, prefetch
from inspector.errors import InspectorError, NetworkError, SourceError
from inspector.job import Job
from inspector.sources.cache import Cache
from inspector.sources.local import LocalFile

Item = TypeVar("Item")
Result = TypeVar("Result")
Work = Callable[[Sequence[Item], Job], Iterable[Result]]

_LEAST_TASK, _LARGEST_TASK, _TASKS_A_THREAD = 1 << 20, 256 << 20, 3
_CONNECT_SECONDS, _WORKER_SECONDS, _POLL_SECONDS = 8, 120, 0.05
_LOCK = type(threading.Lock())


@dataclass(frozen=True)
class _Parcel:
    """Opaque, because Dask prints a task's arguments in its logs and dashboard, and this holds the token."""

    content: bytes = field(repr=False)
    allowance: int | None
    stop_event: str


def _pack(content: Any) -> bytes | None:
    """None for what only this process can read: an open file, a decompressed copy, our own Hub cache."""
    from cloudpickle import Pickler

    from inspector.sources.http import Client

    class Packer(Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, LocalFile):
                if type(value) is not LocalFile:
                    raise TypeError
                return ("file", value.name, str(value.path), value.size(Job()))
            if isinstance(value, Client):
                return ("client", *value.credentials)
            return next(
                (
                    (name,)
                    for name, kind in (("job", Job), ("cache", Cache), ("lock", _LOCK))
                    if isinstance(value, kind)
                ),
                None,
            )

    buffer = io.BytesIO()
    with suppress(TypeError, pickle.PicklingError):
        Packer(buffer).dump(content)
        return buffer.getvalue()
    return None


class _Unpacker(pickle.Unpickler):
    """Reads what the user's own client packed, never anything from a checkpoint."""

    def __init__(self, content: bytes, job: Job, stack: ExitStack) -> None:
        super().__init__(io.BytesIO(content))
        self._stack = stack
        self._made: dict[Any, Any] = {("job",): job, ("cache",): Cache(limit=0)}

    def persistent_load(self, key: Any) -> Any:
        if key == ("lock",):
            return threading.Lock()
        if key not in self._made:
            self._made[key] = self._file(*key[1:]) if key[0] == "file" else self._client(*key[1:])
        return self._made[key]

    def _client(self, token: str | None, url: str | None) -> Any:
        from inspector.sources.http import Client

        client = Client(token, url)
        self._stack.callback(client.close)
        return client

    def _file(self, name: str, path: str, size: int) -> LocalFile:
        if not Path(path).is_file() or Path(path).stat().st_size != size:
            raise SourceError(
                f"A Dask worker does not have {path}. Use a Hub repo or a shared file system, or leave out --scheduler."
            )
        return LocalFile(name, Path(path))


def _run_on_worker(parcel: _Parcel) -> tuple[list[Any] | InspectorError, int]:
    from distributed import Event

    job, done, stop = Job(), threading.Event(), Event(parcel.stop_event)

    def watch() -> None:
        # Dask cannot interrupt a running task.
        while not done.wait(0.3):
            if stop.is_set():
                job.cancel()

    threading.Thread(target=watch, daemon=True).start()
    try:
        with ExitStack() as stack, job.limited(parcel.allowance):
            work, items = _Unpacker(parcel.content, job, stack).load()
            return list(work(items, job)), job.bytes_read
    except InspectorError as error:
        return error.with_traceback(None), job.bytes_read
    finally:
        done.set()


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


def spread(
    work: Work[Item, Result], items: Sequence[Item], cost: Callable[[Item], int], job: Job, scheduler: Any
) -> Iterator[Result]:
    """`work` over `items`: here if `scheduler` is None, else in parts on that Dask client or address, in any order."""
    if scheduler is None:
        yield from work(items, job)
        return
    with _connected(scheduler, job) as client:
        try:
            yield from _distribute(client, work, items, cost, job)
        except InspectorError:
            raise
        except Exception as error:  # Dask has many errors for a lost scheduler or a worker that keeps dying.
            raise NetworkError(
                f"The Dask cluster failed ({type(error).__name__}). Check that the scheduler is up, "
                "and that every worker has this version of weight-inspector."
            ) from error


def _distribute(
    client: Any, work: Work[Item, Result], items: Sequence[Item], cost: Callable[[Item], int], job: Job
) -> Iterator[Result]:
    from distributed import Event

    threads, total = sum(client.nthreads().values()), max(sum(map(cost, items)), 1)
    size = min(max(total // (_TASKS_A_THREAD * threads), _LEAST_TASK), _LARGEST_TASK)
    batches, left, run = prefetch.batches(items, cost, size), job.allowance, f"inspector-{secrets.token_hex(6)}"
    pending: list[Any] = []
    checked = time.monotonic()
    try:
        while True:
            while len(pending) < 2 * threads + 2 and (batch := next(batches, None)):
                if (content := _pack((work, batch))) is None:
                    yield from work(batch, job)
                    continue
                allowance = None if left is None else min(left * sum(map(cost, batch)) // total, job.allowance or 0)
                job.reserve(allowance or 0)
                pending.append(
                    client.submit(_run_on_worker, _Parcel(content, allowance, run), key=f"{run}-{secrets.token_hex(6)}")
                )
            if not pending:
                return
            job.sleep(_POLL_SECONDS)
            for future in [future for future in pending if future.done()]:
                pending.remove(future)
                outcome, nbytes = future.result()
                job.count(nbytes)
                if isinstance(outcome, InspectorError):
                    raise outcome
                yield from outcome
            if time.monotonic() > checked + 5:
                # Workers may join or leave, as they do under Slurm.
                _wait_for_workers(client, job)
                threads, checked = sum(client.nthreads().values()), time.monotonic()
    finally:
        if pending:
            with suppress(Exception):
                Event(run, client).set()
                client.cancel(pending)
