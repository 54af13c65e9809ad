"""An optimiser's state, held against itself and against its parameters."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from inspector.checkpoint.tensor import TensorInfo
from inspector.core import names, words
from inspector.core.findings import Finding, Rule, Severity
from inspector.core.manifest import ParameterGroup
from inspector.models import anatomy, naming
from inspector.models.training.state_names import NUMBERED_STATE, STATE_SHAPE
from inspector.models.training.training_state import Kind
from inspector.operations.scan.checks.emptiness import beyond_chance, is_zero
from inspector.operations.scan.evidence import Evidence
from inspector.operations.scan.profile import Profile

NEGATIVE_MOMENT = Rule(
    "negative-moment",
    "error",
    "values",
    "An optimiser's second moment, or another of its means of squares, has a negative value.",
    "The next step takes its square root, and writes NaN into the weights.",
    "The moments were swapped, merged or corrupted. Resume from an earlier checkpoint, or without the optimiser.",
)
IMPOSSIBLE_MOMENTS = Rule(
    "impossible-moments",
    "warning",
    "values",
    "Adam's first moment is larger than any gradients could make it beside its second. A note if all are, and the "
    "optimiser may be another.",
    "The next step divides one by the root of the other, and throws the weights far off.",
    "The second moment was reset, lost in part, rescaled or underflowed. Resume from an earlier checkpoint.",
)
IDLE_STATE = Rule(
    "idle-state",
    "warning",
    "values",
    "The moments of a matrix are all zero after more than two steps. A note for vectors, experts and fresh state.",
    "No gradient reaches that parameter, or its state was reset.",
    "Unless that is meant, check that it gets a gradient and that its state was restored.",
)
UNEVEN_STEPS = Rule(
    "uneven-steps",
    "warning",
    "values",
    "A step count is impossible, or unlike the rest of its layer and of its role. A note for other uneven counts.",
    "Adam corrects its moments by that count, and the state may be from two saves.",
    "Check that all the state is from the same save.",
)
MISSING_MOMENT = Rule(
    "missing-moment",
    "warning",
    "values",
    "A parameter lacks one of Adam's two moments, or its step count. A note for parameters that have no state at all.",
    "The first step after resuming fails.",
    "Save the checkpoint again.",
)

_SQUARES = (Kind.SECOND_MOMENT, Kind.FACTOR, Kind.SQUARES)
_ANY_ADAM = 100.0
"""The most that |first| / sqrt(second) can be with a beta2 of up to 0.9999."""
_SLACK = 2.0
"""For rounding, and for schedules that move beta1."""
_UNDERFLOWS = 1e-15
_WARMING_STEPS = 2


class _Part(NamedTuple):
    info: TensorInfo
    profile: Profile | None


@dataclass
class _Slot:
    """All the state of one parameter."""

    parameter: str
    parts: dict[Kind, _Part] = field(default_factory=dict)
    step: float | None = None

    def read(self, kind: Kind) -> Profile | None:
        """Only if all of it was read, and is finite."""
        profile = self.parts[kind].profile if kind in self.parts else None
        return (
            profile if profile and profile.coverage == 1 and 0 < profile.stats.finite == profile.stats.count else None
        )

    def name(self, kind: Kind) -> str:
        return self.parts[kind].info.name


def examine(evidence: Evidence) -> Iterator[Finding]:
    yield from _negative(evidence)
    yield from _anonymous(evidence)
    weights = {naming.plain(name): info for name, info in evidence.tensors.items() if name not in evidence.state}
    for owner, slots in _optimisers(evidence).items():
        groups = [group for group in evidence.parameter_groups if group.owner == owner]
        yield from _impossible(slots, groups)
        yield from _idle(slots)
        yield from _uneven(slots)
        yield from _misshapen(slots, weights)
        yield from _incomplete(slots, groups)
        yield from _stateless(owner, slots, groups)


def _optimisers(evidence: Evidence) -> dict[str, list[_Slot]]:
    slots: dict[str, dict[str, _Slot]] = defaultdict(dict)
    counts: dict[str, float | None] = {}
    for name, state in evidence.state.items():
        info, profile = evidence.tensors[name], evidence.profiles.get(name)
        step = profile.stats.max if profile and state.kind == Kind.STEP and info.numel == 1 else None
        if state.parameter is not None:
            slot = slots[state.owner].setdefault(state.parameter, _Slot(state.parameter))
            slot.parts[state.kind] = _Part(info, profile)
            slot.step = slot.step if step is None else step
        elif state.kind == Kind.STEP:
            counts[state.owner] = step
    for owner in counts.keys() & slots.keys():
        for slot in slots[owner].values():
            slot.step = counts[owner]
    return {owner: list(own.values()) for owner, own in slots.items()}


def _negative(evidence: Evidence) -> Iterator[Finding]:
    for name, state in evidence.state.items():
        profile = evidence.profiles.get(name)
        is_square = state.kind in _SQUARES and anatomy.is_float(evidence.tensors[name])
        if is_square and profile and (least := profile.stats.min or 0) < 0:
            yield NEGATIVE_MOMENT.found(f"{name} is made of squares, yet holds {words.number(least, 4)}.", name)


def _anonymous(evidence: Evidence) -> Iterator[Finding]:
    if numbered := [name for name in evidence.state if "optimizer.vars." in name]:
        message = f"Keras only numbers its optimiser's {words.plural(len(numbered), 'variable')}, as in {numbered[0]}."
        yield NUMBERED_STATE.found(message, remedy="They are checked for NaN and Inf alone.")


def _largest_ratio(groups: Sequence[ParameterGroup]) -> float:
    """Of |first| to sqrt(second), by Cauchy-Schwarz over all the past gradients."""
    betas = [group.betas for group in groups]
    if not betas or not all(pair and pair[0] ** 2 < pair[1] for pair in betas):
        return _ANY_ADAM
    return _SLACK * max((1 - one) / math.sqrt((1 - two) * (1 - one**2 / two)) for one, two in betas)


def _impossible(slots: Sequence[_Slot], groups: Sequence[ParameterGroup]) -> Iterator[Finding]:
    limit, judged, found = _largest_ratio(groups), 0, []
    for slot in slots:
        first, second = slot.read(Kind.FIRST_MOMENT), slot.read(Kind.SECOND_MOMENT)
        if first and second and first.stats.count == second.stats.count and (second.stats.min or 0) >= 0:
            judged += 1
            if fault := _contradiction(first, second, limit, slot.parts[Kind.SECOND_MOMENT].info):
                found.append((slot, *fault))
    # ADOPT, LaProp and Adafactor keep a mean of scaled gradients under Adam's name, and then nearly all stand out.
    is_adam = bool(groups) and all(group.is_torchs_own for group in groups)
    has_values = [each for each in found if (second := each[0].read(Kind.SECOND_MOMENT)) and not second.stats.zeros]
    if not is_adam and 2 * len(has_values) > judged > 1:
        first_name, *others = (slot.name(Kind.SECOND_MOMENT) for slot, _, _ in found)
        message = f"The moments of {len(found):,} of {judged:,} parameters cannot be Adam's, as with {first_name}."
        remedy = "That is sound if the optimiser averages scaled gradients."
        yield IMPOSSIBLE_MOMENTS.found(message, first_name, severity="note", remedy=remedy, others=others)
        return
    for slot, fact, where in found:
        name = slot.name(Kind.SECOND_MOMENT)
        yield IMPOSSIBLE_MOMENTS.found(f"{name} {fact}.", name, where)


def _contradiction(first: Profile, second: Profile, limit: float, info: TensorInfo) -> tuple[str, str | None] | None:
    mean, squares = first.stats, second.stats
    if (mean.largest or 0) < _UNDERFLOWS:
        return None
    if not squares.max or not squares.mean:
        return "is all zeros, while the first moment is not", None
    by_norm = (mean.l2 or 0) / math.sqrt(squares.mean * squares.count)
    if (ratio := max(by_norm, (mean.largest or 0) / math.sqrt(squares.max))) > limit:
        times = words.number(float(f"{ratio:.2g}"))
        return f"is too small: the first moment is {times} × its root, and Adam's stays under {limit:.0f} ×", None
    lines = (
        ("rows", "", second.zero_rows, first.zero_rows),
        ("columns", ":, ", second.zero_columns, first.zero_columns),
    )
    for axis, (word, before, runs, excused) in enumerate(lines if len(info.shape) == 2 else ()):
        for start, stop in beyond_chance(runs, info.shape[axis]):
            if not any(low <= start and stop <= high for low, high in excused) and squares.zeros > mean.zeros:
                where = f"{before}{max(start - 2, 0)}:{stop + 2}"
                return f"is zero in {word} {start} to {stop - 1}, while the first moment is not", where
    if 4 * (lost := squares.zeros - mean.zeros) >= squares.count >= 16:
        return f"is zero in at least {lost:,} of {squares.count:,} places where the first moment is not", None
    return None


def _idle(slots: Sequence[_Slot]) -> Iterator[Finding]:
    idle: list[tuple[_Slot, Kind, bool]] = []
    for slot in slots:
        kinds = [kind for kind in (Kind.FIRST_MOMENT, Kind.SECOND_MOMENT, Kind.MOMENTUM) if kind in slot.parts]
        zero = [bool((profile := slot.read(kind)) and is_zero(profile)) for kind in kinds]
        if zero and zero[0]:
            idle.append((slot, kinds[0], all(zero)))
    if idle and len(idle) == len(slots):
        first, *others = (slot.name(kind) for slot, kind, _ in idle)
        steps = max(slot.step or 0 for slot in slots)
        what = "moments" if all(wholly for _, _, wholly in idle) else "first moments"
        message = f"The {what} of all {words.plural(len(idle), 'parameter')} are zero"
        if steps:
            message += f" after {words.plural(int(steps), 'step')}."
            yield IDLE_STATE.found(message, first, others=others, remedy="The state was reset, or no gradient arrived.")
        else:
            yield IDLE_STATE.found(f"{message}, as before a first step.", first, severity="note", remedy="")
        return
    for slot, kind, wholly in idle:
        info = slot.parts[kind].info
        # Behind a matrix that starts at zero, as LoRA's B does, the first steps bring no gradient.
        is_early = slot.step is not None and slot.step <= _WARMING_STEPS
        may_rest = is_early or len(info.shape) < 2 or "expert" in info.name
        after = f" after {words.plural(int(slot.step), 'step')}" if slot.step else ""
        cause = "it was reset, or never updated" if wholly else "it was reset, since the second moment is not"
        severity: Severity = "note" if may_rest else "warning"
        yield IDLE_STATE.found(f"{info.name} is all zeros{after}: {cause}.", info.name, severity=severity)


def _layer_of(parameter: str) -> str:
    """Up to the last number in its name, or else its module: what is trained, frozen or routed to as one."""
    parts = parameter.split(".")
    numbered = [place for place, part in enumerate(parts) if part.isdecimal()]
    return ".".join(parts[: numbered[-1] + 1] if numbered else parts[:-1]) or parameter


def _uneven(slots: Sequence[_Slot]) -> Iterator[Finding]:
    counted = [slot for slot in slots if slot.step is not None and Kind.STEP in slot.parts]
    if not counted:
        return
    usual = Counter(slot.step for slot in counted).most_common(1)[0][0] or 0
    in_step = [slot.parameter for slot in counted if slot.step == usual]
    layers, roles = set(map(_layer_of, in_step)), set(map(names.series_of, in_step))
    most = f"most parameters are at {words.number(usual, 12)}"
    behind = []
    for slot in counted:
        step, name, second = slot.step or 0, slot.name(Kind.STEP), slot.read(Kind.SECOND_MOMENT)
        fact = f"{name} is {words.number(step, 12)}"
        if step < 0 or step != int(step):
            yield UNEVEN_STEPS.found(f"{fact}, which is no count of steps.", name)
        elif not step and second and not is_zero(second):
            yield UNEVEN_STEPS.found(f"{fact}, although its moments have been updated.", name)
        elif step != usual and _layer_of(slot.parameter) in layers and names.series_of(slot.parameter) in roles:
            yield UNEVEN_STEPS.found(f"{fact}, while {most}, in its own layer too.", name)
        elif step != usual:
            behind.append((name, fact))
    if behind:
        (name, fact), *others = behind
        message = f"{fact}, while {most}" + (f"; {len(others):,} more differ." if others else ".")
        remedy = "That is usual for parts that were frozen for a time, or that not every batch reaches."
        yield UNEVEN_STEPS.found(message, name, severity="note", remedy=remedy, others=[each for each, _ in others])


def _misshapen(slots: Sequence[_Slot], weights: Mapping[str, TensorInfo]) -> Iterator[Finding]:
    unlike = []
    for slot in slots:
        parts = [slot.parts[kind].info for kind in (Kind.FIRST_MOMENT, Kind.SECOND_MOMENT) if kind in slot.parts]
        parts = parts or [part.info for kind, part in slot.parts.items() if kind == Kind.MOMENTUM]
        weight = weights.get(naming.plain(slot.parameter)) or weights.get(f"params.{slot.parameter}")
        standard = weight or (parts[0] if parts else None)
        unlike += [(info, standard) for info in parts if standard and info.shape != standard.shape][:1]
    # GaLore, Adam-mini and their kin keep smaller state for many matrices by design.
    for info, standard in unlike if len(unlike) <= max(len(slots) // 10, 2) else ():
        shapes = words.shape(info.shape), words.shape(standard.shape)
        yield STATE_SHAPE.found(f"{info.name} has shape {shapes[0]}, but {standard.name} has {shapes[1]}.", info.name)


def _incomplete(slots: Sequence[_Slot], groups: Sequence[ParameterGroup]) -> Iterator[Finding]:
    both = {Kind.FIRST_MOMENT, Kind.SECOND_MOMENT}
    is_adam = bool(groups) and all(group.is_adam for group in groups)
    if not is_adam and 4 * sum(both <= slot.parts.keys() for slot in slots) < 3 * len(slots):
        return
    # Old versions of torch keep every count as a plain number.
    has_counts = is_adam and 2 * sum(Kind.STEP in slot.parts for slot in slots) > len(slots)
    due = [*sorted(both), *([Kind.STEP] if has_counts else [])]
    for slot in slots:
        absent = [kind for kind in due if kind not in slot.parts]
        if absent and (present := both & slot.parts.keys()) and Kind.FACTOR not in slot.parts:
            name = slot.name(min(present))
            yield MISSING_MOMENT.found(f"{name} has no {' or '.join(absent)} beside it.", name)


def _stateless(owner: str, slots: Sequence[_Slot], groups: Sequence[ParameterGroup]) -> Iterator[Finding]:
    if (listed := len({number for group in groups for number in group.numbers})) > len(slots):
        message = f"{owner}state has nothing for {listed - len(slots):,} of the optimiser's {listed:,} parameters."
        remedy = "That is sound if they are frozen, or no batch has reached them. Otherwise their state was lost."
        yield MISSING_MOMENT.found(message, severity="note", remedy=remedy)
