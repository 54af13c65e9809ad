"""Measures a rescaled model again, with just those factors folded in whose inverse is there too."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding, Rule
from inspector.errors import BudgetError, FormatError
from inspector.operations.diff import awq_factors, awq_roles, places, rounding, verdicts
from inspector.operations.diff.awq_factors import Folding, Misfit, misfit
from inspector.operations.diff.diagnosis import Cause
from inspector.operations.diff.judgements import Judgements
from inspector.operations.diff.operand import Match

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
_BIAS_ERROR = 0.05
_CLEARLY_CLOSER = 0.8
_ROUGHLY = 3


class _Source(NamedTuple):
    """The pair, if any, that holds the inverse of a matrix's `columns`: a norm, or a matrix in its `last_rows`."""

    number: int | None
    columns: Array
    misfit: Misfit
    last_rows: int = 0


def unfold(judged: Judgements) -> list[Finding]:
    """Any maker's layout may hold a rescaled model, but only AWQ's is searched to the end for one."""
    suspects = {n for n, pair in enumerate(judged.pairs) if pair.cause == places.ZEROED.code and n in judged.sums}
    suspects.update(judged.unexplained())
    methods = [_methods(judged, side) for side in (0, 1)]
    if methods[0] == methods[1] or any(match.a.source or match.b.source for match in judged.matches):
        return []
    side = 0 if not methods[1] or "AWQ" in methods[0] - methods[1] else 1
    layers = defaultdict(list)
    for number in judged.sums:
        layers[awq_roles.layer_of(judged.pairs[number].a)].append(number)
    is_rescaled, tried = "AWQ" in methods[side], 0
    with suppress(BudgetError, FormatError):
        for numbers in (each for each in layers.values() if not suspects.isdisjoint(each)):
            is_rescaled |= _Layer(judged, numbers, suspects, side).settle()
            if (tried := tried + 1) >= _LAYERS_TRIED and not is_rescaled:
                break
    folded = any(awq_factors.TRANSFORM in (pair.transform or "") for pair in judged.pairs)
    return [_NOTE] if folded else []


def _methods(judged: Judgements, side: int) -> set[str | None]:
    weights = (match.tensors[side].weight for match in judged.matches)
    return {weight.encoding.method for weight in weights if weight}


