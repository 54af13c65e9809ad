"""Singular values, quantisation loss and tokens: as text, as JSON, and as what their templates draw."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.models.text.token_texts import Token
from inspector.operations.closer.look import Closer
from inspector.operations.closer.loss import Loss, QuantisationLoss
from inspector.operations.closer.spectrum import Spectrum
from inspector.operations.closer.tokens import TokenRows, rows_of
from inspector.operations.show import Corner
from inspector.render import documents, text
from inspector.stats.heatmap import MOST_CELLS

LOSS_COLUMNS = ("Format", "Bits", "Relative error", "Largest error", "Zeroed")
_BAR = 32


def document(result: Closer) -> documents.Document:
    return {key: value for key, value in documents.plain(result).items() if value is not None}


def lines(result: Closer, corner: Corner | None) -> Iterator[str]:
    """`corner` holds the first values of the first rows, if those are tokens."""
    if result.tokens and corner and corner.values.size:
        yield from ("", "Tokens")
        yield from _token_lines(result.tokens, corner)
    if result.nearest is not None:
        yield from ("", "Nearest tokens, by cosine")
        rows = [(f"[{each.id}]", f"{each.cosine:.4f}", each.label) for each in result.nearest]
        yield from text.table(rows, right={1}, indent="  ")
    if result.spectrum:
        yield from ("", *_spectrum_lines(result.spectrum))
    if result.quantisation_loss:
        yield from ("", *_loss_lines(result.quantisation_loss))


def _token_lines(tokens: Sequence[Token], corner: Corner) -> Iterator[str]:
    """The label comes last, where wide characters cannot push the columns apart."""
    values = corner.values.tolist()
    values = [row[:4] for row in values] if len(values) > 1 else [[]] * min(len(tokens), len(values[0]))
    rows = [
        (f"[{token.id}]", *(words.number(value, 4) for value in row), token.label)
        for token, row in zip(tokens, values, strict=False)
    ]
    return text.table(rows, right=range(1, len(rows[0]) - 1), indent="  ")


def _spectrum_lines(result: Spectrum) -> Iterator[str]:
    yield f"Singular values {_spectrum_caption(result)}"
    top = result.singular_values[0]
    rows = [
        (str(number), _singular_value(value, result), "█" * round(_BAR * _share(value, top)))
        for number, value in enumerate(result.singular_values, 1)
    ]
    yield from text.table(rows, right={0, 1}, indent="  ")
    yield "  " + " · ".join(map(" ".join, _spectrum_figures(result)))


def _loss_lines(result: QuantisationLoss) -> Iterator[str]:
    yield f"What it would lose, along {result.along} of {result.length:,}"
    rows = [(*loss_cells(each), each.problem or "") for each in result.formats]
    yield from text.table([(*LOSS_COLUMNS, ""), *rows], right=range(1, 5), indent="  ")
    if result.kurtosis is not None:
        yield f"  Kurtosis {words.number(result.kurtosis, 3)}: a normal distribution has 3, and heavy tails have more."
    yield from (f"  {note}" for note in result.notes)


def _spectrum_caption(result: Spectrum) -> str:
    rows, columns = result.matrix
    return f"of a {rows:,} × {columns:,} matrix, {'approximate' if result.approximate else 'exact'}"


def _singular_value(value: float, result: Spectrum) -> str:
    return words.number(value, 4 if result.approximate else 6)


def _spectrum_figures(result: Spectrum) -> list[tuple[str, str]]:
    return [
        ("Stable rank", f"{words.number(result.stable_rank, 4)} of {min(result.matrix):,}"),
        (f"Squared norm in these {len(result.singular_values):,}", words.percent(result.energy)),
    ]


def loss_cells(loss: Loss) -> tuple[str, ...]:
    figures = words.percent(loss.rel_error), words.number(loss.max_abs_error, 3), words.percent(loss.zeroed)
    return loss.label, f"{loss.bits:.2f}", *figures


@dataclass(frozen=True)
class Chart:
    caption: str
    top: float
    bars: list[tuple[float, str]]
    """Each height in percent of the largest, and the value in words."""
    figures: list[tuple[str, str]]


def chart(result: Spectrum) -> Chart:
    """A value above zero stays visible."""
    top = result.singular_values[0]
    bars = [
        (round(max(100 * _share(value, top), 1), 1) if value else 0, _singular_value(value, result))
        for value in result.singular_values
    ]
    return Chart(_spectrum_caption(result), top, bars, _spectrum_figures(result))


def _share(value: float, top: float) -> float:
    return value / top if value < top else float(top > 0)


def labels_for_the_heatmap(rows: TokenRows, tensor: Tensor) -> str:
    """JSON with the label of each row at which a cell can begin or end, whether the rows run down or across."""
    shown = rows_of(tensor)
    pool = max(-(-len(shown) // MOST_CELLS), 1)
    return json.dumps({row: rows[row].label for row in (*shown[::pool], *shown[pool - 1 :: pool], *shown[-1:])})
