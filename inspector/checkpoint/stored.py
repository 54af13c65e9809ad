"""Windows of a stored tensor, from as few and as short byte ranges as its strides allow."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from inspector.core import dtypes, processor, words
from inspector.core.bytefile import ByteFile
from inspector.core.dtypes import Array, DType
from inspector.core.job import Job
from inspector.core.manifest import Entry, Shape
from inspector.core.windows import Pace, Window, count_of, position, shape_of, tiles
from inspector.errors import FormatError

MERGED_GAP_BYTES = 64 << 10
"""Reading through a gap this small costs less than another request."""


def nameless(entry: Entry) -> tuple[object, ...]:
    """Where its bytes lie in a file and how they are read. Values inside a header have only their name for a place."""
    _, dtype, shape, _, *rest, pieces = entry
    if pieces:
        return dtype, shape, *((each.origin, each.entry.file, nameless(each.entry), each.locator) for each in pieces)
    return entry.name if entry.container and not entry.container.span() else None, dtype, shape, *rest


def is_plain(entry: Entry) -> bool:
    """Whether its bytes are those of a row-major array."""
    is_changed = entry.dtype.unpack or entry.big_endian or entry.negated or entry.conjugated
    return not (is_changed or entry.strides or entry.problem)


def bytes_of(dense: Array) -> memoryview:
    return dense.ravel().view(np.uint8).data


@dataclass(frozen=True, repr=False)
class StoredValues:
    entry: Entry
    file: ByteFile

    def __repr__(self) -> str:
        return f"StoredValues{nameless(self.entry)}"

    @property
    def shape(self) -> Shape:
        return self.entry.shape

    @property
    def dtype(self) -> DType:
        return dtypes.F32 if self.entry.dtype.is_block_quantised else self.entry.dtype

    def pace(self) -> Pace:
        axes, strides = range(len(self.shape)), self.entry.strides
        order = axes if strides is None else sorted(axes, key=lambda axis: -strides[axis])
        return Pace(self.file.link.workers, self._chunk_values(), tuple(order))

    def read(self, window: Window, job: Job) -> Array:
        if self.entry.problem:
            raise FormatError(f"{self.entry.name} cannot be read: {self.entry.problem}")
        if not (count := count_of(window)):
            return np.empty(shape_of(window), self.dtype.numpy)
        if count == self.entry.numel <= self._chunk_values() and self.entry.strides is None:
            return self._read_flat(0, count, job).reshape(self.shape)
        tile = self._tile(window)
        if tile == shape_of(window):
            values = self._read_piece(window, job)
            # A sparse view would keep the whole range alive, and an expanded one aliases itself.
            return values if values.flags.c_contiguous or values.flags.f_contiguous else values.copy()
        values = np.empty(shape_of(window), self.dtype.numpy)

        def place(piece: Window) -> None:
            values[position(piece, window)] = self._read_piece(piece, job)

        for _ in job.map(place, tiles(window, tile, self.pace().order), self.file.link.workers):
            pass
        return values

    def fill(self, target: Array, window: Window, job: Job) -> None:
        """Reads into an array of the window's shape. Whole plain rows go straight there, which spares a copy."""
        is_rows = target.shape[1:] == self.entry.shape[1:] and window and window[0].step == 1
        if not (is_plain(self.entry) and is_rows and target.flags.c_contiguous):
            target[...] = self.read(window, job)
            return
        self._read_bytes(window[0].start * (target.nbytes // len(target)), bytes_of(target), job)

    def flow(self, window: Window, job: Job) -> Iterator[Array] | None:
        entry, dtype, count = self.entry, self.entry.dtype, count_of(window)
        is_changed = entry.big_endian or entry.negated or entry.conjugated or entry.strides or entry.problem
        if is_changed or self.file.link.waits or job.is_limited or (dtype.unpack and not dtype.is_block_quantised):
            return None
        first, last = self._ends(window)
        is_unbroken = last - first + 1 == count and not first % dtype.block_values and not count % dtype.block_values
        return self._flow(dtype.nbytes(first), dtype.nbytes(count), job) if is_unbroken else None

    def _flow(self, offset: int, length: int, job: Job) -> Iterator[Array]:
        dtype = self.entry.dtype
        data = np.empty(dtype.nbytes(processor.piece_bytes() // dtype.numpy.itemsize), np.uint8)
        for filled in self.file.stream(self.entry.offset + offset, length, data.data, job):
            if filled < min(length, len(data)):
                raise self._truncated()
            length -= filled
            yield dtype.unpack(data[:filled]) if dtype.unpack else data[:filled].view(dtype.numpy)

    def _read_bytes(self, offset: int, buffer: memoryview, job: Job) -> None:
        if self.file.read_into(self.entry.offset + offset, buffer, job) < len(buffer):
            raise self._truncated()

    def _truncated(self) -> FormatError:
        entry = self.entry
        return FormatError(
            f"{entry.file} is truncated: it ends before the {words.size(entry.nbytes)} of {entry.name} do. "
            "Download it again."
        )

    def _chunk_values(self) -> int:
        return max(self.file.link.chunk_bytes // self.dtype.numpy.itemsize, 1)

    def _strides(self) -> Shape:
        if self.entry.strides is not None:
            return self.entry.strides
        strides, stride = [], 1
        for length in reversed(self.shape):
            strides.append(stride)
            stride *= length
        return tuple(reversed(strides))

    def _tile(self, window: Window) -> Shape:
        """The largest part of `window` that one range covers, growing from the innermost axis outwards."""
        steps = [stride * axis.step for stride, axis in zip(self._strides(), window, strict=True)]
        widest_gap = MERGED_GAP_BYTES * 8 / self.entry.dtype.bits
        tile, span = [1] * len(window), 1
        for axis in sorted(range(len(window)), key=steps.__getitem__):
            length, step = len(window[axis]), steps[axis]
            if length == 1:
                continue
            if step - span > widest_gap:
                break
            tile[axis] = min(length, (self._chunk_values() - span) // step + 1) if step else length
            span += (tile[axis] - 1) * step
            if tile[axis] < length:
                break
        return tuple(tile)

    def _ends(self, window: Window) -> tuple[int, int]:
        """Where its first and its last value lie in storage."""
        axes = list(zip(window, self._strides(), strict=True))
        return sum(axis[0] * stride for axis, stride in axes), sum(axis[-1] * stride for axis, stride in axes)

    def _read_piece(self, piece: Window, job: Job) -> Array:
        strides, (first, last) = self._strides(), self._ends(piece)
        flat = self._read_flat(first, last + 1, job)
        steps = [
            axis.step * stride * flat.itemsize if len(axis) > 1 else 0
            for axis, stride in zip(piece, strides, strict=True)
        ]
        return np.ndarray(shape_of(piece), flat.dtype, flat.view(np.uint8), strides=steps)

    def _read_flat(self, start: int, stop: int, job: Job) -> Array:
        entry, dtype = self.entry, self.entry.dtype
        first_block, skipped = divmod(start, dtype.block_values)
        blocks = -(-stop // dtype.block_values) - first_block
        data = np.empty(blocks * dtype.block_bytes, np.uint8)
        offset = first_block * dtype.block_bytes
        # The last block of a bit-packed tensor may be stored only in part.
        wanted = len(data) if dtype.is_block_quantised else dtype.nbytes(stop) - offset
        self._read_bytes(offset, data.data[:wanted], job)
        if dtype.unpack:
            return dtype.unpack(data)[skipped : skipped + stop - start]
        values = data.view(dtype.numpy)
        if entry.big_endian:
            values.view(f"u{values.itemsize // (2 if dtype.kind == 'complex' else 1)}").byteswap(inplace=True)
        if entry.conjugated and dtype.kind == "complex":
            np.conjugate(values, out=values)
        return np.negative(values, out=values) if entry.negated and dtype.kind != "bool" else values
