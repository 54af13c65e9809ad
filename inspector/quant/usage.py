"""How a quantised weight uses its codes and scales."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.quant.weight import Weight
from inspector.stats.exact import count_codes


@dataclass(frozen=True)
class CodeUsage:
    """`codes` holds each level, lowest first, with how often it occurs.

    `saturated` is the share of values at the lowest or highest level; `flushed`, of values that come out as zero.
    """

    scale_min: float | None
    scale_max: float | None
    zero_scales: bool
    non_finite_scales: bool
    codes: tuple[tuple[float, int], ...]
    saturated: float | None
    flushed: float | None

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "CodeUsage":
        return replace(cls(**fields), codes=tuple(map(tuple, fields["codes"])))


class UsageCounter:
    """Watches the reads that are made anyway, from any thread."""

    def __init__(self, weight: Weight) -> None:
        self._weight = weight
        self._compiled = math.prod(weight.core.shape) > 1 << 22
        self._counts = np.zeros(1, np.int64)
        self._low, self._high = math.inf, -math.inf
        self._zero = self._non_finite = False
        self._lock = threading.Lock()

    def __call__(self, codes: Array | None, scales: Array) -> None:
        counts = 0 if codes is None else count_codes(codes.reshape(-1), self._compiled)
        low, high = float(scales.min()), float(scales.max())
        damaged = not math.isfinite(low + high)
        if damaged:
            scales = scales[np.isfinite(scales)]
            low, high = float(scales.min(initial=math.inf)), float(scales.max(initial=-math.inf))
        zero = low <= 0 <= high and not scales.all()
        with self._lock:
            self._counts = self._counts + counts
            self._low, self._high = min(self._low, low), max(self._high, high)
            self._zero |= zero
            self._non_finite |= damaged

    def usage(self, flushed: float | None, job: Job) -> CodeUsage:
        read_levels, total = self._weight.core.levels, int(self._counts.sum())
        levels = read_levels(job)[: len(self._counts)] if read_levels else np.empty(0)
        finite, scheme = np.isfinite(levels), self._weight.encoding
        if scheme.kind == f"I{scheme.bits}" and len(levels) == len(self._counts) > 1 << scheme.bits:
            # A narrow integer that is stored in a whole byte has only some of that byte's levels.
            half = 1 << (scheme.bits - 1)
            finite &= ((-half <= levels) & (levels < half)) | (self._counts > 0)
        # Adding zero makes one level of 0 and -0.
        distinct, places = np.unique(levels[finite] + 0.0, return_inverse=True)
        counts = np.zeros(len(distinct), np.int64)
        np.add.at(counts, places, self._counts[: len(levels)][finite])
        ordered, clipped = tuple(zip(distinct.tolist(), counts.tolist(), strict=True)), 0
        if ordered:
            # Symmetric integer schemes stop at -127, one short of their lowest code.
            clipped = int(counts[(distinct == distinct[0]) | (np.abs(distinct) == abs(distinct[-1]))].sum())
        low, high = (self._low, self._high) if self._low <= self._high else (None, None)
        return CodeUsage(low, high, self._zero, self._non_finite, ordered, clipped / total if total else None, flushed)
