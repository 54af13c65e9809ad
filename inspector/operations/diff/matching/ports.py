"""Pairs tensors whose names differ: by their values, and then by the pattern that those show."""

from collections.abc import Iterator, Mapping

from inspector.checkpoint.checkpoint import link_for
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.models import anatomy
from inspector.operations.diff.graphs import places
from inspector.operations.diff.matching import kernel_axes, lookalikes, port_layout, port_names, ties
from inspector.operations.diff.matching.lookalikes import Lookalikes
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand

MIXED_ORIENTATION = Rule(
    "mixed-orientation",
    "warning",
    "values",
    "A port transposes nearly all kinds of matrix and not this one, or the reverse.",
    "Its converter may have overlooked them.",
    "Check the shape that the port expects.",
)
UNUSUAL_ORDER = Rule(
    "unusual-order",
    "warning",
    "values",
    "A port only numbers its tensors, and has V before K, or the up projection before the gate, in every layer.",
    "Such tensors have one shape, so a port that swaps them still loads.",
    "Check which of the two the port takes first.",
)

EXCEPTION = "paired as the other names are, against its values"


def pair(a: Side, b: Side) -> tuple[list[Match], list[Finding]]:
    kernel_axes.align(a, b)
    found = lookalikes.find(a, b, link_for(a.checkpoint, b.checkpoint).workers)
    # Two numbered layers that differ only in their number are a fault, not another spelling.
    partners = {ours: theirs for ours, theirs in found.partners.items() if not _is_renumbered(ours, theirs)}
    if not partners and not found.twins:
        return [], []
    mapping, a_leads = _learn(partners, a, b)
    pairs = [*mapping.items(), *_twins(found, mapping, a, b)]
    turned, odd = _orientation(pairs, found, a, b, a_leads)
    matches = []
    for ours, theirs in pairs:
        first, second = a.left[ours], b.left[theirs]
        is_exception = partners.get(ours, theirs) != theirs
        second = second.transposed("transposed") if (ours, theirs) in turned else second
        matches.append(Match(first, second, EXCEPTION if is_exception else lookalikes.HOW))
    for ours, theirs in pairs:
        a.left.pop(ours, None)
        b.left.pop(theirs, None)
    findings = []
    if odd:
        message = f"Unlike the other matrices, {words.some(odd)} lie the other way round, in every layer."
        findings.append(MIXED_ORIENTATION.found(message, odd[0], others=odd[1:]))
    if not (a.format.holds_graph or b.format.holds_graph):
        named = {match.a.name: match.b.name for match in matches}
        for early, late in port_names.out_of_order(named if a_leads else _inverse(named)):
            message = f"The port has {early} before {late}, and so in every layer. Most have them the other way round."
            findings.append(UNUSUAL_ORDER.found(message, early, others=[late]))
    return matches, findings


def _is_renumbered(ours: str, theirs: str) -> bool:
    return bool(names.counters(ours)) and names.series_of(ours) == names.series_of(theirs)


def _learn(partners: Mapping[str, str], a: Side, b: Side) -> tuple[dict[str, str], bool]:
    """The mapping of keys, and whether it is A's names that tell the roles."""
    labels = [{key: key for key in side.left} | dict(places.labels(side)) for side in (a, b)]
    keys = [{label: key for key, label in each.items()} for each in labels]
    evidence = {labels[0][ours]: labels[1][theirs] for ours, theirs in partners.items()}

    def fits(ours: str, theirs: str) -> bool:
        return sorted(a.left[keys[0][ours]].shape) == sorted(b.left[keys[1][theirs]].shape)

    if a_leads := not port_names.is_better_organised(keys[1], keys[0]):
        learnt = port_names.learn(evidence, keys[0], keys[1], fits)
    else:
        learnt = _inverse(port_names.learn(_inverse(evidence), keys[1], keys[0], lambda one, two: fits(two, one)))
    return {keys[0][ours]: keys[1][theirs] for ours, theirs in learnt.items()}, a_leads


