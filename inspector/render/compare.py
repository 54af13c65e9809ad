"""A comparison as tables, as text and as JSON."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from inspector.core import names, words
from inspector.core.manifest import Table
from inspector.operations.check.result import sentence_of_checked
from inspector.operations.diff.result import Diff, Pair
from inspector.render import text
from inspector.render.check import judgement
from inspector.render.documents import Document, plain

_METRICS = ("rel_error", "cosine", "max_abs", "rmse", "changed", "coverage")
_MOST_CHANGED = 10


def tone(result: Diff) -> str:
    if result.count("error"):
        return "error"
    if result.differs or result.unchecked:
        return "warning"
    return "good" if result.coverage == 1 and not result.accepted_faults else "note"


def linked(result: Diff) -> set[str]:
    return {pair.a for pair in result.pairs}


def _error(pair: Pair) -> float:
    return math.inf if pair.verdict == "broken" and pair.cause in ("shape", "non-finite") else pair.rel_error or 0


def errors(result: Diff) -> dict[str, float]:
    """By A's names; of the parts of one tensor, the worst."""
    return {
        pair.a: math.inf if pair.rel_error is None else _error(pair)
        for pair in sorted(result.pairs, key=_error)
        if pair.verdict
    }


def _worst_first(pairs: Iterable[Pair]) -> list[Pair]:
    return sorted(pairs, key=lambda pair: (pair.verdict != "broken", -_error(pair)))


def table(result: Diff) -> Table:
    rows: list[Sequence[object]] = [(name, None, None, "only in A", *[None] * 8) for name in result.only_a]
    rows += [("", name, None, "only in B", *[None] * 8) for name in result.only_b]
    for pair in _worst_first(result.pairs):
        figures = (getattr(pair, name) for name in _METRICS)
        rows.append((pair.a, pair.b, pair.part, pair.standing, pair.cause, *figures, pair.transform))
    return Table("pairs", "Pairs", ("a", "b", "part", "verdict", "cause", *_METRICS, "transform"), rows)


def extras(result: Diff) -> list[Table]:
    """The tables that have something to say besides the pairs."""
    frozen = names.series(pair.a for pair in result.pairs if pair.verdict == "identical" and pair.coverage == 1)
    transforms = Counter(step for pair in result.pairs for step in (pair.transform or "").split("; ") if step)
    is_tuned = any(pair.verdict == "changed" for pair in result.pairs)
    tables = [
        Table("transforms", "Known transforms, undone", ("transform", "count"), transforms.most_common()),
        Table(
            "frozen",
            "Frozen tensors",
            ("name", "count"),
            [(each.label, len(each.members)) for each in frozen if is_tuned],
        ),
        Table(
            "singular",
            "Leading singular values of the delta",
            ("name", "values"),
            [(p.label, p.singular_values) for p in result.pairs if p.singular_values],
        ),
        Table(
            "config", "Config differences", ("key", "a", "b"), [(each.key, each.a, each.b) for each in result.config]
        ),
    ]
    return [each for each in tables if each.rows]


def largest_changes(result: Diff) -> list[str]:
    """Changed pairs have no findings to name them."""
    changed = _worst_first(pair for pair in result.pairs if pair.verdict == "changed" and pair.differs)
    lines = [f"Changed: {pair.label}, by a relative {words.number(pair.rel_error, 3)}" for pair in changed]
    more = len(lines) - _MOST_CHANGED
    return lines[:_MOST_CHANGED] + ([f"And {words.plural(more, 'more changed pair')}"] if more > 0 else [])


def lines(result: Diff) -> Iterator[str]:
    yield from repr(result).split("\n")
    worst = _worst_first(pair for pair in result.pairs if pair.verdict not in (None, "identical"))
    rows = [
        (pair.label, pair.standing, pair.rel_error, pair.cosine, pair.max_abs, pair.dtype_b)
        for pair in worst[:_MOST_CHANGED]
    ]
    ranked = Table(
        "worst", "Largest differences", ("name", "verdict", "rel_error", "cosine", "max_abs", "B's type"), rows
    )
    for each in [ranked, *extras(result)] if rows else extras(result):
        yield ""
        yield from text.section(each, 40, "--json")
    yield ""
    yield f"Read {words.size(result.bytes_read)} from A = {result.a} and B = {result.b}"
    yield sentence_of_checked(result.checked)


def document(result: Diff) -> Document:
    fields = (
        "differs",
        "rel_error",
        "coverage",
        "findings",
        "only_a",
        "only_b",
        "expected",
        "config",
        "template_diff",
        "pairs",
    )
    return judgement(result) | {name: plain(getattr(result, name)) for name in fields}
