"""A second pass over a comparison's pairs, this time with the base."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import names
from inspector.core.findings import Finding, Rule
from inspector.engine.driver import Driver
from inspector.engine.sweep import UNREADABLE_TENSOR
from inspector.errors import InspectorError, UsageError, is_damage
from inspector.models.adapting.adapted import Adapted
from inspector.models.adapting.adapter_rules import labels
from inspector.models.adapting.merged_values import MergedTensor
from inspector.operations.diff.matching import pairing
from inspector.operations.diff.operand import Match, Operand
from inspector.operations.diff.result import Pair
from inspector.operations.diff.survival import judgement
from inspector.operations.diff.survival.alignment import Triple, align
from inspector.operations.diff.survival.estimate import Term
from inspector.operations.diff.survival.judgement import Judgement
from inspector.operations.diff.survival.projection import Projection, Projector, short_float
from inspector.operations.diff.values import rounding

NOT_IN_BASE = Rule(
    "not-in-base",
    "note",
    "values",
    "Tensors of A have no counterpart in the base. A warning if that is most of them.",
    "They are compared with B, but have no survival.",
)

_ERROR_AT_NO_BITS, _FP8_ERROR = 2.6, 0.03
"""Each bit halves a quantiser's error: 0.115 at Q4_0's 4.5 bits and 0.007 at Q8_0's. Float codes do worse."""


class Measurement:
    """`matches` pair A with B."""

    def __init__(
        self,
        a: Checkpoint,
        b: Checkpoint,
        base: Checkpoint,
        matches: Sequence[Match],
        renames: Sequence[tuple[str, str]],
    ) -> None:
        self._checkpoints = a, b, base
        with_base = defaultdict(list)
        for match in _pairs_with(base, a, renames):
            with_base[match.a.name].append(match)
        self._triples: list[tuple[int, Triple]] = []
        self._baseless: list[str] = []
        self._total = len(matches)
        for number, match in enumerate(matches):
            is_frozen = isinstance(a, Adapted) and match.a.name not in a.changed
            if is_frozen or match.a.shape != match.b.shape or not match.count:
                continue
            triples = align(match, with_base[match.a.name])
            self._triples += [(number, triple) for triple in triples]
            self._baseless += [] if triples else [match.a.name]

    def run(
        self,
        pairs: Sequence[Pair],
        topic: str | None,
        available: int | None,
        announce: Callable[[str], None] | None,
        scheduler: Any,
    ) -> Judgement:
        subjects = dict(enumerate(triple for _, triple in self._triples))
        driver = Driver(Projector, subjects, self._checkpoints, topic and f"survival {topic}", available)
        outcomes = driver.cached | dict(driver.run(announce, scheduler))
        terms, findings = defaultdict(list), self._of_the_baseless()
        for place, (number, triple) in enumerate(self._triples):
            outcome = outcomes.get(place)
            if isinstance(outcome, InspectorError) and is_damage(outcome):
                findings.append(UNREADABLE_TENSOR.found(str(outcome), triple.name))
            elif isinstance(outcome, Projection) and outcome.moved_in_a and outcome.cc:
                terms[number].append(_term(triple, outcome))
        result = judgement.judge(pairs, terms) if terms else judgement.undecided(pairs, *self._why_nothing(outcomes))
        result.findings.extend(findings)
        return result

    def _why_nothing(self, outcomes: Mapping[int, Projection | InspectorError]) -> tuple[str, str]:
        if not self._triples:
            return (
                "no tensor that A changes is in both B and the base",
                "Check that the base is the one that A came from.",
            )
        seen = sum(each.count for each in outcomes.values() if isinstance(each, Projection))
        if seen < sum(triple.count for _, triple in self._triples):
            way_out = "Raise the budget." if self._checkpoints[0].job.is_limited else "The other findings say why."
            return "no change of A's was among what could be read", way_out
        return "A does not differ from the base", "A must be the fine-tune or its adapter, and B what was made from it."

    def _of_the_baseless(self) -> list[Finding]:
        if not self._baseless:
            return []
        fact = f"The base has no counterpart for {labels(self._baseless)}, so survival leaves that out."
        is_most = 2 * len(self._baseless) > self._total
        return [NOT_IN_BASE.found(fact, severity="warning" if is_most else None)]


def _pairs_with(base: Checkpoint, a: Checkpoint, renames: Sequence[tuple[str, str]]) -> list[Match]:
    if isinstance(a, Adapted):
        return [match for name in a.changed if (match := _with_own_base(base, a, name))]
    try:
        return pairing.pair(a, base, None, renames).matches
    except UsageError:
        # The renames concern B alone.
        return pairing.pair(a, base, None, ()).matches


def _with_own_base(base: Checkpoint, a: Adapted, name: str) -> Match | None:
    """A head that the base ties is held against its embedding, and added tokens are left out."""
    stored = name
    if name not in base.names and names.HEAD.search(name) and base.config.get("tie_word_embeddings") is not False:
        stored = next(filter(names.EMBEDDING.search, base.names), name)
    if stored not in base.names:
        return None
    tuned, original = Operand.of(a[name]), Operand.of(base[stored])
    if tuned.shape != original.shape and tuned.shape[1:] == original.shape[1:] and tuned.shape and original.shape:
        rows = slice(min(tuned.shape[0], original.shape[0]))
        tuned, original = tuned.sliced(rows), original.sliced(rows)
    return Match(tuned, original)


def _term(triple: Triple, sums: Projection) -> Term:
    term = Term(sums, max(triple.count / sums.count, 1.0), is_b_quantised=rounding.is_quantised(triple.b))
    if isinstance(triple.a.tensor, MergedTensor):
        return term
    false_change = sum(quantisation_error(each) ** 2 for each in (triple.base, triple.a)) * sums.ww
    # A value lies anywhere in its binade, which makes the mean squared error about eps² / 24 of its own square.
    dtype = short_float(triple.a)
    own_rounding = float(ml_dtypes.finfo(dtype.numpy).eps) ** 2 / 24 * sums.ww if dtype else 0.0
    if dtype and triple.base.tensor.full.dtype.numpy.itemsize > dtype.numpy.itemsize:
        # A's cast is part of its difference from the base, and a cast of the base would share it.
        return replace(term, false_change=false_change + own_rounding)
    return replace(term, false_change=false_change, own_rounding=own_rounding)


def quantisation_error(operand: Operand) -> float:
    """A generous relative error for the bits that it spends on each value, scales included."""
    if not rounding.is_quantised(operand):
        return 0.0
    bits = 8 * operand.tensor.nbytes / max(operand.tensor.count, 1)
    return max(float(_ERROR_AT_NO_BITS * 2**-bits), _FP8_ERROR if operand.tensor.weight and bits < 9 else 0.0)
