"""The difference of a pair as a tensor of its own, and its leading singular values."""

from dataclasses import replace

import numpy as np

from inspector.checkpoint.tensor import Tensor, TensorInfo
from inspector.core import dtypes, words
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.windows import Values, Window
from inspector.errors import LimitError, UsageError
from inspector.operations.diff.operand import Computed, Match, Operand, as_float64

_MOST_VALUES = 1 << 27
_EXACT_SIDE, _EXTRA_DIRECTIONS, _ROUNDS = 2048, 32, 12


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
    """Exact up to a shorter side of 2,048; beyond that by subspace iteration, which can fall a little short."""
    if match.a.count > _MOST_VALUES:
        raise LimitError(
            f"{match.a.name} has over {_MOST_VALUES:,} values, the limit for singular values. Export its delta."
        )
    delta = difference(match, job).numpy()
    matrix = np.nan_to_num(delta.reshape(len(delta), -1), posinf=0, neginf=0)
    matrix = matrix if matrix.shape[0] >= matrix.shape[1] else matrix.T
    if matrix.shape[1] > _EXACT_SIDE:
        basis = np.random.default_rng(0).standard_normal((matrix.shape[1], count + _EXTRA_DIRECTIONS), np.float32)
        for _ in range(_ROUNDS):
            job.check()
            basis = np.linalg.qr(matrix.T @ np.linalg.qr(matrix @ basis)[0])[0]
        matrix = matrix @ basis
    gram = sum(
        band.T @ band for band in (matrix[start : start + 4096].astype(float) for start in range(0, len(matrix), 4096))
    )
    return tuple(np.sqrt(np.maximum(np.linalg.eigvalsh(gram)[::-1][:count], 0)).tolist())
