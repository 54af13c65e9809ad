"""Find the first step at which two runs of a model part ways."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inspector.core import names, words
from inspector.core.displayed import Displayed
from inspector.core.findings import Finding, Rule, worst_first
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.models.transformers_version import outdated
from inspector.operations.check.result import Checked, absent, by_aspect, examined, skipped
from inspector.operations.diff.matching.dialects import UNKNOWN_ARCHITECTURE
from inspector.operations.trace import departure, gaps, outputs, runs, steps
from inspector.operations.trace.gaps import PARTIAL_TRACE
from inspector.operations.trace.outputs import OUTPUTS, TOKENS, Outputs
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
DROWNED_TRACE = Rule(
    "drowned-trace",
    "warning",
    "values",
    "Two runs differ by more than 16-bit precision explains, and no step stands out from the noise.",
    "The rounding of quantised weights does that, and would hide a fault. The comparison cannot decide.",
    "Record the reference with the port's own weights: `trace record MODEL --weights FILE.gguf`. Or trace a BF16 GGUF.",
)
SHARED_FAULT = Rule(
    "shared-fault",
    "error",
    "values",
    "A trace was recorded with `--weights` that differ from the model's by more than rounding.",
    "The fault is then in both runs, so their agreement does not clear the port.",
    "Compare the model with those weights to see how they differ.",
)
OLD_TRANSFORMERS = Rule(
    "old-transformers",
    "warning",
    "values",
    "A trace was recorded with an older transformers than the model asks for.",
    "The reference itself may be wrong.",
)

_SIXTEEN_BITS, _FLOAT32 = 0.1, 1e-3
_NEVER_ROUNDING = 0.5
"""An NMSE of the outputs. SmolLM2 in Q4_0 reaches 0.2."""


@dataclass(frozen=True, repr=False)
class TraceDiff(Displayed):
    """`tokens_match` is None if a side does not list its tokens. `compared` says in words what the steps rest on.

    `undecided` says why the runs can be called neither the same nor different. `tolerance` is the user's, if any.
    """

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
    undecided: str | None = None
    tolerance: float | None = None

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
        if self.undecided or (self._found(PARTIAL_TRACE) and not self.differs):
            return (*statements[:-1], skipped("values", self.undecided or "a trace is incomplete"))
        return by_aspect(statements, self.findings)

    def _found(self, rule: Rule) -> bool:
        return any(finding.check == rule.code for finding in self.findings)

    @property
    def verdict(self) -> str:
        if self.tokens_match is False:
            return "The runs differ from the start: they were given different tokens."
        if step := self.first_divergence:
            where = "outside the layers" if step.layer is None else f"in layer {step.layer}"
            if any((each.check, each.tensor) == (DIVERGENCE.code, step.name) for each in self.findings):
                return f"The runs diverge {where}, at {step.name}."
            return f"The port's weights are not the model's {where}, at {step.name}."
        if self._found(SHARED_FAULT):
            return "The port's weights are not the model's."
        if self.differs and self.steps:
            return "The runs end differently, though no compared step shows where."
        if self.differs:
            return "The runs end differently; compare a log to see where."
        if self.undecided:
            return f"The trace cannot decide: {self.undecided}."
        if self._found(PARTIAL_TRACE):
            return "The runs agree as far as they could be compared; the rest is unchecked."
        within = "precision" if self.tolerance is None else f"the tolerance of {words.number(self.tolerance, 3)}"
        return f"The runs agree, to within {within}."

    def __repr__(self) -> str:
        lines = [self.verdict, self.compared, *(f"{finding.severity}: {finding.message}" for finding in self.findings)]
        return "\n".join(map(words.printable, lines))


def compare(
    given_a: SourceLike, given_b: SourceLike, access: Access, job: Job, tolerance: float | None = None
) -> TraceDiff:
    """`tolerance` is the relative error that precision may explain at one step."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UsageError(f"A tolerance of {tolerance} is no relative error. Give a number from 0 up, such as 0.1.")
    with job.phase("Reading both traces", whole=True):
        a, b = runs.load(given_a, "pytorch", access, job), runs.load(given_b, "llamacpp", access, job)
        mismatches, findings = outputs.token_findings(a.tokens, b.tokens) if a.tokens and b.tokens else ([], [])
        unseen = [] if mismatches else list(gaps.of_another_pass(a, b))
        ends, measured = None, [] if mismatches or unseen else _steps(a, b)
        unseen += gaps.in_logs(a, b, measured) if measured else ()
    if a.output is not None and b.output is not None:
        ends, more = outputs.compare(
            a.output, b.output, a.is_embedding or b.is_embedding, len(a.tokens or b.tokens or ())
        )
        findings += more
        if not ends and a.is_embedding != b.is_embedding:
            raise UsageError(
                f"Only {'A' if a.is_embedding else 'B'} is named as embeddings, and the other's size does not fit. "
                "Save the same kind on both sides: `trace record --embeddings` goes with `llama-debug --embedding`."
            )
    elif not measured and not mismatches and not unseen:
        raise UsageError(
            "The two traces have no logits, embeddings or steps in common. Compare a recorded folder with a log or a "
            "logits folder of the same model and prompt, and record without a pattern."
        )
    first, judged = _judge(a, b, measured, ends, tolerance)
    findings += [*judged, *_shared_faults(a, b), *unseen]
    failed = any(finding.severity == "error" for finding in findings)
    if measured and not unseen:
        findings += gaps.in_recordings(a, b, measured)
    findings += [] if mismatches else _caveats(a, b, bool(measured))
    undecided = None
    if unseen and not failed:
        undecided = "a log is incomplete, and the rest is unchecked"
    elif judged and not failed:
        undecided = "rounding drowns the signal"
    counts = len(a.tokens) if a.tokens else None, len(b.tokens) if b.tokens else None
    return TraceDiff(
        a.source,
        b.source,
        None if None in counts else not mismatches,
        counts,
        tuple(mismatches),
        ends,
        tuple(measured),
        next((step for step in measured if step is first or _has_faulty_weights(step, a, b)), None),
        _basis(a, b, ends, measured),
        worst_first([*findings, *(_old_transformers(a, b) if failed else ())]),
        undecided,
        tolerance,
    )


