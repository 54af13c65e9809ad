"""Which tensor of B stands for which tensor of A. Each step works on what the earlier ones left."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from inspector.checkpoint.checkpoint import Checkpoint, link_for
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.errors import FormatError, MissingFileError, TensorNotFoundError
from inspector.models import anatomy, naming
from inspector.operations.diff import dialects, fused, lookalikes, lora
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.side import Side

PAIRED_BY_VALUES = Rule(
    "paired-by-values",
    "note",
    "values",
    "Tensors with no counterpart by name were paired by size and values.",
    "Their names were not checked.",
)

_BY_DESIGN = re.compile(
    r"inv_freq|rope[._]f(reqs|actors)|freqs_cis|_cached$|position_ids|num_batches_tracked|masked_bias|causal_mask"
    r"|(^|\.)(mask|(attn|attention|crossattention)\.bias)$|_extra_state|weight_format"
)
_TIED = re.compile(r"predictions\.decoder\.weight$|lm_head\.decoder\.weight$|vocab_projector\.weight$")
_MOST_PADDING = 2048


@dataclass
class Pairing:
    matches: list[Match] = field(default_factory=list)
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    expected: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def pair(a: Checkpoint, b: Checkpoint, pattern: str | None, renames: Sequence[tuple[str, str]]) -> Pairing:
    singles = [list(each.names) if len(each) == 1 else names.matching(each.names, pattern) for each in (a, b)]
    if 1 in (len(a), len(b)) and len(singles[0]) == len(singles[1]) == 1:
        return Pairing([_aligned(Match(Operand.of(a[singles[0][0]]), Operand.of(b[singles[1][0]])))])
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

    def run(self) -> Pairing:
        a, b = self._sides
        matches, findings = lora.apply(self._sides)
        self._result = Pairing(matches, findings=findings + dialects.translate(self._sides))
        self._chosen = set(names.matching(a.all.keys() | b.all.keys(), self._pattern))
        if self._pattern and not self._chosen:
            message = f"No tensor of either checkpoint matches `{self._pattern}`. List the names with `ls`."
            raise TensorNotFoundError(message)
        self._by_name()
        self._experts()
        self._fused()
        self._tied()
        self._set_aside_expected()
        self._by_values()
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

    def _tied(self) -> None:
        """A copy of a tensor that the other side stores once."""
        for number, (side, other) in enumerate((self._sides, self._sides[::-1])):
            partners = {(match.a, match.b)[number].name: (match.b, match.a)[number] for match in self._result.matches}
            twins = {name: group for group in side.checkpoint.files.shared_storage() for name in group}
            embedding, head = anatomy.embedding_and_head(other.checkpoint.names)
            may_tie = embedding in other.all and not head and other.config.get("tie_word_embeddings") is not False
            for key, operand in list(side.left.items()):
                partner = next((partners[name] for name in twins.get(operand.name, ()) if name in partners), None)
                is_head = anatomy.is_head(operand.name) or _TIED.search(operand.name)
                is_copy = (is_head and may_tie) or anatomy.is_embedding(operand.name)
                if not partner and embedding in other.all and is_copy:
                    partner = other.all[str(embedding)]
                    partner = partner if partner.shape[1:] == operand.shape[1:] else None
                if partner:
                    del side.left[key]
                    other.left = {key: each for key, each in other.left.items() if each.name != partner.name}
                    both = (partner, operand) if number else (operand, partner)
                    self._result.matches.append(Match(*both, how="tied weights"))

    def _set_aside_expected(self) -> None:
        for side, other in (self._sides, self._sides[::-1]):
            for key, operand in list(side.left.items()):
                info, name = operand.tensor.info, operand.name
                is_constant = len(info.shape) < 3 and (not anatomy.is_float(info) or info.numel <= 1)
                plumbing = is_constant and side.format.holds_graph and not other.format.holds_graph
                is_mask = not name.endswith(".bias") or len(info.shape) != 1
                unused_scale = names.is_auxiliary(name) and "weight_scale" not in name
                if (_BY_DESIGN.search(name) and is_mask) or unused_scale or (plumbing and info.numel <= 1 << 14):
                    del side.left[key]
                    side.expected.append(name)

    def _by_values(self) -> None:
        a, b = self._sides
        if self._pattern and not any(each.name in self._chosen for side in self._sides for each in side.left.values()):
            return
        workers = link_for(a.checkpoint, b.checkpoint).workers
        for key_a, key_b, match in list(lookalikes.pair(a.left, b.left, a.checkpoint.job, workers)):
            # Two numbered layers that differ only in their number are a fault, not another spelling.
            if names.series_of(key_a) != names.series_of(key_b) or not names.counters(key_a):
                del a.left[key_a], b.left[key_b]
                self._result.matches.append(match)

    def _finish(self) -> Pairing:
        result, chosen = self._result, self._chosen
        matches = [_aligned(match) for match in result.matches if match.a.name in chosen or match.b.name in chosen]
        only_a, only_b = (_unpaired(side, chosen) for side in self._sides)
        if guessed := sum(match.how == lookalikes.HOW for match in matches):
            message = f"{words.plural(guessed, 'tensor')} had no counterpart by name, and paired by size and values."
            result.findings.append(PAIRED_BY_VALUES.found(message))
        expected = names.natural_sorted({name for side in self._sides for name in side.expected} & chosen)
        return Pairing(matches, only_a, only_b, expected, result.findings)


def _unpaired(side: Side, chosen: set[str]) -> list[str]:
    left = (each for each in side.left.values() if each.name in chosen)
    return names.natural_sorted(f"{each.name} ({each.part})" if each.part else each.name for each in left)


def _aligned(match: Match) -> Match:
    """Drop axes of length one, and rows that pad a vocabulary, where only those keep the shapes apart."""
    a, b = match.a, match.b
    if a.shape == b.shape:
        return match
    if [length for length in a.shape if length != 1] == [length for length in b.shape if length != 1]:
        a, b = (
            each.sliced(tuple(0 if length == 1 else slice(None) for length in each.shape), "axes of length 1 dropped")
            for each in (a, b)
        )
    elif a.shape[1:] == b.shape[1:] and any(anatomy.is_token_table(each.tensor.info) for each in (a, b)):
        rows, most = sorted((a.shape[0], b.shape[0]))
        if most - rows <= min(_MOST_PADDING, 0.4 * most):
            a, b = (
                each.sliced(slice(rows), f"padded vocabulary: the first {rows:,} of {most:,} rows") for each in (a, b)
            )
    return replace(match, a=a, b=b)
