"""The ternary types and Q1_0 have steps as wide as a weight, but their quantisers have no choice in what they store."""

from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import Array
from inspector.operations.diff.values.runs import Runs

# The original may have passed through BF16 or Q8_0 on its way, and the scale is an F16.
_SLACK = 0.02
_LEAST_SCALE = 1e-6


class Departures(NamedTuple):
    """Where the `codes` are not those of the original, and where only the `scales` are not.

    `is_complete` says that every scale could be worked out again.
    """

    codes: Array
    scales: Array
    is_complete: bool = False


def of_ternary(x: Array, y: Array, size: Array, step: Array, floor: float) -> Departures:
    """The scale, which is the step, is the block's largest value. Each value goes to the nearest level."""
    codes = np.abs(y - x) > np.float32(0.5 + _SLACK) * step + np.float32(floor)
    return Departures(codes, size > np.float32(1 + _SLACK) * step + np.float32(floor))


def of_signs(x: Array, y: Array, size: Array, blocks: Runs, floor: float) -> Departures:
    """Each value keeps its sign, and takes the mean size of its block."""
    codes = (np.signbit(x) != np.signbit(y)) & (size > floor)
    held = np.abs(y)
    expected, scale = (blocks.reduce(np.add, each) / blocks.length for each in (size, held))
    differs, is_whole = np.abs(scale - expected) > _SLACK * expected + _LEAST_SCALE, blocks.sizes() == blocks.length
    wrong = differs & is_whole
    if wrong.any():
        # Where a slice or a reshape has shifted the blocks, a run holds two scales.
        wrong &= blocks.reduce(np.minimum, held) == blocks.reduce(np.maximum, held)
    return Departures(codes, blocks.spread(wrong), not differs.any())
