"""The snapshots of a run as arrays of tensors by steps, which the rules look at."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.models import anatomy
from inspector.operations.history import labels, trainer_log
from inspector.operations.history.snapshot import Weight
from inspector.operations.history.steps import Step
from inspector.operations.history.trainer_log import Logged

LEAST_CHANGES = 50
"""Fewer changed values tell nothing of a pace."""
FINE_ROUNDING = 1e-6
_LEAST_VALUES = 16


@dataclass(frozen=True)
class Sign:
    """One tensor's anomaly at one step. Of a rule's signs at a step, the `strength` picks the one to name."""

    rule: Rule
    tensor: int
    step: int
    strength: float
    fact: str


@dataclass(frozen=True)
class Course:
    """Only the steps that were read. A figure that is not known is NaN, and so raises no alarm."""

    weights: Sequence[Weight]
    steps: Sequence[Step]
    rows: Array
    log: Sequence[Logged]

    def __getitem__(self, figure: str) -> Array:
        return np.where(self.rows["non_finite"] == 0, self.rows[figure], np.nan)

    def up_to(self, count: int) -> Self:
        return replace(self, steps=self.steps[:count], rows=self.rows[:, :count])

    @cached_property
    def counts(self) -> Array:
        return np.array([weight.numel for weight in self.weights], float)

    @cached_property
    def rounding(self) -> Array:
        return np.array([weight.rounding for weight in self.weights])

    @cached_property
    def is_trained(self) -> Array:
        """Buffers follow the data, and a handful of values can go anywhere, so neither has a trend."""
        return np.array([not anatomy.is_buffer(each.name) and each.numel >= _LEAST_VALUES for each in self.weights])

    @cached_property
    def is_matrix(self) -> Array:
        long_axes = np.array([sum(length > 1 for length in each.shape) for each in self.weights])
        return np.asarray((long_axes > 1) & self.is_trained)

    @cached_property
    def is_timed(self) -> bool:
        """Whether the steps' numbers tell how far apart they are."""
        numbers = [step.number for step in self.steps]
        return all(a is not None and b is not None and a < b for a, b in pairwise(numbers))

    @cached_property
    def times(self) -> Array:
        numbers = [step.number or 0 for step in self.steps] if self.is_timed else range(len(self.steps))
        return np.array(numbers, float)

    @cached_property
    def intervals(self) -> Array:
        return np.diff(self.times, prepend=np.nan)

    @cached_property
    def rates(self) -> Array:
        """The mean learning rate on the way to each step."""
        rates = np.full(len(self.steps), np.nan)
        if self.is_timed and not labels.counts_epochs(self.steps[0].label):
            for place, step in enumerate(self.steps):
                logged = trainer_log.between(self.log, self.steps[place - 1].number if place else None, step.number)
                known = [each.learning_rate for each in logged if each.learning_rate is not None]
                rates[place] = np.mean(known) if known else np.nan
        return rates

    @cached_property
    def cosines(self) -> Array:
        """Of each step's values with those of the step before, without a part that was added since."""
        now, before = (self[key] ** 2 - self["added"] ** 2 for key in ("norm", "norm_before"))
        return np.asarray((now + before - self["update"] ** 2) / (2 * np.sqrt(now * before)))

    @cached_property
    def turns(self) -> Array:
        """The part of each update that is no mere scaling, and so no weight decay."""
        now, before = (np.sqrt(self[key] ** 2 - self["added"] ** 2) for key in ("norm", "norm_before"))
        return np.asarray(np.sqrt(np.maximum(self["update"] ** 2 - (now - before) ** 2, 0)))

    @cached_property
    def shrinkage(self) -> Array:
        return np.asarray(self["norm_before"] - self["norm"])

    @cached_property
    def only_decays(self) -> Array:
        """Whether an update is no more than the loss of norm, and the rounding that comes with it."""
        shrinkage, spacing = self.shrinkage, self.rounding[:, None] * self["norm"]
        rounding = np.minimum(shrinkage * spacing, spacing**2 / 4)
        is_explained = self["update"] ** 2 < (1.02 * shrinkage) ** 2 + rounding
        return np.asarray(is_explained & (shrinkage > 0) & (self["changed"] > LEAST_CHANGES))

    @cached_property
    def is_fitted(self) -> Array:
        """Whether the last loss that was logged up to each step is under a tenth of the largest.

        Without any gradient, a loss of zero means that no token counts.
        """
        logged = [each for each in self.log if each.loss is not None and each.grad_norm != 0]
        losses = np.array([np.nan, *(each.loss for each in logged)], float)
        last = np.searchsorted([each.step for each in logged], self.times, side="right")
        return np.asarray(~np.isnan(self.rates) & ((losses / np.fmax.accumulate(losses))[last] < 0.1))

    @cached_property
    def paces(self) -> Array:
        """At each step, the median of the moving matrices' updates over their updates the step before."""
        update = self["update"][self.is_matrix]
        ratios = update[:, 1:] / np.where(update > 0, update, np.nan)[:, :-1]
        return np.array([np.nan, *(median(each[each > 0]) for each in ratios.T)])

    def stretch(self, step: int, earlier: int | slice) -> Array:
        """How many times further one pace could carry a tensor in the interval of `step` than in that of `earlier`.

        Steps add up like a walk at the least.
        """
        longer = self.intervals[step] / self.intervals[earlier]
        return np.asarray(np.maximum(longer, np.sqrt(longer)))

    def of_peers(self, values: Array) -> Array:
        """For each tensor, the median of the positive `values` of the matrices if it is one, else of the vectors."""
        groups = self.is_matrix, self.is_trained & ~self.is_matrix
        return np.where(self.is_matrix, *(median(values[group & (values > 0)]) for group in groups))


def median(values: Array) -> float:
    return float(medians(values.ravel())) if values.size else np.nan


def medians(values: Array) -> Array:
    """Along the first axis, of those that are known."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return np.asarray(np.nanmedian(values, axis=0))


def largest(values: Array) -> Array:
    """Along the steps, of those that are known."""
    return np.asarray(np.fmax.reduce(values, axis=-1, initial=np.nan))


def figure(value: float) -> str:
    return f"{value:.3g}"
