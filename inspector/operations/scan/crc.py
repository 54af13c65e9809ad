"""The CRC-32 of an archive's member, put together from reads that come in any order and from any thread."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import BudgetError

_LONGEST_ARRAY_HEADER = 4096


class Stretch(NamedTuple):
    start: int
    stop: int
    crc: int

    def followed_by(self, other: "Stretch") -> "Stretch":
        return Stretch(self.start, other.stop, crc32_combine(self.crc, other.crc, other.stop - other.start))


def joined(stretches: Iterable[Stretch]) -> tuple[Stretch, ...]:
    """In order, with neighbours as one. Of two that overlap, the later is dropped."""
    if len(given := tuple(stretches)) < 2:
        return given
    result: list[Stretch] = []
    for stretch in sorted(given, key=lambda each: (each.start, -each.stop)):
        if not result or stretch.start > result[-1].stop:
            result.append(stretch)
        elif stretch.start == result[-1].stop:
            result[-1] = result[-1].followed_by(stretch)
    return tuple(result)


def of_whole(file: ByteFile, size: int, known: Iterable[Stretch], job: Job) -> int:
    """Reads only what is not `known`."""
    whole = Stretch(0, 0, 0)
    for stretch in (*joined(known), Stretch(size, size, 0)):
        for start in range(whole.stop, stretch.start, file.link.chunk_bytes):
            stop = min(start + file.link.chunk_bytes, stretch.start)
            whole = Stretch(0, stop, crc32(file.read(start, stop - start, job), whole.crc))
        whole = whole.followed_by(stretch)
    return whole.crc


class Summing(ByteFile):
    """Notes the CRC of all that is read through it. The tensor that it serves begins at `first`."""

    def __init__(self, file: ByteFile, first: int) -> None:
        self.name, self.link = file.name, file.link
        self.stretches: list[Stretch] = []
        self._file = file
        self._first = first

    def size(self, job: Job) -> int:
        return self._file.size(job)

    def read_into(self, offset: int, buffer: memoryview, job: Job) -> int:
        count = self._file.read_into(offset, buffer, job)
        self.stretches.append(Stretch(offset, offset + count, crc32(buffer[:count])))
        if 0 < offset == self._first <= _LONGEST_ARRAY_HEADER:
            # An array's header is at hand now, and would cost a request of its own later.
            with suppress(BudgetError):
                self.read(0, offset, job)
        return count

    def read_behind(
        self, offset: int, front: bytes, buffer: memoryview, job: Job, rest: bytearray | None = None
    ) -> bool:
        if is_read := self._file.read_behind(offset, front, buffer, job, rest):
            start = offset + len(front)
            self.stretches.append(Stretch(start, start + len(buffer), crc32(buffer)))
        return is_read
