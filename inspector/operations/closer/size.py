"""A tensor's largest magnitude and its norm: the first pass of a look that needs several."""

import math
from dataclasses import dataclass

import numpy as np

from inspector.checkpoint.tensor import Tensor
from inspector.core import dtypes, words
from inspector.core.windows import Window
from inspector.errors import UsageError
from inspector.operations.closer.single import OfOneTensor, Plain, named, reduced

_PIECE = 1 << 16


@dataclass
class Size(Plain):
    """Of the finite values."""

    largest: float = 0.0
    l2: float = 0.0
    not_finite: int = 0

    def merge(self, other: "Size") -> None:
        self.largest, self.l2 = max(self.largest, other.largest), math.hypot(self.l2, other.l2)
        self.not_finite += other.not_finite


class _Sizing(OfOneTensor[None, Size, Size]):
    result = Size
    label = "Reading {size} of {subjects}"

    def examine(self, window: Window) -> Size:
        values, size = self.values.read(window, self.job).ravel("K"), Size()
        for start in range(0, len(values), _PIECE):
            piece = np.abs(dtypes.to_real(values[start : start + _PIECE]).astype(np.float64))
            finite = piece if np.isfinite(piece.max()) else piece[np.isfinite(piece)]
            largest = float(finite.max(initial=0))
            l2 = largest * math.sqrt(np.square(finite / (largest or 1)).sum())
            size.merge(Size(largest, l2, len(piece) - len(finite)))
        return size

    def finish(self, merged: Size) -> Size:
        return merged


def size_of(tensor: Tensor) -> Size:
    return reduced(_Sizing, tensor, None)


def finite_size_of(tensor: Tensor, wanted: str) -> Size:
    size = size_of(tensor)
    if size.not_finite:
        raise UsageError(
            f"{named(tensor)} has {words.plural(size.not_finite, 'NaN or Inf value')}, so it has no {wanted}. "
            "Its statistics say where they are; take a slice without them."
        )
    return size
