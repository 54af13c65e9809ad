"""A compressed tar has no ranges, so it is unpacked whole into a temporary file that has no name."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from typing import Any

from inspector.core import limits, words
from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.errors import FormatError, LimitError
from inspector.sources.spool import SpooledFile
from inspector.sources.tar import members
from inspector.sources.tar.members import Index, Stream

PUBLIC_BYTES = 1 << 30
_MOST_PADDING = 16 << 20
_FETCH_BYTES = 4 << 20
_OPENERS: dict[bytes, Callable[[Any], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def unpacked(file: ByteFile, head: bytes, public: bool, job: Job) -> tuple[ByteFile, Index] | None:
    """None unless `file` is a compressed tar."""
    opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)
    if not opener:
        return None
    limit, size = PUBLIC_BYTES if public else limits.DECOMPRESSED_BYTES, file.size(job)

    def enforce(nbytes: int) -> None:
        if nbytes > limit:
            raise LimitError(
                f"{file.name} is compressed, and unpacks to more than the limit of {words.size(limit)}. "
                "Unpack it first, or make a plain tar, which has no limit."
            )

    def read(offset: int, length: int) -> bytes:
        enforce(offset + length)
        return copy.read(offset, length, job)

    enforce(size)
    job.log(f"{file.name} is compressed, so all its {words.size(size)} have to be read")
    copy = SpooledFile(file.name, _Unpacker(file, opener, job).pull)
    with job.phase(f"Unpacking {file.name}", size):
        if not members.is_tar(read(0, members.BLOCK_BYTES)):
            return None
        index = members.index(file.name, read)
        # The checksum comes last, after some padding.
        if copy.read(index.end + _MOST_PADDING, 1, job):
            raise FormatError(f"{file.name} goes on after the end of its tar. Unpack it first.")
    return copy, index


class _Unpacker:
    """It is used up while the archive is opened, so no other job meets it."""

    def __init__(self, file: ByteFile, opener: Callable[[Any], io.BufferedIOBase], job: Job) -> None:
        self._file, self._job = file, job
        self._start, self._fetched = 0, b""
        self._stream = opener(Stream(self._read))

    def pull(self, position: int, wanted: int, job: Job) -> bytes:
        try:
            return self._stream.read1(max(wanted, 1 << 16))
        except EOFError:
            raise FormatError(f"{self._file.name} is truncated. Download it again.") from None
        except (OSError, zlib.error, lzma.LZMAError):
            raise FormatError(f"{self._file.name} has damaged compressed data. Download it again.") from None

    def _read(self, offset: int, length: int) -> bytes:
        """The decompressors ask for a few kilobytes at a time."""
        held = self._start + len(self._fetched)
        if offset + length > held and (left := self._file.size(self._job) - held) > 0:
            more = self._file.read(held, min(left, _FETCH_BYTES), self._job)
            self._start, self._fetched = offset, self._fetched[offset - self._start :] + more
        return self._fetched[offset - self._start : offset - self._start + length]
