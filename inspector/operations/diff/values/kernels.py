"""The compiled comparing loop."""

from typing import Any

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.native.compiler import kernel, part


@part
def _widened(value: Any) -> Any:
    """A uint16 holds the bits of a bfloat16, which are the top half of a float32."""
    if isinstance(value, np.uint16):
        return np.float64(np.uint32(np.uint32(value) << np.uint32(16)).view(np.float32))
    return np.float64(value)


@kernel(fastmath={"reassoc", "contract"})
def row_sums(a: Array, b: Array, relative: float, absolute: float, out: Array) -> None:
    """For each row of two float32 or bfloat16 matrices, in float64, the columns that `measure` names."""
    for row in range(a.shape[0]):
        first, second = a[row], b[row]
        squares = b_squares = products = shift = errors = changed = beyond = 0.0
        zeros = 0
        widest = np.int64(0)
        for column in range(first.size):
            x, y = _widened(first[column]), _widened(second[column])
            step = y - x
            squares += x * x
            b_squares += y * y
            products += x * y
            shift += step
            errors += step * step
            changed += 1.0 if step != 0 else 0.0
            beyond += 1.0 if abs(step) > relative * abs(x) + absolute else 0.0
            zeros += y == 0
            # As integers, which sort the same and let the loop vectorise.
            widest = max(widest, np.float64(abs(step)).view(np.int64))
        # One by one, because assigning a whole row takes three seconds to compile.
        largest = np.int64(widest).view(np.float64)
        sums = squares, b_squares, products, shift, errors, changed, beyond, np.float64(zeros), largest
        for place in range(len(sums)):
            out[row, place] = sums[place]
