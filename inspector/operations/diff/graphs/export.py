"""A graph and the checkpoint that it was exported from, in whichever order they were given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.core.wiring import Use
from inspector.operations.diff.graphs import places
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand


@dataclass(frozen=True)
class Export:
    """`matches` and `findings` are the pairing's own, and are changed in place."""

    original: Side
    graph: Side
    graph_is_b: bool
    matches: list[Match]
    findings: list[Finding]

    @classmethod
    def among(cls, sides: Sequence[Side], matches: list[Match], findings: list[Finding]) -> "Export | None":
        a, b = (bool(side.checkpoint.graph_names.uses) for side in sides)
        if a == b:
            return None
        original, graph = sides if b else sides[::-1]
        return cls(original, graph, b, matches, findings)

    @property
    def job(self) -> Job:
        return self.original.checkpoint.job

    def uses(self, operand: Operand) -> Sequence[Use]:
        return places.uses_of(self.graph, operand)

    def pairs(self) -> list[tuple[int, Operand, Operand]]:
        """Each match's number, its operand of the original, and that of the graph."""
        if self.graph_is_b:
            return [(number, match.a, match.b) for number, match in enumerate(self.matches)]
        return [(number, match.b, match.a) for number, match in enumerate(self.matches)]

    def add(self, original: Operand, used: Operand, how: str | None = None) -> None:
        self.matches.append(Match(original, used, how) if self.graph_is_b else Match(used, original, how))

    def put(self, number: int, original: Operand, used: Operand) -> None:
        a, b = (original, used) if self.graph_is_b else (used, original)
        self.matches[number] = replace(self.matches[number], a=a, b=b)
