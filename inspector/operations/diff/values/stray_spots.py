"""From the counts of a quantised pair's stray values to the places worth naming, the plainest first."""

import math
from collections.abc import Iterator

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.manifest import Shape
from inspector.operations.diff.operand import Match
from inspector.operations.diff.values import places, rounding, steps
from inspector.operations.diff.values.measure import Sums
from inspector.operations.diff.values.places import Spot
from inspector.operations.diff.values.strays import LARGEST_KEPT, NEARLY_ALL, Group, Lines, Strays, is_lost

_MOST_OFF_ELSEWHERE = 0.1
_MOST_UPSET, _MOST_SHRUNK = 0.01, 0.001
_MOST_CHANGED_IN_A_COPY = 0.01
_CLIPPED_BY = 2.0
_SMALL_BOX = 256
_LEAST_ADJACENT = 8
# Shares of a column with the other sign. A grid that gives up an idle column gets half of them wrong.
_NEGATED, _SIGNLESS = 0.7, 0.25
_ENOUGH_OFF, _USUAL_COLUMN = 3, 1.5
_NO_CALIBRATION_EXPLAINS = ("codes", "scales", "rows", "blocks", "signs", "values, if calibrated")


def of(strays: Strays, match: Match, sums: Sums) -> list[Spot]:
    """Where values are off all over the tensor, it has changed, and only zeros have a place."""
    are_few = strays.off - strays.lost < _MOST_OFF_ELSEWHERE * (sums.count - strays.lost)
    # The ternary types' own error is near 1.
    is_near = sums.rel_error < 1 or steps.has_kind(match, steps.TERNARY)
    is_local = rounding.fits_overall(match, sums) or (are_few and is_near)
    spots = list(_of_lines(strays, match))
    if not is_local:
        return [spot for spot in spots if spot.zeroed]
    spots += [*_of_signs(strays, match), *_of_ceiling(strays, match, sums)]
    return [*spots, *_of_outlier(strays, match), *_of_groups(strays, match)]


def is_nearly_exact(sums: Sums) -> bool:
    """Then one side was decoded from the other, and there was no rounding for a calibration to make up for."""
    return sums.changed < _MOST_CHANGED_IN_A_COPY * (sums.count - sums.zeros)


def excused_error(strays: Strays, match: Match, sums: Sums) -> float:
    """Many upset rows or shrunk weights are no longer a quantiser's answer to a few outliers."""
    rows = sums.count / match.a.shape[-1]
    upset = strays.upset_error if strays.upset <= max(_MOST_UPSET * rows, 1) else 0.0
    shrunk = strays.shrunk_error if strays.shrunk <= _MOST_SHRUNK * sums.count else 0.0
    return upset + shrunk + strays.forced_error


def _side(strays: Strays) -> str:
    return "A" if strays.reverse else "B"


def _of_lines(strays: Strays, match: Match) -> Iterator[Spot]:
    shape, found = match.a.shape, {}
    if strays.rows and len(shape) > 1:
        found["row"] = Lines(*(np.concatenate(parts, axis=-1) for parts in zip(*strays.rows, strict=True)))
    may_be_idle, rows_may_be_idle = False, math.isinf(steps.give_of(match)) and not _columns_are_inputs(match)
    if strays.columns is not None and len(numbers := np.flatnonzero(is_lost(strays.columns))):
        # The coarsest grids spend nothing on a column that an importance matrix calls idle.
        if math.isinf(steps.give_of(match)):
            plain = _beyond_neglect(Lines(numbers, strays.columns[:, numbers]))
            may_be_idle, numbers = (False, plain) if len(plain) else (True, numbers)
        found["column"] = Lines(numbers, strays.columns[:, numbers])
    # Enough lost rows make every column look lost, and the other way round.
    totals = {"row": math.prod(shape[:-1]), "column": shape[-1]}
    for noun, lines in sorted(found.items(), key=lambda item: len(item[1].numbers) / totals[item[0]]):
        visible, _, gone, flipped = lines.counts.sum(axis=1)
        numbers = np.unique(lines.numbers)
        if noun == "row":
            box = [*places.box_of(np.unravel_index(numbers, shape[:-1])), (0, shape[-1] - 1)]
            region = places.region_of(box, shape)
        else:
            region = _region_of_columns(numbers, shape)
        what = places.lines(noun, numbers) if len(shape) == 2 else words.plural(len(numbers), noun)
        is_zero, is_negated = bool(gone >= NEARLY_ALL * visible), flipped >= NEARLY_ALL * visible
        if is_zero:
            fate = f"zeroed in {_side(strays)}, within [{region}]. They were never written, or were masked or pruned."
            if noun == "column" and any(each.tensor.weight for each in (match.a, match.b)):
                fate += " GPTQ does this on purpose to inputs that its calibration text never reached."
        elif is_negated:
            fate = f"negated in {_side(strays)}, within [{region}]."
        else:
            fate = f"with other values in {_side(strays)}, within [{region}]."
        yield Spot(is_zero, region, f"has {what} {fate}", may_be_idle if noun == "column" else rows_may_be_idle)


