"""For each matrix of a layer, the norm or the rows that hold the inverse of its columns' factors."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from inspector.core.dtypes import Array
from inspector.operations.diff.values import awq_factors, awq_roles
from inspector.operations.diff.values.awq_factors import Fit, Misfit

_CLEARLY_CLOSER = 0.8
_ROUGHLY = 3


class Source(NamedTuple):
    """The pair, if any, that holds the inverse of a matrix's `columns`: a norm, or a matrix in its `last_rows`."""

    number: int | None
    columns: Array
    misfit: Misfit
    last_rows: int = 0


class Sources:
    """All mappings go by the number of a pair. `norms` has each way of reading a changed norm as factors."""

    def __init__(
        self,
        names: Mapping[int, str],
        fits: Mapping[int, Fit],
        norms: Mapping[int, list[Array]],
        heads: Collection[int],
    ) -> None:
        self._names, self._fits, self._norms, self._heads = names, fits, norms, heads
        self.of = {number: self._best(number) for number in fits}

    def _options(self, number: int) -> Iterator[tuple[int, Array, int]]:
        name, width = self._names[number], len(self._fits[number].columns)
        for norm, readings in self._norms.items():
            if awq_roles.norm_may_feed(self._names[norm], name, self._names.values()):
                yield from ((norm, 1 / factors, 0) for factors in readings if len(factors) == width)
        for other, fit in self._fits.items():
            if awq_roles.rows_may_feed(self._names[other], name):
                ways = awq_factors.spread_over(fit.rows.values, width, self._heads)
                yield from ((other, 1 / factors, rows) for factors, rows in ways)

    def _best(self, number: int) -> Source:
        fit = self._fits[number]
        ones = np.ones(len(fit.columns))
        best = plain = Source(None, ones, fit.columns.misfit(ones))
        for other, columns, rows in self._options(number):
            option = Source(other, columns, fit.columns.misfit(columns), rows)
            # A norm's factors are exact. Fitted rows are noisy, and could come closer by chance.
            closer = 1 if other in self._norms else _CLEARLY_CLOSER
            if option.misfit.mostly < min(best.misfit.mostly, closer * plain.misfit.mostly):
                best = option
        return best if best.misfit.mostly <= _ROUGHLY * fit.allowed else plain

    def readers(self, source: int) -> list[int]:
        return [number for number, each in self.of.items() if each.number == source]

    def earned(self, number: int) -> tuple[Array, Array]:
        """The factors of its rows and columns whose inverse was found.

        The source of the columns fixes the constant that the fit left open.
        """
        fitted, source = self._fits[number].rows.values, self.of[number]
        rows, columns = np.ones(len(fitted)), source.columns
        if source.number is not None and source.number in self._fits:
            columns = columns / self.of[source.number].misfit.multiple
        for reader in self.readers(number):
            read = slice(-self.of[reader].last_rows, None)
            rows[read] = fitted[read] * source.misfit.multiple
        return rows, columns
