"""Header bytes for the parsers: read ahead, remembered, and cached by the file's pinned identity.

The cache holds the bytes a parser asked for, not what it made of them. So one cache serves every format,
and no entry goes stale when a parser changes.
"""

import struct
from bisect import bisect_right, insort

from inspector.core.bytefile import ByteFile
from inspector.core.job import Job
from inspector.sources.cache import Cache

FIRST_READ_BYTES = 32 << 10
_SIZE = struct.Struct("<Q")
_BLOCK = struct.Struct("<QQ")


class HeaderReader:
    def __init__(self, file: ByteFile, cache: Cache, job: Job, first_read: int = FIRST_READ_BYTES) -> None:
        self.name = file.name
        self.file = file
        self.job = job
        self._starts: list[int] = []
        self._blocks: dict[int, bytes] = {}
        self._unsaved = False
        self._slot = cache.slot("header", [file], job)
        if stored := self._slot.get():
            self.size = self._restore(stored)
        else:
            self._fetch(0, first_read)
            self.size = file.size(job)

    def read(self, offset: int, length: int, ahead: int = 0) -> bytes:
        """Short only at the end of the file. If a request is needed, it asks for at least `ahead` bytes."""
        stop = min(offset + length, self.size)
        parts = []
        while offset < stop:
            following = bisect_right(self._starts, offset)
            start = self._starts[following - 1] if following else 0
            part = self._blocks.get(start, b"")[offset - start : stop - start]
            if not part:
                gap_end = self._starts[following] if following < len(self._starts) else self.size
                part = self._fetch(offset, min(max(stop, offset + ahead), gap_end) - offset)[: stop - offset]
                if not part:
                    break
            parts.append(part)
            offset += len(part)
        return b"".join(parts)

    def save(self) -> None:
        if self._slot.key and self._unsaved:
            blocks = (_BLOCK.pack(start, len(data)) + data for start, data in self._blocks.items())
            self._slot.put(_SIZE.pack(self.size) + b"".join(blocks))
            self._unsaved = False

    def _fetch(self, offset: int, length: int) -> bytes:
        data = self.file.peek(offset, length, self.job)
        if data:
            insort(self._starts, offset)
            self._blocks[offset] = data
            self._unsaved = True
        return data

    def _restore(self, stored: bytes) -> int:
        position = _SIZE.size
        while position < len(stored):
            start, length = _BLOCK.unpack_from(stored, position)
            position += _BLOCK.size + length
            self._blocks[start] = stored[position - length : position]
        self._starts = sorted(self._blocks)
        return int(_SIZE.unpack_from(stored)[0])
