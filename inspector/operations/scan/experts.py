"""What the rows of a stacked tensor tell of each of its experts."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.core.windows import Window


def peaks(row_peaks: Array) -> Array:
    """The largest magnitude in each expert: Inf if it holds NaN or Inf, and -1 if none of it was read."""
    largest = row_peaks.max(axis=1)
    return np.where(np.isnan(largest), np.inf, largest)


def twins(
    row_peaks: Array, firsts: Sequence[tuple[Window, Array]], read: Sequence[Window], width: int
) -> tuple[Shape, ...]:
    """Groups of experts, read whole, that agree in the largest magnitude and the first value of every row.

    The magnitudes alone would not do: with few levels and one scale they are all the same.
    """
    first_column, counts = np.zeros(row_peaks.shape), np.zeros(len(row_peaks), np.int64)
    with np.errstate(invalid="ignore"):
        for window, values in firsts:
            first_column[windows.position(window, windows.whole(row_peaks.shape))] = values
    for experts, *inner in read:
        counts[experts.start : experts.stop] += windows.count_of(tuple(inner))
    largest, groups = peaks(row_peaks), defaultdict(list)
    for expert in np.flatnonzero((counts == row_peaks.shape[1] * width) & (largest > 0) & (largest < np.inf)).tolist():
        groups[hashlib.blake2b(row_peaks[expert].tobytes() + first_column[expert].tobytes()).digest()].append(expert)
    return tuple(tuple(group) for group in groups.values() if len(group) > 1)
