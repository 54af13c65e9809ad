"""A tensor of B that holds the values of another tensor of A."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.core.views import as_float64
from inspector.errors import BudgetError, FormatError
from inspector.models.family import PERMUTATION
from inspector.operations.diff.operand import Match, Operand, Unpermuted
from inspector.operations.diff.values import rounding
from inspector.operations.diff.values.diagnosis import SWAPPED, Cause
from inspector.operations.diff.values.judgements import Judgements
from inspector.operations.diff.values.measure import Sums

_PROBE_VALUES, _LEAST_VALUES = 256, 4
_FAR = 0.3
_MOST_PROBES, _MOST_MISSES, _PROBES_AT_ONCE = 4096, 24, 64
_MOST_APART, _CLEARLY_CLOSER = 0.95, 0.8
_SAMPLED_NORMS = 0.25


def find(judged: Judgements) -> None:
    """The sums name the tensors of equal norm, a few values pick one of those, and a full measurement confirms it."""
    differing = judged.unexplained()
    are_few = 2 * len(differing) < len(judged.pairs)
    finder = _Finder(judged)
    # A fine-tune moves every tensor a little and keeps its norm nearly, but never to the last digit.
    suspects = [n for n in differing if are_few or judged.sums[n].rel_error > _FAR or finder.keeps_a_norm(n)]
    partners: dict[int, int] = {}
    misses = 0
    with suppress(BudgetError):
        for number in sorted(suspects, key=lambda number: -judged.sums[number].rel_error):
            if (partner := finder.partner_of(number)) is not None:
                partners[number] = partner
            elif (misses := misses + 1) > _MOST_MISSES + len(partners):
                break
    for number, partner in partners.items():
        label = judged.pairs[partner].label
        if partners.get(partner) == number:
            text = f"is swapped with {label}: in B each holds the other's values."
        elif judged.pairs[partner].verdict in ("identical", "rounded"):
            text = f"is a copy of {label} in B, and its own values are lost."
        else:
            text = f"holds the values of A's {label} in B."
        judged.condemn(number, Cause(SWAPPED, f"{text} Check the converter's table of names.", partner=label))


class _Finder:
    def __init__(self, judged: Judgements) -> None:
        self._judged = judged
        self._of_a: dict[int, Array] = {}
        self._alike = cache(self._of_shape)
        self._by_shape: dict[Shape, list[int]] | None = None

    def _of_shape(self, shape: Shape) -> tuple[Array, Array]:
        """The pairs of that shape, and the mean square of A in each. It is NaN where A was not read."""
        if self._by_shape is None:
            self._by_shape = defaultdict(list)
            for number, match in enumerate(self._judged.matches):
                self._by_shape[match.a.shape].append(number)
        numbers = self._by_shape[shape]
        sums = (self._judged.sums.get(number) for number in numbers)
        return np.array(numbers), np.array([each.aa / each.count if each and each.count else np.nan for each in sums])

    def _with_norm_of(self, number: int, within: float) -> list[int]:
        """The nearest first."""
        sums = self._judged.sums[number]
        numbers, squares = self._alike(self._judged.matches[number].a.shape)
        with np.errstate(all="ignore"):
            apart = np.abs(np.sqrt(sums.bb / sums.count / squares) - 1)
        order = np.argsort(apart)
        return [int(other) for other in numbers[order][~(apart[order] > within)] if other != number]

    def keeps_a_norm(self, number: int) -> bool:
        return any(other in self._judged.sums for other in self._with_norm_of(number, 1e-12))

    def partner_of(self, number: int) -> int | None:
        judged = self._judged
        match, sums = judged.matches[number], judged.sums[number]
        if match.count < _LEAST_VALUES or match.a.source or match.b.source or not sums.bb:
            return None
        within = 1e-9
        # Any leeway that is not needed would let thousands of experts qualify.
        if not rounding.is_one_plain_type(match):
            within += 2 * rounding.tolerance(match, sums.bb, sums.count, sums.squared_scales)
        candidates = self._with_norm_of(number, within + (_SAMPLED_NORMS if sums.count < match.count else 0))
        for held in self._forms(match, candidates) if candidates else ():
            with suppress(FormatError):
                if (nearest := self._nearest(number, self._probe(held), candidates)) is not None:
                    trial = Match(judged.matches[nearest].a, held)
                    if _agree(trial, judged.measure(number, trial)):
                        return nearest
        return None

    def _forms(self, match: Match, candidates: list[int]) -> Iterator[Operand]:
        """A tensor that was swapped after its conversion bears the transform of its old place, not of its new one."""
        yield match.b
        stored = Operand.of(match.b.tensor)
        if match.b.part or stored.shape != match.b.shape:
            return
        if match.b.transforms:
            yield stored
        views = (self._judged.matches[other].b.values for other in candidates)
        for heads in sorted({view.heads for view in views if isinstance(view, Unpermuted)}):
            if PERMUTATION not in match.b.transforms:
                yield stored.through(Unpermuted(stored.values, heads), PERMUTATION)

    def _nearest(self, number: int, held: Array, candidates: list[int]) -> int | None:
        # Against the spread, since every norm's gains are close to every other's. A constant is nobody's copy.
        if not (spread := float(np.linalg.norm(held - held.mean()))):
            return None
        self._fetch([number])
        own = float(np.linalg.norm(self._of_a[number] - held))
        best, nearest = min(_MOST_APART * spread, _CLEARLY_CLOSER * own), None
        for place, other in enumerate(candidates[:_MOST_PROBES]):
            if other not in self._of_a:
                # The nearest norm is often right. After that, more and more are read at once.
                self._fetch(candidates[place : place + min(place + 1, _PROBES_AT_ONCE)])
            if (apart := float(np.linalg.norm(self._of_a[other] - held))) < best:
                best, nearest = apart, other
            if best < _FAR * spread and nearest is not None and held.ndim > 1:
                break
        return nearest

    def _fetch(self, numbers: list[int]) -> None:
        judged, new = self._judged, [number for number in numbers if number not in self._of_a]
        probes = judged.job.map(self._probe, [judged.matches[number].a for number in new], judged.workers)
        self._of_a.update(zip(new, probes, strict=True))

    def _probe(self, operand: Operand) -> Array:
        """From the middle, since a first row is often padding; and an odd row, which a Q/K permutation moves."""
        *leading, width = operand.shape
        window = [range(middle := min(length // 2 | 1, length - 1), middle + 1) for length in leading]
        for axis in reversed(range(len(leading))):
            wanted = -(-_PROBE_VALUES // (width * math.prod(map(len, window))))
            window[axis] = range(window[axis].start, min(window[axis].start + wanted, leading[axis]))
        values = operand.values.read((*window, range(min(width, _PROBE_VALUES))), self._judged.job)
        return np.nan_to_num(as_float64(values), posinf=0, neginf=0)


def _agree(match: Match, sums: Sums) -> bool:
    if not sums.count or sums.unlike:
        return False
    # Two quantisations to one type differ, and are no rounding of each other, yet show whose values they are.
    requantised = rounding.has_steps(match) and rounding.fits_overall(match, sums)
    return not sums.changed or requantised or rounding.explains(match, sums)
