"""Which parameter each of an optimiser's numbers must stand for, going by shapes and order alone.

A group lists some of the model's parameters in the model's order, and no parameter is in two groups. A number is
settled only if every way of laying the groups over the model gives it the same parameter.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from inspector.core.manifest import Shape

Groups = Sequence[Sequence[tuple[int, Shape | None]]]
"""Each number with its parameter's shape, or None where it has no state to show that."""

_MOST_ROUNDS = 8


def settle(groups: Groups, parameters: Mapping[str, Shape], by_trainer: bool = False) -> dict[int, str] | None:
    """None if the groups do not fit the model's order at all."""
    order = list(parameters)
    if by_trainer and len(groups) == 2:
        # transformers' Trainer keeps the order, and keeps biases out of its first group.
        biases = {name for name in order if "bias" in name}
        if (settled := _forced(groups, order, parameters, biases)) is not None:
            return settled
    if (settled := _forced(groups, order, parameters)) is None:
        return None
    # minGPT and its many copies sort each group by name. Shapes that also fit backwards show nothing of the order.
    for rival in (sorted(order), order[::-1]):
        if (other := _forced(groups, rival, parameters)) is not None:
            settled = {number: name for number, name in settled.items() if other.get(number) == name}
    return settled


def _forced(
    groups: Groups, order: Sequence[str], shapes: Mapping[str, Shape], not_in_first: Collection[str] = ()
) -> dict[int, str] | None:
    owners: dict[int, int] = {}
    settled: dict[int, int] = {}
    for _ in range(_MOST_ROUNDS):
        known = len(settled)
        free: dict[Shape | None, list[int]] = defaultdict(list)
        for place, name in enumerate(order):
            if place not in owners:
                free[None].append(place)
                free[shapes[name]].append(place)
        first = {
            shape: [place for place in places if order[place] not in not_in_first] for shape, places in free.items()
        }
        for index, group in enumerate(groups):
            offered = free if index else first
            options = [[settled[number]] if number in settled else offered.get(shape, []) for number, shape in group]
            if (bounds := _bounds(options, len(order))) is None:
                return None
            for (number, _), earliest, latest in zip(group, *bounds, strict=True):
                if earliest == latest:
                    if owners.setdefault(earliest, number) != number:
                        return None
                    settled[number] = earliest
        if len(settled) == known:
            break
    return {number: order[place] for number, place in settled.items()}


def _bounds(options: Sequence[Sequence[int]], length: int) -> tuple[list[int], list[int]] | None:
    """The earliest and the latest place of each member, when all take rising places among their own options."""
    earliest, latest = [-1], [length]
    for places in options:
        if (index := bisect_right(places, earliest[-1])) == len(places):
            return None
        earliest.append(places[index])
    for places in reversed(options):
        latest.append(places[bisect_left(places, latest[-1]) - 1])
    return earliest[1:], latest[:0:-1]
