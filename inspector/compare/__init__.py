"""Compare two checkpoints on their real values, window by window."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from inspector import budget, cluster, names, prefetch, words
from inspector.checkpoint import Checkpoint
from inspector.compare import delta, diagnosis, folded, lineage, pairing, rounding
from inspector.compare.architectures import PERMUTATION
from inspector.compare.measure import Sums, ratio
from inspector.compare.operand import Match, Operand
from inspector.compare.result import Diff, Pair, Verdict
from inspector.compare.streaming import stream, stream_numbered
from inspector.errors import BudgetError, FormatError
from inspector.findings import worst_first
from inspector.manifest import Finding

_KEPT_FOR_DIAGNOSIS = 0.06
_MOST_DECOMPOSED = 10


class Comparison:
    """Both checkpoints report to one job. `limit` covers everything that it has read and will read."""

    def __init__(
        self,
        a: Checkpoint,
        b: Checkpoint,
        pattern: str | None = None,
        limit: int | None = None,
        renames: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._a, self._b, self._job, self._limit = a, b.using(a.job), a.job, limit
        self._pattern, self._renames = pattern or None, renames
        self._workers = max(a.link.workers, b.link.workers)
        self._findings: list[Finding] = []
        self._sums: dict[int, Sums] = {}
        self.matches: list[Match] = []
        """In the order of the result's pairs."""

    def run(
        self, singular_values: int = 0, announce: Callable[[str], None] | None = None, scheduler: Any = None
    ) -> Diff:
        job, sides = self._job, (self._a, self._b)
        for side in sides:
            # All headers come first, so that a budget too small for them can name the least that works.
            side.listing(self._pattern) if 1 in map(len, sides) and len(side) > 1 else side.surviving_listing()
        changes = tuple(lineage.config_changes(*sides))
        with job.limited(None if self._limit is None else budget.left_after_headers(self._limit, job.bytes_read)):
            paired = pairing.pair(*sides, self._pattern, self._renames)
            self.matches = sorted(paired.matches, key=lambda match: names.natural_key(f"{match.a.name} {match.a.part}"))
            self._measure(announce, scheduler)
            with job.phase("Judging the differences", whole=True):
                pairs = self._unfolded(
                    list(job.map(self._judge, range(len(self.matches)), self._workers if self._remote else 1))
                )
            if singular_values:
                self._decompose(pairs, singular_values)
        findings = [*self._findings, *self._structural(), *_unpaired(paired), *paired.findings]
        return Diff(
            a=self._a.source,
            b=self._b.source,
            pairs=tuple(pairs),
            only_a=tuple(paired.only_a),
            only_b=tuple(paired.only_b),
            expected=tuple(paired.expected),
            rel_error=self._overall_error(pairs),
            coverage=self._coverage(pairs, paired),
            findings=worst_first(findings),
            config=changes,
            bytes_read=job.bytes_read,
        )

    @property
    def _remote(self) -> bool:
        return self._a.catalog.is_remote or self._b.catalog.is_remote

    def _has_equal_hashes(self, match: Match) -> bool:
        def identity(checkpoint: Checkpoint, operand: Operand) -> object:
            source, tensor = checkpoint.catalog.source, operand.tensor
            entries = [entry._replace(name="", file=source.digest(entry.file) or "") for entry in tensor.entries]
            return all(entry.file and not entry.problem for entry in entries) and (
                entries,
                tensor.info.kind,
                tensor.shape,
            )

        first = not match.transform and identity(self._a, match.a)
        return bool(first) and first == identity(self._b, match.b)

    def _measure(self, announce: Callable[[str], None] | None, scheduler: Any) -> None:
        todo = [
            n
            for n, match in enumerate(self.matches)
            if match.a.shape == match.b.shape and not self._has_equal_hashes(match)
        ]
        matches = [self.matches[number] for number in todo]
        costs, shares = [_cost(match) for match in matches], [1.0] * len(todo)
        if self._limit is not None and sum(costs) + 128 * len(costs) > (left := self._limit - self._job.bytes_read):
            # A sample of permuted rows reads the rows between them too.
            costs = [
                cost + sum(each.nbytes for each in (m.a, m.b) if PERMUTATION in each.transforms)
                for cost, m in zip(costs, matches, strict=True)
            ]
            overheads = [budget.overhead(match.a.tensor) + budget.overhead(match.b.tensor) for match in matches]
            shares = budget.shares(costs, overheads, int(left * (1 - _KEPT_FOR_DIAGNOSIS)), self._remote)
        total = round(sum(cost * share for cost, share in zip(costs, shares, strict=True)))
        label = f"Comparing {words.size(total)} in {words.plural(len(todo), 'pair')}"
        if announce:
            announce(label)
        plan = sorted(zip(todo, matches, shares, strict=True), key=lambda each: prefetch.place(each[1].a.tensor))
        work, prices = (
            partial(stream_numbered, workers=self._workers, among=len(plan)),
            dict(zip(todo, costs, strict=True)),
        )
        with self._job.phase(label, total):
            streamed = cluster.spread(work, plan, lambda each: round(prices[each[0]] * each[2]), self._job, scheduler)
            for number, result, squares in sorted(streamed, key=lambda each: each[0]):
                match = self.matches[number]
                for operand, seen in zip((match.a, match.b), squares, strict=True):
                    if operand.counter and seen:
                        operand.counter.squares = seen
                if isinstance(result, FormatError):
                    self._findings.append(Finding("unreadable-tensor", "error", match.a.name, str(result)))
                else:
                    self._sums[number] = result

    def _judge(self, number: int) -> Pair:
        match, sums = self.matches[number], self._sums.get(number)
        if match.a.shape != match.b.shape:
            try:
                return self._broken(_pair(match, "broken"), diagnosis.of_shapes(match, self._job))
            except FormatError as error:
                self._findings.append(Finding("unreadable-tensor", "error", match.a.name, str(error)))
                return _pair(match, None)
        if self._has_equal_hashes(match):
            return replace(
                _pair(match, "identical"), rel_error=0.0, cosine=1.0, max_abs=0.0, rmse=0.0, changed=0.0, coverage=1.0
            )
        if sums is None or (match.a.count and not sums.count):
            return _pair(match, None)
        if not sums.unlike and (not sums.changed or rounding.explains(match, sums)):
            return _pair(match, "rounded" if sums.changed else "identical", sums)
        if cause := diagnosis.of_values(match, sums, self._job):
            return self._broken(_pair(match, "broken", sums), cause)
        return _pair(match, "changed", sums)

    def _broken(self, pair: Pair, cause: diagnosis.Cause) -> Pair:
        other = f" (B's {pair.b})" if pair.b != pair.a else ""
        self._findings.append(Finding(cause.name, "error", pair.a, f"{pair.label}{other} {cause.text}"))
        return replace(pair, cause=cause.name, constant=cause.constant)

    def _unfolded(self, pairs: list[Pair]) -> list[Pair]:
        """Where one side is AWQ, measure the changed matrices again with its factors divided out."""
        awq = [
            any("AWQ" in kind for kind in kinds) for kinds in ({p.dtype_a for p in pairs}, {p.dtype_b for p in pairs})
        ]
        changed = [number for number, pair in enumerate(pairs) if pair.verdict == "changed"]
        if awq[0] == awq[1] or not changed:
            return pairs
        by_layer = defaultdict(list)
        with suppress(BudgetError):
            for number in (number for number in changed if len(self.matches[number].a.shape) == 2):
                if folding := folded.fit(self.matches[number], self._job):
                    match = folding.undone(self.matches[number])
                    (sums,) = stream([(match, pairs[number].coverage)], self._job, self._workers)
                    before = self._sums[number]
                    if (
                        isinstance(sums, Sums)
                        and sums.count
                        and rounding.within(
                            sums, max(rounding.tolerance(match, min(before.aa, before.bb), before.count), 0.01)
                        )
                    ):
                        self.matches[number], self._sums[number], pairs[number] = (
                            match,
                            sums,
                            _pair(match, "rounded", sums),
                        )
                        by_layer[names.counters(match.a.name)[:1]].append(folding)
            for number in (number for number in changed if len(self.matches[number].a.shape) == 1):
                if folded.explains_vector(
                    self.matches[number], by_layer[names.counters(pairs[number].a)[:1]], self._job
                ):
                    pairs[number] = replace(pairs[number], verdict="rounded", transform=folded.TRANSFORM)
                    del self._sums[number]
        message = (
            "AWQ multiplies each layer's input columns by factors, and divides the norm or the rows before it by "
            "the same. "
            "That is no damage. Where such factors explain a difference, the pair counts as rounded."
        )
        self._findings.append(Finding("folded-scales", "note", None, message))
        return pairs

    def _decompose(self, pairs: list[Pair], count: int) -> None:
        matrices = [n for n, pair in enumerate(pairs) if pair.rel_error and len(self.matches[n].a.shape) >= 2]
        with suppress(BudgetError):
            for number in sorted(matrices, key=lambda n: -(pairs[n].rel_error or 0))[:_MOST_DECOMPOSED]:
                pairs[number] = replace(
                    pairs[number], singular_values=delta.singular_values(self.matches[number], count, self._job)
                )

    def _structural(self) -> Iterator[Finding]:
        for label, side in (("A", self._a), ("B", self._b)):
            yield from (replace(each, message=f"In {label}: {each.message}") for each in side.known_findings())
        if unread := sum(map(self._has_equal_hashes, self.matches)):
            message = (
                f"{words.plural(unread, 'pair')} in files with equal content hashes were not read, and are left out "
                "of the overall error."
            )
            yield Finding("equal-hashes", "note", None, message)

    def _overall_error(self, pairs: Sequence[Pair]) -> float | None:
        """A sampled pair stands for all of itself, so its sums are scaled up."""
        measured = [(sums, pairs[number].coverage) for number, sums in self._sums.items() if sums.count]
        if not measured:
            return 0.0 if pairs and all(pair.verdict == "identical" for pair in pairs) else None
        return ratio(sum(sums.dd / share for sums, share in measured), sum(sums.aa / share for sums, share in measured))

    def _coverage(self, pairs: Sequence[Pair], paired: pairing.Pairing) -> float:
        costs = [max(_cost(match), 1) for match in self.matches]
        seen = sum(cost * pair.coverage for cost, pair in zip(costs, pairs, strict=True))
        total = sum(costs) + self._a.catalog.unread_bytes() + self._b.catalog.unread_bytes()
        for side, unpaired in ((self._a, paired.only_a), (self._b, paired.only_b)):
            total += sum(max(info.nbytes if (info := side.known_info(name)) else 0, 1) for name in unpaired)
        return seen / total if total else 1.0


