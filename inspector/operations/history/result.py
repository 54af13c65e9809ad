"""What following a run found."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding
from inspector.core.manifest import Shape
from inspector.operations.check.result import Checked, Judged, by_aspect, tally, unchecked
from inspector.operations.history.anomalies import Anomaly
from inspector.operations.history.steps import Step
from inspector.operations.history.trainer_log import Logged

STEPS_FOR_A_TREND = 4


@dataclass(frozen=True)
class HistoryStep:
    """`update` is that of all weights, over their norm at the last step that was read.

    `loss` is the last that was logged since the step before, and `grad_norm` the largest.
    """

    label: str
    source: str
    number: int | None
    problem: str | None = None
    norm: float | None = None
    update: float | None = None
    loss: float | None = None
    grad_norm: float | None = None


@dataclass(frozen=True, eq=False)
class Track:
    """One tensor, with a figure for each step: NaN where it is not known. They are over its finite values."""

    name: str
    shape: Shape
    norm: Array
    max_abs: Array
    update: Array
    relative_update: Array
    non_finite: Array
    coverage: Array


@dataclass(frozen=True, repr=False)
class History(Judged):
    """`coverage` is the share of the readable steps' weights that were examined."""

    source: str
    pattern: str | None
    steps: tuple[HistoryStep, ...]
    tensors: tuple[Track, ...]
    anomalies: tuple[Anomaly, ...]
    other_findings: tuple[Finding, ...]
    log: tuple[Logged, ...]
    coverage: float
    bytes_read: int
    statements: tuple[Checked, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        """In the order of the steps, and then those on the files."""
        return (*(each.finding for each in self.anomalies), *self.other_findings)

    @property
    def first_anomaly(self) -> Anomaly | None:
        return next((each for each in self.anomalies if not each.finding.accepted), None)

    @property
    def checked(self) -> tuple[Checked, ...]:
        return by_aspect(self.statements, self.findings)

    @property
    def sources(self) -> str:
        return self.source

    @property
    def saw_nothing(self) -> bool:
        """No tensor was seen at two steps."""
        return all(step.update is None for step in self.steps)

    def place_of(self, step: Step) -> int:
        return next(n for n, each in enumerate(self.steps) if (each.label, each.source) == (step.label, step.source))

    def accepting(self, accepted: Mapping[Finding, Finding]) -> Self:
        anomalies = tuple(replace(each, finding=accepted.get(each.finding, each.finding)) for each in self.anomalies)
        others = tuple(accepted.get(each, each) for each in self.other_findings)
        return replace(self, anomalies=anomalies, other_findings=others)

    @property
    def is_clear(self) -> bool:
        return not (tally(self.findings) or self.accepted_faults or unchecked(self.statements) or self.saw_nothing)

    @property
    def verdict(self) -> str:
        read = sum(not step.problem for step in self.steps)
        extent = f"{words.plural(read, 'step')} of {words.plural(len(self.tensors), 'tensor')}"
        extent += f" matching `{self.pattern}`" if self.pattern else ""
        gaps = "; ".join(each.reason for each in unchecked(self.statements))
        if first := self.first_anomaly:
            since = f"The step before is {first.before.label}." if first.before else "It is the first step read."
            return f"First anomaly at {first.label}, in {first.tensor}. {since}" + (f" But {gaps}." if gaps else "")
        if self.saw_nothing:
            return f"Unchecked: {gaps}."
        besides = f", besides {self.accepted_faults} accepted" if self.accepted_faults else ""
        if gaps:
            return f"No anomaly in what was examined of {extent}{besides}, but {gaps}."
        faults = f", but {tally(self.findings)} on its files" if tally(self.findings) else ""
        return f"No anomaly in {extent}{besides}{faults}."

    def __repr__(self) -> str:
        return "\n".join(map(words.printable, [self.verdict, *(finding.line() for finding in self.findings)]))
