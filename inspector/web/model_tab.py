"""What the tabs that work on the whole model have in common."""

from collections.abc import Callable, Iterator
from functools import partial

import gradio as gr

from inspector.export import file_name
from inspector.job import Job
from inspector.reports import Report
from inspector.web.page import BLANK, Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor

MakeReport = Callable[[Visitor, Job], tuple[str, Report]]
"""Gives the report, and the stem of its file name."""


def download_buttons(page: Page, suffixes: tuple[str, ...], make: MakeReport, where: Callable[[], gr.HTML]) -> None:
    def download(suffix: str, visitor: Visitor) -> Task:
        def work(job: Job) -> Iterator[Updates]:
            yield {where(): BLANK}
            stem, report = make(visitor, job)
            yield page.deliver(report.write(visitor.exports.new_path(file_name(stem, suffix=suffix))), where())

        return Task("export", work, lambda error: {where(): notice(error)})

    for suffix in suffixes:
        button = gr.Button(f"Download {suffix[1:].upper()}", size="md", scale=0, min_width=135)
        page.on([button.click], partial(download, suffix))
