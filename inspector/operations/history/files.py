"""What is wrong with a run's files, as against its values."""

from collections import defaultdict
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
    "An error if they are left empty, and a note if they only grow along one axis or AdaLoRA changes their rank.",
    "Their updates cannot be measured there, and the steps may not be of one run.",
)
REFUSED_STEP = Rule(
    "refused-step",
    "error",
    "files",
    "A checkpoint of a run has lost its index, has a lost or broken config, or has a flaw that we read past and "
    "loaders do not. A warning for the newest, which may still be being written, and if all steps have it.",
    "Its values are read, but it cannot be loaded as it is.",
    "Check or scan one such step to learn how to mend it.",
)


def findings(readings: Sequence[Reading]) -> Iterator[Finding]:
    newest = next((each for each in reversed(readings) if not each.step.is_copy), None)
    yield from _unreadable(readings, newest)
    yield from _refused(readings, newest)
    yield from _changes(readings)


def _refused(readings: Sequence[Reading], newest: Reading | None) -> Iterator[Finding]:
    read = [each for each in readings if each.snapshot]
    refused = defaultdict(list)
    for reading, flaw in _flaws(read):
        refused[flaw, reading is newest or reading.step.is_found].append(reading.step.label)
    if refused and sum(map(len, refused.values())) == len(read):
        (flaw, _), labels = next(iter(refused.items()))
        yield REFUSED_STEP.found(f"No step would load. In {labels[0]}: {flaw}", severity="warning")
        return
    for (flaw, is_new), labels in refused.items():
        fact = f"{words.some(labels)} would not load{', and may still be being written' if is_new else ''}. {flaw}"
        yield REFUSED_STEP.found(fact, severity="warning" if is_new else None)


def _flaws(read: Sequence[Reading]) -> Iterator[tuple[Reading, str]]:
    """A config is missed if an earlier step has one, or most do. Some trainers never save any."""
    is_expected = 2 * sum(each.config.is_there for each in read if each.config) >= len(read)
    for reading in read:
        config = reading.config
        if reading.snapshot and reading.snapshot.flaws:
            yield reading, reading.snapshot.flaws[0]
        elif config and config.is_damaged:
            yield reading, f"{config.name} is not a valid JSON object."
        elif config and not config.is_there and is_expected and not reading.step.is_copy:
            yield reading, f"There is no {config.name}, which other steps have."
        is_expected |= bool(config and config.is_there)


def _unreadable(readings: Sequence[Reading], newest: Reading | None) -> Iterator[Finding]:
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
    if any(".lora_E" in each.name for each in before.weights):
        # AdaLoRA lowers each adapter's rank as it goes, down to none.
        resized = [key for key, each in gone.items() if ".lora_" in each.name and (key in shapes or key in empty)]
        if adapters := [gone.pop(key).name for key in resized]:
            fact = f"At {step.label}, AdaLoRA has changed the rank of {words.some(adapters)}, so they have no update."
            yield TENSORS_CHANGE.found(fact, adapters[0], others=adapters[1:], severity="note")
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
