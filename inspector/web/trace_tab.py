"""The Trace tab: two uploaded traces, compared. No model is ever run here."""

from collections.abc import Iterator, Mapping
from typing import Any

import gradio as gr

from inspector.core.job import Job
from inspector.errors import UsageError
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
            hint = "Tolerance, e.g. 0.1 (optional)"
            boxes.append(page.box("trace-tolerance", hint, label="Tolerance", remember=True))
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
        a, b, tolerance = (str(value or "").strip() for value in typed)

        def work(job: Job) -> Iterator[Updates]:
            visitor.results.pop("trace", None)
            require_both(a, b)
            visitor.results["trace"] = comparison.compare(a, b, visitor.access, job, _number(tolerance))
            visitor.drawn.discard("trace")
            yield self._shown(visitor)

        command = _command({"trace-a": a, "trace-b": b, "trace-tolerance": tolerance})
        return Task("trace", work, lambda error: {self._result: notice(error)}, command)


def _number(tolerance: str) -> float | None:
    try:
        return float(tolerance) if tolerance else None
    except ValueError:
        raise UsageError(f"Cannot read the tolerance `{tolerance}`. Enter a relative error such as 0.1.") from None


def _command(typed: Mapping[str, str]) -> str:
    tolerance = typed.get("trace-tolerance", "").strip()
    options = [f"--tolerance={tolerance}"] if tolerance else []
    return facts.job_command(
        "trace compare", [typed.get("trace-a") or "A", typed.get("trace-b") or "B"], None, *options
    )
