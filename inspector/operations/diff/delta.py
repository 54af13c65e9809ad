"""The difference of a pair as a tensor of its own, and its leading singular values."""

from dataclasses import replace

import numpy as np

from inspector.checkpoint.tensor import Tensor, TensorInfo
from inspector.core import dtypes, words
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.views import as_float64
from inspector.core.windows import Values, Window
from inspector.errors import LimitError, UsageError
from inspector.operations.closer import spectrum
from inspector.operations.diff.operand import Computed, Match, Operand

_MOST_VALUES = 1 << 27
"""A delta is kept while its singular values are found, and this bounds the copy at 512 MiB."""


def as_tensor(operand: Operand, job: Job, values: Values | None = None, name: str | None = None) -> Tensor:
    """With no files, so that nothing about it is cached under the stored tensor's name."""
    values = values or operand.values
    info = TensorInfo(name or operand.name, values.shape, values.dtype.name, operand.nbytes, operand.tensor.file)
    return Tensor(info, values, (), (), operand.tensor.cache, job)


def difference(match: Match, job: Job) -> Tensor:
    """B - A, in A's layout."""
    if match.a.shape != match.b.shape:
        raise UsageError(
            f"The shapes {words.shape(match.a.shape)} and {words.shape(match.b.shape)} differ, so there is no delta."
        )

    def subtract(values: Array, window: Window, job: Job) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(as_float64(match.b.values.read(window, job)) - as_float64(values), np.float32)

    tensor = as_tensor(match.a, job, Computed(match.a.values, subtract, dtypes.F32), f"{match.a.name}.delta")
    return replace(tensor, info=tensor.info._replace(nbytes=match.a.nbytes + match.b.nbytes))


def singular_values(match: Match, count: int, job: Job) -> tuple[float, ...]:
    if match.a.count > _MOST_VALUES:
        raise LimitError(
            f"{match.a.name} has over {_MOST_VALUES:,} values, the limit for singular values. Export its delta."
        )
    return spectrum.of_finite_values(difference(match, job), count)
