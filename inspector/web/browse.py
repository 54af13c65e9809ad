"""The tensor list: searched, folded into series and cut into pages on the server."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from inspector.core import names

_PAGE = 150
_FOLD_ABOVE = 40
_MEMBERS_SHOWN = 48


@dataclass(frozen=True)
class Item:
    key: str
    label: str
    members: Sequence[str]

    def shown(self, chosen: str | None) -> Sequence[str]:
        beyond = [name for name in self.members[_MEMBERS_SHOWN:] if name == chosen]
        return names.natural_sorted([*self.members[:_MEMBERS_SHOWN], *beyond])


@dataclass(frozen=True)
class Branch:
    label: str
    items: list[Item]


@dataclass(frozen=True)
class ListPage:
    groups: list[Branch]
    matches: int
    number: int
    pages: int


class NameIndex:
    """Folds once, and sorts only what a page shows, so that 150,000 names appear at once."""

    def __init__(self, all_names: Collection[str]) -> None:
        self._names = all_names
        self._all_series = sorted(names.series(all_names), key=lambda series: names.natural_key(series.key))

    def __len__(self) -> int:
        return len(self._names)

    def matching(self, query: str) -> list[str]:
        return names.natural_sorted(name for series in self._matching_series(query) for name in series.members)

    def page(self, query: str, number: int | None, chosen: str | None = None) -> ListPage:
        """With no `number`, the page on which `chosen` stands."""
        all_series = self._matching_series(query)
        matches = sum(len(series.members) for series in all_series)
        flat = self.matching(query) if matches <= _FOLD_ABOVE or len(all_series) == 1 else None
        pages = max(-(-len(all_series if flat is None else flat) // _PAGE), 1)
        if number is None:
            rows = [series.members for series in all_series] if flat is None else [[name] for name in flat]
            number = next((place for place, row in enumerate(rows) if chosen in row), 0) // _PAGE
        number = min(max(number, 0), pages - 1)
        shown = slice(number * _PAGE, (number + 1) * _PAGE)
        if flat is None:
            return ListPage(_grouped(all_series[shown]), matches, number, pages)
        return ListPage(
            [Branch("", [Item(name, name, [name]) for name in flat[shown]])] if flat else [], matches, number, pages
        )

    @cached_property
    def _by_key(self) -> dict[str, names.Series]:
        return {series.key: series for series in self._all_series}

    def _matching_series(self, query: str) -> list[names.Series]:
        query = query.strip()
        if not query:
            return self._all_series
        if "*" in query and query in self._by_key:
            return [self._by_key[query]]
        found = set(names.matching(self._names, query, exact_wins=False))
        narrowed = (
            names.Series(each.key, [name for name in each.members if name in found]) for each in self._all_series
        )
        return [series for series in narrowed if series.members]


def _grouped(all_series: list[names.Series]) -> list[Branch]:
    """Series that share their numbered prefix, such as `layers.{0..29}`, go under it."""

    def split(series: names.Series) -> tuple[str, Item]:
        prefix, brace, rest = series.label.partition("}.")
        return (prefix + "}" if brace else ""), Item(series.key, rest if brace else prefix, series.members)

    return [
        Branch(prefix, [item for _, item in items])
        for prefix, items in groupby(map(split, all_series), key=lambda pair: pair[0])
    ]
