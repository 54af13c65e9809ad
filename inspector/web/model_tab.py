"""What the tabs that work on the whole model have in common."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gradio as gr

from inspector.core.manifest import Table
from inspector.core.names import natural_key
from inspector.errors import UsageError
from inspector.render import sections
from inspector.render.html import render
from inspector.web.page import Page
from inspector.web.runner import Updates
from inspector.web.uploads import upload_button
from inspector.web.visitor import Visitor

_PAGE = 25


def source_boxes(
    page: Page,
    name: str,
    hints: tuple[str, str],
    command: Callable[[Mapping[str, str]], str],
    where: Callable[[], gr.HTML],
) -> list[gr.Textbox]:
    """For A and for B: a source to type, or to fill by uploading. `command` is made from the boxes' texts."""

    def source_box(side: str, hint: str) -> gr.Textbox:
        def received(visitor: Visitor, source: str) -> Updates:
            return page.fill_boxes(visitor, {box: source})

        def command_with(visitor: Visitor, source: str) -> str:
            return command(visitor.typed | {f"{name}-{side}": source})

        with gr.Row(elem_classes="inline"):
            box = page.box(f"{name}-{side}", hint, remember=True)
            upload_button(page, f"{name}-upload-{side}", f"Upload {side.upper()}", received, command_with, where)
        return box

    return list(map(source_box, "ab", hints))


def require_both(a: str, b: str) -> None:
    if not a or not b:
        raise UsageError(f"A comparison needs two sources. Enter or upload {'B' if a else 'A'}.")


def ranked(table: Table, place: Any, prefix: str, action: str) -> str:
    """One page of `table`. `place` is the column to sort by, if any, whether to descend, and the page's number."""
    column, descending, number = place
    if column not in (None, *table.columns):
        raise UsageError("The page sent something unexpected. Reload it.")

    def key(row: Sequence[Any]) -> Any:
        value = row[table.columns.index(column)]
        if not sections.is_numeric(column):
            return natural_key(sections.cell(column, value))
        return -1.0 if value is None else math.inf if math.isnan(value) else abs(value)

    pages = max(-(-len(table.rows) // _PAGE), 1)
    number = min(max(int(number), 0), pages - 1)
    rows = sorted(table.rows, key=key, reverse=bool(descending)) if column else table.rows
    cells = [(row[0], list(map(sections.cell, table.columns, row))) for row in rows[number * _PAGE :][:_PAGE]]
    return render("common", "ranked", table, cells, (column, bool(descending)), number, pages, prefix, action)