def _cost(match: Match) -> int:
    return match.a.nbytes + (0 if match.b.values is match.a.values else match.b.nbytes)


def _pair(match: Match, verdict: Verdict | None, sums: Sums | None = None) -> Pair:
    a, b = match.a, match.b
    pair = Pair(
        a.name,
        b.name,
        verdict,
        None,
        match.transform,
        part=a.part or b.part or None,
        dtype_a=a.tensor.info.kind,
        dtype_b=b.tensor.info.kind,
    )
    if sums is None:
        return pair
    count = max(sums.count, 1)
    pair = replace(
        pair, changed=min((sums.changed + sums.unlike) / count, 1.0), coverage=sums.count / a.count if a.count else 1.0
    )
    if sums.unlike:
        return replace(pair, max_abs_at=sums.unlike_at)
    return replace(
        pair,
        rel_error=sums.rel_error,
        cosine=sums.cosine,
        max_abs=sums.max_abs,
        max_abs_at=sums.max_at,
        rmse=math.sqrt(sums.dd / count),
    )


def _unpaired(paired: pairing.Pairing) -> Iterator[Finding]:
    for here, there, unpaired in (("A", "B", paired.only_a), ("B", "A", paired.only_b)):
        for name in unpaired:
            message = (
                f"{name} is only in {here}. If {there} has it under another name, pair them with --rename OLD=NEW."
            )
            yield Finding(f"unpaired-{here.lower()}", "error", name, message)
    if paired.expected:
        message = (
            f"{words.plural(len(paired.expected), 'tensor')} that a format drops or adds by design: "
            f"{words.some(paired.expected)}."
        )
        yield Finding("expected-unpaired", "note", None, message)
