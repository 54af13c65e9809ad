"""Token tables of different lengths: which rows are tokens, and what the others hold."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import windows, words
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.views import as_float64
from inspector.errors import BudgetError, FormatError
from inspector.models import anatomy
from inspector.models.text import vocabulary
from inspector.models.text.tokenizer import quoted
from inspector.operations.diff.operand import Match, Operand

TOKENS_CUT = Rule(
    "tokens-cut",
    "error",
    "values",
    "B's embedding or head lacks rows that are tokens in A. A warning for markers that B's tokenizer has dropped too.",
    "Those tokens can be neither read nor written.",
    "Convert it again with the whole vocabulary.",
)
TOKEN_ROWS_ADDED = Rule(
    "token-rows-added",
    "warning",
    "values",
    "B's embedding or head has rows for tokens that A lacks.",
    "There is nothing to compare them with.",
)
BAD_PADDING = Rule(
    "bad-padding",
    "error",
    "values",
    "Rows that only B's embedding or head has are not finite, or far larger than the others.",
    "A head scores every row, so these spoil or win each prediction.",
    "Fill them with zeros.",
)
PADDED_VOCABULARY = Rule(
    "padded-vocabulary",
    "note",
    "values",
    "One side's embedding or head has rows past the last token. A warning if they could not be read.",
    "No text leads to them, so only the common rows are compared.",
)

_MOST_ROWS, _LARGEST_SHARE = 2048, 0.4
_USUAL_ROWS, _FAR_LARGER = 256, 10
_MARKER = re.compile(r"<.*>|\[.*\]")
_HEAD_BIAS = re.compile(r"(lm_head|predictions|decoder|^output|vocab_projector)\.bias$")


def trim(match: Match, checkpoints: Sequence[Checkpoint]) -> tuple[Match, list[Finding]]:
    """Both cut to their common rows, where they are token tables that differ in nothing else."""
    a, b = match.a, match.b
    if not a.shape or len(a.shape) != len(b.shape) or a.shape[1:] != b.shape[1:] or a.shape == b.shape:
        return match, []
    rows, most = sorted((a.shape[0], b.shape[0]))
    if not any(map(_has_token_rows, (a, b))) or most - rows > min(_MOST_ROWS, _LARGEST_SHARE * most):
        return match, []
    findings = list(_Surplus(match, checkpoints).findings())
    a, b = (each.sliced(slice(rows), f"padded vocabulary: the first {rows:,} of {most:,} rows") for each in (a, b))
    return replace(match, a=a, b=b), findings


def _has_token_rows(operand: Operand) -> bool:
    return anatomy.is_token_table(operand.tensor.info) or (
        len(operand.shape) == 1 and bool(_HEAD_BIAS.search(operand.name))
    )


class _Surplus:
    """The rows that only one side has."""

    def __init__(self, match: Match, checkpoints: Sequence[Checkpoint]) -> None:
        self._name = match.a.name
        self._is_added = match.b.shape[0] > match.a.shape[0]
        shorter, self._longer = (match.a, match.b) if self._is_added else (match.b, match.a)
        self._rows = range(shorter.shape[0], self._longer.shape[0])
        self._long_side, self._short_side = checkpoints[::-1] if self._is_added else checkpoints
        self._span = f"{self._rows.start}:{self._rows.stop}"
        self._subject = f"{self._name} has {len(self._rows):,} rows {'more' if self._is_added else 'fewer'} in B"

    def findings(self) -> Iterator[Finding]:
        job = self._long_side.job
        try:
            largest = _largest(self._longer, self._rows, job)
            if self._is_added and largest:
                yield from self._of_values(largest, job)
        except (BudgetError, FormatError):
            largest = None
        long_texts, short_texts = _texts(self._long_side), _texts(self._short_side)
        texts = long_texts or short_texts
        tokens = [row for row in self._rows if row in texts]
        # A shorter side's own tokenizer cannot vouch for rows that were cut along with its tokens.
        is_vouched_for = bool(long_texts) or (bool(short_texts) and self._is_added)
        if tokens:
            yield self._of_tokens(tokens, texts, short_texts)
        elif largest is None:
            message = f"{self._subject} ({self._span}), which could not be read."
            yield PADDED_VOCABULARY.found(message, self._name, severity="warning")
        elif is_vouched_for or not largest or self._is_past_the_config():
            held = f"values up to {words.number(largest, 3)}" if largest else "zeros"
            yield PADDED_VOCABULARY.found(f"{self._subject} ({self._span}): padding that holds {held}.", self._name)
        else:
            message = f"{self._subject} ({self._span}). They hold values, and nothing shows them to be padding."
            yield (TOKEN_ROWS_ADDED if self._is_added else TOKENS_CUT).found(message, self._name)

    def _is_past_the_config(self) -> bool:
        config = anatomy.settings(self._long_side)
        inner = config.get("text_config")
        size = anatomy.number(inner if isinstance(inner, dict) else config, "vocab_size")
        return size is not None and size <= self._rows.start

    def _of_values(self, largest: float, job: Job) -> Iterator[Finding]:
        if not np.isfinite(largest):
            yield BAD_PADDING.found(f"{self._subject} ({self._span}), which hold NaN or infinity.", self._name)
            return
        usual = _largest(self._longer, range(max(self._rows.start - _USUAL_ROWS, 0), self._rows.start), job)
        # A large negative bias is how padding is kept from being chosen.
        if len(self._longer.shape) == 2 and usual and largest > _FAR_LARGER * usual:
            sizes = f"values up to {words.number(largest, 3)}, against {words.number(usual, 3)} in the rows before"
            yield BAD_PADDING.found(f"{self._subject} ({self._span}), with {sizes}.", self._name)

    def _of_tokens(self, tokens: Sequence[int], texts: Mapping[int, str], short_texts: Mapping[int, str]) -> Finding:
        shown = words.some([f"{quoted(texts[token])} ({token})" for token in tokens])
        message = f"{self._subject}, among them those of {words.plural(len(tokens), 'token')}: {shown}."
        if self._is_added:
            return TOKEN_ROWS_ADDED.found(message, self._name)
        are_dropped = short_texts and all(_MARKER.fullmatch(texts[each]) and each not in short_texts for each in tokens)
        return TOKENS_CUT.found(message, self._name, self._span, severity="warning" if are_dropped else None)


def _texts(checkpoint: Checkpoint) -> Mapping[int, str]:
    with suppress(BudgetError):
        if known := vocabulary.load(checkpoint):
            return known.texts
    return {}


def _largest(operand: Operand, rows: range, job: Job) -> float:
    """NaN if any value is."""
    whole, pace = (rows, *map(range, operand.shape[1:])), operand.values.pace()
    parts = windows.split(whole, pace.chunk_values, pace.order)
    return float(np.max([0, *(np.abs(as_float64(operand.values.read(each, job))).max(initial=0) for each in parts)]))
