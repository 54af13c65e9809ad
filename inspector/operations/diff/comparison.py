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
from inspector.operations.diff import delta, pairing, review, verdicts
from inspector.operations.diff.companions import comparer
from inspector.operations.diff.measure import Sums
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.result import Diff, Pair
from inspector.operations.diff.streaming import Differencer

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


class Comparison:
    """Both checkpoints report to one job. `limit` covers everything that it has read and will read."""

    def __init__(
        self,
        a: Checkpoint,
        b: Checkpoint,
        pattern: str | None = None,
        limit: int | None = None,
        renames: Sequence[tuple[str, str]] = (),
        weights_only: bool = False,
    ) -> None:
        self._a, self._b, self._job, self._limit = a, b.using(a.job), a.job, limit
        self._pattern, self._renames, self._weights_only = pattern or None, renames, weights_only
        self._link = link_for(a, b)
        self._findings: list[Finding] = []
        self._sums: dict[int, Sums] = {}
        self.matches: list[Match] = []
        """In the order of the result's pairs."""

    def run(
        self, singular_values: int = 0, announce: Callable[[str], None] | None = None, scheduler: Any = None
    ) -> Diff:
        job, sides = self._job, (self._a, self._b)
        for side in sides:
            side.files.source.confirm_unchanged()
            # All headers come first, so that a budget too small for them can name the least that works.
            side.listing(self._pattern if 1 in map(len, sides) and len(side) > 1 else None)
        with job.limited(None if self._limit is None else budget.left_after_headers(self._limit, job.bytes_read)):
            companions = comparer.compare(*sides, self._weights_only, self._pattern)
            paired = pairing.pair(*sides, self._pattern, self._renames)
            self.matches = sorted(paired.matches, key=lambda match: names.natural_key(f"{match.a.name} {match.a.part}"))
            unread = {number for number, match in enumerate(self.matches) if self._has_equal_hashes(match)}
            pairs = self._pairs(unread, announce, scheduler)
            if singular_values:
                self._decompose(pairs, singular_values)
        for side in sides:
            side.files.source.confirm_unchanged()
        findings = [*self._findings, *self._structural(len(unread)), *_unpaired(paired), *paired.findings]
        coverage = self._coverage(pairs, paired)
        saw_values = any(pair.coverage and match.count for pair, match in zip(pairs, self.matches, strict=True))
        return Diff(
            a=self._a.source,
            b=self._b.source,
            pairs=tuple(pairs),
            only_a=tuple(paired.only_a),
            only_b=tuple(paired.only_b),
            expected=tuple(paired.expected),
            rel_error=review.overall_error(pairs, self._sums),
            coverage=coverage,
            findings=worst_first([*companions.findings, *findings]),
            config=companions.changes,
            bytes_read=job.bytes_read,
            unchecked=coverage < 1 and not saw_values,
            pattern=self._pattern,
            statements=companions.statements,
            template_diff=companions.template_diff,
        )

    def _has_equal_hashes(self, match: Match) -> bool:
        def digests(checkpoint: Checkpoint, operand: Operand) -> list[str | None]:
            return [checkpoint.files.source.digest(file.name) for file in operand.tensor.files]

        if match.transform or match.a.tensor.info.problem or not all(in_a := digests(self._a, match.a)):
            return False
        return in_a == digests(self._b, match.b) and match.a.recipe == match.b.recipe

    def _pairs(self, unread: set[int], announce: Callable[[str], None] | None, scheduler: Any) -> list[Pair]:
        job, matches = self._job, self.matches
        todo = {n: match for n, match in enumerate(matches) if match.a.shape == match.b.shape and n not in unread}
        left = None if self._limit is None else self._limit - job.bytes_read
        # A budget's estimate must not depend on what happens to be cached.
        topic = self._cache_topic() if left is None else None
        driver = Driver(Differencer, todo, (self._a, self._b), topic, left, _KEPT_FOR_DIAGNOSIS)
        outcomes = driver.cached | dict(driver.run(announce, scheduler))
        self._sums = {number: sums for number in todo if isinstance(sums := outcomes.get(number), Sums)}

        def judge(number: int) -> tuple[Pair, Finding | None]:
            if number in unread:
                return verdicts.known_identical(matches[number]), None
            return verdicts.judge(matches[number], outcomes.get(number), job)

        with job.phase("Judging the differences", whole=True):
            judged = list(job.map(judge, range(len(matches)), self._link.workers if self._link.waits else 1))
            pairs = [pair for pair, _ in judged]
            found = {number: finding for number, (_, finding) in enumerate(judged) if finding}
            self._findings += review.review(matches, pairs, self._sums, found, job, self._link.workers)
        return pairs

    def _cache_topic(self) -> str | None:
        """What every result depends on, through the transforms. None unless all of it is pinned."""
        sides = (self._a, self._b)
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
        for label, side in (("A", self._a), ("B", self._b)):
            yield from (replace(each, message=f"In {label}: {each.message}") for each in side.known_findings())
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
        for name in unpaired:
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
