"""The compiled loops over quantised codes."""

from inspector.core.dtypes import Array
from inspector.core.native.compiler import kernel


@kernel
def decode(codes: Array, levels: Array, scales: Array, zeros: Array, ends: Array, out: Array) -> None:
    """Each row is a few runs of columns, which end at `ends`; a run shares one scale and one zero."""
    for row in range(codes.shape[0]):
        start = 0
        for run in range(ends.size):
            scale, zero = scales[row, run], zeros[row, run]
            source, target = codes[row, start : ends[run]], out[row, start : ends[run]]
            for column in range(source.size):
                target[column] = (levels[source[column]] - zero) * scale
            start = ends[run]


@kernel
def count_in_blocks(codes: Array, bands: Array, ends: Array, counts: Array) -> None:
    """Adds each code to `counts[band, run, code]`. `bands` gives each row's band, and the runs end at `ends`."""
    for row in range(codes.shape[0]):
        start = 0
        for run in range(ends.size):
            source, table = codes[row, start : ends[run]], counts[bands[row], run]
            for column in range(source.size):
                table[source[column]] += 1
            start = ends[run]
