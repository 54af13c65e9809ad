"""The chunks of HDF5 and zarr: a regular grid of full-sized blocks, each compressed on its own."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from inspector.core import optional
from inspector.core.bytefile import ByteFile, MemoryFile
from inspector.core.job import Job
from inspector.core.manifest import Entry, Piece, Shape
from inspector.errors import FormatError
from inspector.sources.spool import Pull

CODECS = ("zstd", "zlib", "gzip")
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Chunk:
    """Compressed bytes: a range of a file, or of `held` where an index holds them itself under `key`."""

    codec: str
    offset: int
    length: int
    key: str = ""
    held: bytes | None = field(default=None, repr=False, compare=False)

    def span(self) -> tuple[int, int]:
        return (0, 0) if self.held is not None else (self.offset, self.offset + self.length)

    def decoder(self, file: ByteFile) -> Pull:
        source = _Compressed(self, file if self.held is None else MemoryFile(file.name, self.held))
        return _Zstd(source).pull if self.codec == "zstd" else _Zlib(source).pull


class _Compressed:
    job: Job

    def __init__(self, chunk: Chunk, file: ByteFile) -> None:
        self._file, self._position, self._stop = file, chunk.offset, chunk.offset + chunk.length

    def read(self, size: int) -> bytes:
        data = self._file.read(self._position, min(size, self._stop - self._position), self.job)
        self._position += len(data)
        return data

    def damaged(self) -> FormatError:
        return FormatError(f"{self._file.name} has damaged compressed data. Copy or download it again.")


class _Zstd:
    def __init__(self, source: _Compressed) -> None:
        self._zstandard = optional.require("zstandard", "orbax", "Reading Orbax's compressed chunks")
        self._source = source
        self._stream = self._zstandard.ZstdDecompressor().stream_reader(source, read_size=_READ_BYTES // 8)

    def pull(self, position: int, wanted: int, job: Job) -> bytes:
        self._source.job = job
        try:
            # One read of the file at most, so that nothing is lost if that read fails.
            return bytes(self._stream.read1(_READ_BYTES))
        except self._zstandard.ZstdError:
            raise self._source.damaged() from None


class _Zlib:
    def __init__(self, source: _Compressed) -> None:
        self._source = source
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With either header, zlib's or gzip's.

    def pull(self, position: int, wanted: int, job: Job) -> bytes:
        self._source.job = job
        while not self._stream.eof:
            data = self._stream.unconsumed_tail or self._source.read(_READ_BYTES)
            try:
                inflated = self._stream.decompress(data, _READ_BYTES)
            except zlib.error:
                raise self._source.damaged() from None
            if inflated or not data:
                return inflated
        return b""


def piece(stored: Entry, origin: Shape, block: Shape, fortran: bool = False) -> Piece:
    """`stored` has the whole tensor's shape and the chunk's place. At the far edges, part of a block is padding."""
    shape = tuple(
        max(min(size, whole - start), 0) for size, whole, start in zip(block, stored.shape, origin, strict=True)
    )
    strides = tuple(math.prod(block[:axis] if fortran else block[axis + 1 :]) for axis in range(len(block)))
    is_dense = not fortran and shape[1:] == block[1:]
    nbytes = stored.dtype.nbytes(math.prod(shape))
    return Piece(origin, stored._replace(shape=shape, nbytes=nbytes, strides=None if is_dense else strides))


def joined(whole: Entry, pieces: Iterable[Piece]) -> Entry:
    from inspector.formats.split import joining  # Late, because that package imports the table of formats.

    return joining.joined(whole.name, whole.dtype, whole.shape, pieces, whole.file)
