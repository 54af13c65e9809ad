"""Holds the pieces of `.distcp` files to their CRCs, from the values that a scan reads anyway."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from zlib_ng.zlib_ng import crc32

from inspector.checkpoint.pieced import PiecedValues
from inspector.checkpoint.stored import bytes_of
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.manifest import Entry
from inspector.core.windows import Window, flat_start
from inspector.errors import FormatError
from inspector.formats.pytorch import blobs
from inspector.operations.scan import crc


@dataclass(frozen=True, repr=False, eq=False)
class SummedPieces(PiecedValues):
    """A piece is judged once each of its values has been read, so none may be read twice."""

    spoilt: set[str] = field(default_factory=set)
    """The files in which a piece has failed."""
    _read: dict[int, list[crc.Stretch]] = field(default_factory=lambda: defaultdict(list))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def _fill_behind(self, entry: Entry, front: bytes, values: memoryview, job: Job) -> bool:
        trailer = bytearray(blobs.TRAILER_BYTES)
        if not self.files[entry.file].read_behind(entry.offset, front, values, job, trailer):
            return False
        if not blobs.vouches_for(trailer, crc32(values)):
            self._judge_by_directory(entry, job)
        return True

    def _fill(self, number: int, target: Array, inside: Window, job: Job) -> None:
        super()._fill(number, target, inside, job)
        piece, stored = self.entry.pieces[number], self._stored(number, job)
        if not isinstance(piece.locator, blobs.Blob):
            return
        # Values that do not lie in the file as they do here give a wrong sum, and the directory then decides.
        start, size = flat_start(inside, stored.shape) * target.itemsize, stored.entry.numel * target.itemsize
        stretch = crc.Stretch(start, start + target.nbytes, crc32(bytes_of(np.ascontiguousarray(target))))
        with self._lock:
            (read := self._read[number]).append(stretch)
            if sum(each.stop - each.start for each in read) < size:
                return
        trailer = stored.file.read(stored.entry.offset + size, blobs.TRAILER_BYTES, job)
        if not blobs.vouches_for(trailer, crc.joined(read)[0].crc):
            self._judge_by_directory(piece.entry, job)

    def _judge_by_directory(self, piece: Entry, job: Job) -> None:
        """Reads the piece again, as a loader would."""
        file = self.files[piece.file]
        try:
            member = blobs.values_member(piece, file, job)
            if member and crc.of_whole(member.open(file), member.size, (), job) != member.crc:
                self.spoilt.add(piece.file)
        except FormatError:
            self.spoilt.add(piece.file)
