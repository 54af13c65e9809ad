"""A comparison as tables, as text and as JSON."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from inspector.core import names, words
from inspector.core.findings import Finding
from inspector.core.manifest import Table
from inspector.operations.check.result import sentence_of_checked
from inspector.operations.diff.result import Diff, Pair
from inspector.render import survival, text
from inspector.render.check import judgement
from inspector.render.documents import Document, plain
from inspector.render.sections import Text

_METRICS = ("rel_error", "cosine", "max_abs", "rmse", "changed", "coverage")
_FURTHER = ("partner", "region", "survival", "survival_margin", "carried")
_MOST_CHANGED, _MOST_TEMPLATE_LINES = 10, 60


def tone(result: Diff) -> str:
    if result.count("error"):
        return "error"
    if result.differs or result.unchecked or result.count("warning"):
        return "warning"
    is_qualified = result.accepted_faults or result.reservations or any(pair.tolerated for pair in result.pairs)
    return "good" if result.coverage == 1 and not is_qualified else "note"


def tone_of_pair(pair: Pair) -> str:
    if pair.verdict is None or pair.accepted or pair.tolerated:
        return "note"
    return {"broken": "error", "changed": "warning"}.get(pair.verdict, "good")


def options(base: str, weights_only: bool, max_error: str) -> list[str]:
    """As the command line spells them."""
    valued = [f"--{name}={value}" for name, value in (("base", base), ("max-error", max_error)) if value]
    return [*valued, "--weights-only"] if weights_only else valued


def sides(result: Diff) -> list[str]:
    return [f"{label} = {source}" for label, source in zip(("A", "B", "base"), result.sources.values(), strict=False)]


def hint(result: Diff) -> str:
    """How to use a base that A names."""
    if not result.suggested_base or result.unchecked:
        return ""
    return (
        f"A names {result.suggested_base} as its base. Rounding can hide a fine-tune: to see whether B carries it, "
        f"add --base {result.suggested_base}"
    )


def template_lines(result: Diff) -> list[tuple[str, str]]:
    """Each line of the templates' diff, after its kind: `added`, `removed`, `place` or `same`."""
    kinds = (("+++", "place"), ("---", "place"), ("@@", "place"), ("+", "added"), ("-", "removed"))
    return [
        (
            next((kind for start, kind in kinds if line.startswith(start) and (number < 2 or len(start) < 3)), "same"),
            line,
        )
        for number, line in enumerate(result.template_diff.splitlines())
    ]


def region(pair: Pair) -> str:
    return f"[{(pair.region or '').strip('[]')}]"


def findings_in_app(result: Diff) -> list[Finding]:
    """The page has a box where the command line has an option."""

    def reworded(message: str) -> str:
        message = re.sub(r"give the base: --base \S+(?=\. )", "enter its base above", message)
        return message.replace("compare with --weights-only", "tick Weights only")

    return [replace(each, message=reworded(each.message)) for each in result.findings]


def place(pair: Pair) -> str | None:
    """Where a fault lies, or whose values a swapped tensor holds."""
    said = [f"holds {pair.partner}" if pair.partner else "", f"at {region(pair)}" if pair.region else ""]
    return ", ".join(filter(None, said)) or None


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
    """Further columns come only where a pair has something to put there."""
    further = [name for name in _FURTHER if any(getattr(pair, name) is not None for pair in result.pairs)]
    fields = ("cause", *_METRICS, "transform", *further)
    rows: list[Sequence[object]] = [(name, None, None, "only in A", *[None] * len(fields)) for name in result.only_a]
    rows += [("", name, None, "only in B", *[None] * len(fields)) for name in result.only_b]
    for pair in _worst_first(result.pairs):
        rows.append((pair.a, pair.b, pair.part, pair.standing, *(getattr(pair, name) for name in fields)))
    return Table("pairs", "Pairs", ("a", "b", "part", "verdict", *fields), rows)


def places(result: Diff) -> Table:
    rows = [(pair.label, pair.cause, said) for pair in _worst_first(result.pairs) if (said := place(pair))]
    return Table("places", "Where the faults lie", ("name", "cause", "place"), rows)


def settings(result: Diff) -> Table:
    rows = [
        (each.key, *("not set" if value is None else value for value in (each.a, each.b))) for each in result.config
    ]
    return Table("config", "Config differences", ("key", "a", "b"), rows)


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
    for each in [survival.table(result), ranked, places(result), *extras(result), settings(result)]:
        if each.rows:
            yield ""
            yield from text.section(each, 40, "--json")
    if result.template_diff:
        yield ""
        yield from text.section(Text("template", "Chat template", result.template_diff), _MOST_TEMPLATE_LINES, "--json")
    yield ""
    yield f"Read {words.size(result.bytes_read)} from {words.listed(sides(result))}"
    yield sentence_of_checked(result.checked)
    yield from filter(None, [hint(result)])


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
        "max_error",
        "suggested_base",
        "pairs",
    )
    return judgement(result) | survival.fields(result) | {name: plain(getattr(result, name)) for name in fields}
