"""The rows and columns that stand out in a scan. Working models have them, so they are figures and no findings."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from inspector.checkpoint.tensor import TensorInfo
from inspector.core import names
from inspector.core.slicing import around
from inspector.models import anatomy
from inspector.operations.scan.evidence import Evidence
from inspector.operations.scan.profile import Profile
from inspector.stats.peaks import STANDS_OUT

_LEAST_LAYERS, _MOST_LISTED = 3, 100
_CHANCE = 0.01


@dataclass(frozen=True, slots=True)
class Channel:
    """`ratio` is its largest magnitude over that of the median row or column. `where` is a slice that shows it."""

    tensor: str
    per: str
    index: int
    expert: int | None
    ratio: float
    where: str

    @property
    def label(self) -> str:
        return f"{self.per} {self.index}" + ("" if self.expert is None else f" of expert {self.expert}")


@dataclass(frozen=True)
class RecurringChannel:
    """It stands out in `layers`, of the `among` in which the `series` was measured, and most in `worst`."""

    series: str
    per: str
    index: int
    layers: tuple[int, ...]
    among: int
    worst: Channel


class _Place(NamedTuple):
    series: str
    per: str
    length: int


def weights(evidence: Evidence) -> dict[str, None]:
    """The names of the learned matrices, and of the gains of norms."""
    gains = (info for info, profile in evidence.scanned() if profile.high_columns and len(info.shape) == 1)
    return dict.fromkeys(info.name for info in (*(info for info, _ in evidence.matrices), *gains))


def worst(info: TensorInfo, profile: Profile) -> Channel | None:
    rows, columns = profile.high_rows, profile.high_columns
    if rows and (not columns or rows[0][1] > columns[0][1]):
        return _channel(info, 0, *rows[0])
    return _channel(info, 1, *columns[0]) if columns else None


def _channel(info: TensorInfo, axis: int, line: int, ratio: float) -> Channel:
    if len(info.shape) == 1:
        return Channel(info.name, "channel", line, None, ratio, around([line]))
    expert, index = divmod(line, _length(info, axis)) if anatomy.has_stacked_experts(info) else (None, line)
    where = ("" if expert is None else f"{expert}, ") + (f":, {index}" if axis else str(index))
    return Channel(info.name, "column" if axis else "row", index, expert, ratio, where)


def _length(info: TensorInfo, axis: int) -> int:
    return info.shape[0 if len(info.shape) == 1 else axis + anatomy.has_stacked_experts(info)]


def recurring(scanned: Iterable[tuple[TensorInfo, Profile]]) -> tuple[RecurringChannel, ...]:
    """Those that stand out in more layers than chance would put in one place, the most widespread first."""
    measured = [(info, profile) for info, profile in scanned if profile.high_rows or profile.high_columns]
    high: dict[_Place, dict[int, list[tuple[int, Channel]]]] = defaultdict(lambda: defaultdict(list))
    for info, profile in measured:
        for axis, lines in enumerate((profile.high_rows, profile.high_columns)):
            if lines and lines[0][1] >= STANDS_OUT and (numbers := names.counters(info.name)):
                channels = [_channel(info, axis, *line) for line in lines]
                place = _Place(names.series_of(info.name), channels[0].per, _length(info, axis))
                for channel in channels:
                    high[place][channel.index].append((numbers[0], channel))
    found = [(place, *each) for place, by_index in high.items() for each in _beyond_chance(by_index, place.length)]
    found.sort(key=lambda each: (-len(each[1]), -each[2].ratio, each[0]))
    series = names.series(info.name for info, _ in measured) if found else []
    wanted = {place.series for place, _, _ in found[:_MOST_LISTED]}
    depths = {
        each.key: len({names.counters(name)[:1] for name in each.members}) for each in series if each.key in wanted
    }
    return tuple(
        RecurringChannel(place.series, place.per, channel.index, layers, depths[place.series], channel)
        for place, layers, channel in found[:_MOST_LISTED]
    )


def _beyond_chance(
    by_index: dict[int, list[tuple[int, Channel]]], length: int
) -> Iterator[tuple[tuple[int, ...], Channel]]:
    layers = {index: tuple(sorted({layer for layer, _ in found})) for index, found in by_index.items()}
    expected = sum(map(len, layers.values())) / length
    for index, own in layers.items():
        # If channels stood out at random, at most expected ** k / k! of them would do so in k layers.
        log_chance = math.log(length) + len(own) * math.log(expected) - math.lgamma(len(own) + 1)
        if len(own) >= _LEAST_LAYERS and log_chance < math.log(_CHANCE):
            yield own, max((channel for _, channel in by_index[index]), key=lambda each: (each.ratio, each.tensor))