class _Layer:
    """`side` is the rescaled one: 0 for A and 1 for B."""

    def __init__(self, judged: Judgements, numbers: list[int], suspects: set[int], side: int) -> None:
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
        self._sources = {number: self._source_of(number) for number in self._fits}

    def _oriented(self, number: int) -> Match:
        match = self._judged.matches[number]
        return match if self._side else Match(match.b, match.a)

    def _values(self, number: int) -> tuple[Array, Array]:
        match = self._oriented(number)
        return match.a.corner(self._judged.job, match.count), match.b.corner(self._judged.job, match.count)

    def _fit(self, number: int) -> Folding | None:
        match = self._oriented(number)
        if number not in self._suspects and not (rounding.has_steps(match) and self._judged.sums[number].changed):
            return Folding(*map(np.ones, match.a.shape))
        return awq_factors.fit(match, self._judged.job)

    def _options(self, number: int) -> Iterator[tuple[int, Array, int]]:
        name, width = self._names[number], len(self._fits[number].columns)
        for norm, readings in self._norms.items():
            if awq_roles.norm_may_feed(self._names[norm], name, self._names.values()):
                yield from ((norm, 1 / factors, 0) for factors in readings if len(factors) == width)
        for other, fit in self._fits.items():
            if awq_roles.rows_may_feed(self._names[other], name):
                yield from ((other, 1 / factors, rows) for factors, rows in awq_factors.spread_over(fit.rows, width))

    def _source_of(self, number: int) -> _Source:
        fit = self._fits[number]
        ones = np.ones_like(fit.columns)
        best = plain = _Source(None, ones, misfit(fit.columns, ones))
        for other, columns, rows in self._options(number):
            option = _Source(other, columns, misfit(fit.columns, columns), rows)
            # A norm's factors are exact. Fitted rows are noisy, and could come closer by chance.
            closer = 1 if other in self._norms else _CLEARLY_CLOSER
            if option.misfit.wholly < min(best.misfit.wholly, closer * plain.misfit.wholly):
                best = option
        return best if best.misfit.mostly <= _ROUGHLY * fit.allowed else plain

    def _readers(self, source: int) -> list[int]:
        return [number for number, each in self._sources.items() if each.number == source]

    def _earned(self, number: int) -> Folding:
        """The factors whose inverse was found. The source of its columns fixes the constant that the fit left open."""
        fit, source = self._fits[number], self._sources[number]
        columns, rows = source.columns, np.ones_like(fit.rows)
        if source.number in self._fits:
            columns = columns / self._sources[source.number].misfit.multiple
        for reader in self._readers(number):
            read = slice(-self._sources[reader].last_rows, None)
            rows[read] = fit.rows[read] * source.misfit.multiple
        return Folding(rows, columns)

    def settle(self) -> bool:
        """Whether any factor had its inverse."""
        for number in self._fits:
            if number in self._suspects:
                self._settle_matrix(number)
            if self._readers(number):
                self._settle_bias(number, self._earned(number).rows)
        for norm in self._norms:
            self._settle_norm(norm)
        return any(source.number is not None and number in self._suspects for number, source in self._sources.items())

    def _with(self, number: int, folding: Folding) -> Match:
        """The original is rescaled rather than the other side undone, where each value has its own step."""
        match = self._judged.matches[number]
        original = folding.applied(self._oriented(number).a)
        return replace(match, a=original) if self._side else replace(match, b=original)

    def _settle_matrix(self, number: int) -> None:
        judged, fit, earned = self._judged, self._fits[number], self._earned(number)
        lacking = {"columns": misfit(fit.columns, earned.columns), "rows": misfit(fit.rows, earned.rows)}
        axis = max(lacking, key=lambda axis: lacking[axis].wholly)
        if self._sources[number].number is not None or self._readers(number):
            match = self._with(number, earned)
            pair, finding = verdicts.judge(match, sums := judged.measure(number, match), judged.job)
            is_damaged = pair.verdict == "broken" and lacking[axis].mostly <= fit.allowed
            if is_damaged or lacking[axis].wholly <= fit.allowed:
                judged.matches[number], judged.sums[number] = match, sums
                judged.settle(number, pair, finding)
                return
        if lacking[axis].mostly <= fit.allowed / 2:
            return
        free = self._with(number, fit)
        if rounding.fits_overall(free, sums := judged.measure(number, free)) or sums.rel_error < _BIAS_ERROR:
            factors = (fit.columns / earned.columns if axis == "columns" else fit.rows / earned.rows) / lacking[
                axis
            ].multiple
            other = "norm or matrix before" if axis == "columns" else "matrix after"
            self._condemn(
                number, f"has its {axis} multiplied by {_range(factors)}", f"no {other} it holds their inverse"
            )

    def _settle_norm(self, norm: int) -> None:
        readers = self._readers(norm)
        if not readers:
            return
        columns = self._sources[readers[0]].columns
        lacking = [
            self._names[number]
            for number, fit in self._fits.items()
            if len(fit.columns) == len(columns)
            and any(
                awq_roles.read_the_same(self._names[number], self._names[each]) or number == each for each in readers
            )
            and not self._carries(number, fit, columns)
        ]
        if lacking:
            self._condemn(norm, f"is divided by {_range(columns)}", f"they are missing from {words.some(lacking)}")
        else:
            self._forgive(norm)
            self._settle_bias(norm, 1 / columns)

    def _carries(self, number: int, fit: Folding, columns: Array) -> bool:
        """A matrix with a fault of its own need only carry most of them."""
        found = misfit(fit.columns, columns)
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
