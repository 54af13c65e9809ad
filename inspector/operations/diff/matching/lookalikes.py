"""Which tensors hold the same values, for those whose names say nothing."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from inspector.core.dtypes import Array
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand

HOW = "paired by size and values"
_MOST_CANDIDATES = 3000
_CLOSE, _CLEARLY_CLOSER, _EQUAL = 0.35, 2.5, 0.02


@dataclass
class Lookalikes:
    """By keys. `twins` are groups of tensors, on either side, that all look the same, as fresh norms do."""

    partners: dict[str, str] = field(default_factory=dict)
    twins: list[tuple[list[str], list[str]]] = field(default_factory=list)
    transposed: set[tuple[str, str]] = field(default_factory=set)


def find(first: Side, second: Side, workers: int) -> Lookalikes:
    """Two tensors are partners if their corners are close, and far closer than either is to any other."""
    a, b = first.left, second.left
    by_shape: dict[tuple[int, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, operands in enumerate((a, b)):
        for key, operand in operands.items():
            if operand.count >= 2 and not operand.tensor.info.problem:
                by_shape[tuple(sorted(operand.shape)) if len(operand.shape) == 2 else operand.shape][side].append(key)
    found = Lookalikes()
    for left, right in by_shape.values():
        if left and right and len(left) + len(right) <= _MOST_CANDIDATES:
            distances = _distances([a[key] for key in left], [b[key] for key in right], first, workers)
            _sort_out(left, right, distances, _CLOSE if a[left[0]].count >= 4 else _EQUAL, found)
    return found


def _distances(a: list[Operand], b: list[Operand], reader: Side, workers: int) -> Array:
    """For each of `a` and each of `b`: as they are, and for matrices also with one transposed."""
    shape, job = a[0].shape, reader.checkpoint.job
    side = min(12, *shape) if len(shape) == 2 else 6
    side = 256 if sum(length > 1 for length in shape) == 1 else side

    def probe(operand: Operand) -> Array:
        corner = np.full([min(side, length) for length in operand.shape], np.nan)
        with reader.looking():
            corner = np.nan_to_num(operand.corner(job, side), posinf=0, neginf=0)
        return corner.reshape(-1, 1) if len(shape) == 2 and 1 in shape else corner

    left, right = (np.array(list(job.map(probe, operands, workers))) for operands in (a, b))
    forms = [right, right if 1 in shape else right.swapaxes(-1, -2)] if len(shape) == 2 else [right]
    distances = np.full((len(a), len(b), len(forms)), np.inf)
    for transposed, corners in enumerate(forms):
        for row, (corner, operand) in enumerate(zip(left, a, strict=True)):
            # Measured against the spread, since every norm's gains are close to every other's.
            with np.errstate(all="ignore"):
                apart = np.linalg.norm((corners - corner).reshape(len(b), -1), axis=1)
                apart = np.where(apart == 0, 0, apart / np.linalg.norm(corner - corner.mean()))
            fitting = [operand.shape == (other.shape[::-1] if transposed else other.shape) for other in b]
            distances[row, :, transposed] = np.where(fitting & np.isfinite(apart), apart, np.inf)
    return distances


def _sort_out(a: list[str], b: list[str], distances: Array, close: float, found: Lookalikes) -> None:
    best = distances.min(axis=2)
    twins: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for row, key in enumerate(a):
        column = int(best[row].argmin())
        rivals = np.concatenate([np.delete(best[row], column), np.delete(best[:, column], row)])
        if best[row, column] < close and rivals.min(initial=np.inf) > _CLEARLY_CLOSER * best[row, column]:
            found.partners[key], alike = b[column], [column]
        elif alike := np.flatnonzero(best[row] <= min(max(_EQUAL, 1.01 * best[row, column]), close)).tolist():
            twins[tuple(alike)].append(key)
        found.transposed.update((key, b[each]) for each in alike if distances[row, each].argmin())
    found.twins += [(keys, [b[column] for column in columns]) for columns, keys in twins.items()]
