"""All that is kept of one step: a few figures and a sketch for each tensor."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from inspector.core.dtypes import Array
from inspector.operations.history import pairing
from inspector.operations.history.motion import BANDS, SKETCH_LENGTH, Motion

FIGURES = (
    "coverage",
    "norm",
    "max_abs",
    "non_finite",
    "zeros",
    "norm_before",
    "update",
    "added",
    "erased",
    "changed",
    "basis",
)
ROW = np.dtype([*((name, "<f8") for name in FIGURES), ("sketch", "<f4", SKETCH_LENGTH), ("bands", "<f2", BANDS)])
"""`erased` is the norm of the values that became zero.

`bands` has the root-mean-square update in each, over that in the whole tensor.
"""


class Weight(NamedTuple):
    """`rounding` is its type's relative precision."""

    name: str
    shape: tuple[int, ...]
    nbytes: int
    rounding: float

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Snapshot:
    """`rows` has one `ROW` for each of `weights`. `files` has the identity of every file that they depend on."""

    weights: tuple[Weight, ...]
    rows: Array
    files: Mapping[str, str | None]
    is_piece: bool = False
    empty: tuple[str, ...] = ()
    """The tensors that hold no values, and so are not among `weights`."""
    flaws: tuple[str, ...] = ()

    @property
    def is_whole(self) -> bool:
        return bool((self.rows["coverage"] == 1).all())

    @property
    def keys(self) -> list[str]:
        """What each of `weights` is known by at every step."""
        return list(pairing.keys(weight.name for weight in self.weights).values())

    def repeated(self) -> Self:
        """The next step, if that has the same bytes."""
        rows = self.rows.copy()
        read = rows["coverage"] > 0
        rows["norm_before"] = rows["norm"]
        for figure in ("update", "added", "erased", "changed"):
            rows[figure][read] = 0
        rows["bands"] = np.nan
        return replace(self, rows=rows)

    def to_bytes(self) -> bytes:
        head = json.dumps([self.weights, self.files, self.is_piece, self.empty, self.flaws])
        return head.encode() + b"\n" + self.rows.tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        head, _, body = data.partition(b"\n")
        listed, files, is_piece, empty, flaws = json.loads(head)
        weights = tuple(Weight(name, tuple(shape), *rest) for name, shape, *rest in listed)
        return cls(weights, np.frombuffer(body, ROW), files, is_piece, tuple(empty), tuple(flaws))


def unread(shape: int | tuple[int, int]) -> Array:
    rows = np.zeros(shape, ROW)
    for name in (*FIGURES[1:], "sketch", "bands"):
        rows[name] = np.nan
    return rows


def earlier_norms(rows: Array) -> Array:
    """`norm_before` counts in what a tensor has grown by, so that growing is no leap. These do not."""
    return np.asarray(np.sqrt(np.maximum(rows["norm_before"] ** 2 - rows["added"] ** 2, 0)))


def row_of(motion: Motion, count: int, has_before: bool) -> Array:
    """A sample's norms are scaled up to the whole tensor."""
    coverage = motion.count / count
    squares = [
        motion.squares,
        motion.squares_before,
        motion.squared_update,
        motion.squares_added,
        motion.squares_erased,
    ]
    norm, *before = np.sqrt(np.array(squares) / coverage)
    moved = (*before, motion.changed) if has_before else (np.nan,) * 5
    with np.errstate(all="ignore"):
        sketch = (motion.sketch / math.sqrt(coverage)).astype(np.float32)
        bands = np.sqrt(motion.bands[0] / motion.bands[1] * motion.count / motion.squared_update)
    own = coverage, norm, motion.max_abs, motion.non_finite, motion.zeros / coverage
    return np.array((*own, *moved, motion.basis, sketch, bands), ROW)
