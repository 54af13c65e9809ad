"""Compiles every loop into the cache, so that no user waits for it. The Docker image runs this module."""

import numpy as np

from inspector.core.native.loop import Loop
from inspector.formats.gguf.blocks import COMPILED
from inspector.stats import dealt


def compile_kernels() -> None:
    _statistics()
    _decoding()
    _comparing()


def _statistics() -> None:
    module = "inspector.stats.kernels"
    floats, counts, wholes = np.ones((1, 8), np.float32), np.zeros(1 << 16, np.uint32), np.ones(8, np.int64)
    Loop(module, "count_pairs")(np.zeros(1, np.uint64), counts)
    Loop(module, "add_margins")(counts.reshape(256, 256), counts[:256].copy())
    Loop(module, "describe")(floats[0], counts, np.zeros(8))
    Loop(module, "count_distinct")(counts[:1], np.zeros((1 << 16, 2), np.uint32), 0)
    Loop(module, "digest")(floats[0], wholes[:0], wholes[:1].copy(), wholes[:1], np.zeros(1), *np.zeros((2, 4)))
    dealt.describe([np.arange(64, dtype=np.float32)], 0, 0)
    for table in (counts, counts.astype(np.int64)):
        Loop(module, "in_use")(table, np.zeros(0, np.uint16), floats[0], floats[0], wholes)
    for kind in (np.uint8, np.uint16, np.uint32):
        Loop(module, "line_peaks")(floats.astype(kind), 1, np.empty(1, kind), floats.astype(kind))
    for kind in (np.uint16, np.uint32):
        for name in ("row_sums", "column_sums"):
            Loop("inspector.stats.line_kernels", name)(floats.astype(kind), *np.zeros((3, 8)), np.zeros(8, np.int32))


def _decoding() -> None:
    nothing, no_bytes = np.zeros((0, 0), np.float32), np.zeros((0, 0), np.uint8)
    levels, ends = np.zeros(0, np.float32), np.zeros(0, np.int64)
    Loop("inspector.quant.kernels", "decode")(no_bytes, levels, nothing, nothing, ends, nothing)
    Loop("inspector.quant.kernels", "count_in_blocks")(no_bytes, ends, ends, np.zeros((0, 0, 256), np.uint32))
    for name, _, _ in COMPILED.values():
        Loop("inspector.formats.gguf.kernels", name.lower())(no_bytes, nothing)


def _comparing() -> None:
    module, sides = "inspector.operations.diff.values.kernels", (np.zeros((0, 0), "f"), np.zeros((0, 0), np.uint16))
    words = np.zeros(0, np.int32)
    for first in sides:
        for second in sides:
            Loop(module, "row_sums")(first, second, 0.0, 0.0, np.empty((0, 0)))
        Loop(module, "sift")(first, sides[0], sides[0], np.zeros(3, "f"), np.zeros((0, 0), np.uint8), words, words)
    Loop(module, "block_steps")(words, 32, 32, 0.0, 0.0, 0.0, words)


if __name__ == "__main__":
    compile_kernels()
