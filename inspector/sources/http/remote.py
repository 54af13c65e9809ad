"""A remote file that is read by range where the server allows it, and as a stream where it does not."""

import threading
from collections.abc import Callable
from typing import TypeVar

from inspector.core.bytefile import ByteFile, Link
from inspector.core.job import Job
from inspector.sources.holding import HoldingFile
from inspector.sources.http.ranges import RangedFile, RangeIgnoredError

Result = TypeVar("Result")


class RemoteFile(HoldingFile):
    def __init__(self, ranged: RangedFile) -> None:
        super().__init__(ranged.name)
        self._ranged = ranged
        self._current: ByteFile = ranged
        self._lock = threading.Lock()

    @property
    def link(self) -> Link:  # type: ignore[override]
        return self._current.link

    def size(self, job: Job) -> int:
        return self._attempt(lambda file: file.size(job), job)

    def _fetch_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        return self._attempt(lambda file: self._for_data(file, job).read_into(offset, buffer, job), job)

    def _for_data(self, file: ByteFile, job: Job) -> ByteFile:
        """What tensor data is read from, where headers are read from `file`."""
        return file

    def read_all(self, limit: int, job: Job) -> bytes | None:
        return self._attempt(lambda file: file.read_all(limit, job), job)

    def _attempt(self, read: Callable[[ByteFile], Result], job: Job) -> Result:
        try:
            return read(self._current)
        except RangeIgnoredError:
            with self._lock:
                if self._current is self._ranged:
                    job.log(f"The server ignores Range, so {self.name} has to be read from its start")
                    self._current = self._ranged.streamed()
            return read(self._current)
