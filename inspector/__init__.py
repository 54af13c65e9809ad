"""See what is in a checkpoint, and whether it is right, reading only the bytes that answer the question."""

from collections.abc import Iterable, Mapping
from typing import Any

from inspector import budget as _budget
from inspector import health as _health
from inspector import trace as _trace
from inspector.checkpoint import Checkpoint
from inspector.compare import Comparison as _Comparison
from inspector.compare.naming import parse_renames as _parse_renames
from inspector.compare.result import Diff
from inspector.errors import InspectorError
from inspector.export import save
from inspector.health.result import Scan
from inspector.job import Job
from inspector.manifest import Finding
from inspector.overview import Overview
from inspector.overview import overview as _overview
from inspector.sources import SourceLike
from inspector.sources.access import Access
from inspector.stats.result import Stats
from inspector.tensor import Tensor
from inspector.trace import TraceDiff
from inspector.trace.recorder import Recorder as record

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Diff",
    "Finding",
    "InspectorError",
    "Job",
    "Overview",
    "Scan",
    "Stats",
    "Tensor",
    "TraceDiff",
    "compare_traces",
    "diff",
    "info",
    "open",
    "record",
    "save",
    "scan",
]


def open(
    source: SourceLike, *, raw: bool = False, token: str | bool | None = None, job: Job | None = None
) -> Checkpoint:
    """Open a Hub repo, URL, path or seekable binary file as a read-only mapping of lazy tensors.

    `raw` gives quantised weights as stored. `token` defaults to `HF_TOKEN` or the saved login; False is anonymous.
    """
    access = Access(token if isinstance(token, str) else None, fallback=token is not False)
    return Checkpoint.open(source, access, job or Job(), raw=raw)


def _opened(source: Checkpoint | SourceLike, job: Job | None = None) -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source.using(job) if job else source
    return open(source, job=job)


def info(source: Checkpoint | SourceLike) -> Overview:
    """A checkpoint's structure, from its headers alone."""
    return _overview(_opened(source))


def scan(
    source: Checkpoint | SourceLike,
    pattern: str | None = None,
    budget: str | int | None = None,
    *,
    client: Any = None,
    job: Job | None = None,
) -> Scan:
    """Read every tensor once and say what is wrong. With a `budget` such as "200MB", sample instead.

    `client` is a Dask client, or a scheduler's address, to spread the work over.
    """
    limit = _budget.parse(budget)
    return _health.scan(_opened(source, job or Job()), pattern, limit, scheduler=client)


def diff(
    a: Checkpoint | SourceLike,
    b: Checkpoint | SourceLike,
    pattern: str | None = None,
    budget: str | int | None = None,
    *,
    rename: Mapping[str, str] | Iterable[str] = (),
    singular_values: int = 0,
    client: Any = None,
    job: Job | None = None,
) -> Diff:
    """Compare two checkpoints on their real values. Errors are relative to `a`; `client` is as for `scan`."""
    job, limit, renames = job or Job(), _budget.parse(budget), _parse_renames(rename)
    return _Comparison(_opened(a, job), _opened(b, job), pattern, limit, renames).run(singular_values, scheduler=client)


def compare_traces(a: SourceLike, b: SourceLike, *, tolerance: float | None = None) -> TraceDiff:
    """Name the first step at which two runs differ. Each is a recorded folder, a llama-debug folder or a log."""
    return _trace.compare(a, b, Access(), Job(), tolerance)
