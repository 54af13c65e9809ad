"""What the tabs that work on the whole model have in common."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import gradio as gr

from inspector.atomic import atomic_write
from inspector.errors import UsageError
from inspector.export import file_name
from inspector.job import Job
from inspector.manifest import Table
from inspector.names import natural_key
from inspector.render import facts, sections
from inspector.render.html import render
from inspector.reports import Report
from inspector.web.page import BLANK, Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.uploads import receive
from inspector.web.visitor import Visitor

_PAGE = 25
MakeReport = Callable[[Visitor, Job], tuple[str, Report]]
"""Gives the report, and the stem of its file name."""


def download_buttons(page: Page, suffixes: tuple[str, ...], make: MakeReport, where: Callable[[], gr.HTML]) -> None:
    def download(suffix: str, visitor: Visitor) -> Task:
        def work(job: Job) -> Iterator[Updates]:
            yield {where(): BLANK}
            stem, report = make(visitor, job)
            content = report.content(suffix)
            with atomic_write(path := visitor.new_export(file_name(stem, suffix=suffix), len(content))) as file:
                file.write(content)
            yield page.deliver(visitor, path, where())

        command = facts.job_command(
            "report", [visitor.opened and visitor.opened.typed], None, "--stats", "-o", f"report{suffix}"
        )
        return Task("export", work, lambda error: {where(): notice(error)}, command=command)

    for suffix in suffixes:
        button = gr.Button(f"Download {suffix[1:].upper()}", size="md", scale=0, min_width=145)
        page.on([button.click], partial(download, suffix))


def source_boxes(page: Page, name: str, *hints: str) -> list[gr.Textbox]:
    """For A and for B: a source to type, or to fill by uploading."""
    boxes = []
    for side, hint in zip("ab", hints, strict=True):
        with gr.Row(elem_classes="inline"):
            boxes.append(box := page.search_box(f"{name}-{side}", hint))
            upload = gr.UploadButton(f"Upload {side.upper()}", file_count="multiple", size="md", scale=0, min_width=100)
        page.on([upload.upload], lambda visitor, paths, box=box: {box: receive(visitor, paths)}, [upload])
    return boxes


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
