"""What is wrong with a run's files, as against its values."""

from collections.abc import Iterator, Sequence

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.operations.check.result import Checked, examined, skipped
from inspector.operations.history import pairing, snapshot, steps
from inspector.operations.history.reading import Reading

UNREADABLE_STEP = Rule(
    "unreadable-step",
    "error",
    "files",
    "A checkpoint of a run cannot be read whole. A warning for the newest, which may still be being written.",
    "Nothing is known of that step, and the run cannot be resumed from it.",
)
TENSORS_CHANGE = Rule(
    "tensors-change",
    "warning",
    "files",
    "From one step of a run to the next, tensors disappear or change their shape. "
    "An error if they are left empty, and a note if they only grow along one axis.",
    "Their updates cannot be measured there, and the steps may not be of one run.",
)
REFUSED_STEP = Rule(
    "refused-step",
    "error",
    "files",
    "A checkpoint of a run has lost its index or its config, or has a flaw that we read past and loaders do not. "
    "A warning for the newest, which may still be being written, and if all steps have it.",
    "Its values are read, but it cannot be loaded as it is.",
    "Check that step by itself, which tells how to mend it.",
)


def findings(readings: Sequence[Reading]) -> Iterator[Finding]:
    yield from _unreadable(readings)
    yield from _refused(readings)
    yield from _changes(readings)


def _refused(readings: Sequence[Reading]) -> Iterator[Finding]:
    read = [(each, each.snapshot.flaws) for each in readings if each.snapshot]
    placed = [each for each in readings if not each.step.is_copy]
    configs = [name for each in placed for name in each.configs or ()]
    usual = sorted({name for name in configs if 2 * configs.count(name) >= len(placed)})
    if read and all(flaws for _, flaws in read):
        fact = f"No step would load. In {read[0][0].step.label}: {read[0][1][0]}"
        yield REFUSED_STEP.found(fact, severity="warning")
        return
    for reading, flaws in read:
        if reading.configs == () and usual and not reading.step.is_copy:
            flaws += (f"It lacks the {usual[0]} that other steps have.",)
        if flaws and (reading.step.is_found or (placed and reading is placed[-1])):
            fact = f"{reading.step.label} would not load, and may still be being written. {flaws[0]}"
            yield REFUSED_STEP.found(fact, severity="warning")
        elif flaws:
            yield REFUSED_STEP.found(f"{reading.step.label} would not load. {flaws[0]}")


def _unreadable(readings: Sequence[Reading]) -> Iterator[Finding]:
    newest = next((each for each in reversed(readings) if not each.step.is_copy), None)
    for reading in readings:
        if reading.problem and reading is newest and len(readings) > 1:
            fact = f"{reading.step.label}, the newest step, cannot be read and may still be being written:"
            yield UNREADABLE_STEP.found(f"{fact} {reading.problem}", severity="warning")
        elif reading.problem and reading.step.is_found:
            fact = f"{reading.step.label} cannot be read and may still be being written:"
            yield UNREADABLE_STEP.found(f"{fact} {reading.problem}", severity="warning")
        elif reading.problem:
            yield UNREADABLE_STEP.found(f"{reading.step.label} cannot be read: {reading.problem}")


def _changes(readings: Sequence[Reading]) -> Iterator[Finding]:
    last: tuple[steps.Step, snapshot.Snapshot] | None = None
    for step, now in ((each.step, each.snapshot) for each in readings if each.snapshot):
        if last and now.weights is not last[1].weights:
            yield from _change(*last, step, now)
        last = last if step.is_copy else (step, now)


def _change(
    earlier: steps.Step, before: snapshot.Snapshot, step: steps.Step, now: snapshot.Snapshot
) -> Iterator[Finding]:
    shapes = {key: weight.shape for key, weight in zip(now.keys, now.weights, strict=True)}
    empty = set(pairing.keys(now.empty).values())
    gone = {key: each for key, each in zip(before.keys, before.weights, strict=True) if shapes.get(key) != each.shape}
    if emptied := [each.name for key, each in gone.items() if key in empty]:
        fact = f"{step.label} holds no values for {words.some(emptied)}, unlike {earlier.label}."
        remedy = "Gather sharded parameters before saving."
        yield TENSORS_CHANGE.found(fact, emptied[0], others=emptied[1:], severity="error", remedy=remedy)
    grown = {key: each for key, each in gone.items() if pairing.has_grown(each.shape, shapes.get(key, ()))}
    if grown:
        (key, first), *others = grown.items()
        more = f", and {words.plural(len(others), 'more tensor')} too" if others else ""
        fact = f"At {step.label}, {first.name} has grown from {words.shape(first.shape)} to {words.shape(shapes[key])}"
        fact += f"{more}. The update is that of the part that {earlier.label} has."
        yield TENSORS_CHANGE.found(fact, first.name, others=[each.name for _, each in others], severity="note")
    if lost := [each.name for key, each in gone.items() if key not in empty and key not in grown]:
        fact = f"{step.label} lacks {words.some(lost)} of {earlier.label}, or has another shape there."
        # An export may leave out an average or a tied head, or have its adapter merged.
        is_export = step.is_found and shapes.keys().isdisjoint(gone)
        yield TENSORS_CHANGE.found(fact, lost[0], others=lost[1:], severity="note" if is_export else None)


def statement(readings: Sequence[Reading]) -> Checked:
    if lost := [each.step.label for each in readings if each.problem]:
        return skipped("files", f"{words.some(lost)} could not be read")
    if pieces := [each.step.label for each in readings if each.snapshot and each.snapshot.is_piece]:
        return skipped("files", f"only a part of the model is in {words.some(pieces)}")
    if unread := list(dict.fromkeys(path for each in readings for path in each.unread)):
        return skipped("files", f"the steps also hold {words.some(unread)}, which is read only if named in each")
    return examined("files", "the weight files of every step open; only a scan verifies their checksums")
