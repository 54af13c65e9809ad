"""Where nodes do not name their modules, only their order shows that a named tensor feeds the wrong one."""

import re
from collections import defaultdict

from inspector.core import names
from inspector.operations.diff.graphs import places
from inspector.operations.diff.graphs.export import Export
from inspector.operations.diff.matching import port_names

_ROLES = ("weight", "bias", "running_mean", "running_var")
_IN_LAYER = re.compile(r"(.*?)\w+\.(\d{1,6})\.(.+)")
_FINAL = re.compile(r"(.*\.)?(?:norm|layernorm|final_\w*norm|ln_f|norm_f)\.\w+")


def follow(export: Export) -> None:
    """Every layer uses its tensors in the same order. The few that break it are paired as that order says."""
    if not places.is_in_traced_order(export.graph):
        return
    _follow_roles(export)
    _follow_norms(export)


def _follow_roles(export: Export) -> None:
    originals, used_at, partners = {}, {}, {}
    for number, original, used in export.pairs():
        if len(uses := export.uses(used)) != 1:
            continue
        use = uses[0]
        if use.role and not (use.module or use.anonymous or original.part or original.transforms):
            label = f"use.{len(_ROLES) * use.node + _ROLES.index(use.role)}"
            if label not in used_at and original.name not in originals:
                originals[original.name], used_at[label], partners[original.name] = (number, original), used, label
    learnt = port_names.learn(
        partners,
        originals,
        used_at,
        lambda name, label: sorted(originals[name][1].shape) == sorted(used_at[label].shape),
    )
    exceptions = learnt.items() - partners.items()
    if len(learnt) == len(partners) > 2 * len(exceptions):
        for name, label in exceptions:
            export.put(*originals[name], used_at[label])


def _follow_norms(export: Export) -> None:
    """Also those that an exporter has renamed, and the last, which no layer repeats."""
    stacks: dict[object, dict[str, tuple[int, int]]] = defaultdict(dict)
    pairs = export.pairs()
    for number, original, used in pairs:
        uses = export.uses(used)
        if len(uses) == len(original.shape) == 1 and uses[0].role and not uses[0].module:
            found = _IN_LAYER.fullmatch(original.name) or _FINAL.fullmatch(original.name)
            if found and re.search(r"norm|\bln_", original.name, re.IGNORECASE):
                stack = found[1] or "", original.name.rpartition(".")[2], original.shape
                stacks[stack][original.name] = uses[0].node, number
    for norms in stacks.values():
        for name, other in _swapped(sorted(norms, key=norms.__getitem__)).items():
            number, partner = norms[name][1], norms[other][1]
            export.put(number, pairs[number][1], pairs[partner][2])


def _swapped(used: list[str]) -> dict[str, str]:
    """Those that have traded places, if that alone keeps the layers from running alike and in order."""
    layers: dict[int, dict[str, str]] = defaultdict(dict)
    last = []
    for name in used:
        if found := _IN_LAYER.fullmatch(name):
            layers[int(found[2])][found[3]] = name
        else:
            last.append(name)
    if len(layers) < 2 or len({frozenset(roles) for roles in layers.values()}) > 1:
        return {}
    orders = [tuple(roles) for roles in layers.values()]
    moves = []
    for order in dict.fromkeys([tuple(names.natural_sorted(orders[0])), *orders]):
        expected = [layers[layer][role] for layer in sorted(layers) for role in order] + last
        moves.append({name: other for name, other in zip(expected, used, strict=False) if name != other})
    fewest = min(moves, key=len)
    are_trades = all(fewest.get(other) == name for name, other in fewest.items())
    return fewest if are_trades and 2 * len(fewest) < len(used) else {}
