"""The values at the edges of a tensor that llama.cpp's debug callback would print."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes, windows
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.operations.trace.log import EDGE, shown_indices
from inspector.stats.result import Stats

_MOST_OUTER = 64


@dataclass(frozen=True)
class Edges:
    """`shape` has four axes; further ones fold into the outermost. Each of `rows` is whole, or its two ends."""

    name: str
    dtype: str
    shape: Shape
    rows: Mapping[Shape, list[Array]]
    total: float


def of_array(name: str, values: Array) -> Edges:
    total = float(dtypes.to_real(values).sum(dtype=float))
    return _edges(name, str(dtypes.from_numpy(values.dtype)), values.shape, np.atleast_1d(values).__getitem__, total)


def of_tensor(tensor: Tensor, stats: Stats) -> Edges:
    total = (stats.mean or 0) * stats.finite
    if stats.nan or stats.inf:
        with np.errstate(invalid="ignore"):
            total = sum(float(dtypes.to_real(chunk).sum(dtype=float)) for _, chunk in tensor.chunks())
    rows = tensor if tensor.shape else tensor[None]
    return _edges(tensor.name, tensor.dtype, tensor.shape, lambda key: rows[key].numpy(), total)


def _edges(
    name: str, dtype: str, shape: Shape, read: Callable[[tuple[int | slice, ...]], Array], total: float
) -> Edges:
    padded = (1,) * (4 - len(shape)) + shape
    four = (math.prod(padded[:-3]), *padded[-3:])
    outer, planes, shown, _ = shown_indices(four)
    ends = [slice(EDGE), slice(-EDGE, None)] if four[3] > 2 * EDGE else [slice(None)]
    rows: dict[Shape, list[Array]] = {}
    for block, plane, row in product(outer[: _MOST_OUTER if four[3] else 0], planes, shown):
        index = windows.unravel((block * four[1] + plane) * four[2] + row, shape[:-1])
        rows[block, plane, row] = [dtypes.to_real(read((*index, end))).reshape(-1) for end in ends]
    return Edges(name, dtype, four, rows, total)