def _beyond_neglect(columns: Lines) -> Array:
    """Those that are negated, or else zero with many neighbours."""
    visible, _, gone, flipped = columns.counts
    if len(negated := columns.numbers[(flipped >= NEARLY_ALL * visible) & (gone < NEARLY_ALL * visible)]):
        return np.asarray(negated)
    return _if_adjacent(columns.numbers[gone >= NEARLY_ALL * visible])


def _of_signs(strays: Strays, match: Match) -> Iterator[Spot]:
    """The coarsest grids keep a value's sign better than its size, so signs show what is too small for a step."""
    if strays.by_column is None or strays.columns is None:
        return
    read, _, opposed = strays.by_column
    margin = 1.5 * np.sqrt(read)
    numbers, fate = np.flatnonzero(opposed > _NEGATED * read + margin), f"negated in {_side(strays)}"
    if not len(numbers) and steps.has_kind(match, steps.WITH_SIGN_BITS) and _columns_are_inputs(match):
        # These types give up one sign in eight at most. They cannot store a zero.
        numbers = _if_adjacent(np.flatnonzero((opposed > _SIGNLESS * read + margin) & (strays.columns[0] > 0)))
        fate = f"without their signs in {_side(strays)}, as if zeroed before rounding"
    if len(numbers):
        region = _region_of_columns(numbers, match.a.shape)
        yield Spot(False, region, f"has {places.lines('column', numbers)} {fate}, within [{region}].")


def _if_adjacent(numbers: Array) -> Array:
    reach = _LEAST_ADJACENT - 1
    return numbers if (numbers[reach:] - numbers[:-reach] == reach).any() else numbers[:0]


def _region_of_columns(numbers: Array, shape: Shape) -> str:
    return places.region_of([*((0, length - 1) for length in shape[:-1]), *places.box_of([numbers])], shape)


def _of_ceiling(strays: Strays, match: Match, sums: Sums) -> Iterator[Spot]:
    """Calibration may clip any one large weight, but not all of them, nor to one size."""
    if sums.count < match.count or len(strays.largest) < LARGEST_KEPT or _keeps_only_signs(match):
        return
    if strays.largest[0][0] > _CLIPPED_BY * strays.ceiling > 0 and sums.max_at:
        region = places.region_of([(index, index) for index in sums.max_at], match.a.shape)
        ceiling, largest = words.number(strays.ceiling, 3), words.number(strays.largest[-1][0], 3)
        text = f"is clipped to ±{ceiling} in {_side(strays)}, and should reach {largest}; the worst is at [{region}]."
        at_ceiling = sum(_CLIPPED_BY * left > strays.ceiling for _, left in strays.largest)
        yield Spot(False, region, text, steps.give_of(match) > 0 and 2 * at_ceiling <= LARGEST_KEPT)


def _of_outlier(strays: Strays, match: Match) -> Iterator[Spot]:
    """A coarse grid gives up an outlier only in a column that it neglects, and that shows all down the column."""
    group = strays.groups.get("outliers")
    if group is None or strays.by_column is None:
        return
    off = strays.by_column[1]
    if (
        _columns_are_inputs(match)
        and off.mean() >= _ENOUGH_OFF
        and off[group.worst.at[-1]] <= _USUAL_COLUMN * off.mean()
    ):
        yield _of_group(group, strays, match)


def _columns_are_inputs(match: Match) -> bool:
    return steps.block_axis(match) == len(match.a.shape) - 1


def _keeps_only_signs(match: Match) -> bool:
    return steps.has_kind(match, steps.SIGNS_ONLY)


def _of_groups(strays: Strays, match: Match) -> Iterator[Spot]:
    groups = strays.groups
    is_certain = any(test in groups for test in _NO_CALIBRATION_EXPLAINS)
    for test in (*_NO_CALIBRATION_EXPLAINS, "values", "runs"):
        if test in groups and (test in _NO_CALIBRATION_EXPLAINS or not _keeps_only_signs(match)):
            group = groups[test]
            # The strict test sees more of the same fault, unless it sees a calibration's work elsewhere too.
            if (strict := groups.get("values")) and strict.count > group.count and _is_compact(strict):
                group = strict
            yield _of_group(group, strays, match)._replace(calibration_explains=not is_certain)
            return


def _is_compact(group: Group) -> bool:
    return math.prod(last - first + 1 for first, last in group.box) <= max(4 * group.count, _SMALL_BOX)


def _of_group(group: Group, strays: Strays, match: Match) -> Spot:
    worst, is_compact = group.worst, _is_compact(group)
    region = places.region_of(group.box if is_compact else [(index, index) for index in worst.at], match.a.shape)
    is_zero = group.gone >= NEARLY_ALL * group.count
    in_a, in_b = (worst.rounded, worst.original) if strays.reverse else (worst.original, worst.rounded)
    fate = f"zeroed in {_side(strays)}" if is_zero else "off by more than rounding"
    extent = f", within [{region}]" if is_compact and group.count > 1 else ""
    text = (
        f"has {words.plural(group.count, 'value')} {fate}{extent}: {words.shape(worst.at)} is {words.number(in_a, 3)} "
        f"in A and {words.number(in_b, 3)} in B, where a step is {words.number(worst.step, 2)}."
    )
    if is_zero and steps.give_of(match):
        text += " An importance matrix, if one was used, can do this to an input that its text never reached."
    return Spot(is_zero, region, text)
