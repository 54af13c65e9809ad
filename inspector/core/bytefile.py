"""A file as exact byte ranges, wherever it lives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from inspector.core.job import Job
from inspector.core.processor import MOST_READERS, usable_cores


@dataclass(frozen=True)
class Link:
    """How a file is best read: by how many threads, and how many bytes at a time."""

    workers: int
    chunk_bytes: int
    waits: bool = False

    def workers_for(self, sampled: bool) -> int:
        """Samples are short, so a network spends its time on waiting for them rather than on their bytes."""
        return self.workers * (2 if sampled and self.waits else 1)


LOCAL_LINK = Link(workers=min(usable_cores(), MOST_READERS), chunk_bytes=4 << 20)
REMOTE_LINK = Link(workers=16, chunk_bytes=4 << 20, waits=True)


class ByteFile(ABC):
    """Reads are thread-safe, and come back short only at the end of the file."""

    name: str
    link: Link = LOCAL_LINK

    @abstractmethod
    def size(self, job: Job) -> int: ...

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        """Fill `buffer` with the bytes from `offset` on, and return how many there were."""

    def read(self, offset: int, length: int, job: Job) -> bytes:
        buffer = bytearray(length)
        view = memoryview(buffer)
        return bytes(view[: self.read_into(offset, view, job)])

    def read_behind(
        self, offset: int, front: bytes, buffer: memoryview, job: Job, rest: bytearray | None = None
    ) -> bool:
        """Fill `buffer`, then `rest`, with what follows `front`. False if that is not at `offset`, or the file ends."""
        if self.read(offset, len(front), job) != front:
            return False
        start = offset + len(front)
        if self.read_into(start, buffer, job) < len(buffer):
            return False
        return not rest or self.read_into(start + len(buffer), memoryview(rest), job) == len(rest)

    def stream(self, offset: int, length: int, buffer: memoryview, job: Job) -> Iterator[int]:
        """Fill `buffer` with one part of a range after another, and say each time with how many bytes."""
        for start in range(offset, offset + length, len(buffer)):
            yield self.read_into(start, buffer[: offset + length - start], job)

    def peek(self, offset: int, length: int, job: Job) -> bytes:
        """Read part of a header. Unlike tensor data, that is not worth a download of the whole file."""
        return self.read(offset, length, job)

    def read_all(self, limit: int, job: Job) -> bytes | None:
        """The whole file, or None if it is longer than `limit`."""
        size = self.size(job)
        return self.read(0, size, job) if size <= limit else None

    def holding(self, offset: int, length: int, job: Job) -> AbstractContextManager[None]:
        """While inside, serve reads within this range from one request, if requests are dear."""
        return nullcontext()

    def identity(self, job: Job) -> str | None:
        """A cache key for these exact bytes, if they are pinned and worth caching."""
        return None

    def prove_access(self, job: Job) -> None:  # noqa: B027 - only Hub files have anything to do
        """Raise unless the caller may read the file. Comes before anything cached about it is handed out."""

    def keep_offline(self, job: Job) -> None:  # noqa: B027 - only Hub files have anything to do
        """Put the whole file into the Hub's cache."""


class MemoryFile(ByteFile):
    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        self._data = data

    def size(self, job: Job) -> int:
        return len(self._data)

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        part = memoryview(self._data)[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)
