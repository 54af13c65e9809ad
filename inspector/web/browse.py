"""The tensor list: searched, folded into families and cut into pages on the server."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from inspector import names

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
class Group:
    label: str
    items: list[Item]


@dataclass(frozen=True)
class ListPage:
    groups: list[Group]
    matches: int
    number: int
    pages: int


class NameIndex:
    """Folds once, and sorts only what a page shows, so that 150,000 names appear at once."""

    def __init__(self, all_names: Collection[str]) -> None:
        self._names = all_names
        self._families = sorted(names.families(all_names), key=lambda family: names.natural_key(family.key))

    def __len__(self) -> int:
        return len(self._names)

    def matching(self, query: str) -> list[str]:
        return names.natural_sorted(name for family in self._matching_families(query) for name in family.members)

    def page(self, query: str, number: int | None, chosen: str | None = None) -> ListPage:
        """With no `number`, the page on which `chosen` stands."""
        families = self._matching_families(query)
        matches = sum(len(family.members) for family in families)
        flat = self.matching(query) if matches <= _FOLD_ABOVE or len(families) == 1 else None
        pages = max(-(-len(families if flat is None else flat) // _PAGE), 1)
        if number is None:
            rows = [family.members for family in families] if flat is None else [[name] for name in flat]
            number = next((place for place, row in enumerate(rows) if chosen in row), 0) // _PAGE
        number = min(max(number, 0), pages - 1)
        shown = slice(number * _PAGE, (number + 1) * _PAGE)
        if flat is None:
            return ListPage(_grouped(families[shown]), matches, number, pages)
        return ListPage(
            [Group("", [Item(name, name, [name]) for name in flat[shown]])] if flat else [], matches, number, pages
        )

    @cached_property
    def _by_key(self) -> dict[str, names.Family]:
        return {family.key: family for family in self._families}

    def _matching_families(self, query: str) -> list[names.Family]:
        query = query.strip()
        if not query:
            return self._families
        if "*" in query and query in self._by_key:
            return [self._by_key[query]]
        found = set(names.matching(self._names, query, exact_wins=False))
        narrowed = (names.Family(each.key, [name for name in each.members if name in found]) for each in self._families)
        return [family for family in narrowed if family.members]


def _grouped(families: list[names.Family]) -> list[Group]:
    """Families that share their numbered prefix, such as `layers.{0..29}`, go under it."""

    def split(family: names.Family) -> tuple[str, Item]:
        prefix, brace, rest = family.label.partition("}.")
        return (prefix + "}" if brace else ""), Item(family.key, rest if brace else prefix, family.members)

    return [
        Group(prefix, [item for _, item in items])
        for prefix, items in groupby(map(split, families), key=lambda pair: pair[0])
    ]
