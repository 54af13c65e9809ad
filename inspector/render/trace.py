"""A comparison of traces as figures, tables, text and JSON."""

from collections.abc import Iterator

from inspector.core import words
from inspector.core.manifest import Table
from inspector.operations.check.result import sentence_of_checked
from inspector.operations.trace.comparison import TraceDiff
from inspector.operations.trace.outputs import TOP
from inspector.operations.trace.provenance import Borrowing
from inspector.operations.trace.steps import Step
from inspector.render import text
from inspector.render.documents import Document, plain


def tone(result: TraceDiff) -> str:
    if result.differs:
        return "error"
    return "warning" if any(finding.severity == "warning" for finding in result.findings) else "good"


def coverage(result: TraceDiff) -> str:
    return sentence_of_checked(result.checked)


def figures(result: TraceDiff) -> list[tuple[str, str]]:
    counts = " and ".join("?" if count is None else str(count) for count in result.token_counts)
    rows = [("tokens", counts + {True: ", equal", False: ", different", None: ""}[result.tokens_match])]
    if ends := result.outputs:
        rows += [("NMSE", words.number(ends.nmse, 3)), ("largest difference", words.number(ends.max_abs, 3))]
        rows += [("cosine", words.number(ends.cosine, 7))]
        if ends.kl is not None:
            rows += [("NMSE without the common shift", words.number(ends.centred_nmse, 3))]
            rows += [("KL divergence", words.number(ends.kl, 3)), ("top token", "same" if ends.top_1 else "different")]
            rows += [(f"top {TOP} shared", words.percent(ends.top_k))]
    return rows


def by_depth(result: TraceDiff) -> Table:
    worst: dict[object, Step] = {}
    for step in result.steps:
        place = step.name if step.layer is None else step.layer
        worst[place] = max(worst.get(place, step), step, key=lambda each: each.error)
    rows = [(step.layer, step.error, step.name, step.node) for step in worst.values()]
    return Table("depth", "Largest error in each layer", ("layer", "rel_error", "step", "node"), rows)


def errors(result: TraceDiff) -> dict[str, float]:
    return {step.name: step.error for step in result.steps}


def lines(result: TraceDiff) -> Iterator[str]:
    yield from repr(result).split("\n")
    yield ""
    yield from text.table(figures(result), indent="  ")
    if result.steps:
        yield ""
        yield from text.section(by_depth(result))
    yield ""
    yield words.printable(coverage(result))


def of_borrowing(borrowing: Borrowing) -> Iterator[str]:
    if borrowing.faults:
        yield (
            f"{borrowing.source} differs from the model by more than rounding, in {words.some(borrowing.faults)}. "
            "`trace compare` will report that, and `diff` says how."
        )
    if borrowing.kept:
        yield f"The model's own values were kept for {words.some(borrowing.kept)}, whose transform cannot be undone."


def document(result: TraceDiff) -> Document:
    fields = ("verdict", "differs", "undecided", "tokens_match", "token_counts", "token_mismatches", "nmse", "outputs")
    return {
        name: plain(getattr(result, name))
        for name in (*fields, "first_divergence", "compared", "checked", "findings", "steps")
    }
