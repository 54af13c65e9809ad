"""The tensors of two graphs that different tools made from one model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from inspector.core import dtypes
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.windows import Window
from inspector.operations.diff.graphs import constants, places
from inspector.operations.diff.graphs.norm_values import STEPS
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand


def pair_leftovers(sides: Sequence[Side], matches: list[Match]) -> None:
    """A weight whose namesake was taken for a copy, and a named number that the other graph holds as a constant."""
    for number, (side, other) in enumerate((sides, sides[::-1])):
        for key, operand in list(side.left.items()):
            if operand.part or not places.uses_of(side, operand) or constants.is_constant(side, operand):
                continue
            with side.looking():
                if partner := next(_partners(operand, other), None):
                    del side.left[key]
                    other.left = {key: each for key, each in other.left.items() if each.name != partner.name}
                    matches.append(Match(partner, operand) if number else Match(operand, partner))


def _partners(operand: Operand, other: Side) -> Iterator[Operand]:
    for each in other.all.values():
        for use in places.uses_of(other, each)[:1]:
            if (
                operand.name in (each.name, use.tensor)
                and (seen := places.as_used(other, each, use)).shape == operand.shape
            ):
                yield seen
    job = other.checkpoint.job
    for each in list(other.left.values()) if operand.count == 1 else ():
        is_alike = each.shape == operand.shape and constants.is_constant(other, each)
        if is_alike and np.array_equal(each.corner(job, 1), operand.corner(job, 1)):
            yield each


def allow_for_folding(sides: Sequence[Side], match: Match) -> Match:
    """Each tool folds a BatchNorm into a convolution with arithmetic of its own, which moves the last digits."""
    for side, operand in zip(sides, (match.a, match.b), strict=True):
        is_plain = operand.values.dtype == dtypes.F32 and not operand.tensor.weight
        if not is_plain or not any(use.kind == "convolution" for use in places.uses_of(side, operand)):
            return match
    if match.a.shape != match.b.shape:
        return match

    def settled(ours: Array, window: Window, job: Job) -> Array:
        theirs = match.b.values.read(window, job)
        # A bias is a sum, whose terms may be larger than it is.
        size = np.abs(ours) if ours.ndim > 1 else np.abs(ours[np.isfinite(ours)]).max(initial=0)
        with np.errstate(all="ignore"):
            return np.where(np.abs(theirs - ours) < STEPS * np.finfo(np.float32).eps * size, theirs, ours)

    return replace(match, a=match.a.changed(settled, f"equal within {STEPS} steps, as a BatchNorm may be folded in"))
