"""Names an optimiser's numbered state after its parameters, where that can be proved."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.graph_names import GraphNames, Stored
from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Manifest, ParameterGroup, Shape
from inspector.models.fit import Undecided
from inspector.models.training import state_order, state_owners
from inspector.models.training.state_owners import Owners

NUMBERED_STATE = Rule(
    "numbered-state",
    "note",
    "files",
    "An optimiser's state keeps its numbers, because nothing proves which parameters they stand for.",
    "A wrong name would send you to the wrong layer.",
    "Give the optimiser `model.named_parameters()`, and torch saves the names.",
)
STATE_SHAPE = Rule(
    "state-shape",
    "warning",
    "loading",
    "An optimiser's state has another shape than its parameter, or than the rest of that parameter's state.",
    "The checkpoint loads, and the first step after it fails.",
    "The model was resized after the optimiser was made, or the two are from different runs.",
)

_SHAPED_AS_PARAMETER = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "variance", "state1", "ax")
_CONTAINER = re.compile(r"\w*(model|state_dict|net|weights)\w*\.")

Slots = Mapping[int, Mapping[str, Shape]]
"""For each number, the shapes of its state by the rest of their names."""


@dataclass
class _Naming:
    names: dict[int, str] = field(default_factory=dict)
    why_not: str = "several parameters of the same shape could be meant"
    findings: list[Finding] = field(default_factory=list)


def named(checkpoint: Checkpoint) -> Checkpoint:
    """The stored names still open, and are the ones that the raw view lists."""
    stored: dict[str, Stored] = {}
    findings: list[Finding] = []
    for manifest in checkpoint.files.manifests:
        optimisers = defaultdict(list)
        for group in manifest.parameter_groups:
            optimisers[group.owner].append(group)
        for owner, groups in optimisers.items():
            slots = _slots(owner, manifest)
            naming = _name(checkpoint, manifest, groups, slots) if slots else _Naming()
            findings += [*naming.findings, *_left_numbered(owner, slots, naming)]
            for number in slots.keys() & naming.names.keys():
                for key in slots[number]:
                    stored[f"{owner}state.{naming.names[number]}.{key}"] = Stored(f"{owner}state.{number}.{key}", False)
    listed = {each.name: name for name, each in stored.items() if name not in checkpoint.catalog.names}
    renamed = dict.fromkeys(listed.get(name, name) for name in checkpoint.as_stored(False).names)
    renaming = GraphNames(renamed.keys(), {name: stored[name] for name in listed.values()})
    return replace(checkpoint, state_names=renaming, state_findings=tuple(findings))


def _slots(owner: str, manifest: Manifest) -> Slots:
    slots: dict[int, dict[str, Shape]] = defaultdict(dict)
    numbered = re.compile(re.escape(owner) + r"state\.(0|[1-9][0-9]{0,19})\.(.+)")
    for entry in manifest.entries:
        if match := numbered.fullmatch(entry.name):
            slots[int(match[1])][match[2]] = entry.shape
    return dict(slots)


def _name(checkpoint: Checkpoint, manifest: Manifest, groups: Sequence[ParameterGroup], slots: Slots) -> _Naming:
    given = {number: name for group in groups for number, name in zip(group.numbers, group.names, strict=False)}
    if given and len(set(given.values())) == len(given):
        return _Naming(given, "the optimiser's own list of names leaves them out")
    owners = state_owners.find(checkpoint, manifest.file, manifest.entries)
    if isinstance(owners, Undecided):
        return _Naming(why_not=owners.reason)
    shapes = {number: _parameter_shape(slot) for number, slot in slots.items()}
    known = {*owners.shapes.values(), None}
    foreign = {number: shape for number, shape in shapes.items() if shape is not None and shape not in known}
    members = [[(each, shapes.get(each)) for each in group.numbers if each not in foreign] for group in groups]
    if 2 * len(foreign) > len(shapes) or not any(shapes.values()):
        return _Naming(why_not="the shapes of the state are not those of the model's tensors")
    if (settled := state_order.settle(members, owners.shapes, owners.by_trainer)) is None:
        return _Naming(why_not="the optimiser does not list them in the model's order")
    naming = _Naming(_within_container(settled) if owners.is_same_file else settled)
    if foreign:
        naming.why_not = "the model has no tensor of such a shape, or several"
        if all(group.is_torchs_own for group in groups):
            naming.findings += _misshapen(groups, foreign, settled, owners)
    return naming


def _parameter_shape(slot: Mapping[str, Shape]) -> Shape | None:
    last = {key.rpartition(".")[2]: shape for key, shape in slot.items()}
    # Adafactor keeps a mean for each row and each column: transformers' without the other axis, torch's with it.
    if "exp_avg_sq_row" in last and "exp_avg_sq_col" in last:
        return (*last["exp_avg_sq_row"], *last["exp_avg_sq_col"][-1:])
    if "row_var" in last and "col_var" in last:
        return (*last["row_var"][:-1], *last["col_var"][-1:])
    return next((last[key] for key in _SHAPED_AS_PARAMETER if key in last), None)


def _within_container(settled: Mapping[int, str]) -> dict[int, str]:
    """Without the key under which the file holds the model, as in `model.` or `state_dict.`."""
    keys = {match[0] if (match := _CONTAINER.match(name)) else "" for name in settled.values()}
    prefix = keys.pop() if len(keys) == 1 else ""
    return {number: name.removeprefix(prefix) for number, name in settled.items()}


def _misshapen(
    groups: Sequence[ParameterGroup], foreign: Mapping[int, Shape], settled: Mapping[int, str], owners: Owners
) -> Iterator[Finding]:
    """State that fits no tensor, where the order leaves room for just one that differs along one axis."""
    places = {name: place for place, name in enumerate(owners.shapes)}
    order, taken = list(places), set(settled.values())
    for group in groups:
        for index, number in enumerate(group.numbers):
            if not (shape := foreign.get(number)):
                continue
            before = next((places[settled[each]] for each in group.numbers[:index][::-1] if each in settled), -1)
            after = next((places[settled[each]] for each in group.numbers[index:] if each in settled), len(order))
            near = [name for name in order[before + 1 : after] if _is_resized(shape, owners.shapes[name])]
            if len(free := [name for name in near if name not in taken]) == 1:
                yield STATE_SHAPE.found(
                    f"{group.owner}state.{number} has shape {words.shape(shape)}, but the model's tensor in its "
                    f"place, {free[0]}, has {words.shape(owners.shapes[free[0]])}."
                )


def _is_resized(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and sum(a != b for a, b in zip(one, other, strict=True)) == 1


def _left_numbered(owner: str, slots: Slots, naming: _Naming) -> Iterator[Finding]:
    if left := len(slots.keys() - naming.names.keys()):
        which = words.plural(len(slots), "parameter")
        which = which if left == len(slots) else f"{left:,} of {which}"
        yield NUMBERED_STATE.found(f"In {owner}state.*, the state of {which} keeps its numbers: {naming.why_not}.")
