"""What a comparison found."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from inspector.core import words
from inspector.core.findings import Finding, Rule, lines_of
from inspector.core.manifest import Shape
from inspector.operations.check.result import Checked, Judged, absent, by_aspect, examined, skipped, tally, unchecked
from inspector.operations.diff.survival.result import Carried, Survival

Verdict = Literal["identical", "rounded", "changed", "broken"]
VERDICTS: tuple[Verdict, ...] = ("identical", "rounded", "changed", "broken")
CHANGED = Rule(
    "changed",
    "error",
    "values",
    "A pair differs by more than rounding, for no known cause. It is listed where few pairs changed, or once accepted.",
    "Training changes a tensor in this way, and a conversion should not.",
)
_ABOUT = {
    "files": "the files",
    "loading": "loading",
    "settings": "the settings",
    "tokenizer": "the tokenizer",
    "template": "the chat template",
    "values": "the values",
}
_NEVER_READ = ("shape", "transposed")
"""Pairs of these causes have no values to set against each other."""


@dataclass(frozen=True)
class Pair:
    """`verdict` is None if nothing of the pair was read. `part` names the piece of a fused or stacked tensor.

    `constant` is the factor or offset of a broken pair; `changed`, the share of values that differ.
    `partner` is the tensor of A whose values a swapped one holds, and `region` the slice where a fault lies.
    A changed pair is `tolerated` if its error is within `max_error`. With a base, a pair that A has changed has a
    `survival`, which lies within `survival_margin` of the truth and is `carried` in a word.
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
    tolerated: bool = False
    survival: float | None = None
    survival_margin: float | None = None
    carried: Carried | None = None

    @property
    def differs(self) -> bool:
        return self.verdict in ("changed", "broken") and not self.accepted and not self.tolerated

    @property
    def standing(self) -> str:
        if self.tolerated:
            return "tolerated change"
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
    `fine_tune` is there if a `base` was given; without one, `suggested_base` is the one that A names, if it would help.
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
    max_error: float | None = None
    base: str | None = None
    fine_tune: Survival | None = None
    suggested_base: str | None = None

    @property
    def sources(self) -> Mapping[str, str]:
        return {"a": self.a, "b": self.b} | ({"base": self.base} if self.base else {})

    @property
    def survival(self) -> float | None:
        """The share of A's change from the base that B carries: 1 for all of it, 0 for none, 2 for twice."""
        return self.fine_tune.share if self.fine_tune else None

    @property
    def is_undecided(self) -> bool:
        """It cannot tell whether a fine-tune survived, or what some tensors hold or stand for."""
        return any(each.gap == "undecided" and not each.accepted for each in self.findings)

    @property
    def differs(self) -> bool:
        """Each unpaired tensor has an error of its own, unless the budget cut the search for its partner short."""
        return any(pair.differs for pair in self.pairs) or bool(self.count("error"))

    @property
    def is_faulty(self) -> bool:
        return self.differs

    @property
    def saw_nothing(self) -> bool:
        return self.unchecked or self.is_undecided

    @property
    def acceptable(self) -> tuple[Finding, ...]:
        listed = {each.tensor for each in self.findings if each.check == CHANGED.code}
        changed = (pair for pair in self.pairs if pair.verdict == "changed" and pair.differs and pair.a not in listed)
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
        faults = [each for each in self.findings if not each.gap]
        return by_aspect(statements, faults)

    def _of_values(self) -> Checked:
        chosen = f" matching `{self.pattern}`" if self.pattern else ""
        if differing := sum(pair.differs for pair in self.pairs):
            return Checked("values", "failed", f"{words.plural(differing, 'pair')} changed beyond rounding")
        if self.fine_tune and self.fine_tune.carried == "undecided":
            return skipped("values", "whether the fine-tune survived cannot be told")
        # What has no counterpart lowers the coverage too, but is a finding rather than a gap.
        incomparable = self.only_a or self.only_b or any(pair.cause in _NEVER_READ for pair in self.pairs)
        if self.unchecked or self.is_undecided or self._is_sampled or (self.coverage < 1 and not incomparable):
            return skipped("values", f"{words.percent(self.coverage)} of the bytes{chosen} were compared")
        if any(each.gap == "partial" for each in self.findings):
            return skipped("values", f"every pair{chosen} was compared, but a part of the model has no partner")
        return examined("values", f"every pair{chosen} was compared in full")

    @property
    def _is_sampled(self) -> bool:
        return any(pair.coverage < 1 and pair.cause not in _NEVER_READ for pair in self.pairs)

    @property
    def verdict(self) -> str:
        sentences = [self._of_pairs(), self._of_the_limit(), self.fine_tune.sentence if self.fine_tune else ""]
        return " ".join(filter(None, sentences))

    @property
    def reservations(self) -> str:
        """What keeps tensors that agree from being an all-clear: faults that count, and aspects left unchecked."""
        aspects = dict.fromkeys(each.aspect for each in self.findings)
        faults = {aspect: tally([each for each in self.findings if each.aspect == aspect]) for aspect in aspects}
        said = [f"{count} about {_ABOUT[aspect]}" for aspect, count in faults.items() if count]
        gaps = [_ABOUT[each.aspect] for each in unchecked(self.statements)]
        is_one = len(said) == 1 and said[0].startswith("1 ") and " and " not in said[0]
        clauses = [f"there {'is' if is_one else 'are'} {words.listed(said)}"] if said else []
        if gaps:
            clauses.append(f"{words.listed(list(dict.fromkeys(gaps)))} could not be compared")
        return ", and ".join(clauses)

    def _tally(self) -> str:
        counts = Counter(pair.verdict for pair in self.pairs)
        parts = [f"{counts[verdict]:,} {verdict}" for verdict in reversed(VERDICTS) if counts[verdict]]
        if counts[None]:
            parts.append(f"{counts[None]:,} not read")
        unpaired = len(self.only_a) + len(self.only_b)
        pairs = f"{words.plural(len(self.pairs), 'pair')}" + (f" ({', '.join(parts)})" if parts else "")
        return pairs + (f", {unpaired:,} unpaired" if unpaired else ", every tensor accounted for")

    def _likeness(self) -> str:
        if any(pair.tolerated for pair in self.pairs):
            return "within the allowed error"
        return "the same but for rounding" if any(pair.verdict == "rounded" for pair in self.pairs) else "identical"

    def _of_pairs(self) -> str:
        counted, accepted, reservations = self._tally(), self.accepted_faults, self.reservations
        besides = f"; {accepted} accepted" if accepted else ""
        if self.differs:
            errors = {each.aspect for each in self.findings if each.severity == "error" and not each.accepted}
            tensors_agree = not any(pair.differs or pair.accepted for pair in self.pairs) and self.coverage == 1
            if self.pairs and tensors_agree and errors.isdisjoint(("values", "files")):
                return f"Different: the tensors are {self._likeness()}, yet {reservations}: {counted}{besides}."
            is_broken = any(pair.verdict == "broken" and pair.differs for pair in self.pairs)
            return f"{'Broken' if is_broken else 'Different'}: {counted}{besides}."
        if self.unchecked:
            has_cause = any(each.severity != "note" for each in self.findings)
            way_out = "The findings say why" if has_cause else "Raise the budget"
            where = f" in {counted}" if self.pairs or self.only_a or self.only_b else ""
            return f"Unchecked: no value was compared{where}{besides}. {way_out}."
        if self.is_undecided:
            return f"Undecided: {counted}{besides}."
        still = f" Besides, {reservations}." if reservations else ""
        if accepted:
            extent = f" in the {words.percent(self.coverage)} that was compared" if self.coverage < 1 else ""
            return f"Accepted with {accepted}, and no other difference beyond rounding{extent}: {counted}.{still}"
        if self.coverage < 1:
            beyond = "the allowed error" if any(pair.tolerated for pair in self.pairs) else "rounding"
            return (
                f"No difference beyond {beyond} in the {words.percent(self.coverage)} that was compared; the rest is "
                f"unchecked: {counted}.{still}"
            )
        if reservations:
            return f"The tensors are {self._likeness()}, yet {reservations}: {counted}."
        return f"{self._likeness().capitalize()}: {counted}."

    def _of_the_limit(self) -> str:
        if self.max_error is None:
            return ""
        limit = f"the largest allowed error, {words.number(self.max_error)}"
        if above := sum((pair.rel_error or 0) > self.max_error for pair in self.pairs):
            return f"Above {limit}: {words.plural(above, 'pair')}."
        tolerated = sum(pair.tolerated for pair in self.pairs)
        so = f", so {words.plural(tolerated, 'changed pair is', 'changed pairs are')} tolerated" if tolerated else ""
        return f"No pair is above {limit}{so}."

    @property
    def figures(self) -> str:
        about, how = ("about ", ", sampled") if self._is_sampled else ("", "")
        error = f"relative error {about}{words.number(self.rel_error, 3)}"
        return f"Compared {words.percent(self.coverage)} of the bytes{how} · {error} over all pairs"

    def __repr__(self) -> str:
        return "\n".join(map(words.printable, [self.verdict, self.figures, *lines_of(self.findings)]))
