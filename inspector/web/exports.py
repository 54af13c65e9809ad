"""Preparing a file for download, as every tab does it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gradio as gr

from inspector.checkpoint.tensor import Tensor
from inspector.core.atomic import atomic_write
from inspector.core.job import Job
from inspector.errors import InspectorError, OutputError
from inspector.operations.export import writers
from inspector.render.reports import Report
from inspector.web.page import BLANK, Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor


@dataclass(frozen=True)
class Export:
    """`write` returns notes on what it wrote."""

    name: str
    nbytes: int
    write: Callable[[Path], Sequence[str]]


def of_tensor(tensor: Tensor, name: str) -> Export:
    return Export(name, writers.size(tensor, Path(name).suffix), lambda path: writers.save(tensor, path).notes)


def task(page: Page, visitor: Visitor, prepare: Callable[[Job], Export], where: gr.HTML, command: str) -> Task:
    started: list[Path] = []

    def work(job: Job) -> Iterator[Updates]:
        yield {where: BLANK}
        file = prepare(job)
        started.append(path := visitor.new_export(file.name, file.nbytes))
        yield page.deliver(visitor, path, where, file.write(path))

    def failed(error: InspectorError) -> Updates:
        if started and not started[0].parent.exists():
            error = OutputError("Exports were cleared while this one was being written. Download it again.")
        return {where: notice(error)}

    return Task("export", work, failed, command)


def report_buttons(
    page: Page,
    suffixes: tuple[str, ...],
    make: Callable[[Visitor, Job], tuple[str, Report]],
    command: Callable[..., str],
    where: Callable[[], gr.HTML],
) -> None:
    """`make` gives the stem of the file's name, and the report. `command` takes the visitor and further options."""

    def download(suffix: str, visitor: Visitor) -> Task:
        def prepare(job: Job) -> Export:
            stem, report = make(visitor, job)
            content = report.content(suffix)

            def write(path: Path) -> Sequence[str]:
                with atomic_write(path) as file:
                    file.write(content)
                return ()

            return Export(writers.file_name(stem, suffix=suffix), len(content), write)

        return task(page, visitor, prepare, where(), command(visitor, "-o", f"report{suffix}"))

    for suffix in suffixes:
        kind = "Markdown" if suffix == ".md" else suffix[1:].upper()
        button = gr.Button(f"Download {kind}", size="md", scale=0, min_width=max(145, 110 + 8 * len(kind)))
        page.on([button.click], partial(download, suffix))
