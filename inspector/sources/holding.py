"""A file whose requests are dear, so that one of them can serve many small reads."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job


class HoldingFile(ByteFile):
    def __init__(self, name: str) -> None:
        self.name = name
        self._held: dict[object, tuple[int, memoryview]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_held": {}}

    @abstractmethod
    def _fetch_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        """`read_into`, for bytes that are not held."""

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        for start, data in tuple(self._held.values()):
            if start <= offset and offset + len(buffer) <= start + len(data):
                buffer[:] = data[offset - start : offset - start + len(buffer)]
                return len(buffer)
        return self._fetch_into(offset, buffer, job)

    @contextmanager
    def holding(self, offset: int, length: int, job: Job) -> Iterator[None]:
        data, key = np.empty(length, np.uint8).data, object()
        self._held[key] = (offset, data[: self.read_into(offset, data, job)])
        try:
            yield
        finally:
            del self._held[key]
