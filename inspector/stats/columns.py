"""The columns of a chunk of floats that hold only zeros."""

import numpy as np

from inspector.core.dtypes import Array

_GROWTH = 8


def zero_columns(bits: Array, mask: int) -> Array | None:
    """For each matrix of a stack, whether each column is zero under `mask`. None if no column is.

    This is no second pass: the first row nearly always settles it, and later rows are read only where it has zeros.
    """
    first_rows = bits[:, 0] & mask
    if np.count_nonzero(first_rows) == first_rows.size:
        return None
    zero: Array = first_rows == 0
    matrices, columns = np.nonzero(zero)
    start = 1
    while start < bits.shape[1] and len(columns):
        alive = (bits[matrices, start : start * _GROWTH, columns] & mask).any(axis=1)
        zero[matrices[alive], columns[alive]] = False
        matrices, columns, start = matrices[~alive], columns[~alive], start * _GROWTH
    return zero if len(columns) else None
