"""A remote file that is read by range where the server allows it, and as a stream where it does not."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from inspector.core.bytefile import ByteFile, Link
from inspector.core.job import Job
from inspector.sources.http.ranges import RangedFile, RangeIgnoredError

Result = TypeVar("Result")


class RemoteFile(ByteFile):
    def __init__(self, ranged: RangedFile) -> None:
        self.name = ranged.name
        self._ranged = ranged
        self._current: ByteFile = ranged
        self._held: dict[object, tuple[int, memoryview]] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_held": {}}

    @property
    def link(self) -> Link:  # type: ignore[override]
        return self._current.link

    def size(self, job: Job) -> int:
        return self._attempt(lambda file: file.size(job), job)

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        for start, data in tuple(self._held.values()):
            if start <= offset and offset + len(buffer) <= start + len(data):
                buffer[:] = data[offset - start : offset - start + len(buffer)]
                return len(buffer)
        return self._attempt(lambda file: self._for_data(file, job).read_into(offset, buffer, job), job)

    @contextmanager
    def holding(self, offset: int, length: int, job: Job) -> Iterator[None]:
        data, key = np.empty(length, np.uint8).data, object()
        self._held[key] = (offset, data[: self.read_into(offset, data, job)])
        try:
            yield
        finally:
            del self._held[key]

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
