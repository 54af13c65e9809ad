"""What a comparison of two runs could not see."""

from collections.abc import Iterator, Sequence

from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.operations.trace import steps
from inspector.operations.trace.log import Log
from inspector.operations.trace.runs import Run
from inspector.operations.trace.steps import Step

PARTIAL_TRACE = Rule(
    "partial-trace",
    "warning",
    "values",
    "Layers or nodes are missing from one trace.",
    "They were not compared. Where a log lacks them, the comparison cannot decide.",
)
_AGAIN = (
    "llama.cpp exits without waiting for its log to be written. Run it again, or make it wait: the manual's page on "
    "traces says how."
)


def of_another_pass(a: Run, b: Run) -> Iterator[Finding]:
    """A log may end after its warm-up, or hold a long prompt in several batches."""
    for label, side, other in (("A", a, b), ("B", b, a)):
        tokens = side.tokens or other.tokens
        if side.log and tokens and side.log.positions not in (None, len(tokens)):
            fact = (
                f"The last pass in the log of {label} runs {words.plural(side.log.positions or 0, 'token')}, "
                f"not the prompt's {len(tokens):,}."
            )
            remedy = "It may be a warm-up, or one of several batches. Run it again, with a short prompt."
            yield PARTIAL_TRACE.found(fact, remedy=remedy)


def in_logs(a: Run, b: Run, measured: Sequence[Step]) -> Iterator[Finding]:
    for label, side, other in (("A", a, b), ("B", b, a)):
        if side.log and (fact := _lacking(side.log, other, measured)):
            yield PARTIAL_TRACE.found(f"The log of {label} {fact}.", remedy=_AGAIN)


def _lacking(log: Log, other: Run, measured: Sequence[Step]) -> str | None:
    if not log.reaches_its_end(other.is_embedding):
        return f"ends early, after the node {log.nodes[-1].name}"
    if log.damaged:
        return f"has {words.plural(log.damaged, 'node')} cut or garbled"
    if unseen := _layers(other) - _layers_of(log) - {step.layer for step in measured}:
        return f"lacks layer {names.spans(unseen)}"
    ours, theirs = steps.keys_of(log), steps.keys_of(other.log or other.activations)
    kinds = {names.series_of(key) for key in ours} | {"token_embd"}
    # Some graphs rename the last layer's output, which the final norm takes.
    renamed = f"blk.{max(_layers_of(log), default=0)}.layer"
    missing = [key for key in theirs if key not in ours and key != renamed and names.series_of(key) in kinds]
    return f"lacks {words.some(missing)}" if missing else None


def in_recordings(a: Run, b: Run, measured: Sequence[Step]) -> Iterator[Finding]:
    if unseen := (_layers(a) | _layers(b)) - {step.layer for step in measured}:
        fact = f"Layer {names.spans(unseen)} was not compared, since one trace lacks it or holds other steps of it."
        yield PARTIAL_TRACE.found(fact, remedy="Record without a pattern to compare all.")
    elif (a.output is None or b.output is None) and (last := _last_unseen(a.log or b.log, measured)):
        fact = f"The runs' end, at the weight `{last}`, was not compared: one trace lacks it, or has another size."
        yield PARTIAL_TRACE.found(fact, remedy="Record without a pattern, and with --embeddings only for an encoder.")


def _last_unseen(log: Log | None, measured: Sequence[Step]) -> str | None:
    last = steps.last_weight(log) if log else None
    return None if any(step.weight == last for step in measured) else last


def _layers_of(log: Log) -> set[int]:
    return {layer for node in log.nodes for layer in names.counters(node.weight or "")[:1]}


def _layers(side: Run) -> set[int]:
    if side.log:
        return _layers_of(side.log)
    return {layer for name in side.activations or () for layer in names.counters(name)[:1]}
