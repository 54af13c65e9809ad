"""Find the first step at which two runs of a model part ways."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from inspector.core import names, words
from inspector.core.findings import Finding, Rule, worst_first
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.models import families
from inspector.models.transformers_version import outdated
from inspector.operations.check.result import Checked, absent, by_aspect, examined, skipped
from inspector.operations.diff.dialects import UNKNOWN_ARCHITECTURE
from inspector.operations.trace import outputs, runs, steps
from inspector.operations.trace.outputs import TOKENS, Outputs
from inspector.operations.trace.runs import Run
from inspector.operations.trace.steps import Step
from inspector.sources import SourceLike
from inspector.sources.access import Access

DIVERGENCE = Rule(
    "divergence",
    "error",
    "values",
    "The first step at which two runs differ by more than precision explains.",
    "The fault lies in that step, or in its weights.",
    "Check its weights with `diff`, then how the port computes it.",
)
PARTIAL_TRACE = Rule(
    "partial-trace", "warning", "values", "Layers or nodes are missing from one trace.", "They were not compared."
)
OLD_TRANSFORMERS = Rule(
    "old-transformers",
    "warning",
    "values",
    "A trace was recorded with an older transformers than the model asks for.",
    "The reference itself may be wrong.",
)

_SIXTEEN_BITS, _FLOAT32 = 0.1, 1e-3
_JUMP, _NEVER_PRECISION = 8, 0.6


@dataclass(frozen=True, repr=False)
class TraceDiff:
    """`tokens_match` is None if a side does not list its tokens. `compared` says in words what the steps rest on."""

    a: str
    b: str
    tokens_match: bool | None
    token_counts: tuple[int | None, int | None]
    token_mismatches: tuple[int, ...]
    outputs: Outputs | None
    steps: tuple[Step, ...]
    first_divergence: Step | None
    compared: str
    findings: tuple[Finding, ...]

    @property
    def nmse(self) -> float | None:
        return self.outputs.nmse if self.outputs else None

    @property
    def differs(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def checked(self) -> tuple[Checked, ...]:
        unseen = "a trace shows only what a run computed"
        ids = "only the token ids that the runs were given are compared"
        basis = self.compared.removesuffix(".").replace("Compared", "compared", 1)
        statements = (
            absent("files", unseen),
            absent("loading", unseen),
            absent("settings", unseen),
            absent("tokenizer", "a trace does not list its tokens" if self.tokens_match is None else ids),
            absent("template", unseen),
            examined("values", basis),
        )
        # A trace that is cut short is no fault of the model, and no pass either.
        if any(each.check == PARTIAL_TRACE.code for each in self.findings) and not self.differs:
            return (*statements[:-1], skipped("values", f"a trace is incomplete; {basis}"))
        return by_aspect(statements, self.findings)

    @property
    def verdict(self) -> str:
        if self.tokens_match is False:
            return "The runs differ from the start: they were given different tokens."
        if step := self.first_divergence:
            where = "outside the layers" if step.layer is None else f"in layer {step.layer}"
            return f"The runs diverge {where}, at {step.name}."
        if self.differs and self.steps:
            return "The runs end differently, though no compared step shows where."
        if self.differs:
            return "The runs end differently; compare a log to see where."
        if any(finding.check == PARTIAL_TRACE.code for finding in self.findings):
            return "The runs agree as far as they could be compared; the rest is unchecked."
        return "The runs agree, to within precision."

    def __repr__(self) -> str:
        lines = [self.verdict, self.compared, *(f"{finding.severity}: {finding.message}" for finding in self.findings)]
        return "\n".join(map(words.printable, lines))


def compare(
    given_a: SourceLike, given_b: SourceLike, access: Access, job: Job, tolerance: float | None = None
) -> TraceDiff:
    """`tolerance` is the relative error that precision may explain at one step."""
    with job.phase("Reading both traces", whole=True):
        a, b = runs.load(given_a, "pytorch", access, job), runs.load(given_b, "llamacpp", access, job)
        allowed = tolerance or (_FLOAT32 if _is_float32(a) and _is_float32(b) else _SIXTEEN_BITS)
        mismatches, findings = outputs.token_findings(a.tokens, b.tokens) if a.tokens and b.tokens else ([], [])
        ends, measured = None, [] if mismatches else _steps(a, b)
    if a.output is not None and b.output is not None:
        tokens = len(a.tokens or b.tokens or ())
        ends, more = outputs.compare(a.output, b.output, a.is_embedding or b.is_embedding, tokens, (allowed / 3) ** 2)
        findings += more
    elif not measured and not mismatches:
        raise UsageError(
            "The two traces have no logits, embeddings or steps in common. Compare a recorded folder with a log or a "
            "logits folder of the same model and prompt, and record without a pattern."
        )
    if first := _first_departure(measured, allowed):
        node = f" (ggml's {first.node})" if first.node else ""
        message = f"{first.name}{node} is the first step that is off, by a relative {words.number(first.error, 3)}."
        findings.append(DIVERGENCE.found(message, first.name))
    failed = any(finding.severity == "error" for finding in findings)
    findings += [] if mismatches else _gaps(a, b, measured)
    for side in (a, b) if failed else ():
        if warning := outdated(side.about.get("transformers_version"), side.about.get("recorded_with")):
            findings.append(OLD_TRANSFORMERS.found(warning))
    counts = len(a.tokens) if a.tokens else None, len(b.tokens) if b.tokens else None
    tokens_match = None if None in counts else not mismatches
    basis = _basis(a, b, ends, measured)
    return TraceDiff(
        a.source,
        b.source,
        tokens_match,
        counts,
        tuple(mismatches),
        ends,
        tuple(measured),
        first,
        basis,
        worst_first(findings),
    )


def _is_float32(side: Run) -> bool:
    dtypes = {info.dtype for info in side.activations.listing().tensors} if side.activations else set()
    return side.activations is not None and not dtypes & {"F16", "BF16"}


def _steps(a: Run, b: Run) -> list[Step]:
    if a.activations and b.activations:
        return list(steps.between_recordings(a.activations, b.activations))
    if a.log and b.log:
        return list(steps.between_logs(a.log, b.log))
    activations, log = a.activations or b.activations, a.log or b.log
    return list(steps.against_log(activations, log)) if activations and log else []


def _first_departure(measured: Sequence[Step], allowed: float) -> Step | None:
    """Noise that has built up in the steps before raises the bar, as it must for a quantised model."""
    for place, step in enumerate(measured):
        noise = statistics.median([each.error for each in measured[max(place - 24, 0) : place]] or [0])
        if step.error > max(allowed, min(_JUMP * noise, _NEVER_PRECISION)):
            return step
    return None


def _gaps(a: Run, b: Run, measured: Sequence[Step]) -> list[Finding]:
    findings, seen = [], {step.layer for step in measured}
    for side, other in ((a, b), (b, a)) if measured else ():
        listed = side.activations or [node.weight or "" for node in (side.log.nodes if side.log else ())]
        if unseen := {layer for name in listed for layer in names.counters(name)[:1]} - seen:
            message = f"Layer {names.spans(unseen)} is in one trace only, and was not compared. Is the other cut short?"
            findings.append(PARTIAL_TRACE.found(message))
        if side.log and side.log.damaged:
            message = f"{words.plural(side.log.damaged, 'node')} of the log are cut or garbled, and were skipped."
            findings.append(PARTIAL_TRACE.found(message))
        if side.activations and other.log and not families.of(architecture := steps.architecture_of(side.about)).gguf:
            message = (
                f"The architecture {architecture} is not in the table of known transforms, so Q and K may differ by "
                "design."
            )
            findings.append(UNKNOWN_ARCHITECTURE.found(message))
    if not (a.tokens and b.tokens):
        findings.append(TOKENS.found("A trace does not list its tokens, so they were not checked.", severity="note"))
    return findings


def _basis(a: Run, b: Run, ends: Outputs | None, measured: Sequence[Step]) -> str:
    parts = ["the tokens"] if a.tokens and b.tokens else []
    if ends:
        parts.append(f"the {ends.kind}")
    if measured and (a.log or b.log):
        values = sum(step.values for step in measured)
        parts.append(f"{len(measured):,} steps on what a log holds: {values:,} corner values, and each step's sum")
    elif measured:
        parts.append(f"every value of {words.plural(len(measured), 'step')}")
    return f"Compared {', '.join(parts) or 'nothing'}."
