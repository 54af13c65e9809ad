"""The state of a training run is compared only where both sides have it."""

from collections.abc import Iterator, Sequence
from functools import partial

from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.models import naming
from inspector.models.training import training_state
from inspector.models.training.training_state import Kind, State
from inspector.operations.diff.matching.side import Side

STATE_LEFT_OUT = Rule(
    "state-left-out",
    "note",
    "values",
    "Only one side has an optimiser's state, or other state of a training run.",
    "It is no part of the model, so it is not compared.",
)


def leave_out(sides: Sequence[Side], pattern: str | None) -> Iterator[Finding]:
    """What stays gets keys that do not depend on where each file keeps its optimiser."""
    states = [
        {key: state for key, operand in side.left.items() if (state := training_state.of(operand.name))}
        for side in sides
    ]
    for label, side, own, theirs in zip("AB", sides, states, states[::-1], strict=True):
        both_optimise = any(state.kind != Kind.PROGRESS for state in theirs.values())
        keys = [
            key
            for key, state in own.items()
            if (key not in theirs if state.kind == Kind.PROGRESS else not both_optimise)
        ]
        # With nothing else to compare, leaving it out would pass for agreement.
        chosen = set(names.matching(side.all, pattern))
        if keys and not (chosen and chosen <= {side.left[key].name for key in keys}):
            left_out = names.natural_sorted(side.left.pop(key).name for key in keys)
            count = words.plural(len(left_out), "tensor")
            message = f"Only {label} has this training state, so it is not compared: {count}, {words.some(left_out)}."
            yield STATE_LEFT_OUT.found(message, others=left_out)
    if all(len({state.owner for state in own.values() if state.parameter}) == 1 for own in states):
        for side, own in zip(sides, states, strict=True):
            side.rekey(partial(_common_key, own))
    for side in sides:
        scalars = {key: training_state.keras_scalar(each.name) for key, each in side.left.items() if not each.shape}
        side.rekey({key: f"optimizer.{meaning}" for key, meaning in scalars.items() if meaning}.get)


def _common_key(states: dict[str, State], key: str) -> str | None:
    state = states.get(key)
    return f"optimizer.state.{naming.plain(state.parameter)}.{state.key}" if state and state.parameter else None
