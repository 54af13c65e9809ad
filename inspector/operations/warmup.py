"""Compiles every kernel into Numba's cache, so that no user waits for it. The Docker image runs this module."""

import numpy as np


def compile_kernels() -> None:
    from inspector.operations.diff.values import kernels as comparing
    from inspector.quant import kernels as decoding
    from inspector.stats import kernels as counting
    from inspector.stats import line_kernels

    floats, counts = np.ones((1, 8), np.float32), np.zeros(1 << 16, np.uint32)
    counting.count_pairs(np.zeros(1, np.uint64), counts)
    counting.describe(floats[0], counts)
    counting.count_distinct(counts[:1], np.zeros((1 << 16, 2), np.uint32))
    for table in (counts, counts.astype(np.int64)):
        counting.in_use(table, np.zeros(8, np.uint16), floats[0])
    for kind in (np.uint8, np.uint16, np.uint32):
        counting.line_peaks(floats.astype(kind), 1, np.empty(1, kind), floats.astype(kind))
    for kind in (np.uint16, np.uint32):
        for sums in (line_kernels.row_sums, line_kernels.column_sums):
            sums(floats.astype(kind), *np.zeros((3, 8)), np.zeros(8, np.int32))
    for weights in (None, np.ones(8, np.int64)):
        counting.digest(floats[0], weights, 8, np.zeros(2, np.int64), np.zeros(1))
    decoding.decode(np.zeros((1, 8), np.uint8), floats[0], floats, floats, np.array([8]), floats.copy())
    for first in (floats, floats.astype(np.uint16)):
        for second in (floats, floats.astype(np.uint16)):
            comparing.row_sums(first, second, 0.0, 0.0, np.empty((1, 8)))


if __name__ == "__main__":
    compile_kernels()
