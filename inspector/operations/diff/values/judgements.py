"""The verdicts of all pairs while a review may still revise them."""

from dataclasses import dataclass

from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.operations.diff.operand import Match
from inspector.operations.diff.result import Pair
from inspector.operations.diff.values import streaming, verdicts
from inspector.operations.diff.values.diagnosis import Cause
from inspector.operations.diff.values.measure import Sums
from inspector.operations.diff.values.places import DAMAGED


@dataclass(frozen=True)
class Judgements:
    """All four collections go by the number of a pair."""

    matches: list[Match]
    pairs: list[Pair]
    sums: dict[int, Sums]
    found: dict[int, Finding]
    job: Job
    workers: int

    def unexplained(self) -> list[int]:
        """The pairs that differ in a way that another pair may account for."""
        return [
            number
            for number, pair in enumerate(self.pairs)
            if (pair.verdict == "changed" or pair.cause == DAMAGED.code) and number in self.sums
        ]

    def measure(self, number: int, match: Match) -> Sums:
        """`match` in place of that pair, over as much of it."""
        return streaming.measured(match, self.pairs[number].coverage, self.job, self.workers)

    def settle(self, number: int, pair: Pair, finding: Finding | None = None) -> None:
        self.pairs[number] = pair
        self.found.pop(number, None)
        if finding:
            self.found[number] = finding

    def condemn(self, number: int, cause: Cause) -> None:
        self.settle(number, *verdicts.broken(self.matches[number], self.sums.get(number), cause))
