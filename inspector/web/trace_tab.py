"""The Trace tab: two uploaded traces, compared. No model is ever run here."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from inspector import trace
from inspector.job import Job
from inspector.render.html import render
from inspector.web.model_tab import require_both, source_boxes
from inspector.web.page import Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor


class TraceTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        boxes = source_boxes(
            page, "trace", "A: the files of `trace record`", "B: a llama-eval-callback log, or llama-debug's files"
        )
        with gr.Row(elem_classes="inline"):
            start = gr.Button("Compare traces", variant="primary", size="md", scale=0, min_width=150)
        self._result = page.panel("trace", self._invitation())
        page.on([start.click, *(box.submit for box in boxes)], self.compare, boxes)
        page.when_shown(tab, None)
        page.sign_out_resets.append(lambda: {self._result: self._invitation()})

    def _invitation(self) -> str:
        hint = (
            "Record the original with `weight-inspector trace record`, save llama.cpp's output for the same prompt, "
            "and upload both."
        )
        return render("common", "empty", "Where does the port first go wrong?", hint)

    def compare(self, visitor: Visitor, *typed: Any) -> Task:
        a, b = (str(value or "").strip() for value in typed)

        def work(job: Job) -> Iterator[Updates]:
            require_both(a, b)
            yield {self._result: render("trace", "report", trace.compare(a, b, visitor.access, job))}

        return Task("trace", work, lambda error: {self._result: notice(error)})
