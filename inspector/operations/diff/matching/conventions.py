"""Pairing by values finds a tensor wherever a port has put it. Keras and Flax have rules for where it belongs."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from inspector.core import names
from inspector.core.windows import Transposed
from inspector.operations.diff.matching import ports
from inspector.operations.diff.matching.frameworks import TURNED
from inspector.operations.diff.operand import Match

_KERNELS_VOTE = 10


def enforce(matches: Sequence[Match], keys: Sequence[Mapping[str, str]]) -> list[Match]:
    """`keys` have, for each side, torch's spelling of each stored name."""
    if not any(TURNED in each.transforms for match in matches for each in (match.a, match.b)):
        return list(matches)
    return _by_module(_in_order(_not_turned_back(matches)), keys)


def _by_module(matches: Sequence[Match], keys: Sequence[Mapping[str, str]]) -> list[Match]:
    """A bias stays with its kernel, and a mean is no variance."""
    places = [[keys[n][each.name].rpartition(".")[::2] for n, each in enumerate((m.a, m.b))] for m in matches]
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for match, ((ours, _), (theirs, _)) in zip(matches, places, strict=True):
        votes[ours][theirs] += 1 if len(match.a.shape) < 2 else _KERNELS_VOTE
    numbers = {theirs: number for number, (_, theirs) in enumerate(places)}
    moves = {}
    for number, ((module, leaf), _) in enumerate(places):
        other = numbers.get((votes[module].most_common(1)[0][0], leaf), number)
        if other != number and matches[other].b.shape == matches[number].b.shape:
            moves[number] = other
    # Misplaced tensors trade places among themselves.
    if sorted(moves) != sorted(moves.values()):
        return list(matches)
    return [
        replace(match, b=matches[moves[number]].b, how=ports.EXCEPTION) if number in moves else match
        for number, match in enumerate(matches)
    ]


def _not_turned_back(matches: Sequence[Match]) -> list[Match]:
    """A square kernel is [in, out] like the oblong ones, unless those show that the other side is too."""

    def is_kernel(match: Match) -> bool:
        return TURNED in match.a.transforms or TURNED in match.b.transforms

    def is_turned_back(match: Match) -> bool:
        return match.b.transforms[-1:] == ("transposed",)

    # An oblong kernel may have been turned only because the square ones of its role were. Its shape tells.
    oblong = [each for each in matches if is_kernel(each) and len(set(each.a.shape)) > 1]
    if 2 * sum(is_turned_back(each) == (each.a.shape == each.b.shape) for each in oblong) > len(oblong):
        return list(matches)
    held = []
    for match in matches:
        values = match.b.values
        if (
            is_kernel(match)
            and is_turned_back(match)
            and isinstance(values, Transposed)
            and values.base.shape == match.a.shape
        ):
            match = replace(match, b=replace(match.b, values=values.base, transforms=match.b.transforms[:-1]))
        held.append(match)
    return held


def _in_order(matches: Sequence[Match]) -> list[Match]:
    """Layers are numbered as they are made, so one role's tensors come in the same order on both sides."""
    roles: dict[object, list[Match]] = defaultdict(list)
    for match in matches:
        templates = (re.sub(r"_?\d+", "", each.name) + each.name.partition(".vars.")[2] for each in (match.a, match.b))
        # Only a torch name says which layer and which role.
        torch_roles = [names.series_of(each.name) for each in (match.a, match.b) if _is_torchs(each.name)]
        roles[(*templates, *torch_roles, match.a.shape) if torch_roles else id(match)].append(match)
    held = []
    for role in roles.values():
        role.sort(key=lambda match: names.natural_key(match.a.name))
        partners = sorted((match.b for match in role), key=lambda operand: names.natural_key(operand.name))
        # A decoder may be built from its far end.
        is_reversed = len(role) > 2 and all(each.b is other for each, other in zip(role, partners[::-1], strict=True))
        for match, partner in zip(role, partners, strict=True):
            held.append(match if is_reversed or match.b is partner else replace(match, b=partner, how=ports.EXCEPTION))
    return held


def _is_torchs(name: str) -> bool:
    return bool(re.search(r"(^|\.)\d+\.(.*\.)?(weight|bias|running_\w+)$", name))
