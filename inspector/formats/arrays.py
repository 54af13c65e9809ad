"""A NumPy array as a descriptor, whether a `.npy` header or a pickle describes it."""

import math
from typing import Any

import numpy as np

from inspector.core import dtypes
from inspector.core.manifest import Entry, Shape
from inspector.errors import FormatError
from inspector.formats import checks


def array_entry(name: str, file: str, numpy: np.dtype[Any], shape: Shape, fortran: bool) -> Entry:
    """For an array at offset 0."""
    if not checks.is_shape(shape):
        raise FormatError(f"{name} in {file} has a malformed shape. Save the file again.")
    # NumPy saves a bfloat16 array as two anonymous bytes a value.
    dtype = dtypes.DTYPES["BF16"] if numpy == np.dtype("V2") else dtypes.from_numpy(numpy)
    problem = None
    if not dtype:
        dtype = dtypes.unknown("object" if numpy.hasobject else numpy.str)
        problem = "it holds pickled objects, none of them an array." if numpy.hasobject else "it does not hold numbers."
        problem += " Save it with a numeric dtype."
    strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape))) if fortran else None
    nbytes = 0 if numpy.hasobject else numpy.itemsize * math.prod(shape)
    return Entry(name, dtype, tuple(shape), file, 0, nbytes, strides, numpy.byteorder == ">", problem=problem)
