"""The weight and the bias that folding a BatchNorm into a convolution should give."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.views import as_float64
from inspector.core.windows import Window
from inspector.operations.diff.operand import Operand

FOLDED = "BatchNorm folded in"
STEPS = 8


@dataclass(frozen=True)
class Norm:
    module: str
    mean: Operand
    variance: Operand
    gain: Operand | None
    shift: Operand | None
    epsilon: float = 1e-5

    @property
    def parts(self) -> list[Operand]:
        return [each for each in (self.mean, self.variance, self.gain, self.shift) if each]

    def factors(self, job: Job) -> Array:
        with np.errstate(all="ignore"):
            factors: Array = _whole(self.gain, job, 1) / np.sqrt(_whole(self.variance, job) + self.epsilon)
        return factors

    def weight(self, weight: Operand, axis: int, exported: Operand) -> Operand:
        def fold(values: Array, window: Window, job: Job) -> Array:
            shape = [-1 if each == axis else 1 for each in range(values.ndim)]
            folded = values * self.factors(job)[window[axis]].reshape(shape)
            return self._settled(folded, np.abs(folded), exported, window, job)

        return weight.changed(fold, FOLDED)

    def bias(self, own: Operand | None, exported: Operand | None) -> Operand:
        """`own` is the convolution's, if it had one."""

        def fold(_: Array, window: Window, job: Job) -> Array:
            factors = self.factors(job)
            terms = (_whole(own, job) * factors, -_whole(self.mean, job) * factors, _whole(self.shift, job))
            chosen = np.array(np.broadcast_arrays(*terms))[:, window[0]]
            return self._settled(chosen.sum(axis=0), np.abs(chosen).sum(axis=0), exported, window, job)

        return (own or self.shift or self.mean).changed(fold, FOLDED)

    def _settled(self, exact: Array, size: Array, exported: Operand | None, window: Window, job: Job) -> Array:
        """Exporters order the arithmetic differently, so a result within its last digits is taken as theirs."""
        with np.errstate(all="ignore"):
            if exported and not exported.tensor.weight and exported.values.dtype.kind == "float":
                theirs = as_float64(exported.values.read(window, job))
                is_narrow = exported.values.dtype == self.mean.values.dtype and exported.values.dtype.bits == 16
                limits = ml_dtypes.finfo(exported.values.dtype.numpy if is_narrow else np.float32)
                slack = STEPS * (float(limits.eps) * size + float(limits.smallest_subnormal))
                exact = np.where(np.abs(theirs - exact) <= slack, theirs, exact)
            return exact.astype(np.float32)


def _whole(operand: Operand | None, job: Job, absent: float = 0) -> Array:
    if not operand:
        return np.array(float(absent))
    return as_float64(operand.values.read(windows.whole(operand.shape), job))
