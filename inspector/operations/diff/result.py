"""What a comparison found."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from inspector.core import words
from inspector.core.findings import Finding, lines_of
from inspector.core.manifest import Shape

Verdict = Literal["identical", "rounded", "changed", "broken"]
VERDICTS: tuple[Verdict, ...] = ("identical", "rounded", "changed", "broken")


@dataclass(frozen=True)
class Pair:
    """`verdict` is None if nothing of the pair was read. `part` names the piece of a fused or stacked tensor.

    `constant` is the factor or offset of a broken pair; `changed`, the share of values that differ.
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

    @property
    def label(self) -> str:
        return f"{self.a} ({self.part})" if self.part else self.a


@dataclass(frozen=True)
class ConfigChange:
    key: str
    a: Any
    b: Any


@dataclass(frozen=True, repr=False)
class Diff:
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

    @property
    def differs(self) -> bool:
        unequal = any(pair.verdict in ("changed", "broken") for pair in self.pairs)
        return unequal or bool(self.only_a or self.only_b) or any(each.severity == "error" for each in self.findings)

    @property
    def verdict(self) -> str:
        counts = Counter(pair.verdict for pair in self.pairs)
        parts = [f"{counts[verdict]:,} {verdict}" for verdict in reversed(VERDICTS) if counts[verdict]]
        if counts[None]:
            parts.append(f"{counts[None]:,} not read")
        unpaired = len(self.only_a) + len(self.only_b)
        tally = f"{words.plural(len(self.pairs), 'pair')}" + (f" ({', '.join(parts)})" if parts else "")
        tally += f", {unpaired:,} unpaired" if unpaired else ", every tensor accounted for"
        if self.differs:
            return f"{'Broken' if counts['broken'] else 'Different'}: {tally}."
        if self.unchecked:
            way_out = (
                "The findings say why" if any(each.severity != "note" for each in self.findings) else "Raise the budget"
            )
            return f"Unchecked: no value was compared in {tally}. {way_out}."
        if self.coverage < 1:
            return (
                f"No difference beyond rounding in the {words.percent(self.coverage)} that was compared; the rest is "
                f"unchecked: {tally}."
            )
        return f"{'The same but for rounding' if counts['rounded'] else 'Identical'}: {tally}."

    @property
    def figures(self) -> str:
        sampled = any(pair.coverage < 1 and pair.cause not in ("shape", "transposed") for pair in self.pairs)
        about, how = ("about ", ", sampled") if sampled else ("", "")
        error = f"relative error {about}{words.number(self.rel_error, 3)}"
        return f"Compared {words.percent(self.coverage)} of the bytes{how} · {error} over all pairs"

    def __repr__(self) -> str:
        return "\n".join(map(words.printable, [self.verdict, self.figures, *lines_of(self.findings)]))
