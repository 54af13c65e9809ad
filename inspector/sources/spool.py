"""Random access to bytes that can only be had from the start."""

import tempfile
import threading
import weakref
from collections.abc import Callable

from inspector.bytefile import ByteFile, Link
from inspector.errors import OutputError
from inspector.job import Job

_PULL_BYTES = 1 << 20

Pull = Callable[[int, int, Job], bytes]
"""Given a position, about how many bytes are wanted and the job: the next bytes, or none at the end."""


class SpooledFile(ByteFile):
    """Keeps what has arrived in a nameless temporary file, and pulls no further than a read needs."""

    link = Link(workers=1, chunk_bytes=4 << 20)

    def __init__(self, name: str, pull: Pull, size: int | None = None) -> None:
        self.name = name
        self._pull = pull
        self._size = size
        self._filled = 0
        self._lock = threading.Lock()
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._spool.close)

    def size(self, job: Job) -> int:
        with self._lock:
            while self._size is None:
                self._extend(self._filled + _PULL_BYTES, job)
            return self._size

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        with self._lock:
            self._extend(offset + len(buffer), job)
            self._spool.seek(offset)
            return self._spool.readinto(buffer[: max(self._filled - offset, 0)])

    def _extend(self, end: int, job: Job) -> None:
        while self._filled < (end if self._size is None else min(end, self._size)):
            job.check()
            data = self._pull(self._filled, min(end - self._filled, _PULL_BYTES), job)
            if not data:
                self._size = self._filled
                return
            try:
                self._spool.seek(self._filled)
                self._spool.write(data)
                self._spool.flush()
            except OSError as error:
                raise OutputError(
                    f"Cannot keep a temporary copy of {self.name}: {error.strerror}. Free some space, or set TMPDIR."
                ) from error
            self._filled += len(data)
