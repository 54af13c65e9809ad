"""Learns how a port names the original's tensors from most of them, and applies that to all.

A column is one role in every layer, such as `layers.*.q_proj.weight`, in the order of the layers.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial

from inspector.core import names
from inspector.operations.diff.matching import port_words

Column = tuple[str, ...]
Fits = Callable[[str, str], bool]

_NUMBER = re.compile(r"(?<!\bw)(?<!\d)(\d{1,9})(?!\d)")  # In Meta's w1, w2 and w3, the number is a role.
_ROLES = (
    {"q": "q query wq", "k": "k key wk", "v": "v value wv", "o": "o wo out"},
    {"gate": "gate wgate", "up": "up wup", "down": "down wdown"},
    {"gain": "weight scale gamma gain", "shift": "bias beta shift offset"},
)
_UNLIKELY_BY_CHANCE, _ALPHABETICAL_FROM = 8, 11
_STRETCHES_TRIED = 3


def columns(all_names: Iterable[str], every_axis: bool = False) -> list[Column]:
    """Along the first number that varies, or along each in turn."""
    found: dict[object, list[str]] = defaultdict(list)
    for members in _templates(all_names):
        pieces = [_NUMBER.split(name) for name in members]
        varying = [place for place, texts in enumerate(zip(*pieces, strict=True)) if len(set(texts)) > 1]
        for place in varying if every_axis else varying[:1]:
            for name, parts in zip(members, pieces, strict=True):
                found[place, *parts[:place], *parts[place + 1 :]].append(name)
    return [tuple(members) for members in found.values() if len(members) > 1]


def _templates(all_names: Iterable[str]) -> list[Column]:
    """Names that differ only in their numbers."""
    found: dict[Column, list[str]] = defaultdict(list)
    for name in names.natural_sorted(all_names):
        found[tuple(_NUMBER.split(name)[::2])].append(name)
    return [tuple(members) for members in found.values()]


def is_better_organised(these: Collection[str], those: Collection[str]) -> bool:
    """Numbering all tensors through says less than naming their roles."""
    return len(columns(these)) > len(columns(those))


def learn(partners: Mapping[str, str], ours: Collection[str], theirs: Collection[str], fits: Fits) -> dict[str, str]:
    """`partners` is what the values say. The result is what the names say, wherever they follow a pattern."""
    mapping = dict(partners)
    own, their = columns(ours), columns(theirs, every_axis=True)
    learnt: dict[str, str] = {}
    taken: set[str] = set()
    for proposal in (*_column_to_column(partners, own, their), *_interleaved(partners, own, their)):
        is_free = learnt.keys().isdisjoint(proposal) and taken.isdisjoint(proposal.values())
        if is_free and all(map(fits, proposal, proposal.values())):
            learnt |= proposal
            taken.update(proposal.values())
    mapping = _overridden(mapping, learnt)
    # Each step starts from what the one before has put right.
    for propose in (
        partial(_all_numbers_in_order, ours=ours, theirs=theirs),
        *(partial(_by_role_words, roles=roles) for roles in _ROLES),
    ):
        for proposal in list(propose(mapping)):
            if all(map(fits, proposal, proposal.values())):
                mapping = _overridden(mapping, proposal)
    spelt_alike = port_words.respelt(partners, ours, theirs)
    return _overridden(mapping, {name: other for name, other in spelt_alike.items() if fits(name, other)})


def _overridden(mapping: dict[str, str], proposal: Mapping[str, str]) -> dict[str, str]:
    if proposal.items() <= mapping.items():
        return mapping
    takers = {theirs: ours for ours, theirs in proposal.items()}
    # A tensor whose partner is taken gets the one that the taker gave up.
    others = {ours: mapping.get(takers[theirs]) if theirs in takers else theirs for ours, theirs in mapping.items()}
    return {ours: theirs for ours, theirs in others.items() if theirs and theirs not in takers} | dict(proposal)


def _votes(partners: Mapping[str, str], own: Sequence[Column], their: Sequence[Column]) -> Counter[tuple[int, int]]:
    homes = defaultdict(list)
    for number, column in enumerate(their):
        for name in column:
            homes[name].append(number)
    return Counter(
        (number, home) for number, column in enumerate(own) for name in column for home in homes[partners.get(name, "")]
    )


def _column_to_column(
    partners: Mapping[str, str], own: Sequence[Column], their: Sequence[Column]
) -> Iterator[dict[str, str]]:
    """The best supported first."""
    claimed = set(partners.values())
    votes = _votes(partners, own, their)

    def support(pair: tuple[int, int]) -> tuple[int, int, int]:
        same_words = sum(_role(own[pair[0]][0], roles)[0] == _role(their[pair[1]][0], roles)[0] for roles in _ROLES)
        return -votes[pair], -same_words, pair[1]

    for pair in sorted(votes, key=support):
        ours, theirs = own[pair[0]], their[pair[1]]
        if len(ours) > len(theirs) == votes[pair]:
            # The port has two kinds of layer, and this is one.
            ours = tuple(name for name in ours if partners.get(name) in theirs)
        known = max(len(partners.keys() & ours), len(claimed.intersection(theirs)))
        if len(ours) == len(theirs) and 2 * votes[pair] >= known:
            yield dict(zip(ours, theirs, strict=True))


def _interleaved(
    partners: Mapping[str, str], own: Sequence[Column], their: Sequence[Column]
) -> Iterator[dict[str, str]]:
    """A port that numbers its tensors through, as `dense_17`, repeats the same roles for each layer."""
    sources = defaultdict(list)
    for (number, home), count in _votes(partners, own, their).items():
        if 2 * count > len(own[number]):
            sources[home].append(own[number])
    for home, roles in sources.items():
        layers = len(roles[0])
        if any(len(column) != layers for column in roles):
            continue
        fitted = [_fitted(partners, roles, run) for run in _runs(partners, roles, their[home])]
        for agreeing, in_slot, proposal in sorted(fitted, key=lambda each: -each[0]):
            count = layers * len(roles)
            is_telling = count >= _UNLIKELY_BY_CHANCE and layers < _ALPHABETICAL_FROM and in_slot > 0.7 * count
            if len(proposal) == count and (2 * agreeing > count or is_telling):
                yield proposal


def _runs(partners: Mapping[str, str], roles: Sequence[Column], numbered: Column) -> list[Column]:
    """Which of the numbered tensors may be those of the layers."""
    members = {name for column in roles for name in column}
    theirs = {partners[name] for name in members & partners.keys()}
    others = set(partners.values()) - theirs
    starts = range(len(numbered) - len(members) + 1)
    stretches = (numbered[start : start + len(members)] for start in starts)
    runs = [
        tuple(name for name in numbered if name not in others),
        tuple(name for name in numbered if name in theirs),
        *heapq.nlargest(_STRETCHES_TRIED, stretches, key=lambda stretch: len(theirs.intersection(stretch))),
    ]
    return [run for run in dict.fromkeys(runs) if len(run) == len(members)]


def _fitted(partners: Mapping[str, str], roles: Sequence[Column], run: Column) -> tuple[int, int, dict[str, str]]:
    """How many tensors are where the pattern puts them, how many have their role's place at least, and the pattern."""
    slot_of = {name: position % len(roles) for position, name in enumerate(run)}
    counts = [Counter(slot_of.get(partners.get(name, "")) for name in column) for column in roles]
    proposal: dict[str, str] = {}
    in_slot = 0
    for slot, column, count in _slots(roles, counts):
        proposal |= dict(zip(column, run[slot :: len(roles)], strict=True))
        in_slot += count
    return len(proposal.items() & partners.items()), in_slot, proposal


