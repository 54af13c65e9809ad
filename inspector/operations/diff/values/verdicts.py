"""From a pair's sums to its verdict and figures."""

import math
from dataclasses import replace

from inspector.core.findings import Finding
from inspector.core.job import Job
from inspector.engine.sweep import UNREADABLE_TENSOR
from inspector.errors import FormatError, InspectorError
from inspector.operations.diff.operand import Match
from inspector.operations.diff.result import Pair, Verdict
from inspector.operations.diff.values import diagnosis, rounding
from inspector.operations.diff.values.measure import Sums


def judge(match: Match, sums: Sums | InspectorError | None, job: Job) -> tuple[Pair, Finding | None]:
    """Finding a cause may read a little more."""
    try:
        if isinstance(sums, InspectorError):
            raise FormatError(str(sums))
        if match.a.shape != match.b.shape:
            return broken(match, None, diagnosis.of_shapes(match, job))
        if sums is None or (match.a.count and not sums.count):
            return pair_of(match, None), None
        if not sums.unlike and (not sums.changed or rounding.explains(match, sums)):
            return pair_of(match, "rounded" if sums.changed else "identical", sums), None
        if cause := diagnosis.of_values(match, sums, job):
            return broken(match, sums, cause)
        return pair_of(match, "changed", sums), None
    except FormatError as error:
        return pair_of(match, None), UNREADABLE_TENSOR.found(str(error), match.a.name)
    finally:
        for tensor in match.tensors:
            tensor.forget()


def known_identical(match: Match) -> Pair:
    pair = pair_of(match, "identical")
    return replace(pair, rel_error=0.0, cosine=1.0, max_abs=0.0, rmse=0.0, changed=0.0, coverage=1.0)


def broken(match: Match, sums: Sums | None, cause: diagnosis.Cause) -> tuple[Pair, Finding]:
    pair = pair_of(match, "broken", sums)
    other = f" (B's {pair.b})" if pair.b != pair.a else ""
    # A region is in the pair's layout, which is the tensor's own only if A was neither cut nor turned.
    as_stored = match.a.values is match.a.tensor.full
    finding = cause.rule.found(f"{pair.label}{other} {cause.text}", pair.a, cause.region if as_stored else None)
    details = replace(pair, cause=cause.rule.code, constant=cause.constant, region=cause.region, partner=cause.partner)
    return details, finding


def pair_of(match: Match, verdict: Verdict | None, sums: Sums | None = None) -> Pair:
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
