"""When two files are known to hold the same bytes, without reading them."""

import os
import time

from inspector.core.job import Job
from inspector.sources.base import Source
from inspector.sources.local import LocalFile

_FINE_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
ABSENT = "absent"


def of(source: Source, path: str, job: Job) -> str | None:
    """None if nothing vouches for its bytes."""
    if not source.has(path, job):
        return ABSENT
    if digest := source.digest(path):
        return digest
    if source.commit:
        return source.address(path)
    file = source.file(path)
    return _stamp(file) if isinstance(file, LocalFile) else file.identity(job)


def _stamp(file: LocalFile) -> str | None:
    """The time of the last change is among it, which unlike that of the last write no copy can set back."""
    try:
        status = os.stat(file.path)
    except OSError:
        return None
    file.confirm_unchanged()
    # A second write within one tick of the file system's clock would leave the same stamp.
    tick = _FINE_TICK_NS if status.st_ctime_ns % 10_000_000 else _COARSE_TICK_NS
    if not status.st_ino or time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns) < tick:
        return None
    return f"{status.st_dev} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
