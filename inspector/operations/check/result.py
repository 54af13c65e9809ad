"""What was checked, and what that came to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from inspector.core import words
from inspector.core.findings import Aspect, Finding, count, lines_of

ASPECTS: tuple[Aspect, ...] = get_args(Aspect)


@dataclass(frozen=True)
class Checked:
    """`reason` says what was examined, or why not. An aspect that does not `apply` had nothing to examine."""

    aspect: Aspect
    status: Literal["passed", "failed", "skipped"]
    reason: str
    applies: bool = True


def examined(aspect: Aspect, how: str) -> Checked:
    """The findings decide whether that is a pass."""
    return Checked(aspect, "passed", how)


def skipped(aspect: Aspect, why: str) -> Checked:
    return Checked(aspect, "skipped", why)


def absent(aspect: Aspect, why: str) -> Checked:
    return Checked(aspect, "skipped", why, applies=False)


def by_aspect(statements: Sequence[Checked], findings: Sequence[Finding]) -> tuple[Checked, ...]:
    """One for each aspect that has a statement or a fault. A fault outweighs a skip, and a skip a pass."""

    def merged(aspect: Aspect) -> Checked | None:
        own = [each for each in findings if each.aspect == aspect]
        if faults := tally(own):
            return Checked(aspect, "failed", faults)
        said = [each for each in statements if each.aspect == aspect]
        return min(said, key=lambda each: (not each.applies, each.status != "skipped"), default=None)

    return tuple(filter(None, map(merged, ASPECTS)))


def tally(findings: Sequence[Finding]) -> str:
    """`1 error and 2 warnings`, or nothing."""
    counts = {severity: count(findings, severity) for severity in ("error", "warning")}
    return " and ".join(words.plural(number, severity) for severity, number in counts.items() if number)


def unchecked(checked: Iterable[Checked]) -> list[Checked]:
    """What there was to check, and could not be."""
    return [each for each in checked if each.status == "skipped" and each.applies]


def lines_of_checked(checked: Iterable[Checked]) -> list[str]:
    return [f"  {each.aspect:<9}  {each.status:<7}  {each.reason}" for each in checked]


@dataclass(frozen=True, repr=False)
class Check:
    """`statements` are what the examiners said; `checked` adds what their findings make of that."""

    source: str
    findings: tuple[Finding, ...]
    statements: tuple[Checked, ...]
    bytes_read: int

    @property
    def checked(self) -> tuple[Checked, ...]:
        return by_aspect(self.statements, self.findings)

    def count(self, severity: str) -> int:
        return count(self.findings, severity)

    @property
    def loads(self) -> bool | None:
        """None if that is not known."""
        errors = {each.aspect for each in self.findings if each.severity == "error" and not each.accepted}
        if errors & {"files", "loading"}:
            return False
        said = [each.status for each in self.statements if each.aspect == "loading" and each.applies]
        return True if said and "skipped" not in said and not errors else None

    @property
    def is_clear(self) -> bool:
        """It loads, and nothing that `check` covers is at fault or unknown."""
        unknown = [each for each in unchecked(self.checked) if each.aspect != "values"]
        return bool(self.loads) and not tally(self.findings) and not unknown

    @property
    def verdict(self) -> str:
        faults = tally(self.findings)
        if self.count("error"):
            return f"{'Will not load' if self.loads is False else 'Will not work'}: {faults}."
        if faults:
            return f"{'Loads, but suspect' if self.loads else 'Suspect'}: {faults}."
        passed = words.listed([each.aspect for each in self.checked if each.status == "passed"])
        if not self.loads:
            return f"Unchecked: whether it loads is not known. No problem in its {passed}."
        unknown = [each.aspect for each in unchecked(self.checked)]
        return f"Loads: no problem in its {passed}. Not checked: {words.listed(unknown)}."

    def __repr__(self) -> str:
        return "\n".join(
            map(words.printable, [self.verdict, *lines_of_checked(self.checked), *lines_of(self.findings)])
        )
