"""The Health tab: a scan whose results fill in as it runs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gradio as gr

from inspector.core import words
from inspector.core.job import Job
from inspector.engine import budget
from inspector.errors import CancelledError, InspectorError, UsageError
from inspector.operations.info.headline import Headline
from inspector.operations.scan.result import Scan
from inspector.operations.scan.scanner import Scanner
from inspector.render import facts, health, reports
from inspector.render.html import render
from inspector.web.exports import report_buttons
from inspector.web.model_tab import ranked
from inspector.web.page import BLANK, Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Opened, Visitor

_VIEWS = ("findings", *health.METRICS)


class HealthTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        with gr.Row(elem_classes="inline"):
            pattern = page.box("scan-pattern", "All tensors, or a pattern", remember=True, scale=2)
            limit = page.box("scan-budget", "Budget, e.g. 200MB", remember=True)
            start = gr.Button("Scan", variant="primary", size="md", scale=0, min_width=90)
        self._verdict = page.panel("verdict", self._invitation(None))
        with gr.Column(elem_classes="wi-when"):
            with gr.Row(elem_classes="inline"):
                view = gr.Radio(_VIEWS, value=_VIEWS[0], label="Map", container=False, min_width=300)
                report_buttons(page, reports.RESULT_SUFFIXES, self._report, _command, lambda: self._saved)
            self._saved = page.saved_panel("health-saved")
            self._maps = page.panel("health-maps")
            self._table = page.panel("health-table", key=True)
        page.on([start.click, pattern.submit, limit.submit], self.scan, [pattern, limit, view])
        page.on([view.input], self._choose_view, [view])
        page.actions["health-table"] = lambda visitor, place: self._ranked(self._result(visitor), place)
        page.add_tab(tab, self._shown)
        page.follows_the_model(self._verdict, self._saved, self._maps, self._table)

    def _invitation(self, opened: Opened | None) -> str:
        if not opened or not isinstance(line := opened.results.get("headline"), Headline):
            return render(
                "common", "empty", "No model is open", "Open one above, then scan it for NaN, holes and other damage."
            )
        hint = f"A full scan reads {words.size(line.nbytes)} and keeps none of it. With a budget it samples instead."
        return render("common", "empty", "Is anything wrong with it?", hint)

    def _shown(self, visitor: Visitor) -> Updates:
        opened = visitor.opened
        if not opened or not visitor.must_draw("health"):
            return {}
        result = opened.results.get("scan")
        if isinstance(result, Scan) and result.finished:
            return self._drawn(opened, result)
        return {self._verdict: self._invitation(opened)}

    def scan(self, visitor: Visitor, pattern: Any, limit: Any, view: Any) -> Task:
        def work(job: Job) -> Iterator[Updates]:
            opened = visitor.require_opened()
            opened.results.pop("scan", None)
            opened.results["view"] = view
            visitor.drawn.add("health")
            yield {
                self._verdict: render("common", "empty", "Scanning…", "Results appear as they are found."),
                self._table: BLANK,
                self._saved: BLANK,
            }
            scanner = Scanner(
                opened.checkpoint.using(job).as_stored(False), str(pattern or "").strip(), budget.parse(limit)
            )
            for result in scanner.run(live=True):
                opened.results["scan"] = result
                yield self._drawn(opened, result)

        visitor.typed.update({"scan-pattern": str(pattern or ""), "scan-budget": str(limit or "")})
        return Task("scan", work, lambda error: self._failed(visitor, error), _command(visitor))

    def _failed(self, visitor: Visitor, error: InspectorError) -> Updates:
        results = visitor.opened.results if visitor.opened else {}
        if not isinstance(error, CancelledError):
            # What failed is our reading, so nothing may be said about the model.
            results.pop("scan", None)
            return {self._verdict: notice(error), self._table: BLANK, self._maps: BLANK}
        stopped = notice(CancelledError("Stopped. Scan again to go on: what was read of a remote model is remembered."))
        so_far = render("health", "verdict", replace(results["scan"], finished=False)) if "scan" in results else ""
        return {self._verdict: stopped + so_far}

    def _drawn(self, opened: Opened, result: Scan) -> Updates:
        order = ("findings", True, 0) if result.findings else ("name", False, 0)
        verdict = {self._verdict: render("health", "verdict", result)}
        return verdict | self._mapped(opened, result) | self._ranked(result, order)

    def _mapped(self, opened: Opened, result: Scan) -> Updates:
        view = opened.results["view"] if opened.results.get("view") in _VIEWS else _VIEWS[0]
        return {self._maps: render("health", "views", result, view)}

    def _ranked(self, result: Scan, place: Any) -> Updates:
        return {self._table: ranked(health.table(result), place, "health", "tensor-link")}

    def _choose_view(self, visitor: Visitor, view: Any) -> Updates:
        opened = visitor.require_opened()
        opened.results["view"] = view
        return self._mapped(opened, self._result(visitor))

    def _result(self, visitor: Visitor) -> Scan:
        if not isinstance(result := visitor.require_opened().results.get("scan"), Scan):
            raise UsageError("There is no scan yet. Press Scan.")
        return result

    def _report(self, visitor: Visitor, job: Job) -> tuple[str, reports.Report]:
        return f"{visitor.require_opened().checkpoint.title}__scan", reports.of_scan(self._result(visitor))


def _command(visitor: Visitor, *options: str) -> str:
    source, typed = visitor.opened and visitor.opened.typed, visitor.typed
    return facts.job_command("scan", [source, typed.get("scan-pattern")], typed.get("scan-budget"), *options)
