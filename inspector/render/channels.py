"""Statistics for each row, column, head or expert, as text and as JSON."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from inspector.core import words
from inspector.operations.channels.result import FIGURES, Channels, Outlier
from inspector.render import text
from inspector.render.documents import Document, plain

if TYPE_CHECKING:
    from inspector.operations.closer.tokens import TokenRows

HEADINGS = ("norm", "× median", "largest", "× median", "mean", "std")
_ALL_LISTED = 16


def cells(result: Channels, each: Outlier) -> list[str]:
    l2, max_abs, mean, std = (getattr(result, figure).item(each.index) for figure in FIGURES)
    figures = ((l2, 4), (each.l2_ratio, 3), (max_abs, 4), (each.max_abs_ratio, 3), (mean, 3), (std, 4))
    return [words.number(None if np.isnan(value) else value, digits) for value, digits in figures]


def fault(each: Outlier) -> str:
    return f"{each.not_finite:,} NaN or Inf" if each.not_finite else ""


def token(result: Channels, number: int, tokens: "TokenRows | None") -> str:
    """Nothing unless that channel is a row of `tokens`."""
    row = result.division.first_index(number)
    return tokens[row].label if tokens and row is not None else ""


def lines(result: Channels, tokens: "TokenRows | None" = None) -> Iterator[str]:
    def row(each: Outlier) -> list[str]:
        remarks = filter(None, (fault(each), token(result, each.index, tokens)))
        return [each.label, *cells(result, each), f"[{each.where}]", "  ".join(remarks)]

    highest = result.outliers(_ALL_LISTED if len(result) <= _ALL_LISTED else 8)
    listed = {each.index for each in highest}
    rows = [["", *HEADINGS, "slice", ""], *map(row, highest)]
    if weakest := [each for each in reversed(result.weakest()) if each.index not in listed]:
        rows += [["…", *[""] * (len(rows[0]) - 1)], *map(row, weakest)]
    order = "those furthest above the median" + (", then the weakest" if weakest else " first")
    yield f"{words.plural(len(result), result.per)}: {order}"
    yield from text.table(rows, right=range(1, 1 + len(HEADINGS)), indent="  ")


def document(result: Channels) -> Document:
    """A figure that has too few finite values is null, as in `stats`."""
    figures = {name: getattr(result, name) for name in FIGURES}
    fields = {
        "by": result.per,
        "axes": list(result.division.axes),
        **{
            name: values.tolist()
            if np.isfinite(values).all()
            else plain(np.where(np.isnan(values), np.array(None), values))
            for name, values in figures.items()
        },
        "not_finite": result.not_finite.tolist(),
        "outliers": plain(result.outliers()),
        "weakest": plain(result.weakest()),
    }
    if heads := result.division.heads:
        first = result.division.indices.axes[result.division.axes[0]].start
        fields["heads"] = [
            {"role": head.role, "number": head.number, "start": first + span.start, "stop": first + span.stop}
            for head, span in heads
        ]
    return {"per": fields}
