"""A tensor's bytes in row-major order, a chunk at a time."""

import tempfile
from collections.abc import Iterator

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import windows
from inspector.core.dtypes import Array, DType
from inspector.core.torch_types import stored_bytes

_BAND_BYTES = 64 << 20


def row_major_bytes(tensor: Tensor, stored: DType) -> Iterator[memoryview]:
    spare: Array | None = None
    for chunk in row_major(tensor):
        if stored.name == "F4":
            # Two values share a byte, so an odd one waits for the next chunk.
            chunk = chunk.reshape(-1) if spare is None else np.concatenate([spare, chunk.reshape(-1)])
            chunk, spare = np.split(chunk, [len(chunk) // 2 * 2])
        yield stored_bytes(chunk, stored).data


def row_major(tensor: Tensor) -> Iterator[Array]:
    shape, numpy = tensor.shape, tensor.full.dtype.numpy
    order = [axis for axis in tensor.values.pace().order if shape[axis] > 1]
    if order == sorted(order) or not tensor.count:
        yield from (chunk for _, chunk in tensor.chunks())
        return
    # Stored in another order. Reading it row by row would fetch the same bytes over and over.
    whole = windows.whole(shape)
    with tempfile.TemporaryFile() as scratch:
        if tensor.count * numpy.itemsize <= _BAND_BYTES:
            array = np.empty(shape, numpy)
        else:
            # Written out first, because a full disk under a sparse mapping kills the process.
            for _ in range(0, tensor.count * numpy.itemsize, 1 << 20):
                scratch.write(bytes(1 << 20))
            array = np.memmap(scratch, numpy, "r+", shape=shape)
        for window, chunk in tensor.chunks():
            array[windows.position(window, whole)] = chunk
        for window in windows.split(whole, 1 << 20, range(len(shape))):
            tensor.job.check()
            yield array[windows.position(window, whole)]
