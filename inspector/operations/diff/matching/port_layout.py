"""Learns which matrices a port transposes from most of them, and applies that to all."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from inspector.operations.diff.matching import port_names

_TABLE = re.compile(r"emb|wpe|wte|pos|tok|table|head|shared|^output\.", re.IGNORECASE)
_CLEAR_MAJORITY = 0.75


class Matrix(NamedTuple):
    """`name` is from the side that names roles. `transposed` is what its shape or values say, if anything."""

    name: str
    other_name: str
    is_square: bool
    transposed: bool | None

    @property
    def is_table(self) -> bool:
        """A framework that transposes its linear layers leaves its embeddings."""
        return bool(_TABLE.search(self.name) or _TABLE.search(self.other_name))

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]


def learn(matrices: Sequence[Matrix]) -> tuple[set[str], list[str]]:
    """The names of those that should be transposed, and of oblong ones whose whole role defies the other roles."""
    by_name = {each.name: each for each in matrices}
    roles = [[by_name[name] for name in column] for column in port_names.columns(by_name)]
    in_layers = {each.name for role in roles for each in role}
    roles += [[each] for each in matrices if each.name not in in_layers]
    habits = _habits(roles)
    transposed, odd = set(), []
    for role in roles:
        usual = _most(each.transposed for each in role)
        habit = None if role[0].is_table else habits.get(role[0].kind)
        if len(role) > 1 and not role[0].is_square and None not in (usual, habit) and usual != habit:
            odd += [each.name for each in role]
        for each in role:
            # A wrong shape stops a port from loading. Only a square matrix can be wrong in every layer unnoticed.
            opinions = (habit, usual) if each.is_square else (usual, habit)
            if next((opinion for opinion in (*opinions, each.transposed) if opinion is not None), False):
                transposed.add(each.name)
    return transposed, odd


def _habits(roles: Sequence[Sequence[Matrix]]) -> dict[str, bool | None]:
    """For each kind of parameter, what the oblong roles do; without those, what the square matrices do."""
    oblong: dict[str, list[bool | None]] = defaultdict(list)
    square: dict[str, list[bool | None]] = defaultdict(list)
    for role in roles:
        if role[0].is_table:
            continue
        if role[0].is_square:
            square[role[0].kind] += [each.transposed for each in role]
        else:
            oblong[role[0].kind].append(_most(each.transposed for each in role))
    habits = {kind: _most(votes) for kind, votes in square.items()}
    return habits | {kind: _most(votes, _CLEAR_MAJORITY) for kind, votes in oblong.items()}


def _most(votes: Iterable[bool | None], share: float = 0.51) -> bool | None:
    cast = [vote for vote in votes if vote is not None]
    return next((each for each in (True, False) if cast and cast.count(each) >= share * len(cast)), None)
