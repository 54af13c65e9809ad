"""The Health tab: the model's check, and then a scan whose results fill in as it runs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gradio as gr

from inspector.core.job import Job
from inspector.engine import budget
from inspector.errors import CancelledError, InspectorError, UsageError
from inspector.operations.scan.result import Scan
from inspector.operations.scan.scanner import Scanner
from inspector.render import check, facts, health, reports
from inspector.render.html import render
from inspector.web.exports import report_buttons
from inspector.web.mending import MendedFiles
from inspector.web.model_tab import ranked
from inspector.web.page import BLANK, Page, Step, notice
from inspector.web.runner import Task, Updates
from inspector.web.source_bar import SourceBar
from inspector.web.visitor import Opened, Visitor

_VIEWS = ("findings", *health.METRICS)


class HealthTab:
    def __init__(self, page: Page, bar: SourceBar, tab: gr.Tab) -> None:
        self._page = page
        self._bar = bar
        with gr.Row(elem_classes="inline"):
            pattern = page.box("scan-pattern", "All tensors, or a pattern", remember=True, scale=2)
            limit = page.box("scan-budget", "Budget, e.g. 200MB", remember=True)
            start = gr.Button("Scan", variant="primary", size="md", scale=0, min_width=90)
        hint = "Open one above, to see whether it loads and to scan it for NaN, holes and other damage."
        self._verdict = page.panel("verdict", render("common", "empty", "No model is open", hint))
        self._checked = page.panel("checked")
        self._mended = MendedFiles(page)
        with gr.Column(elem_id="check-downloads"):
            with gr.Row(elem_classes="inline"):
                report_buttons(page, check.SUFFIXES, _check_report, _check_command, lambda: self._check_saved)
            self._check_saved = page.saved_panel("check-saved")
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
        page.actions["health"] = self._visit
        page.add_tab(tab, self._shown)
        page.follows_the_model(self._verdict, self._checked, self._check_saved, self._saved, self._maps, self._table)
        page.follows_the_model(self._mended.offer, self._mended.saved)

    def _visit(self, visitor: Visitor, _: Any) -> Iterator[Step]:
        yield self._page.show_tab(visitor, "health") | self._page.address(visitor)
        yield self._shown(visitor)

    def check_drawn(self, opened: Opened) -> Updates:
        """A scan's verdict includes the check's, and takes its place."""
        if "scan" in opened.results:
            return {self._checked: BLANK}
        if opened.check:
            named = {each.tensor for each in opened.check.findings if each.tensor}
            present = set(filter(opened.checkpoint.as_stored(False).known_info, named))
            return {self._checked: render("check", "verdict", opened.check, present)} | self._mended.drawn(
                opened.check.findings
            )
        if opened.check_failure:
            # The summary, just above the tabs, has the cause and the button.
            return {self._checked: render("common", "empty", "Not checked", "Press “Check again”, above, or scan it.")}
        if opened.check_is_costly and not opened.is_checking:
            return {self._checked: render("app", "check_offer", opened.unread_headers)}
        return {self._checked: render("common", "empty", "Checking…", "From its headers, config and tokenizer.")}

    def _shown(self, visitor: Visitor) -> Updates:
        opened = visitor.opened
        if not opened or not visitor.must_draw("health"):
            return {}
        result = opened.results.get("scan")
        if isinstance(result, Scan) and result.finished:
            return self._drawn(opened, result)
        opened.results.pop("scan", None)
        return {self._verdict: render("app", "scan_hint", opened.results["headline"].nbytes)} | self.check_drawn(opened)

    def scan(self, visitor: Visitor, pattern: Any, limit: Any, view: Any) -> Task:
        def work(job: Job) -> Iterator[Updates]:
            opened = visitor.require_opened()
            opened.results["scan"] = None
            opened.results["view"] = view
            visitor.drawn.add("health")
            yield {
                self._verdict: render("common", "empty", "Scanning…", "Results appear as they are found."),
                self._checked: BLANK,
                self._table: BLANK,
                self._saved: BLANK,
            }
            checkpoint, allowed = opened.checkpoint.using(job).as_stored(False), budget.parse(limit)
            while "check" in visitor.jobs:
                job.sleep(0.05)
            transformers = visitor.server.gate.transformers()
            scanner = Scanner(checkpoint, str(pattern or "").strip(), allowed, transformers, opened.check)
            # Within a budget it may have left files unread.
            if allowed is None and not opened.check:
                opened.check, opened.check_failure = scanner.check, None
                yield self._bar.refreshed(opened, job)
            for result in scanner.run(live=True):
                opened.results["scan"] = result
                yield self._drawn(opened, result)

        visitor.typed.update({"scan-pattern": str(pattern or ""), "scan-budget": str(limit or "")})
        return Task("scan", work, lambda error: self._failed(visitor, error), _command(visitor))

    def _failed(self, visitor: Visitor, error: InspectorError) -> Updates:
        results = visitor.opened.results if visitor.opened else {}
        if not isinstance(error, CancelledError):
            # What failed is our reading, so nothing may be said about the model.
            results["scan"] = None
            visitor.drawn.discard("health")
            return {self._verdict: notice(error), self._table: BLANK, self._maps: BLANK}
        stopped = notice(CancelledError("Stopped. Scan again to go on: what was read of a remote model is remembered."))
        so_far = render("health", "verdict", replace(results["scan"], finished=False)) if results.get("scan") else ""
        return {self._verdict: stopped + so_far}

    def _drawn(self, opened: Opened, result: Scan) -> Updates:
        order = ("findings", True, 0) if result.findings else ("name", False, 0)
        verdict = {self._verdict: render("health", "verdict", result)}
        return (
            verdict | self._mended.drawn(result.findings) | self._mapped(opened, result) | self._ranked(result, order)
        )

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


def _check_report(visitor: Visitor, job: Job) -> tuple[str, reports.Report]:
    opened = visitor.require_opened()
    if not opened.check:
        raise UsageError("The check has not finished yet. Wait for its verdict.")
    return f"{opened.checkpoint.title}__check", reports.of_check(opened.check)


def _check_command(visitor: Visitor, *options: str) -> str:
    return facts.job_command("check", [visitor.opened and visitor.opened.typed], None, *options)


def _command(visitor: Visitor, *options: str) -> str:
    source, typed = visitor.opened and visitor.opened.typed, visitor.typed
    return facts.job_command("scan", [source, typed.get("scan-pattern")], typed.get("scan-budget"), *options)
