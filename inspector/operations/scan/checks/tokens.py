"""Rows of the embedding or the output head that training never reached."""

from collections.abc import Iterator

from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.operations.scan.checks.emptiness import is_zero
from inspector.operations.scan.evidence import Evidence

UNTRAINED_ROWS = Rule(
    "untrained-rows",
    "warning",
    "values",
    "Embedding or head rows whose largest value is under 1 % of the usual.",
    "Their tokens were never trained.",
    "Using these tokens gives garbage, and NaN gradients in training. Set the rows to the mean of the others, "
    "and train them.",
)
PADDING_ROWS = Rule(
    "padding-rows",
    "note",
    "values",
    "Such rows for the padding token, past the vocabulary, or for tokens marked unused or reserved.",
    "They are never read.",
)

_NAMED = 6


def untrained_rows(evidence: Evidence) -> Iterator[Finding]:
    for info, profile in evidence.matrices:
        if not profile.faint_rows or is_zero(profile) or info.name in evidence.aliases:
            continue
        faint = [token for start, stop in profile.faint_rows for token in range(start, stop)]
        vocabulary, rows = evidence.vocabulary(), info.shape[0]
        if vocabulary:
            spare = set(filter(vocabulary.is_spare, faint))
        else:
            # With no tokenizer to ask: a tail that rounds the table up, and a lone row where padding tokens go.
            start, stop = profile.faint_rows[-1]
            rounded_up = (stop == rows or profile.coverage < 1) and rows % 64 == 0 and start > 0.9 * rows
            spare = set(range(start, stop) if rounded_up else ())
            spare |= {first for first, last in profile.faint_rows if first < 2 and last - first == 1}
        spare |= {token for token in faint if token == evidence.config.get("pad_token_id")}
        if used := [token for token in faint if token not in spare]:
            named = (f"{each} {vocabulary.texts[each][:40]!r}" if vocabulary else str(each) for each in used[:_NAMED])
            more = f", … (ids {names.spans(used)})" if len(used) > _NAMED else ""
            count = words.plural(len(used), "untrained row")
            message = f"{info.name} has {count}, zero or nearly so: token {', '.join(named)}{more}."
            yield UNTRAINED_ROWS.found(message, info.name, f"{max(used[0] - 2, 0)}:{used[0] + 10}")
        if spare:
            count = words.plural(len(spare), "untrained row")
            message = f"{info.name} has {count} for padding or unused tokens (ids {names.spans(spare)})."
            yield PADDING_ROWS.found(message, info.name, f"{max(min(spare) - 2, 0)}:{min(spare) + 10}")
