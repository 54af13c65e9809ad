"""Keys a graph's tensors by the places where its nodes use them, whatever it calls them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from inspector.core.wiring import Use
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand

SHARED = "stored once in the graph"
"""Marks a further use of a tensor. It may have a partner, and needs none."""
INPUTS_FIRST, OUTPUTS_FIRST = "used as [in, out] by its node", "used as [out, in] by its node"
"""They mark a matrix that is now [out, in], by what its node multiplies."""


def uses_of(side: Side, operand: Operand) -> Sequence[Use]:
    return side.checkpoint.graph_names.uses.get(operand.name, ())


def is_optional(operand: Operand) -> bool:
    return SHARED in operand.transforms


def is_oriented(operand: Operand) -> bool:
    return INPUTS_FIRST in operand.transforms or OUTPUTS_FIRST in operand.transforms


def tail(name: str) -> str:
    """What stays of a parameter's name under any prefix."""
    return ".".join(name.split(".")[-2:])


def take_places(side: Side, other: Side) -> None:
    """A tensor at home keeps its key. One that feeds another's node takes that one's."""
    keys = {operand.name: key for key, operand in side.left.items()}
    norms = {tail(name) for name in other.all if name.endswith(".running_var")}
    placed: dict[str, Operand] = {}
    visitors: dict[str, list[tuple[str, Operand]]] = defaultdict(list)
    first_seen: dict[str, Operand] = {}
    for key, operand in side.left.items():
        for number, use in enumerate(uses := uses_of(side, operand)):
            seen = as_used(side, operand, use)
            first_seen.setdefault(key, seen)
            # A convolution with a norm folded in may be traced as that norm.
            is_folded = use.is_learned and tail(f"{use.module}.running_var") in norms
            if (
                number
                and use.role
                and not use.place
                and use.name == uses[0].name
                and (use.is_learned or not use.anonymous)
            ):
                visitors[key].append((f"{key} (use {number})", seen))
            elif use.anonymous and use.is_learned and use.place and not number:
                placed.setdefault(keys.get(use.place, use.place), seen)
            elif not use.anonymous and (is_folded or _is_at_home(use)):
                placed.setdefault(keys.get(use.name, use.name), seen)
            elif operand.count > 1 or not use.anonymous:
                visitors[key] += ((place, seen) for place in _places(use) if _may_fill(side, place, operand, use))
    for place, seen in (each for visits in visitors.values() for each in visits):
        if place in keys:
            placed.setdefault(keys[place], seen)
    settled = {operand.name for operand in placed.values()}
    for key, operand in side.left.items():
        if operand.name not in settled:
            # Where another tensor has taken its key, it goes by its first place.
            free = [each for each in (key, *(place for place, _ in visitors[key])) if each not in placed]
            placed[free[0] if free else f"{key} (displaced)"] = first_seen.get(key, operand)
    for place, seen in (each for visits in visitors.values() for each in visits):
        placed.setdefault(keys.get(place, place), seen.through(seen.values, SHARED))
    side.left = placed


def as_used(side: Side, operand: Operand, use: Use) -> Operand:
    if not use.is_matrix or len(operand.shape) != 2:
        return operand
    stored = side.checkpoint.graph_names.stored.get(operand.name)
    label = INPUTS_FIRST if use.inputs_first else OUTPUTS_FIRST
    if use.inputs_first != bool(stored and stored.transposed):
        return operand.transposed(label)
    return operand.through(operand.values, label)


def _is_at_home(use: Use) -> bool:
    module, _, leaf = use.name.rpartition(".")
    if use.crowded:
        return use.name.startswith(f"{use.module}.")
    if not use.place or use.place == use.name:
        return True
    if module == use.module:
        return use.kind in ("arithmetic", "lookup") or leaf not in ("weight", "bias", "running_mean", "running_var")
    return module.startswith(f"{use.module}.")


def _places(use: Use) -> list[str]:
    """An addition or a product by elements does not say what its module calls the operand."""
    if use.crowded and not use.anonymous:
        return [f"{use.module}.{each}" for each in (tail(use.name), use.name.rpartition(".")[2])]
    if not use.place:
        return []
    if use.kind != "arithmetic" or use.anonymous:
        return [use.place]
    leaf = use.name.rpartition(".")[2]
    return list(dict.fromkeys([use.place, f"{use.module}.{leaf}"]))


def _may_fill(side: Side, place: str, operand: Operand, use: Use) -> bool:
    if not (holder := side.all.get(place)):
        return True
    return sorted(holder.shape) == sorted(operand.shape) and (use.is_learned or not use.anonymous)


def withdraw_misfits(matches: list[Match], sides: Sequence[Side]) -> None:
    """A further use that met a tensor of another size was not that tensor's place."""
    for match in [each for each in matches if each.a.count != each.b.count]:
        if is_optional(match.a) or is_optional(match.b):
            matches.remove(match)
            for side, operand in zip(sides, (match.a, match.b), strict=True):
                if not is_optional(operand):
                    side.left[operand.name] = operand


def copies(side: Side, which: int, matches: Sequence[Match]) -> Iterator[Match]:
    """Each branch of a graph may hold its own copy of a weight. `which` is the side's number."""
    partners: dict[str | None, Match] = {}
    for match in matches:
        for use in uses_of(side, (match.a, match.b)[which])[:1]:
            partners[use.place] = match
    for key, operand in list(side.left.items()):
        for use in uses_of(side, operand)[:1]:
            known = partners.get(use.place) if use.place and (use.is_learned or not use.anonymous) else None
            if not known or is_optional(operand):
                continue
            twin = (known.a, known.b)[which]
            if twin.shape == operand.shape and twin.name != operand.name:
                del side.left[key]
                yield replace(known, b=operand) if which else replace(known, a=operand)


def labels(side: Side) -> Mapping[str, str]:
    """For weights that nothing names, a name that tells the order of their use."""
    unnamed = {
        key: use
        for key, operand in side.left.items()
        for use in uses_of(side, operand)[:1]
        if use.anonymous and use.is_learned and not use.place
    }
    return {key: f"node.{use.node}.{use.role}" for key, use in unnamed.items()} if is_in_traced_order(side) else {}


def is_in_traced_order(side: Side) -> bool:
    """onnxruntime's tools sort the nodes anew, and not alike in every layer."""
    return not any(
        str(each.metadata.get("producer_name")).startswith(("onnx.", "onnxruntime"))
        or "com.microsoft" in each.metadata.get("opsets", ())
        for each in side.checkpoint.files.manifests
    )
