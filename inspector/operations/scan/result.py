"""What a scan found."""

from dataclasses import dataclass

from inspector.core import words
from inspector.core.findings import Finding, lines_of
from inspector.core.manifest import Shape
from inspector.operations.check.result import Checked, Judged, by_aspect, lines_of_checked
from inspector.operations.scan.channels import Channel, RecurringChannel
from inspector.stats.result import Stats


@dataclass(frozen=True)
class ScannedTensor:
    """`stats` is None if nothing of it was read, and covers the sampled windows only if `coverage` is under 1."""

    name: str
    shape: Shape
    dtype: str
    stats: Stats | None
    coverage: float
    worst_channel: Channel | None = None


@dataclass(frozen=True, repr=False)
class Scan(Judged):
    """`coverage` is the share of the chosen tensors' bytes that were examined."""

    source: str
    pattern: str | None
    tensors: tuple[ScannedTensor, ...]
    findings: tuple[Finding, ...]
    coverage: float
    nbytes: int
    bytes_read: int
    finished: bool = True
    statements: tuple[Checked, ...] = ()
    recurring_channels: tuple[RecurringChannel, ...] = ()

    @property
    def checked(self) -> tuple[Checked, ...]:
        return by_aspect(self.statements, self.findings)

    @property
    def unchecked(self) -> list[str]:
        """The aspects other than values that there were to check, and that could not be."""
        return [aspect for aspect in self.gaps if aspect != "values"]

    @property
    def sources(self) -> str:
        return self.source

    @property
    def saw_nothing(self) -> bool:
        return not self.saw_values

    @property
    def saw_values(self) -> bool:
        return any(tensor.stats and tensor.stats.count for tensor in self.tensors)

    @property
    def verdict(self) -> str:
        errors, warnings = self.count("error"), self.count("warning")
        chosen = words.plural(len(self.tensors), "tensor") + (f" matching `{self.pattern}`" if self.pattern else "")
        whole = self.coverage == 1 and self.finished
        extent = chosen if whole else f"the {words.percent(self.coverage)} of the bytes of {chosen} that were examined"
        accepted = self.accepted_faults
        besides = f", besides {accepted} accepted" if accepted else ""
        if errors:
            also = f" and {words.plural(warnings, 'warning')}" if warnings else ""
            return f"Damaged: {words.plural(errors, 'error')}{also} in {extent}{besides}."
        if self.finished and not self.saw_values:
            return f"Unchecked: no value was read from the {chosen}{besides}. {self._why_unread()}"
        if warnings:
            return f"Suspect: {words.plural(warnings, 'warning')} in {extent}{besides}."
        if accepted:
            left = f" Not checked: {words.listed(self.unchecked)}." if self.unchecked else ""
            return f"Accepted with {accepted}: no other problem in {extent}.{left}"
        if not whole:
            return f"No problem in {extent}; the rest is unchecked."
        if self.unchecked:
            return f"No problem in the values of its {chosen}. Not checked: {words.listed(self.unchecked)}."
        return f"No problem in the {chosen}." if self.pattern else f"Healthy: no problem in any of its {chosen}."

    def _why_unread(self) -> str:
        if all(tensor.stats for tensor in self.tensors):
            return "There is none to read."
        return "The findings say why." if self.count("warning") else "Raise the budget."

    def __repr__(self) -> str:
        left = [each for each in self.checked if each.aspect in self.unchecked]
        return "\n".join(map(words.printable, [self.verdict, *lines_of_checked(left), *lines_of(self.findings)]))
