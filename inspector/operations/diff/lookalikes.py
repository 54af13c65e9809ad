"""Pairing by size and values, for tensors whose names say nothing."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.errors import BudgetError, FormatError
from inspector.operations.diff.operand import Match, Operand

HOW = "paired by size and values"
_MOST_CANDIDATES = 1500
_CLOSE, _CLEARLY_CLOSER = 0.35, 2.5


def pair(
    a: Mapping[str, Operand], b: Mapping[str, Operand], job: Job, workers: int
) -> Iterator[tuple[str, str, Match]]:
    """Two tensors pair if their corners are close, and far closer than either is to any other."""
    by_shape: dict[tuple[int, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, operands in enumerate((a, b)):
        for key, operand in operands.items():
            if operand.count >= 4 and not operand.tensor.info.problem:
                by_shape[tuple(sorted(operand.shape)) if len(operand.shape) == 2 else operand.shape][side].append(key)
    for left, right in by_shape.values():
        if left and right and len(left) + len(right) <= _MOST_CANDIDATES:
            yield from _pair_alike({key: a[key] for key in left}, {key: b[key] for key in right}, job, workers)


def _pair_alike(
    a: Mapping[str, Operand], b: Mapping[str, Operand], job: Job, workers: int
) -> Iterator[tuple[str, str, Match]]:
    shape = next(iter(a.values())).shape
    side = 256 if len(shape) == 1 else min(12, *shape) if len(shape) == 2 else 6

    def probe(operand: Operand) -> Array:
        try:
            return np.nan_to_num(operand.corner(job, side), posinf=0, neginf=0)
        except (BudgetError, FormatError):
            return np.zeros([min(side, length) for length in operand.shape])

    left, right = (np.array(list(job.map(probe, operands.values(), workers))) for operands in (a, b))
    forms = [right, right.swapaxes(-1, -2)] if len(shape) == 2 else [right]
    distances = np.full((len(a), len(b), len(forms)), np.inf)
    for transposed, corners in enumerate(forms):
        for row, (corner, operand) in enumerate(zip(left, a.values(), strict=True)):
            # Measured against the spread, since every norm's gains are close to every other's.
            with np.errstate(all="ignore"):
                spread = np.linalg.norm(corner - corner.mean())
                apart = np.linalg.norm((corners - corner).reshape(len(b), -1), axis=1) / spread
            fitting = [operand.shape == (other.shape[::-1] if transposed else other.shape) for other in b.values()]
            distances[row, :, transposed] = np.where(fitting & np.isfinite(apart), apart, np.inf)
    best, b_keys = distances.min(axis=2), list(b)
    for row, key in enumerate(a):
        column = int(best[row].argmin())
        rivals = np.concatenate([np.delete(best[row], column), np.delete(best[:, column], row)])
        if best[row, column] < _CLOSE and rivals.min(initial=np.inf) > _CLEARLY_CLOSER * best[row, column]:
            other = b[b_keys[column]]
            other = other.transposed("transposed") if distances[row, column].argmin() else other
            yield key, b_keys[column], Match(a[key], other, HOW)
