"""Random access to bytes that can only be had from the start."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import BinaryIO

from inspector.core.bytefile import ByteFile, Link
from inspector.core.job import Job
from inspector.errors import OutputError

_PULL_BYTES = 1 << 20
_SHARED_BYTES = 512 << 20

Pull = Callable[[int, int, Job], bytes]
"""Given a position, about how many bytes are wanted and the job: the next bytes, or none at the end."""


class _Scratch:
    """A nameless temporary file, made when it is first written."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _file(self) -> BinaryIO:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, file.close)
        return file

    def write(self, offset: int, data: bytes) -> int:
        with self._lock:
            self._file.seek(offset)
            return self._file.write(data)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self._lock:
            self._file.seek(offset)
            return int(self._file.readinto(buffer))  # type: ignore[attr-defined]


class SpooledFile(ByteFile):
    """Keeps what has arrived in a temporary file, from `start` on, and pulls no further than a read needs."""

    link = Link(workers=1, chunk_bytes=4 << 20)

    def __init__(
        self, name: str, pull: Pull, size: int | None = None, scratch: _Scratch | None = None, start: int = 0
    ) -> None:
        self.name = name
        self._pull: Pull | None = pull
        self._size = size
        self._filled = 0
        self._unwritten = b""
        self._lock = threading.Lock()
        self._scratch, self._start = scratch or _Scratch(), start

    def size(self, job: Job) -> int:
        with self._lock:
            while self._size is None:
                self._extend(self._filled + _PULL_BYTES, job)
            return self._size

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        with self._lock:
            self._extend(offset + len(buffer), job)
            wanted = buffer[: max(self._filled - offset, 0)]
        return self._scratch.read_into(self._start + offset, wanted) if wanted else 0

    def _extend(self, end: int, job: Job) -> None:
        while self._pull and self._filled < end:
            job.check()
            # What was pulled cannot be pulled again, so it is kept until the disk has taken it.
            data = self._unwritten or self._pull(self._filled, min(end - self._filled, _PULL_BYTES), job)
            self._unwritten = data if self._size is None else data[: self._size - self._filled]
            if self._unwritten:
                self._write()
            else:
                self._size = self._filled
            if self._filled == self._size:
                self._pull = None

    def _write(self) -> None:
        try:
            written = self._scratch.write(self._start + self._filled, self._unwritten)
        except OSError as error:
            raise OutputError(
                f"Cannot keep a temporary copy of {self.name}: {error.strerror}. Free some space, or set TMPDIR."
            ) from error
        self._filled, self._unwritten = self._filled + written, self._unwritten[written:]


class Spools:
    """The unpacked parts of one file: one copy of each, side by side in a temporary file.

    When that is full another is begun, and the one before it is dropped. So at most two are open.
    """

    def __init__(self, at_least: int = 0) -> None:
        """`at_least` is how many bytes of parts may be wanted at once."""
        self._at_least = at_least
        self._recent: dict[Hashable, SpooledFile] = {}
        self._older: dict[Hashable, SpooledFile] = {}
        self._scratch, self._used = _Scratch(), 0
        self._lock = threading.Lock()

    def get(self, part: Hashable, name: str, size: int, begin: Callable[[], Pull]) -> SpooledFile:
        with self._lock:
            if known := self._recent.get(part) or self._older.get(part):
                return known
            if self._used >= max(_SHARED_BYTES, self._at_least):
                self._older, self._recent = self._recent, {}
                self._scratch, self._used = _Scratch(), 0
            self._recent[part] = SpooledFile(name, begin(), size, self._scratch, self._used)
            self._used += size
            return self._recent[part]
