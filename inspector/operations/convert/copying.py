"""Bytes from one local file to another, without passing through this process."""

import errno
import os
from typing import BinaryIO

from inspector.checkpoint.stored import StoredValues
from inspector.core.job import Job
from inspector.operations.convert.plan import Planned
from inspector.sources.local import LocalFile

_STEP_BYTES = 32 << 20
_OF_THE_OUTPUT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def place_of(planned: Planned) -> tuple[LocalFile, int] | None:
    """The file and offset at which the very bytes to be written lie."""
    values = planned.tensor.values
    is_verbatim = type(values) is StoredValues and values.is_plain and values.dtype == planned.dtype
    if is_verbatim and isinstance(values, StoredValues) and isinstance(values.file, LocalFile):
        return values.file, values.entry.offset
    return None


def copy(planned: Planned, target: BinaryIO, job: Job) -> bool:
    """False if the system will not, as between two disks. `target` is then where it was, to be written as usual."""
    if not hasattr(os, "copy_file_range") or not (place := place_of(planned)):
        return False
    (file, offset), start, done = place, target.tell(), 0
    target.flush()
    try:
        with file.path.open("rb", buffering=0) as opened:
            while done < planned.nbytes:
                length = min(planned.nbytes - done, _STEP_BYTES)
                if not (
                    count := os.copy_file_range(opened.fileno(), target.fileno(), length, offset + done, start + done)
                ):
                    return False
                done += count
                job.count(count)
    except OSError as error:
        if error.errno in _OF_THE_OUTPUT:
            raise
        return False
    file.confirm_unchanged()
    target.seek(start + done)
    return True
