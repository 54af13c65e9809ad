"""The Trace tab: two uploaded traces, compared. No model is ever run here."""

from collections.abc import Iterator, Mapping
from typing import Any

import gradio as gr

from inspector.core.job import Job
from inspector.operations.trace import comparison
from inspector.render import facts
from inspector.render.html import render
from inspector.web.model_tab import require_both, source_boxes
from inspector.web.page import Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor


class TraceTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        hints = ("A: the files of `trace record`", "B: a llama-eval-callback log, or llama-debug's files")
        boxes = source_boxes(page, "trace", hints, _command, lambda: self._result)
        with gr.Row(elem_classes="inline"):
            start = gr.Button("Compare traces", variant="primary", size="md", scale=0, min_width=150)
        self._result = page.panel("trace", self._invitation())
        page.on([start.click, *(box.submit for box in boxes)], self.compare, boxes)
        page.add_tab(tab, self._shown)

    def _invitation(self) -> str:
        hint = (
            "Record the original with `weight-inspector trace record`, save llama.cpp's output for the same prompt, "
            "and upload both."
        )
        return render("common", "empty", "Where does the port first go wrong?", hint)

    def _shown(self, visitor: Visitor) -> Updates:
        result = visitor.results.get("trace")
        return {self._result: render("trace", "report", result)} if result and visitor.must_draw("trace") else {}

    def compare(self, visitor: Visitor, *typed: Any) -> Task:
        a, b = (str(value or "").strip() for value in typed)

        def work(job: Job) -> Iterator[Updates]:
            visitor.results.pop("trace", None)
            require_both(a, b)
            visitor.results["trace"] = comparison.compare(a, b, visitor.access, job)
            visitor.drawn.discard("trace")
            yield self._shown(visitor)

        return Task("trace", work, lambda error: {self._result: notice(error)}, _command({"trace-a": a, "trace-b": b}))


def _command(typed: Mapping[str, str]) -> str:
    return facts.job_command("trace compare", [typed.get("trace-a") or "A", typed.get("trace-b") or "B"])