def _judge(
    a: Run, b: Run, measured: Sequence[Step], ends: Outputs | None, tolerance: float | None
) -> tuple[Step | None, list[Finding]]:
    """The first step that is off, and what is wrong or doubtful about the steps and the outputs."""
    are_recordings = a.activations is not None and b.activations is not None
    is_shared = not are_recordings and any(side.borrowing and side.borrowing.quantised for side in (a, b))
    allowed = _FLOAT32 if _is_float32(a) and _is_float32(b) else _SIXTEEN_BITS
    expected = departure.SHARED_ROUNDING if is_shared else allowed
    if tolerance is not None:
        allowed = expected = tolerance
    found, findings = departure.find(measured, allowed, expected if is_shared else None), []
    remedy = "Check that the log is of the GGUF that `--weights` named, or trace a BF16 GGUF." if is_shared else None
    if first := found.first:
        node = f" (ggml's {first.node})" if first.node else ""
        message = f"{first.name}{node} is the first step that is off, by a relative {words.number(first.error, 3)}."
        findings.append(DIVERGENCE.found(message, first.name))
    elif worst := found.doubtful:
        message = f"Errors reach {words.number(worst.error, 3)}, at {worst.name}, and no step stands out from the rest."
        if found.rounding:
            message += f" They begin in the first layer at {words.number(found.rounding, 2)}, as quantised weights' do."
        else:
            message += " Quantised weights do that, and so does a small fault in every layer."
        findings.append(DROWNED_TRACE.found(message, remedy=remedy))
    if ends and not ends.error <= (limit := (expected / 3) ** 2):
        message = outputs.difference(ends, limit)
        seems_quantised = a.named_quantised or b.named_quantised or (found.doubtful and found.rounding)
        if seems_quantised and not is_shared and not first and ends.error <= _NEVER_ROUNDING:
            findings.append(DROWNED_TRACE.found(f"{message} The port seems quantised, which may be all the cause."))
        elif not measured and _may_be_quantised(a, b) and tolerance is None and ends.error <= _NEVER_ROUNDING:
            doubt = "The port's type is not known. Quantisation may be all the cause; without it, this is a fault."
            findings.append(DROWNED_TRACE.found(f"{message} {doubt}"))
        elif is_shared or measured:
            findings.append(OUTPUTS.found(message))
        else:
            findings.append(OUTPUTS.found(message, remedy="If the port is quantised, record with `--weights`."))
    return first, findings


