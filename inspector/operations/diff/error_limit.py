"""The user's own limit on a pair's relative error."""

import math
from collections.abc import Sequence
from dataclasses import replace

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.errors import UsageError
from inspector.operations.diff.result import Pair

MAX_ERROR = Rule(
    "max-error",
    "error",
    "values",
    "A pair that would pass as rounded has a larger relative error than the largest that you allowed.",
    "Its type is too coarse for the limit.",
    "Store it in a finer type, or raise the limit.",
)


def parse(limit: object) -> float | None:
    if limit is None or limit == "":
        return None
    try:
        number = float(str(limit))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(
            f"Cannot use `{limit}` as the largest error. Give a relative error of 0 or more, such as 0.01."
        )
    return number


def apply(limit: float, pairs: Sequence[Pair], findings: Sequence[Finding]) -> tuple[list[Pair], list[Finding]]:
    """`findings` are those about the pairs' values. One that concerns only tolerated pairs goes."""
    pairs = [
        replace(pair, tolerated=True)
        if pair.verdict == "changed" and pair.rel_error is not None and pair.rel_error <= limit
        else pair
        for pair in pairs
    ]
    tolerated = {pair.a for pair in pairs if pair.tolerated} - {pair.a for pair in pairs if pair.differs}
    kept = [each for each in findings if not tolerated.issuperset((each.tensor, *each.others))]
    for pair in pairs:
        if pair.verdict == "rounded" and (pair.rel_error or 0) > limit:
            error = words.number(pair.rel_error, 3)
            fact = f"{pair.label} has a relative error of {error} in {pair.dtype_b}, above {words.number(limit)}."
            kept.append(MAX_ERROR.found(fact, pair.a))
    return pairs, kept