def _inverse(mapping: Mapping[str, str]) -> dict[str, str]:
    return {theirs: ours for ours, theirs in mapping.items()}


def _twins(found: Lookalikes, mapping: Mapping[str, str], a: Side, b: Side) -> Iterator[tuple[str, str]]:
    """Among equal tensors any order will do, if each side has as many. A tied embedding stands for its head too."""
    taken = set(mapping), set(mapping.values())
    for group in found.twins:
        free = [
            sorted(
                (key for key in names.natural_sorted(keys) if key not in used),
                key=lambda key: (_is_spare(side, key), not names.counters(key)),
            )
            for keys, used, side in zip(group, taken, (a, b), strict=True)
        ]
        needed = max(sum(not _is_spare(side, key) for key in keys) for keys, side in zip(free, (a, b), strict=True))
        if needed <= min(map(len, free)):
            pairs = list(zip(free[0][:needed], free[1][:needed], strict=True))
        elif _has_enough_partners(free, a, b):
            pairs = list(zip(*free, strict=False))
        elif (sorted(map(len, free)) == [1, 2] and _may_be_tied(free, a, b)) or _is_called_again(free, a, b):
            pairs = [(ours, theirs) for ours in free[0] for theirs in free[1]]
        else:
            continue
        taken[1].update(theirs for _, theirs in pairs)
        yield from (each for each in pairs if not _is_renumbered(*each))


def _is_spare(side: Side, key: str) -> bool:
    return places.is_optional(side.left[key])


def _has_enough_partners(keys: list[list[str]], a: Side, b: Side) -> bool:
    """Whether a graph's have. The original may have more, in a part that the graph does not use."""
    return any(side.format.holds_graph and len(keys[n]) < len(keys[1 - n]) for n, side in enumerate((a, b)))


def _is_called_again(keys: list[list[str]], a: Side, b: Side) -> bool:
    """A graph may hold a weight once for each call of its module."""
    for number, side in enumerate((a, b)):
        uses = [use for key in keys[number] for use in places.uses_of(side, side.left[key])]
        is_one_module = len({use.module for use in uses}) == 1 and all(use.module or use.is_matrix for use in uses)
        if len(keys[1 - number]) == 1 and is_one_module:
            return True
    return False


def _may_be_tied(keys: list[list[str]], a: Side, b: Side) -> bool:
    tensors = [side.left[key].tensor.info for each, side in zip(keys, (a, b), strict=True) for key in each]
    return any(map(anatomy.is_token_table, tensors)) and ties.stated(a if len(keys[0]) == 1 else b) is not False


def _orientation(
    pairs: list[tuple[str, str]], found: Lookalikes, a: Side, b: Side, a_leads: bool
) -> tuple[set[tuple[str, str]], list[str]]:
    """The pairs whose B is to be transposed, and the tensors of roles that are out of line."""
    seen = {theirs: (ours, theirs) in found.transposed for ours, theirs in found.partners.items()}
    matrices = {}
    for ours, theirs in pairs:
        first, second = a.left[ours], b.left[theirs]
        if len(first.shape) == 2 and not _graph_decides(first, second):
            is_square = first.shape == first.shape[::-1]
            transposed = seen.get(theirs, (ours, theirs) in found.transposed or None)
            leading, other = (first, second) if a_leads else (second, first)
            matrices[ours, theirs] = port_layout.Matrix(
                f"{leading.part}{leading.name}",
                other.name,
                is_square,
                transposed if is_square else first.shape != second.shape,
            )
    # A tied embedding is in two pairs, which need not lie the same way.
    tied = {pair: each for pair, each in matrices.items() if each.is_table and not each.is_square}
    turned, odd = port_layout.learn([each for pair, each in matrices.items() if pair not in tied])
    learnt = {pair for pair, each in matrices.items() if each.name in turned}
    return learnt | {pair for pair, each in tied.items() if each.transposed}, odd


def _graph_decides(first: Operand, second: Operand) -> bool:
    return any(
        places.is_oriented(used) and original.name.endswith(("weight", "kernel"))
        for used, original in ((first, second), (second, first))
    )
