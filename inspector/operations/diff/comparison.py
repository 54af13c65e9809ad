"""Compare two checkpoints on their real values, window by window."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from inspector.checkpoint.checkpoint import Checkpoint, link_for
from inspector.core import names, words
from inspector.core.findings import Finding, Rule, worst_first
from inspector.engine import budget
from inspector.engine.driver import Driver
from inspector.errors import BudgetError
from inspector.models import anatomy
from inspector.models.authority import Transformers
from inspector.operations.diff import delta, error_limit, lineage, merges, same_memory
from inspector.operations.diff.companions import comparer, optimisers
from inspector.operations.diff.graphs.programs import Programs
from inspector.operations.diff.matching import pairing, undecoded
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.result import Diff, Pair
from inspector.operations.diff.survival.measuring import Measurement
from inspector.operations.diff.values import review, verdicts
from inspector.operations.diff.values.measure import Sums
from inspector.operations.diff.values.streaming import Differencer

UNPAIRED_A = Rule("unpaired-a", "error", "values", "A tensor is only in A.", "B lost it, or names it differently.")
UNPAIRED_B = Rule("unpaired-b", "error", "values", "A tensor is only in B.", "A lacks it, or names it differently.")
EXPECTED_UNPAIRED = Rule(
    "expected-unpaired",
    "note",
    "values",
    "Tensors that a format drops or adds by design have no partner.",
    "Code computes them.",
)
EQUAL_HASHES = Rule(
    "equal-hashes",
    "note",
    "values",
    "Pairs in files with equal content hashes were not read.",
    "They are identical, and are left out of the overall error.",
)

_MOST_DECOMPOSED = 10
_KEPT_FOR_DIAGNOSIS = 0.06
_FIRST_PASS = 0.4
"""With a base, the share of a budget for reading A and B. The second pass reads all three."""


class Comparison:
    """All checkpoints report to one job. `limit` covers everything that it has read and will read."""

    def __init__(
        self,
        a: Checkpoint,
        b: Checkpoint,
        pattern: str | None = None,
        limit: int | None = None,
        renames: Sequence[tuple[str, str]] = (),
        weights_only: bool = False,
        base: Checkpoint | None = None,
        max_error: float | str | None = None,
        transformers: Transformers | None = None,
    ) -> None:
        self._a, self._b, self._job, self._limit = a, b.using(a.job), a.job, limit
        self._base = None if base is None else base.using(a.job)
        self._given = (self._a, self._b) if self._base is None else (self._a, self._b, self._base)
        self._pattern, self._renames, self._weights_only = pattern or None, renames, weights_only
        self._max_error, self._transformers = error_limit.parse(max_error), transformers
        self._link = link_for(*self._given)
        self._findings: list[Finding] = []
        self._sums: dict[int, Sums] = {}
        self.matches: list[Match] = []
        """In the order of the result's pairs."""

    def run(
        self, singular_values: int = 0, announce: Callable[[str], None] | None = None, scheduler: Any = None
    ) -> Diff:
        job, (a, b, *_) = self._job, self._given
        has_single = 1 in (len(a), len(b)) and self._base is None
        for side in self._given:
            side.files.source.confirm_unchanged()
            # All headers come first, so that a budget too small for them can name the least that works.
            side.listing(self._pattern if has_single and len(side) > 1 else None)
        with job.limited(None if self._limit is None else budget.left_after_headers(self._limit, job.bytes_read)):
            if self._base is not None:
                self._a, self._b = merges.on_base(a, b, self._base), merges.on_base(b, a, self._base)
            is_unanswerable = self._base is None and merges.needs_base(a, b)
            result = self._without_values() if is_unanswerable else self._compared(singular_values, announce, scheduler)
            hint = self._suggestion() if self._base is None and merges.base_would_help(result) else None
        for side in self._given:
            side.files.source.confirm_unchanged()
        return replace(result, bytes_read=job.bytes_read, suggested_base=hint)

    def _suggestion(self) -> str | None:
        with suppress(BudgetError):
            return lineage.suggested_base(self._a)
        return None

    def _without_values(self) -> Diff:
        findings = worst_first([*self._structural(0), merges.base_is_needed(self._suggestion())])
        return Diff(self._a.source, self._b.source, (), (), (), (), None, 0.0, findings, (), 0, unchecked=True)

    def _compared(self, singular_values: int, announce: Callable[[str], None] | None, scheduler: Any) -> Diff:
        sides, base = (self._a, self._b), self._base
        companions = merges.companions(*sides, self._weights_only, self._pattern, self._transformers)
        of_training = [] if self._weights_only or self._pattern else list(optimisers.compare(*sides))
        paired = pairing.pair(*sides, self._pattern, self._renames)
        graphs = Programs() if comparer.is_about_tensors(*sides, self._weights_only, self._pattern) else paired.graphs
        self.matches = sorted(paired.matches, key=lambda match: names.natural_key(f"{match.a.name} {match.a.part}"))
        unread = {number for number, match in enumerate(self.matches) if self._has_equal_hashes(match)}
        pairs = self._pairs(unread, announce, scheduler)
        if self._max_error is not None:
            pairs, self._findings = error_limit.apply(self._max_error, pairs, self._findings)
        fine_tune = None
        if base is not None:
            measurement = Measurement(*sides, base, self.matches, self._renames)
            judged = measurement.run(pairs, self._cache_topic(), self._left(), announce, scheduler)
            judged = merges.in_view_of_adapters(sides, judged, self._findings)
            pairs, fine_tune, self._findings = judged.pairs, judged.survival, judged.findings
            self._findings = undecoded.without_read_errors(self._findings, self.matches)
            self._sums = {number: sums for number, sums in self._sums.items() if pairs[number].verdict}
        if singular_values:
            self._decompose(pairs, singular_values)
        findings = [*self._findings, *self._structural(len(unread)), *_unpaired(paired), *paired.findings]
        coverage = self._coverage(pairs, paired)
        saw_values = any(pair.coverage and match.count for pair, match in zip(pairs, self.matches, strict=True))
        return Diff(
            a=self._given[0].source,
            b=self._given[1].source,
            pairs=tuple(pairs),
            only_a=tuple(paired.only_a),
            only_b=tuple(paired.only_b),
            expected=tuple(paired.expected),
            rel_error=review.overall_error(pairs, self._sums),
            coverage=coverage,
            findings=worst_first([*companions.findings, *graphs.findings, *of_training, *findings]),
            config=companions.changes,
            bytes_read=self._job.bytes_read,
            unchecked=coverage < 1 and not saw_values,
            pattern=self._pattern,
            statements=(*graphs.statements, *companions.statements),
            template_diff=companions.template_diff,
            max_error=self._max_error,
            base=None if base is None else base.source,
            fine_tune=fine_tune,
        )

    def _left(self) -> int | None:
        return None if self._limit is None else max(self._limit - self._job.bytes_read, 0)

    def _has_equal_hashes(self, match: Match) -> bool:
        def digests(checkpoint: Checkpoint, operand: Operand) -> list[str | None]:
            return [checkpoint.files.source.digest(file.name) for file in operand.tensor.files]

        if merges.is_adapted(self._a, match.a) or merges.is_adapted(self._b, match.b):
            return False
        if match.transform or match.a.tensor.info.problem or not all(in_a := digests(self._a, match.a)):
            return False
        return in_a == digests(self._b, match.b) and match.a.recipe == match.b.recipe

    def _pairs(self, unread: set[int], announce: Callable[[str], None] | None, scheduler: Any) -> list[Pair]:
        job, matches = self._job, self.matches
        todo = {n: match for n, match in enumerate(matches) if match.a.shape == match.b.shape and n not in unread}
        todo = {n: match for n, match in todo.items() if match.how != undecoded.HOW}
        left = self._left()
        if left is not None and self._base is not None:
            left = int(left * _FIRST_PASS)
        driver = Driver(Differencer, todo, self._given, self._cache_topic(), left, _KEPT_FOR_DIAGNOSIS)
        outcomes = driver.cached | dict(driver.run(announce, scheduler))
        self._sums = {number: sums for number in todo if isinstance(sums := outcomes.get(number), Sums)}

        def judge(number: int) -> tuple[Pair, Finding | None]:
            if number in unread:
                return verdicts.known_identical(matches[number]), None
            match, sums = matches[number], outcomes.get(number)
            return merges.rejudged(match, sums, *verdicts.judge(match, sums, job), job)

        with job.phase("Judging the differences", whole=True):
            judged = list(job.map(judge, range(len(matches)), self._link.workers if self._link.waits else 1))
            pairs = [pair for pair, _ in judged]
            found = {number: finding for number, (_, finding) in enumerate(judged) if finding}
            config = {**anatomy.settings(self._b), **anatomy.settings(self._a)}
            self._findings += review.review(matches, pairs, self._sums, found, job, self._link.workers, config)
        return pairs

    def _cache_topic(self) -> str | None:
        """What every result depends on, through the transforms. None unless all of it is pinned."""
        if self._limit is not None:
            # A budget's estimate must not depend on what happens to be cached.
            return None
        sides = self._given
        files = [side.files.source.file(manifest.file) for side in sides for manifest in side.files.manifests]
        identities = [file.identity(self._job) for file in files]
        return repr(("sums", identities, list(map(anatomy.settings, sides)))) if all(identities) else None

    def _decompose(self, pairs: list[Pair], count: int) -> None:
        matrices = [n for n, pair in enumerate(pairs) if pair.rel_error and len(self.matches[n].a.shape) >= 2]
        with suppress(BudgetError):
            for number in sorted(matrices, key=lambda n: -(pairs[n].rel_error or 0))[:_MOST_DECOMPOSED]:
                pairs[number] = replace(
                    pairs[number], singular_values=delta.singular_values(self.matches[number], count, self._job)
                )

    def _structural(self, unread: int) -> Iterator[Finding]:
        for label, side in zip(("A", "B", "the base"), self._given, strict=False):
            yield from (replace(each, message=f"In {label}: {each.message}") for each in side.known_findings())
        yield from same_memory.findings(self._given[0], self._given[1])
        if unread:
            message = (
                f"{words.plural(unread, 'pair')} in files with equal content hashes were not read, and are left out "
                "of the overall error."
            )
            yield EQUAL_HASHES.found(message)

    def _coverage(self, pairs: Sequence[Pair], paired: pairing.Pairing) -> float:
        costs = [max(match.nbytes, 1) for match in self.matches]
        seen = sum(cost * pair.coverage for cost, pair in zip(costs, pairs, strict=True))
        total = sum(costs) + self._a.files.unread_bytes() + self._b.files.unread_bytes()
        for side, unpaired in ((self._a, paired.only_a), (self._b, paired.only_b)):
            total += sum(max(info.nbytes if (info := side.known_info(name)) else 0, 1) for name in unpaired)
        return seen / total if total else 1.0


def _unpaired(paired: pairing.Pairing) -> Iterator[Finding]:
    for rule, here, there, unpaired in ((UNPAIRED_A, "A", "B", paired.only_a), (UNPAIRED_B, "B", "A", paired.only_b)):
        for name in () if paired.ran_out else unpaired:
            message = (
                f"{name} is only in {here}. If {there} has it under another name, pair them with --rename OLD=NEW."
            )
            yield rule.found(message, name)
    if paired.expected:
        message = (
            f"{words.plural(len(paired.expected), 'tensor')} that a format drops or adds by design: "
            f"{words.some(paired.expected)}."
        )
        yield EXPECTED_UNPAIRED.found(message)
