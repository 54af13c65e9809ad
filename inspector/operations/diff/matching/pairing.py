"""Which tensor of B stands for which tensor of A. Each step works on what the earlier ones left."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.errors import FormatError, MissingFileError, TensorNotFoundError
from inspector.models import naming
from inspector.operations.diff.graphs import (
    batch_norms,
    constants,
    integer_biases,
    order,
    orientation,
    places,
    programs,
    two_exports,
    unused,
)
from inspector.operations.diff.graphs.export import Export
from inspector.operations.diff.matching import (
    buffers,
    conventions,
    dialects,
    frameworks,
    fused,
    lookalikes,
    lora,
    padding,
    ports,
    run_state,
    spellings,
    ties,
    undecoded,
)
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Match, Operand

PAIRED_BY_VALUES = Rule(
    "paired-by-values",
    "note",
    "values",
    "Tensors with no counterpart by name were paired by size and values.",
    "Their names were not checked.",
)
PAIRING_OUT_OF_BUDGET = Rule(
    "pairing-out-of-budget",
    "warning",
    "values",
    "Tensors are left without a partner, and the budget did not allow looking for one by their values.",
    "They may be sound or lost, so the comparison cannot pass.",
    "Raise the budget.",
    gap="undecided",
)


@dataclass
class Pairing:
    """If the budget `ran_out`, what is only on one side may yet have a partner."""

    matches: list[Match] = field(default_factory=list)
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    expected: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    ran_out: bool = False
    graphs: programs.Programs = field(default_factory=programs.Programs)


def pair(a: Checkpoint, b: Checkpoint, pattern: str | None, renames: Sequence[tuple[str, str]]) -> Pairing:
    singles = [list(each.names) if len(each) == 1 else names.matching(each.names, pattern) for each in (a, b)]
    are_whole_graphs = not pattern and all(len(each) == len(each.graph_names.uses) == 1 for each in (a, b))
    if 1 in (len(a), len(b)) and len(singles[0]) == len(singles[1]) == 1 and not are_whole_graphs:
        picked = Match(Operand.of(a[singles[0][0]]), Operand.of(b[singles[1][0]]))
        match, findings = _aligned(undecoded.unless_comparable(picked), (a, b))
        return Pairing([match], findings=[*findings, *undecoded.findings([match])])
    listed = [[info.name for info in each.listing().tensors] for each in (a, b)]
    sides = [
        Side(checkpoint, _readable(checkpoint, keys))
        for checkpoint, keys in zip((a, b), naming.renamed(listed[0], listed[1], renames), strict=True)
    ]
    return _Pairer(sides[0], sides[1], pattern).run()


def _readable(checkpoint: Checkpoint, keys: dict[str, str]) -> dict[str, Operand]:
    readable = {}
    for name, key in keys.items():
        with suppress(FormatError, MissingFileError):
            tensor = checkpoint[name]
            readable[tensor.name] = key, Operand.of(tensor)
    return dict(readable.values())


class _Pairer:
    def __init__(self, a: Side, b: Side, pattern: str | None) -> None:
        self._sides = (a, b)
        self._result = Pairing()
        self._pattern = pattern
        self._chosen: set[str] = set()
        self._graphs = [(number, side) for number, side in enumerate((a, b)) if side.checkpoint.graph_names.uses]

    def run(self) -> Pairing:
        a, b = self._sides
        left_out = list(run_state.leave_out(self._sides, self._pattern))
        frameworks.to_torch(self._sides)
        for _, side in self._graphs:
            integer_biases.decode(side)
        graphs = programs.compare(self._sides)
        for number, side in self._graphs:
            places.take_places(side, self._sides[1 - number])
        matches, findings = lora.apply(self._sides)
        matches += graphs.matches
        findings += graphs.of_tensors + dialects.translate(self._sides)
        self._result = Pairing(matches, findings=left_out + findings, graphs=graphs)
        self._chosen = set(names.matching(a.all.keys() | b.all.keys(), self._pattern))
        if self._pattern and not self._chosen:
            message = f"No tensor of either checkpoint matches `{self._pattern}`. List the names with `ls`."
            raise TensorNotFoundError(message)
        self._by_name()
        undecoded.pair(self._sides, matches)
        self._experts()
        self._fused()
        places.withdraw_misfits(matches, self._sides)
        for number, side in self._graphs:
            matches += list(places.copies(side, number, matches))
        buffers.set_aside_never_loaded(a, b)
        buffers.set_aside_never_loaded(b, a)
        ties.pair(self._sides, matches, only_copies=True)
        buffers.set_aside(a, b)
        buffers.set_aside(b, a)
        if export := Export.among(self._sides, matches, self._result.findings):
            batch_norms.unfold(export)
            constants.set_aside_weight_norms(export)
            constants.flatten_vectors(export)
            constants.add_one_to_norms(export)
        self._by_values()
        ties.pair(self._sides, matches, only_copies=False)
        ties.pair_unnamed_heads(self._sides, matches)
        self._settle_graphs(export)
        return self._finish()

    def _take_equal_keys(self) -> None:
        a, b = self._sides
        for key in [key for key in a.left if key in b.left]:
            gate = key.replace("up", "gate")
            if not key.endswith("ffn_up.weight") or (gate in a.left) == (gate in b.left):
                heads = dialects.heads_of(key, self._sides)
                self._result.matches.append(Match(a.left.pop(key), b.left.pop(key), heads=heads))

    def _by_name(self) -> None:
        self._take_equal_keys()
        for side in self._sides:
            side.rekey(naming.plain)
        self._take_equal_keys()
        for _ in range(3):
            votes = [naming.extra_prefix(side.left, other.left) for side, other in (self._sides, self._sides[::-1])]
            count, prefix = max(votes)
            if not count:
                return
            self._sides[votes.index((count, prefix))].rekey(partial(naming.without, prefix))
            self._take_equal_keys()

    def _experts(self) -> None:
        apart = [
            {key: dict(fused.experts(key, operand, side.family)) for key, operand in side.left.items()}
            for side in self._sides
        ]
        offered = [{key for parts in each.values() for key in parts} for each in apart]
        for side, each, theirs in zip(self._sides, apart, offered[::-1], strict=True):
            for key, parts in each.items():
                if not theirs.isdisjoint(parts):
                    del side.left[key]
                    side.left.update(parts)
        self._take_equal_keys()

    def _fused(self) -> None:
        for side, other in (self._sides, self._sides[::-1]):
            for key in list(side.left):
                if parts := fused.split(key, side.left[key], other.left):
                    del side.left[key]
                    side.left.update(parts)
        self._take_equal_keys()

    def _by_values(self) -> None:
        a, b = self._sides
        if self._pattern and not any(each.name in self._chosen for side in self._sides for each in side.left.values()):
            return
        keys = [{each.name: key for key, each in side.left.items()} for side in self._sides]
        matches, findings = ports.pair(a, b)
        self._result.matches += conventions.enforce(matches, keys)
        self._result.findings += findings

    def _settle_graphs(self, export: Export | None) -> None:
        """What is left of a graph and its original, once every tensor that has a partner has found it."""
        if export:
            constants.pair_looked_up(export)
        for number, side in self._graphs:
            paired = {(match.a, match.b)[number].name for match in self._result.matches}
            side.left = {
                key: each
                for key, each in side.left.items()
                if not places.is_optional(each) and (each.part or each.name not in paired)
            }
        if export:
            order.follow(export)
            orientation.orient(export)
            unused.set_aside(export)
            constants.set_aside_precomputed(export)
            constants.drop_zero_biases(export)
        if self._result.graphs.by_two_tools:
            matches = self._result.matches
            two_exports.pair_leftovers(self._sides, matches)
            matches[:] = [two_exports.allow_for_folding(self._sides, match) for match in matches]
        for _, side in self._graphs:
            self._result.findings += constants.set_aside(side)

    def _finish(self) -> Pairing:
        chosen, matches = self._chosen, []
        findings = [each for each in self._result.findings if _concerns(each, chosen, self._sides)]
        for match in self._result.matches:
            if match.a.name in chosen or match.b.name in chosen:
                aligned, found = _aligned(match, [side.checkpoint for side in self._sides])
                matches.append(spellings.with_prefix_noted(aligned))
                findings += found
        findings += [*spellings.findings(matches, *self._sides), *_of_guesses(matches), *undecoded.findings(matches)]
        only_a, only_b = (_unpaired(side, chosen) for side in self._sides)
        expected = names.natural_sorted({name for side in self._sides for name in side.expected} & chosen)
        ran_out = any(side.ran_out for side in self._sides)
        if ran_out and (left := only_a + only_b):
            message = f"The budget ran out while partners were sought for {words.plural(len(left), 'tensor')}"
            findings.append(PAIRING_OUT_OF_BUDGET.found(f"{message}: {words.some(left)}."))
        return Pairing(matches, only_a, only_b, expected, findings, ran_out, self._result.graphs)


def _concerns(finding: Finding, chosen: set[str], sides: Sequence[Side]) -> bool:
    """False if it is only about tensors that the pattern leaves out."""
    subjects = [name for name in (finding.tensor, *finding.others) if any(name in side.all for side in sides)]
    return not subjects or not chosen.isdisjoint(subjects)


def _of_guesses(matches: Sequence[Match]) -> Iterator[Finding]:
    exceptions = names.natural_sorted(match.a.name for match in matches if match.how == ports.EXCEPTION)
    if guessed := len(exceptions) + sum(match.how == lookalikes.HOW for match in matches):
        message = f"{words.plural(guessed, 'tensor')} had no counterpart by name, and paired by size and values."
        if exceptions:
            message += f" The values of {words.some(exceptions)} are not where the pattern of the names puts them."
        yield PAIRED_BY_VALUES.found(message)


def _unpaired(side: Side, chosen: set[str]) -> list[str]:
    left = (each for each in side.left.values() if each.name in chosen)
    return names.natural_sorted(f"{each.name} ({each.part})" if each.part else each.name for each in left)


def _aligned(match: Match, checkpoints: Sequence[Checkpoint]) -> tuple[Match, list[Finding]]:
    return padding.trim(spellings.squeezed(match), checkpoints)
