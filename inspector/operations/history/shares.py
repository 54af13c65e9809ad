"""One rank's share of the weights, when it does not move as the others' do.

A rank holds the same stretch of rows of every matrix. Training favours no such stretch, since the order of a layer's
units is arbitrary, so one that stands out in most matrices at once was loaded, saved or updated apart from the rest.
"""

from collections.abc import Iterator

import numpy as np

from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.models import anatomy, heads
from inspector.operations.history.course import Course, Sign, figure, largest, median, medians
from inspector.operations.history.motion import BANDS
from inspector.operations.history.snapshot import Weight

RANK_OUT_OF_STEP = Rule(
    "rank-out-of-step",
    "error",
    "values",
    "In a run, the same stretch of rows in most matrices suddenly moves much further, or much less, than the rest.",
    "One rank loaded or saved other values than the others did, or its optimiser has stopped.",
    "Check the ranks' files of this step and the one before, since a stale one may show a step late.",
)

_SHARES = [(rank, ranks) for ranks in (2, 4, 8, 16, 32) for rank in range(ranks)]
_INSIDE = np.array([np.arange(BANDS) * ranks // BANDS == rank for rank, ranks in _SHARES], float).T
"""Bands by shares. With any other number of ranks, one of these lies mostly within a rank's share, or around it."""
_LEAST_MATRICES, _LEAST_CHANGES = 4, 4 * BANDS
_LEAST_RATIO, _LEAST_FIRST_RATIO, _AGREEING = 1.15, 1.6, 0.7
_MOST_SAY, _CERTAIN = 4, 7
"""In standard errors: what one matrix may add, and what all together must come to."""
_STILL = 1e-3


def departures(course: Course) -> Iterator[Sign]:
    rows = np.array([weight.shape[0] if weight.shape else 0 for weight in course.weights])
    may_vote = (course["changed"] >= _LEAST_CHANGES) & _are_cut_by_rows(course)[:, None]
    is_fused = np.array([_may_be_fused(weight) for weight in course.weights])
    named = None
    for step in range(1, len(course.steps)):
        # After a stale file, the way back is no fault of this step.
        if named == step - 1:
            continue
        voters = np.flatnonzero(may_vote[:, step])
        now = _logarithms(course, may_vote, step)[voters]
        usual = (_logarithms(course, may_vote, step - 1) if step > 1 else _later(course, may_vote))[voters]
        least = _LEAST_RATIO if step > 1 else _LEAST_FIRST_RATIO
        if len(voters) >= _LEAST_MATRICES and (found := _odd_share(now, usual, rows[voters], least)):
            share, agree = found
            is_plain = ~is_fused[voters]
            if (agree & is_plain).sum() < max(is_plain.sum() / 4, 2):
                continue
            named, share = step, _odd_half(now[agree]) if _SHARES[share][1] == 2 else share
            for tensor in voters[agree].tolist():
                fact = _fact(course.rows["bands"][tensor, step], rows[tensor], share)
                yield Sign(RANK_OUT_OF_STEP, tensor, step, float(course.counts[tensor]), fact)


def _logarithms(course: Course, may_vote: Array, step: int) -> Array:
    bands = np.maximum(course.rows["bands"][:, step], _STILL, dtype=float)
    return np.where(may_vote[:, step, None], np.log(bands), np.nan)


def _later(course: Course, may_vote: Array) -> Array:
    """What the first interval is held against. Rows that never move are no precedent."""
    later = [_logarithms(course, may_vote, step) for step in range(2, len(course.steps))[:5]]
    usual = medians(np.array(later)) if later else np.full((len(may_vote), BANDS), np.nan)
    return np.where(usual <= np.log(_STILL), 0, usual)


def _may_be_fused(weight: Weight) -> bool:
    """Queries and keys, or a recurrent layer's gates, each have their own rows and their own pace."""
    is_tall = len(weight.shape) == 2 and weight.shape[0] > weight.shape[1] and "lora_B" not in weight.name
    return is_tall or heads.is_fused(weight.name) or "weight_ih" in weight.name


def _are_cut_by_rows(course: Course) -> Array:
    """Not where the first axis counts layers or experts, which may well move at different paces."""
    stacks = {each.shape[0] for each in course.weights if len(each.shape) > 2 and min(each.shape[-2:]) >= 16}
    chosen = course.is_matrix & np.array([bool(each.shape) and each.shape[0] not in stacks for each in course.weights])
    # A rank may hold some experts whole, and they would outvote the rest.
    dense = chosen & np.array([not anatomy.is_expert(each.name) for each in course.weights])
    return np.asarray(dense if (largest(course["update"][dense]) > 0).sum() >= _LEAST_MATRICES else chosen)


def _odd_share(now: Array, usual: Array, rows: Array, least: float) -> tuple[int, Array] | None:
    """One that stands out from the other rows, and more than it did. Also says in which of the matrices."""
    (own, _), (change, error) = _contrasts(now), _contrasts(now - usual)
    votes = np.isfinite(change / error) & (rows[:, None] >= [ranks for _, ranks in _SHARES])
    # The bands of one row move together.
    say = np.where(votes, change / error * np.sqrt(np.minimum(rows / BANDS, 1))[:, None], 0)
    count, total = votes.sum(axis=0), say.clip(-_MOST_SAY, _MOST_SAY).sum(axis=0)
    agree = votes & (np.minimum(np.sign(total) * own, np.sign(total) * change) > np.log(least))
    is_odd = (count >= _LEAST_MATRICES) & (abs(total) > _CERTAIN * np.sqrt(count))
    is_odd &= agree.sum(axis=0) >= _AGREEING * count
    if not is_odd.any():
        return None
    share = int(np.where(is_odd, abs(say.sum(axis=0)), 0).argmax())
    return share, agree[:, share]


def _odd_half(now: Array) -> int:
    """Each half stands out from the other. The one that moved further is named, unless the other has stopped."""
    halves = [median(half) for half in np.hsplit(now, 2)]
    return int(np.argmin(halves) if min(halves) <= np.log(_STILL) else np.argmax(halves))


def _contrasts(bands: Array) -> tuple[Array, Array]:
    """For each matrix and share, the mean inside it less the mean outside, and the standard error of that."""
    is_read, bands = np.isfinite(bands).astype(float), np.nan_to_num(bands)
    inside, outside = is_read @ _INSIDE, is_read @ (1 - _INSIDE)
    inner, outer = bands @ _INSIDE / inside, bands @ (1 - _INSIDE) / outside
    residue = (bands**2).sum(axis=1)[:, None] - inside * inner**2 - outside * outer**2
    variance = np.where(inside + outside > BANDS / 4, np.maximum(residue, 1e-9) / (inside + outside - 2), np.nan)
    return inner - outer, np.sqrt(variance * (1 / inside + 1 / outside))


def _fact(bands: Array, rows: int, share: int) -> str:
    rank, ranks = _SHARES[share]
    inside = _INSIDE[:, share] == 1
    ratio = np.sqrt(np.nanmean(bands[inside].astype(float) ** 2) / np.nanmean(bands[~inside].astype(float) ** 2))
    moved = f"moved {figure(ratio)} times as far as the rest" if ratio > _STILL else "stood still"
    return f"is out of step: its rows {rank * rows // ranks}:{(rank + 1) * rows // ranks} of {rows} {moved}"