def _may_be_quantised(a: Run, b: Run) -> bool:
    """A reference that ran with the port's weights has their rounding too, whatever their type."""
    return (a.type_unknown or b.type_unknown) and not (a.borrowing or b.borrowing)


def _shared_faults(a: Run, b: Run) -> Iterator[Finding]:
    for label, side in (("A", a), ("B", b)):
        if (borrowing := side.borrowing) and (faults := names.natural_sorted(borrowing.faults)):
            fact = (
                f"{label} ran with the weights of {borrowing.source}, which differ from the model's by more than "
                f"rounding in {words.some(faults)}. A trace cannot see a fault that both runs have."
            )
            yield SHARED_FAULT.found(fact, faults[0], others=faults[1:])


def _has_faulty_weights(step: Step, a: Run, b: Run) -> bool:
    """A stored name may lack the prefix that its module has."""
    faults = (fault for borrowing in filter(None, (a.borrowing, b.borrowing)) for fault in borrowing.faults)
    return any(f".{step.name}".endswith(f".{fault.rpartition('.')[0]}.output") for fault in faults)


def _is_float32(side: Run) -> bool:
    dtypes = {info.dtype for info in side.activations.listing().tensors} if side.activations else set()
    return side.activations is not None and not dtypes & {"F16", "BF16"}


def _steps(a: Run, b: Run) -> list[Step]:
    if a.activations and b.activations:
        return list(steps.between_recordings(a.activations, b.activations))
    if a.log and b.log:
        return list(steps.between_logs(a.log, b.log))
    recorded, log = a if a.activations else b, a.log or b.log
    logits = None if recorded.is_embedding else recorded.output
    return steps.against_log(recorded.activations, log, logits) if recorded.activations and log else []


def _caveats(a: Run, b: Run, has_steps: bool) -> Iterator[Finding]:
    for side, other in ((a, b), (b, a)) if has_steps else ():
        if side.activations and other.log and not steps.family_of(side.about).gguf:
            architecture = steps.architecture_of(side.about)
            yield UNKNOWN_ARCHITECTURE.found(
                f"The architecture {architecture} is not in the table of known transforms, so Q and K may differ by "
                "design."
            )
    if not (a.tokens and b.tokens):
        yield TOKENS.found("A trace does not list its tokens, so they were not checked.", severity="note")


def _old_transformers(a: Run, b: Run) -> Iterator[Finding]:
    for side in (a, b):
        if warning := outdated(side.about.get("transformers_version"), side.about.get("recorded_with")):
            yield OLD_TRANSFORMERS.found(warning)


def _basis(a: Run, b: Run, ends: Outputs | None, measured: Sequence[Step]) -> str:
    parts = ["the tokens"] if a.tokens and b.tokens else []
    if ends:
        parts.append(f"the {ends.kind}")
    if measured and (a.log or b.log):
        values, sums = sum(step.values for step in measured), "" if a.log and b.log else ", and each step's sum"
        parts.append(f"{words.plural(len(measured), 'step')} on what a log holds: {values:,} corner values{sums}")
    elif measured:
        parts.append(f"every value of {words.plural(len(measured), 'step')}")
    sentences = [f"Compared {', '.join(parts) or 'nothing'}."]
    for label, borrowing in (("A", a.borrowing), ("B", b.borrowing)):
        if borrowing and not borrowing.faults:
            sentences.append(f"{label} ran with the weights of {borrowing.source}, the model's but for rounding.")
    return " ".join(sentences)
