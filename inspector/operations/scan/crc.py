"""The CRC-32 of an archive's member, put together from reads that come in any order and from any thread."""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import BudgetError

_POLYNOMIAL = 0xEDB88320
_ONE, _X_TO_THE_8 = 1 << 31, 1 << 23
"""Polynomials as zlib writes them, with the lowest power in the highest bit."""
_LONGEST_ARRAY_HEADER = 4096


class Stretch(NamedTuple):
    start: int
    stop: int
    crc: int

    def followed_by(self, other: "Stretch") -> "Stretch":
        return Stretch(self.start, other.stop, _times(self.crc, _shift(other.stop - other.start)) ^ other.crc)


def _times(first: int, second: int) -> int:
    product = 0
    for power in range(32):
        if first & (_ONE >> power):
            product ^= second
        second = (second >> 1) ^ _POLYNOMIAL if second & 1 else second >> 1
    return product


@lru_cache(maxsize=1024)
def _shift(nbytes: int) -> int:
    """What appending that many bytes multiplies a CRC by. This is `crc32_combine`, which Python's zlib lacks."""
    if not nbytes:
        return _ONE
    half = _shift(nbytes // 2)
    square = _times(half, half)
    return _times(square, _X_TO_THE_8) if nbytes % 2 else square


def joined(stretches: Iterable[Stretch]) -> tuple[Stretch, ...]:
    """In order, with neighbours as one. Of two that overlap, the later is dropped."""
    result: list[Stretch] = []
    for stretch in sorted(stretches, key=lambda each: (each.start, -each.stop)):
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
            whole = Stretch(0, stop, zlib.crc32(file.read(start, stop - start, job), whole.crc))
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
        self.stretches.append(Stretch(offset, offset + count, zlib.crc32(buffer[:count])))
        if 0 < offset == self._first <= _LONGEST_ARRAY_HEADER:
            # An array's header is at hand now, and would cost a request of its own later.
            with suppress(BudgetError):
                self.read(0, offset, job)
        return count
