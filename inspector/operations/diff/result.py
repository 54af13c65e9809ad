"""What a comparison found."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from inspector.core import words
from inspector.core.findings import Finding, Rule, lines_of
from inspector.core.manifest import Shape
from inspector.operations.check.result import Checked, Judged, absent, by_aspect, examined, skipped

Verdict = Literal["identical", "rounded", "changed", "broken"]
VERDICTS: tuple[Verdict, ...] = ("identical", "rounded", "changed", "broken")
CHANGED = Rule(
    "changed",
    "error",
    "values",
    "A pair differs by more than rounding, for no known cause. It is listed as a finding only once it is accepted.",
    "Training changes a tensor in this way, and a conversion should not.",
)
_NEVER_READ = ("shape", "transposed")
"""Pairs of these causes have no values to set against each other."""


@dataclass(frozen=True)
class Pair:
    """`verdict` is None if nothing of the pair was read. `part` names the piece of a fused or stacked tensor.

    `constant` is the factor or offset of a broken pair; `changed`, the share of values that differ.
    `partner` is the tensor of A whose values a swapped one holds, and `region` the slice where a fault lies.
    """

    a: str
    b: str
    verdict: Verdict | None
    cause: str | None = None
    transform: str | None = None
    rel_error: float | None = None
    cosine: float | None = None
    max_abs: float | None = None
    max_abs_at: Shape | None = None
    rmse: float | None = None
    changed: float | None = None
    constant: float | None = None
    coverage: float = 0.0
    part: str | None = None
    dtype_a: str = ""
    dtype_b: str = ""
    singular_values: tuple[float, ...] | None = None
    accepted: bool = False
    partner: str | None = None
    region: str | None = None

    @property
    def differs(self) -> bool:
        return self.verdict in ("changed", "broken") and not self.accepted

    @property
    def standing(self) -> str:
        return f"accepted {self.verdict}" if self.accepted else self.verdict or "not read"

    @property
    def label(self) -> str:
        return f"{self.a} ({self.part})" if self.part else self.a


@dataclass(frozen=True)
class ConfigChange:
    key: str
    a: Any
    b: Any


@dataclass(frozen=True, repr=False)
class Diff(Judged):
    """`expected` lists the unpaired tensors that a format drops or adds by design; `only_a` and `only_b` do not.

    `coverage` is the share of the bytes of all other tensors that was compared. `unchecked` says that no value was.
    """

    a: str
    b: str
    pairs: tuple[Pair, ...]
    only_a: tuple[str, ...]
    only_b: tuple[str, ...]
    expected: tuple[str, ...]
    rel_error: float | None
    coverage: float
    findings: tuple[Finding, ...]
    config: tuple[ConfigChange, ...]
    bytes_read: int
    unchecked: bool = False
    pattern: str | None = None
    statements: tuple[Checked, ...] = ()
    template_diff: str = ""

    @property
    def sources(self) -> Mapping[str, str]:
        return {"a": self.a, "b": self.b}

    @property
    def differs(self) -> bool:
        """Each unpaired tensor has an error of its own."""
        return any(pair.differs for pair in self.pairs) or bool(self.count("error"))

    @property
    def is_faulty(self) -> bool:
        return self.differs

    @property
    def saw_nothing(self) -> bool:
        return self.unchecked

    @property
    def acceptable(self) -> tuple[Finding, ...]:
        changed = (pair for pair in self.pairs if pair.verdict == "changed" and pair.differs)
        return (*self.findings, *(CHANGED.found(f"{pair.label} has changed.", pair.a) for pair in changed))

    def accepting(self, accepted: Mapping[Finding, Finding]) -> Self:
        causes = {(finding.check, finding.tensor) for finding in accepted}
        pairs = (
            replace(pair, accepted=True) if pair.differs and (pair.cause or CHANGED.code, pair.a) in causes else pair
            for pair in self.pairs
        )
        return replace(super().accepting(accepted), pairs=tuple(pairs))

    @property
    def checked(self) -> tuple[Checked, ...]:
        statements = (
            examined("files", "the headers of both sides were read"),
            absent("loading", "a comparison asks no loader"),
            *self.statements,
            self._of_values(),
        )
        return by_aspect(statements, self.findings)

    def _of_values(self) -> Checked:
        chosen = f" matching `{self.pattern}`" if self.pattern else ""
        if differing := sum(pair.differs for pair in self.pairs):
            return Checked("values", "failed", f"{words.plural(differing, 'pair')} changed beyond rounding")
        # What has no counterpart lowers the coverage too, but is a finding rather than a gap.
        incomparable = self.only_a or self.only_b or any(pair.cause in _NEVER_READ for pair in self.pairs)
        if self.unchecked or self._is_sampled or (self.coverage < 1 and not incomparable):
            return skipped("values", f"{words.percent(self.coverage)} of the bytes{chosen} were compared")
        return examined("values", f"every pair{chosen} was compared in full")

    @property
    def _is_sampled(self) -> bool:
        return any(pair.coverage < 1 and pair.cause not in _NEVER_READ for pair in self.pairs)

    @property
    def verdict(self) -> str:
        counts = Counter(pair.verdict for pair in self.pairs)
        parts = [f"{counts[verdict]:,} {verdict}" for verdict in reversed(VERDICTS) if counts[verdict]]
        if counts[None]:
            parts.append(f"{counts[None]:,} not read")
        unpaired = len(self.only_a) + len(self.only_b)
        tally = f"{words.plural(len(self.pairs), 'pair')}" + (f" ({', '.join(parts)})" if parts else "")
        tally += f", {unpaired:,} unpaired" if unpaired else ", every tensor accounted for"
        accepted = self.accepted_faults
        besides = f"; {accepted} accepted" if accepted else ""
        if self.differs:
            is_broken = any(pair.verdict == "broken" and pair.differs for pair in self.pairs)
            return f"{'Broken' if is_broken else 'Different'}: {tally}{besides}."
        if self.unchecked:
            way_out = (
                "The findings say why" if any(each.severity != "note" for each in self.findings) else "Raise the budget"
            )
            return f"Unchecked: no value was compared in {tally}{besides}. {way_out}."
        if accepted:
            extent = f" in the {words.percent(self.coverage)} that was compared" if self.coverage < 1 else ""
            return f"Accepted with {accepted}, and no other difference beyond rounding{extent}: {tally}."
        if self.coverage < 1:
            return (
                f"No difference beyond rounding in the {words.percent(self.coverage)} that was compared; the rest is "
                f"unchecked: {tally}."
            )
        return f"{'The same but for rounding' if counts['rounded'] else 'Identical'}: {tally}."

    @property
    def figures(self) -> str:
        about, how = ("about ", ", sampled") if self._is_sampled else ("", "")
        error = f"relative error {about}{words.number(self.rel_error, 3)}"
        return f"Compared {words.percent(self.coverage)} of the bytes{how} · {error} over all pairs"

    def __repr__(self) -> str:
        return "\n".join(map(words.printable, [self.verdict, self.figures, *lines_of(self.findings)]))
