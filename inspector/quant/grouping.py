"""Which stored tensors make up which quantised weight, as far as their names tell."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from inspector.core.manifest import Scaled
from inspector.quant import LAYOUTS
from inspector.quant.parts import Layout


class PartGroup(NamedTuple):
    """The stored names of one weight by role, and the layout or declaration that claims them."""

    name: str
    roles: Mapping[str, str]
    how: Layout | Scaled


class _Table(NamedTuple):
    """The weights of one layout, and for each role their stored names. In columns, since there may be 100,000."""

    how: Layout | Scaled
    names: Sequence[str]
    columns: Mapping[str, Sequence[str | None]]


def find(name: str, stored: Collection[str], declared: Mapping[str, PartGroup]) -> PartGroup | None:
    """One weight, without going through the other names."""
    for layout in LAYOUTS:
        if roles := layout.find(name, stored):
            return None if roles["codes"] in _codes_of(declared) else PartGroup(name, roles, layout)
    return None


def _codes_of(declared: Mapping[str, PartGroup]) -> set[str]:
    """No layout may claim these, whatever their names look like."""
    return {group.roles["codes"] for group in declared.values()}


def declared(weights: Iterable[Scaled], stored: Collection[str]) -> dict[str, PartGroup]:
    groups: dict[str, PartGroup] = {}
    for each in weights:
        name = each.codes.name if each.name in stored else each.name
        groups.setdefault(name, PartGroup(name, {role: entry.name for role, entry in each.entries.items()}, each))
    return groups


class Grouping:
    """All the weights among the `stored` names."""

    def __init__(self, stored: Collection[str], declared: Mapping[str, PartGroup]) -> None:
        self.stored_count, self._stored, self._declared = len(stored), stored, declared
        self._tables = [
            _Table(group.how, [name], {role: [part] for role, part in group.roles.items()})
            for name, group in declared.items()
        ]
        self._layouts: dict[str, Layout] = {}
        last_parts = {name.rpartition(".")[2] for name in stored}
        for layout in filter(None, (layout.among(last_parts) for layout in LAYOUTS)):
            for ending in layout.roles["scale"]:
                self._add(layout, ending)

    def _add(self, layout: Layout, scale_ending: str) -> None:
        cut, stored = -len(scale_ending), self._stored
        stems = [name[:cut] for name in stored if name.endswith(scale_ending)]
        if taken := self._layouts.keys() | self._declared.keys() | _codes_of(self._declared):
            stems = [stem for stem in stems if stem + layout.ending not in taken]
        names = [stem + layout.ending for stem in stems]
        columns: dict[str, list[str | None]] = {}
        for role, (ending, *others) in layout.roles.items():
            columns[role] = [part if (part := stem + ending) in stored else None for stem in stems]
            for other in others:
                found = zip(columns[role], stems, strict=True)
                columns[role] = [part or (stem + other if stem + other in stored else None) for part, stem in found]
        # A layer that was saved alone has no stem, and no dot before its parts.
        lone = layout.ending[1:]
        if lone and not self.group(lone) and (roles := layout.find(lone, stored)):
            names.append(lone)
            for role, column in columns.items():
                column.append(roles.get(role))
        codes = columns["codes"]
        names = list(compress(names, codes))
        self._tables.append(
            _Table(layout, names, {role: list(compress(each, codes)) for role, each in columns.items()})
        )
        self._layouts.update(dict.fromkeys(names, layout))

    def __bool__(self) -> bool:
        return bool(self._layouts or self._declared)

    def group(self, name: str) -> PartGroup | None:
        if layout := self._layouts.get(name):
            return PartGroup(name, layout.find(name, self._stored) or {}, layout)
        return self._declared.get(name)

    @cached_property
    def owners(self) -> Mapping[str | None, str]:
        """For each stored part, the name of its weight."""
        return {
            part: name
            for table in self._tables
            for column in table.columns.values()
            for part, name in zip(column, table.names, strict=True)
        }

    def codes(self) -> Iterable[tuple[str, str]]:
        """Each weight's name, with the stored name of its codes."""
        for table in self._tables:
            yield from zip(table.names, map(str, table.columns["codes"]), strict=True)

    def listed(self, is_one_weight: Callable[[str, str, Layout | Scaled], bool]) -> Collection[str]:
        """The stored names, with the parts of each weight as one. The test is given its name, codes and layout."""
        renamed: dict[str | None, str | None] = {}
        for how, names, columns in self._tables:
            taken = [is_one_weight(name, str(codes), how) for name, codes in zip(names, columns["codes"], strict=True)]
            for role, column in columns.items():
                if role != "codes":
                    renamed.update(dict.fromkeys(compress(column, taken)))
            renamed.update(compress(zip(columns["codes"], names, strict=True), taken))
        return {new: None for name in self._stored if (new := renamed.get(name, name)) is not None}.keys()
