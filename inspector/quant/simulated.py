"""What values become when a quantiser rounds them to nearest. The arithmetic is float32, as the makers' is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from inspector.core.dtypes import Array

_FP8_LARGEST, _FP4_LARGEST = 448, 6


@dataclass(frozen=True)
class Target:
    """`rounded` is given one group in each row, and the largest magnitude of the whole tensor."""

    key: str
    label: str
    group: int | None
    """The values that share a scale. None for a whole row."""
    code_bits: int
    scale_bits: int
    rounded: Callable[[Array, float], Array]

    def bits(self, row: int) -> float:
        return self.code_bits + self.scale_bits / (self.group or row)


def _peaks(groups: Array) -> Array:
    """The value of the largest magnitude in each group. NumPy's argmax is faster than its max on short rows."""
    return np.take_along_axis(groups, np.abs(groups).argmax(axis=1, keepdims=True), axis=1)


def _divided(values: Array, scales: Array) -> Array:
    return np.asarray(values / np.where(scales == 0, np.inf, scales))


def _small_float(values: Array, mantissa_bits: int, least_normal: float, largest: float) -> Array:
    """Ties go to even, and what is too large saturates."""
    values = np.clip(values, -largest, largest)
    powers_of_two = (values.view(np.uint32) & 0x7F800000).view(np.float32)
    steps = np.maximum(powers_of_two, least_normal) / 2**mantissa_bits
    return np.asarray(np.rint(values / steps) * steps)


def _e4m3(values: Array) -> Array:
    return _small_float(values, 3, 2**-6, _FP8_LARGEST)


def _e2m1(values: Array) -> Array:
    return _small_float(values, 1, 1, _FP4_LARGEST)


def _fp8(groups: Array, _: float) -> Array:
    scales = np.abs(_peaks(groups)) / _FP8_LARGEST
    return np.asarray(_e4m3(_divided(groups, scales)) * scales)


def _integers(bits: int) -> Callable[[Array, float], Array]:
    half = 2 ** (bits - 1)

    def rounded(groups: Array, _: float) -> Array:
        scales = np.abs(_peaks(groups)) / (half - 0.5)
        return np.asarray(np.clip(np.rint(_divided(groups, scales)), -half, half - 1) * scales)

    return rounded


def _mxfp4(groups: Array, _: float) -> Array:
    """The scale is the power of two that puts the group's largest value between 4 and 8."""
    scales = np.ldexp(np.float32(1), np.maximum(np.frexp(_peaks(groups))[1] - 3, -127))
    return np.asarray(_e2m1(groups / scales) * scales)


def _nvfp4(groups: Array, largest: float) -> Array:
    """Each group's scale is FP8, under one scale for the tensor."""
    overall = np.float32(min(_FP8_LARGEST * _FP4_LARGEST / (largest or 1), 2.0**127))
    scales = _e4m3(np.abs(_peaks(groups)) / _FP4_LARGEST * overall) / overall
    return np.asarray(_e2m1(_divided(groups, scales)) * scales)


def _q8_0(groups: Array, _: float) -> Array:
    scales = np.abs(_peaks(groups)) / 127
    levels = groups * _inverse(scales)
    return np.asarray(np.trunc(levels + np.copysign(np.float32(0.5), levels)) * _as_half(scales))


def _q4_0(groups: Array, _: float) -> Array:
    """The group's largest value, whatever its sign, becomes -8."""
    scales = _peaks(groups) / -8
    return np.asarray((np.minimum(np.trunc(groups * _inverse(scales) + 8.5), 15) - 8) * _as_half(scales))


def _inverse(scales: Array) -> Array:
    """Zero for a scale so small that F16 holds it as zero in any case."""
    return np.asarray(1 / np.where(np.abs(scales) < 1e-30, np.inf, scales))


def _as_half(scales: Array) -> Array:
    return scales.astype(np.float16).astype(np.float32)


TARGETS = (
    Target("fp8", "FP8 E4M3, per channel", None, 8, 16, _fp8),
    Target("int8", "int8, per channel", None, 8, 16, _integers(8)),
    Target("q8_0", "Q8_0", 32, 8, 16, _q8_0),
    Target("int4_g32", "int4, groups of 32", 32, 4, 16, _integers(4)),
    Target("int4_g128", "int4, groups of 128", 128, 4, 16, _integers(4)),
    Target("q4_0", "Q4_0", 32, 4, 16, _q4_0),
    Target("nvfp4", "NVFP4", 16, 4, 8, _nvfp4),
    Target("mxfp4", "MXFP4", 32, 4, 8, _mxfp4),
)