def _slots(roles: Sequence[Column], counts: Sequence[Counter[int | None]]) -> Iterator[tuple[int, Column, int]]:
    """Each role's place within a layer, and how many layers agree."""
    ranked = sorted(
        (-count, role, slot) for role, each in enumerate(counts) for slot, count in each.items() if slot is not None
    )
    filled: dict[int, int] = {}
    for negated, role, slot in ranked:
        if role not in filled and slot not in filled.values():
            filled[role] = slot
            yield slot, roles[role], -negated


def _all_numbers_in_order(
    mapping: Mapping[str, str], ours: Collection[str], theirs: Collection[str]
) -> Iterator[dict[str, str]]:
    """For experts within layers, and blocks within stages."""
    homes = {name: members for members in _templates(theirs) for name in members}
    for members in _templates(ours):
        firsts = Counter(homes[mapping[name]][0] for name in members if name in mapping)
        if firsts and len(home := homes[firsts.most_common(1)[0][0]]) == len(members):
            proposal = dict(zip(members, home, strict=True))
            if 2 * sum(mapping.get(name) == other for name, other in proposal.items()) > len(members):
                yield proposal


def _role(name: str, roles: Mapping[str, str]) -> tuple[str | None, str]:
    """The last word of a name that is one of `roles`, and the name without it."""
    for word in reversed(list(re.finditer(r"[a-z]+", name.lower()))):
        for role, spellings in roles.items():
            if word[0] in spellings.split():
                return role, f"{name[: word.start()]}*{name[word.end() :]}"
    return None, name


def _by_role_words(mapping: Mapping[str, str], roles: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Two roles swapped in every layer have the majority on their side, but K is still not V."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for ours, theirs in mapping.items():
        role, rest = _role(ours, roles)
        if role and _role(theirs, roles)[0]:
            groups[rest][role] = ours
    for group in groups.values():
        by_role = {_role(mapping[ours], roles)[0]: mapping[ours] for ours in group.values()}
        if by_role.keys() == group.keys():
            yield {ours: by_role[role] for role, ours in group.items()}


def out_of_order(mapping: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Where a port's names tell two roles apart by a number alone: the first pair of those that are always reversed."""
    for roles, usual in ((_ROLES[0], ("k", "v")), (_ROLES[1], ("gate", "up"))):
        groups: dict[str, dict[str | None, str]] = defaultdict(dict)
        for name in names.natural_sorted(mapping):
            role, rest = _role(name, roles)
            groups[rest][role] = name
        pairs = [(group[usual[0]], group[usual[1]]) for group in groups.values() if group.keys() >= set(usual)]
        theirs = [[mapping[name] for name in pair] for pair in pairs]
        if pairs and all(len(_templates(each)) == 1 and names.natural_sorted(each) != each for each in theirs):
            yield pairs[0][::-1]
