"""The learning rates and other settings of two training checkpoints' optimisers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.models.training import optimiser_settings, training_state
from inspector.models.training.optimiser_settings import Setting

OPTIMISER_SETTINGS = Rule(
    "optimiser-settings",
    "warning",
    "settings",
    "Both sides hold an optimiser, and its learning rate or another setting differs. A note if they cannot all be "
    "compared.",
    "The models may be the same, but training goes on differently from each.",
)

_ONLY_FOR_SPEED = ("foreach", "fused", "capturable", "differentiable")


def compare(a: Checkpoint, b: Checkpoint) -> Iterator[Finding]:
    if not (_may_have_optimiser(a) and _may_have_optimiser(b)):
        return
    if optimiser_settings.go_unread(a) or optimiser_settings.go_unread(b):
        yield _not_compared("The optimisers' settings were not compared: with a budget they are not read.")
        return
    ours, theirs = _by_key(a), _by_key(b)
    if bool(ours) != bool(theirs):
        yield _not_compared(f"The optimisers' settings were not compared: only {'A' if ours else 'B'} has them.")
    uneven = []
    for key in filter(theirs.__contains__, ours):
        if len(ours[key]) != len(theirs[key]):
            uneven.append(key)
        if difference := _difference(ours[key], theirs[key]):
            yield OPTIMISER_SETTINGS.found(f"The optimiser's {key} differs: {difference}.")
    if uneven:
        yield _not_compared(f"The optimisers' groups differ, so these were compared in part: {words.some(uneven)}.")


def _may_have_optimiser(checkpoint: Checkpoint) -> bool:
    states = filter(None, map(training_state.of, checkpoint.names))
    has_groups = any(manifest.parameter_groups for manifest in checkpoint.files.manifests)
    return has_groups or any(state.kind != training_state.Kind.PROGRESS for state in states)


def _by_key(checkpoint: Checkpoint) -> dict[str, list[Setting]]:
    grouped = defaultdict(list)
    for setting in optimiser_settings.of(checkpoint):
        if setting.key not in _ONLY_FOR_SPEED:
            grouped[setting.key].append(setting)
    return dict(grouped)


def _difference(ours: Sequence[Setting], theirs: Sequence[Setting]) -> str:
    # As text, so that 0 equals 0.0, and NaN itself.
    here, there = ([repr(each.values) for each in side] for side in (ours, theirs))
    if len(here) == len(there):
        if not (places := [place for place in range(len(here)) if here[place] != there[place]]):
            return ""
        more = f", and in {words.plural(len(places) - 1, 'more group')}" if places[1:] else ""
        one, other = ours[places[0]], theirs[places[0]]
        return f"{one.text} in A and {other.text} in B, in {one.group}{more}"
    if set(here) <= set(there) or set(there) <= set(here):
        return ""
    in_a, in_b = (words.some(list(dict.fromkeys(each.text for each in side))) for side in (ours, theirs))
    return f"A has {in_a}, and B has {in_b}"


def _not_compared(message: str) -> Finding:
    return OPTIMISER_SETTINGS.found(message, severity="note")
