"""A tensor as llama.cpp's debug callback prints it, so that the two can lie side by side."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes, windows
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.operations.trace.log import EDGE, shown_indices
from inspector.stats.result import Stats

_MOST_OUTER = 64


def lines(name: str, dtype: str, shape: Shape, row_at: Callable[[Shape, slice], Array], total: float) -> Iterator[str]:
    """`row_at` gives part of the last axis at an index of the others. Axes beyond four fold into the outermost."""
    padded = (1,) * (4 - len(shape)) + shape
    four = (math.prod(padded[:-3]), *padded[-3:])
    yield f"{name} = ({dtype.lower()}) = {{{', '.join(map(str, four[::-1]))}}}"
    outer, planes, rows, _ = shown_indices(four)
    ends = [slice(EDGE), slice(-EDGE, None)] if four[3] > 2 * EDGE else [slice(None)]
    for block in outer[: _MOST_OUTER if math.prod(four) else 0]:
        yield "    ["
        for plane in _with_gap(planes, four[1]):
            if plane is None:
                yield "        ..., "
                continue
            yield "        ["
            for row in _with_gap(rows, four[2]):
                if row is None:
                    yield "            ..., "
                    continue
                index = windows.unravel((block * four[1] + plane) * four[2] + row, shape[:-1])
                parts = (
                    ", ".join(f"{value:12.4f}" for value in dtypes.to_real(row_at(index, end)).reshape(-1).tolist())
                    for end in ends
                )
                yield f"            [{',    ..., '.join(parts)}  ],"
            yield "        ],"
        yield "    ]"
    yield from ["    ..."] * (len(outer) > _MOST_OUTER)
    yield f"    sum = {total:f}"


def _with_gap(indices: Sequence[int], length: int) -> list[int | None]:
    return list(indices) if len(indices) == length else [*indices[:EDGE], None, *indices[EDGE:]]


def of_array(name: str, values: Array) -> Iterator[str]:
    dtype, rows = dtypes.from_numpy(values.dtype), values.reshape(values.shape or (1,))
    return lines(
        name,
        str(dtype),
        values.shape,
        lambda index, end: rows[index][end],
        float(dtypes.to_real(values).sum(dtype=float)),
    )


def of_tensor(tensor: Tensor, stats: Stats) -> Iterator[str]:
    total = (stats.mean or 0) * stats.finite
    if stats.nan or stats.inf:
        with np.errstate(invalid="ignore"):
            total = sum(float(dtypes.to_real(chunk).sum(dtype=float)) for _, chunk in tensor.chunks())
    rows = tensor if tensor.shape else tensor[None]
    return lines(tensor.name, tensor.dtype, tensor.shape, lambda index, end: rows[(*index, end)].numpy(), total)
