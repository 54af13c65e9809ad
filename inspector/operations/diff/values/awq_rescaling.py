"""Measures a rescaled model again, with just those factors folded in whose inverse is there too."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding, Rule
from inspector.errors import BudgetError, FormatError
from inspector.operations.diff.operand import Match
from inspector.operations.diff.values import awq_factors, awq_roles, places, rounding, verdicts
from inspector.operations.diff.values.awq_factors import Fit
from inspector.operations.diff.values.awq_sources import Sources
from inspector.operations.diff.values.diagnosis import SCALED, Cause
from inspector.operations.diff.values.judgements import Judgements

FOLDED_SCALES = Rule(
    "folded-scales",
    "note",
    "values",
    "AWQ's factors, each with its inverse, were folded in before comparing.",
    "AWQ and SmoothQuant rescale the model on purpose.",
)
UNCOMPENSATED = Rule(
    "uncompensated",
    "error",
    "values",
    "A tensor was rescaled as AWQ does it, and the inverse of its factors is missing.",
    "The layer computes something else.",
    "Save the rescaled norms and matrices together, or quantise again.",
)

_NOTE = FOLDED_SCALES.found(
    "AWQ multiplies a matrix's input columns by factors, and divides the norm or the rows before it by the same. "
    "That is no damage. Where each factor has its inverse, the pair counts as rounded."
)
_LAYERS_TRIED = 3
_BIAS_ERROR, _FLOAT_ERROR = 0.05, 0.01
_LOOKS_LIKE = (places.ZEROED.code, SCALED.code)
"""A column with a tiny factor is rounded to zero, and factors that differ little pass for one."""


def unfold(judged: Judgements, heads: Collection[int]) -> list[Finding]:
    """Any maker's layout may hold a rescaled model, but only AWQ's is searched to the end for one."""
    suspects = {n for n, pair in enumerate(judged.pairs) if pair.cause in _LOOKS_LIKE and n in judged.sums}
    suspects.update(judged.unexplained())
    methods = [_methods(judged, side) for side in (0, 1)]
    if methods[0] == methods[1] or any(match.a.source or match.b.source for match in judged.matches):
        return []
    side = 0 if not methods[1] or "AWQ" in methods[0] - methods[1] else 1
    layers = defaultdict(list)
    for number in judged.sums:
        layers[awq_roles.layer_of(judged.pairs[number].a)].append(number)
    is_awq = "AWQ" in methods[side]
    is_rescaled, tried = is_awq, 0
    with suppress(BudgetError, FormatError):
        for numbers in (each for each in layers.values() if is_awq or not suspects.isdisjoint(each)):
            layer = _Layer(judged, numbers, suspects, side, heads)
            is_rescaled |= layer.settle()
            if is_rescaled:
                layer.condemn_mild_factors()
            if (tried := tried + 1) >= _LAYERS_TRIED and not is_rescaled:
                break
    folded = any(awq_factors.TRANSFORM in (pair.transform or "") for pair in judged.pairs)
    return [_NOTE] if folded else []


def _methods(judged: Judgements, side: int) -> set[str | None]:
    weights = (match.tensors[side].weight for match in judged.matches)
    return {weight.encoding.method for weight in weights if weight}


class _Layer:
    """`side` is the rescaled one: 0 for A and 1 for B."""

    def __init__(
        self, judged: Judgements, numbers: list[int], suspects: set[int], side: int, heads: Collection[int]
    ) -> None:
        self._judged, self._suspects, self._side = judged, suspects, side
        self._names = {number: judged.pairs[number].a for number in numbers}
        shapes = {number: judged.matches[number].a.shape for number in numbers if judged.matches[number].count}
        self._vectors = [number for number, shape in shapes.items() if len(shape) == 1]
        self._fits = {number: fit for number, shape in shapes.items() if len(shape) == 2 and (fit := self._fit(number))}
        self._norms = {
            number: list(awq_factors.of_vector(*self._values(number)))
            for number in self._vectors
            if number in suspects and not self._names[number].endswith("bias")
        }
        self._sources = Sources(self._names, self._fits, self._norms, heads)

    def _oriented(self, number: int) -> Match:
        match = self._judged.matches[number]
        return match if self._side else Match(match.b, match.a)

    def _values(self, number: int) -> tuple[Array, Array]:
        match = self._oriented(number)
        return match.a.corner(self._judged.job, match.count), match.b.corner(self._judged.job, match.count)

    def _fit(self, number: int) -> Fit | None:
        match = self._oriented(number)
        if number not in self._suspects and not (rounding.has_steps(match) and self._judged.sums[number].changed):
            return Fit.of_ones(match.a.shape)
        return awq_factors.fit(match, self._judged.job)

    def settle(self) -> bool:
        """Whether any factor had its inverse."""
        sources = self._sources
        for number in self._fits:
            if number in self._suspects:
                self._settle_matrix(number)
            if sources.readers(number):
                self._settle_bias(number, sources.earned(number)[0])
        for norm in self._norms:
            self._settle_norm(norm)
        return any(source.number is not None and number in self._suspects for number, source in sources.of.items())

    def condemn_mild_factors(self) -> None:
        """Of the matrices that pass so far. Those with a source are held against just the factors that it earns."""
        for number in self._fits:
            pair, source = self._judged.pairs[number], self._sources.of[number].number
            if pair.verdict != "rounded" and pair.cause not in _LOOKS_LIKE:
                continue
            if source is not None and self._judged.pairs[source].differs:
                continue
            match = self._oriented(number)
            if awq_factors.TRANSFORM not in match.a.transforms:
                match = replace(match, a=awq_factors.folded(match.a, *self._sources.earned(number)))
            found = awq_factors.left_over(match, self._judged.job)
            # One factor for the whole matrix is better called a scale.
            if found and (pair.verdict == "rounded" or found[1].min() < 1):
                self._condemn_factors(number, *found)

    def _with(self, number: int, rows: Array, columns: Array) -> Match:
        """The original is rescaled rather than the other side undone, where each value has its own step."""
        match, original = self._judged.matches[number], awq_factors.folded(self._oriented(number).a, rows, columns)
        return replace(match, a=original) if self._side else replace(match, b=original)

    def _settle_matrix(self, number: int) -> None:
        judged, fit, (rows, columns) = self._judged, self._fits[number], self._sources.earned(number)
        axes = {"columns": (fit.columns, columns), "rows": (fit.rows, rows)}
        misfits = {axis: fitted.misfit(earned) for axis, (fitted, earned) in axes.items()}
        axis = max(misfits, key=lambda axis: misfits[axis].wholly)
        if self._sources.of[number].number is not None or self._sources.readers(number):
            match = self._with(number, rows, columns)
            pair, finding = verdicts.judge(match, sums := judged.measure(number, match), judged.job)
            if (misfits[axis].mostly if pair.differs else misfits[axis].wholly) <= fit.allowed:
                judged.matches[number], judged.sums[number] = match, sums
                judged.settle(number, pair, finding)
                return
        elif misfits[axis].mostly <= fit.allowed / 2:
            return
        free = self._with(number, fit.rows.values, fit.columns.values)
        sums = judged.measure(number, free)
        if sums.count and (rounding.fits_overall(free, sums) or sums.rel_error < _FLOAT_ERROR):
            self._condemn_factors(number, axis, axes[axis][0].values / axes[axis][1] / misfits[axis].multiple)

    def _condemn_factors(self, number: int, axis: str, factors: Array) -> None:
        other = "norm or matrix before" if axis == "columns" else "matrix after"
        self._condemn(number, f"has its {axis} multiplied by {_range(factors)}", f"no {other} it has their inverse")

    def _settle_norm(self, norm: int) -> None:
        """Every matrix that reads the norm must carry its factors, not only those that were seen to."""
        readers = [self._names[number] for number in self._sources.readers(norm)]
        if not readers:
            return
        columns = self._sources.of[self._sources.readers(norm)[0]].columns
        lacking = [
            name
            for number, fit in self._fits.items()
            if ((name := self._names[number]) in readers or awq_roles.read_the_same(name, readers[0]))
            and len(fit.columns) == len(columns)
            and not self._carries(number, columns)
        ]
        if lacking:
            self._condemn(norm, f"is divided by {_range(columns)}", f"they are missing from {words.some(lacking)}")
        else:
            self._forgive(norm)
            self._settle_bias(norm, 1 / columns)

    def _carries(self, number: int, columns: Array) -> bool:
        """A matrix with a fault of its own need only carry most of them."""
        fit = self._fits[number]
        found = fit.columns.misfit(columns)
        return (found.mostly if self._judged.pairs[number].differs else found.wholly) <= fit.allowed

    def _settle_bias(self, owner: int, factors: Array) -> None:
        name = self._names[owner].removesuffix("weight") + "bias"
        part = self._judged.pairs[owner].part
        for number in self._vectors:
            pair = self._judged.pairs[number]
            if (pair.a, pair.part, self._judged.matches[number].count) != (name, part, len(factors)):
                continue
            original, rescaled = self._values(number)
            if np.linalg.norm(original * factors - rescaled) > _BIAS_ERROR * np.linalg.norm(rescaled):
                self._condemn(number, f"belongs to a weight with {_range(factors)}", "lacks them itself")
            elif number in self._suspects:
                self._forgive(number)

    def _forgive(self, number: int) -> None:
        pair = verdicts.pair_of(self._judged.matches[number], "rounded", self._judged.sums.pop(number))
        self._judged.settle(number, replace(pair, transform=awq_factors.TRANSFORM))

    def _condemn(self, number: int, fact: str, lack: str) -> None:
        self._judged.condemn(number, Cause(UNCOMPENSATED, f"{fact} in {'AB'[self._side]}, and {lack}."))


def _range(factors: Array) -> str:
    return f"factors from {words.number(float(factors.min()), 2)} to {words.number(float(factors.max()), 2)}"
