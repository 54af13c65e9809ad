"""The compiled decoding loop."""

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
