"""The Overview tab: structure, and the reports."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.operations.export.writers import file_name
from inspector.operations.info import memory, overview, quants
from inspector.render import facts, reports, sections
from inspector.render.html import render
from inspector.sources.hub import publish
from inspector.web.exports import report_buttons
from inspector.web.page import Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.source_bar import SourceBar
from inspector.web.visitor import Visitor

_ROWS = 200


class OverviewTab:
    def __init__(self, page: Page, bar: SourceBar, tab: gr.Tab) -> None:
        self._bar = bar
        self._top = page.panel("overview-top", self._placeholder())
        with gr.Column(elem_classes="wi-when"):
            self._context = page.box(
                "context", "Will it fit? Tokens of context, such as 128k", remember=True, then=self._resized
            )
            self._memory = page.panel("overview-memory")
            with gr.Row(elem_classes="inline"):
                self._search = page.box(
                    "overview-search", "Search modules, metadata, nodes, code", remember=True, then=self._searched
                )
                report_buttons(page, reports.OVERVIEW_SUFFIXES, self._report, _command, lambda: self._saved)
            with gr.Accordion("Report options, and pushing to the Hub", open=False):
                stats = gr.Checkbox(
                    label="Add each tensor's statistics and values (reads the whole model)", container=False
                )
                with gr.Row(elem_classes="inline"):
                    dataset = page.box("dataset", "Your dataset repo, as owner/name")
                    push = gr.Button("Push report", size="md", scale=0, min_width=120)
            self._saved = page.saved_panel("overview-saved")
            self._parts = page.panel("overview", key=True)
        page.on([stats.input], self._set_stats, [stats])
        page.on([push.click, dataset.submit], self._push, [dataset])
        page.add_tab(tab, self.show)
        page.actions["quants"] = lambda visitor, _: self._resized(visitor, with_quants=True)
        page.follows_the_model(self._top, self._memory, self._parts, self._saved, self._search)

    def _placeholder(self) -> str:
        return render("common", "empty", "No model is open", "Open one above to see its files, modules and metadata.")

    def show(self, visitor: Visitor) -> Task | Updates:
        opened = visitor.opened
        if not opened or "overview" in visitor.drawn:
            return {}

        def work(job: Job) -> Iterator[Updates]:
            yield {self._top: render("common", "empty", "Reading the headers…", "No tensor data is read for this.")}
            result = opened.results["overview"] = overview.overview(opened.checkpoint.using(job))
            shown = {self._top: render("overview", "top", result)}
            yield shown | self._found(visitor) | self._sized(visitor, job) | self._bar.refreshed(opened, job)
            visitor.drawn.add("overview")

        return Task("overview", work, lambda error: {self._top: notice(error)})

    def _result(self, visitor: Visitor) -> overview.Overview:
        result = visitor.require_opened().results.get("overview")
        if not isinstance(result, overview.Overview):
            raise UsageError("The overview is not ready yet. Open the Overview tab again.")
        return result

    def _searched(self, visitor: Visitor) -> Updates:
        return self._found(visitor) if visitor.opened and "overview" in visitor.opened.results else {}

    def _found(self, visitor: Visitor) -> Updates:
        query = visitor.typed.get("overview-search", "")
        found = sections.searched(sections.of_overview(self._result(visitor)), query)
        return {self._parts: render("overview", "parts", found[:_ROWS], _ROWS, bool(query))}

    def _resized(self, visitor: Visitor, with_quants: bool = False) -> Task | Updates:
        if not visitor.opened or "overview" not in visitor.opened.results:
            return {}

        def work(job: Job) -> Iterator[Updates]:
            yield self._sized(visitor, job, with_quants)

        return Task("memory", work, lambda error: {self._memory: notice(error)})

    def _sized(self, visitor: Visitor, job: Job, with_quants: bool = False) -> Updates:
        checkpoint, typed = visitor.require_opened().checkpoint.using(job), visitor.typed.get("context", "").strip()
        try:
            context = memory.parse_context(typed) if typed else memory.usual_context(checkpoint)
        except UsageError as error:
            return {self._memory: notice(error)}
        result = memory.estimate(checkpoint, context)
        if not with_quants:
            return {self._memory: render("memory", "card", result, quants.has_others(checkpoint))}
        table = quants.compare(checkpoint.files.source, quants.home(checkpoint), context, checkpoint.access, job)
        return {self._memory: render("memory", "card", result) + render("memory", "quants", table.quants, context)}

    def _set_stats(self, visitor: Visitor, wanted: bool) -> Updates:
        visitor.report_stats = bool(wanted)
        return {}

    def _report(self, visitor: Visitor, job: Job) -> tuple[str, reports.Report]:
        opened, result = visitor.require_opened(), self._result(visitor)
        details = overview.details(opened.checkpoint.using(job), result.tensors) if visitor.report_stats else None
        made = reports.of_overview(result, details, None, opened.bytes_read + job.bytes_read)
        return f"{opened.checkpoint.title}__report", made

    def _push(self, visitor: Visitor, dataset: Any) -> Task:
        def work(job: Job) -> Iterator[Updates]:
            # Only ever the visitor's own token: the server's would write as its operator.
            publish.check(target := str(dataset or "").strip(), visitor.token)
            stem, made = self._report(visitor, job)
            name = file_name(stem, suffix=".html")
            url = publish.push(made.content(".html"), name, target, visitor.token, visitor.access.endpoint, job)
            yield {self._saved: render("common", "notice", f"Pushed {name}: {url}", "good")}

        return Task("export", work, lambda error: {self._saved: notice(error)})


def _command(visitor: Visitor, *options: str) -> str:
    stats = ["--stats"] if visitor.report_stats else []
    return facts.job_command("report", [visitor.require_opened().typed], None, *stats, *options)
