"""What was checked, and what that came to."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from inspector.core import words
from inspector.core.displayed import Displayed
from inspector.core.findings import Aspect, Finding, count, lines_of, worst_first

ASPECTS: tuple[Aspect, ...] = get_args(Aspect)
FailOn = Literal["error", "warning"]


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
        first = min(said, key=lambda each: (not each.applies, each.status == "passed"), default=None)
        if first and (accepted := tally(own, accepted=True)):
            return replace(first, reason=f"{first.reason}; {accepted} accepted")
        return first

    return tuple(filter(None, map(merged, ASPECTS)))


def tally(findings: Sequence[Finding], accepted: bool = False) -> str:
    """`1 error and 2 warnings`, or nothing: of those that count, or else of those that were `accepted`."""
    severities = [each.severity for each in findings if each.accepted == accepted]
    counts = {severity: severities.count(severity) for severity in get_args(FailOn)}
    return " and ".join(words.plural(number, severity) for severity, number in counts.items() if number)


def unchecked(checked: Iterable[Checked]) -> list[Checked]:
    """What there was to check, and could not be."""
    return [each for each in checked if each.status == "skipped" and each.applies]


def lines_of_checked(checked: Iterable[Checked]) -> list[str]:
    return [f"  {each.aspect:<9}  {each.status:<7}  {each.reason}" for each in checked]


def sentence_of_checked(checked: Sequence[Checked]) -> str:
    """`Checked: files and values. Not checked: tokenizer (it has none).`"""
    done = words.listed([each.aspect for each in checked if each.status != "skipped"])
    by_reason: dict[str, list[str]] = {}
    for each in checked:
        if each.status == "skipped":
            by_reason.setdefault(each.reason, []).append(each.aspect)
    left = "; ".join(f"{words.listed(aspects)} ({reason})" for reason, aspects in by_reason.items())
    return f"Checked: {done or 'nothing'}." + (f" Not checked: {left}." if left else "")


@dataclass(frozen=True, repr=False, kw_only=True)
class Judged(Displayed, ABC):
    """A result that a policy can pass or fail: a check, a scan or a comparison."""

    fail_on: FailOn = "error"
    unused_acceptances: tuple[str, ...] = ()

    if TYPE_CHECKING:
        # A field of each result, at a place of its own among their arguments.
        @property
        def findings(self) -> tuple[Finding, ...]: ...

    @property
    @abstractmethod
    def sources(self) -> str | Mapping[str, str]:
        """Pinned, as in the JSON's `source`."""

    @property
    @abstractmethod
    def checked(self) -> tuple[Checked, ...]: ...

    @property
    @abstractmethod
    def verdict(self) -> str: ...

    def count(self, severity: str) -> int:
        return count(self.findings, severity)

    @property
    def accepted_faults(self) -> str:
        return tally(self.findings, accepted=True)

    @property
    def acceptable(self) -> tuple[Finding, ...]:
        return self.findings

    def accepting(self, accepted: Mapping[Finding, Finding]) -> Self:
        """`accepted` holds, for some of those that are `acceptable`, the same finding marked as accepted."""
        kept = (each for each in self.findings if each not in accepted)
        changes: dict[str, Any] = {"findings": worst_first([*kept, *accepted.values()])}
        return replace(self, **changes) if accepted else self

    @property
    def is_faulty(self) -> bool:
        """It fails whatever `fail_on` is."""
        return bool(self.count("error"))

    @property
    def saw_nothing(self) -> bool:
        """It was to read values, and read none."""
        return False

    @property
    def gaps(self) -> list[str]:
        """The aspects that it set out to check, and could not."""
        return [each.aspect for each in unchecked(self.checked)]

    @property
    def strict_failure(self) -> str | None:
        """Why it fails, if only because `fail_on` is warning."""
        if self.fail_on != "warning" or self.is_faulty:
            return None
        if faults := tally(self.findings):
            return f"It fails on warnings, and has {faults}."
        return f"It fails on warnings, and {words.listed(self.gaps)} could not be checked." if self.gaps else None

    @property
    def passes(self) -> bool:
        """The command line would exit with 0."""
        return not (self.is_faulty or self.saw_nothing or self.strict_failure)


@dataclass(frozen=True, repr=False)
class Check(Judged):
    """`statements` are what the examiners said; `checked` adds what their findings make of that."""

    source: str
    findings: tuple[Finding, ...]
    statements: tuple[Checked, ...]
    bytes_read: int

    @property
    def checked(self) -> tuple[Checked, ...]:
        return by_aspect(self.statements, self.findings)

    @property
    def sources(self) -> str:
        return self.source

    @property
    def gaps(self) -> list[str]:
        return [aspect for aspect in super().gaps if aspect != "values"]

    @property
    def loads(self) -> bool | None:
        """None if that is not known. Accepting an error does not make a model load."""
        errors = [each for each in self.findings if each.severity == "error"]
        if any(each.aspect in ("files", "loading") and not each.accepted for each in errors):
            return False
        said = [each.status for each in self.statements if each.aspect == "loading" and each.applies]
        return True if said and "skipped" not in said and not errors else None

    @property
    def is_clear(self) -> bool:
        """It loads, and nothing that `check` covers is at fault, accepted or unknown."""
        return bool(self.loads) and not (tally(self.findings) or self.accepted_faults or self.gaps)

    @property
    def verdict(self) -> str:
        faults, accepted = tally(self.findings), self.accepted_faults
        besides = f", besides {accepted} accepted" if accepted else ""
        if self.count("error"):
            return f"{'Will not load' if self.loads is False else 'Will not work'}: {faults}{besides}."
        if faults:
            return f"{'Loads, but suspect' if self.loads else 'Suspect'}: {faults}{besides}."
        passed = words.listed([each.aspect for each in self.checked if each.status == "passed"])
        unknown = words.listed([each.aspect for each in unchecked(self.checked)])
        if accepted:
            return f"Accepted with {accepted}: no other problem in its {passed}. Not checked: {unknown}."
        if not self.loads:
            return f"Unchecked: whether it loads is not known. No problem in its {passed}."
        return f"Loads: no problem in its {passed}. Not checked: {unknown}."

    def __repr__(self) -> str:
        return "\n".join(
            map(words.printable, [self.verdict, *lines_of_checked(self.checked), *lines_of(self.findings)])
        )
