"""Unchanged bytes from one local file to another, at the speed of `cp`."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO

from inspector.checkpoint.stored import StoredValues, is_plain
from inspector.core.job import Job
from inspector.operations.convert.plan import Planned
from inspector.sources.local import LocalFile

_STEP_BYTES = 1 << 20
"""Small enough to stay in the processor's cache between the read and the write."""
_KEEP_SIZE = 1


def place_of(planned: Planned) -> tuple[LocalFile, int] | None:
    """The file and offset at which the very bytes to be written lie."""
    values = planned.tensor.values
    is_verbatim = type(values) is StoredValues and is_plain(values.entry) and values.dtype == planned.dtype
    if is_verbatim and isinstance(values, StoredValues) and isinstance(values.file, LocalFile):
        return values.file, values.entry.offset
    return None


def copy(tensors: Iterable[Planned], target: BinaryIO, job: Job) -> None:
    """Each must have a place. Writes end at multiples of the step, which lets the system use large pages."""
    buffer, position = memoryview(bytearray(_STEP_BYTES)), target.tell()
    for planned in tensors:
        place = place_of(planned)
        assert place
        file, offset = place
        end = offset + planned.nbytes
        while offset < end:
            piece = buffer[: min(end - offset, _STEP_BYTES - position % _STEP_BYTES)]
            target.write(piece[: file.read_into(offset, piece, job)])
            offset, position = offset + len(piece), position + len(piece)


def reserve(target: BinaryIO, nbytes: int) -> None:
    """Only for speed. `os.posix_fallocate` would write to every block where the file system cannot reserve."""
    if sys.platform == "linux":
        import ctypes

        with suppress(OSError, AttributeError):
            ctypes.CDLL(None).fallocate64(target.fileno(), _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(nbytes))
