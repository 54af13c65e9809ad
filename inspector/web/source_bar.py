"""The address bar: opening a source, and the line that sums it up."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import gradio as gr

from inspector.core import words
from inspector.core.job import Job
from inspector.errors import AmbiguousSourceError, InspectorError
from inspector.models.opening import open_named
from inspector.operations.info.headline import Headline, headline
from inspector.operations.scan.result import Scan
from inspector.render import check, facts, health
from inspector.render.html import render
from inspector.sources.address import tidy
from inspector.web.browse import NameIndex
from inspector.web.page import BLANK, Page, Step, notice
from inspector.web.runner import Task, Updates
from inspector.web.uploads import upload_button
from inspector.web.visitor import Opened, Visitor

START = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLES = (
    (START, "SmolLM2-135M"),
    ("openai-community/gpt2", "GPT-2"),
    ("Qwen/Qwen3-Coder-Next-FP8", "Qwen3-Coder-Next-FP8"),
    ("demo", "demo"),
    ("demo-damaged", "demo with defects"),
)


class SourceBar:
    def __init__(self, page: Page) -> None:
        self._page = page
        hint = "Hub repo or Hub URL" if page.settings.public else "Hub repo, URL, s3:// or local path"
        with gr.Row(elem_classes="inline"):
            self._box = page.box("source", hint, label="Source", value=START, scale=1)
            button = gr.Button("Open", variant="primary", size="md", scale=0, min_width=90)
            upload_button(page, "upload", "Upload", self._open_and_show, self._command, lambda: self.news)
        page.panel("examples", render("app", "examples", _EXAMPLES))
        self.news = page.panel("news")
        """What concerns the visit, or a source that did not open, rather than the open model."""
        self._summary = page.panel("summary")
        self._notes = page.panel("source-notes")
        page.on([button.click, self._box.submit], partial(self._open_and_show, is_in_box=True), [self._box])
        page.actions["open"] = self._open_and_show
        page.follows_the_model(self.news, self._summary, self._notes)
        page.on_rest = self._summary_line

    def _command(self, visitor: Visitor, source: str) -> str:
        return facts.job_command("scan" if visitor.tab == "health" else "info", [source])

    def _open_and_show(self, visitor: Visitor, text: Any, is_in_box: bool = False) -> Iterator[Step]:
        again = visitor.unopened.get("source") == tidy(str(text or ""))
        yield self.open(visitor, text, visitor.unopened if again else {}, is_in_box)
        yield from self._page.fill_tab(visitor)

    def open(self, visitor: Visitor, text: Any, link: Mapping[str, str], is_in_box: bool = False) -> Task:
        """`link` is the place to start at. The open model stays until the new one is known to open."""
        typed = tidy(str(text or ""))

        def work(job: Job) -> Iterator[Updates]:
            visitor.unopened = {**link, "source": typed}
            # The visitor may be typing on, so the box is not sent its own text.
            yield {self.news: BLANK} | ({} if is_in_box and typed == text else {self._box: typed})
            checkpoint = open_named(typed, visitor.access, job, raw=link.get("raw") == "1")
            if not checkpoint.is_remote:
                checkpoint.files.read_headers()
            opened = Opened(typed, checkpoint, NameIndex(checkpoint.names))
            opened.name, opened.part = link.get("tensor"), link.get("slice", "")
            shown = self._introduced(opened, job)
            job.check()
            visitor.close_model(keep=job)
            visitor.opened, visitor.unopened = opened, {}
            visitor.drawn.add("summary")
            yield self._page.without_the_model() | shown | self._page.address(visitor)

        return Task("open", work, self._failed, facts.job_command("info", [typed]))

    def drawn(self, opened: Opened, job: Job) -> Updates:
        """For a page that does not show this model yet."""
        return {self._box: opened.typed} | self._introduced(opened, job)

    def _introduced(self, opened: Opened, job: Job) -> Updates:
        """The page then asks for the model's check."""
        return self.refreshed(opened, job) | self._page.effect(check=True)

    def refreshed(self, opened: Opened, job: Job) -> Updates:
        """The summary and the findings, which grow as more headers are read."""
        checkpoint = opened.checkpoint.using(job)
        opened.results["headline"] = headline(checkpoint)
        opened.results["findings"] = checkpoint.known_findings()
        return self.standing(opened, job.bytes_read)

    def standing(self, opened: Opened, more_bytes: int = 0) -> Updates:
        """The same, from what is known already."""
        checkpoint, found = opened.checkpoint, opened.results["findings"]
        if opened.check:
            found = [each for each in opened.check.findings if each.severity != "note" or each in found]
        notes = render("app", "first_findings", found, opened.check_failure, bool(opened.check))
        if others := checkpoint.alternatives:
            taken = words.some(checkpoint.files.chosen, 1)
            lead = f"Opened {taken}. The source also holds {words.plural(len(others), 'other checkpoint')}."
            notes += render("app", "choices", lead, [(each.source, each.path, each.size) for each in others], False)
        return {self._summary: _summary(opened, more_bytes), self._notes: notes.strip() or BLANK}

    def _summary_line(self, visitor: Visitor) -> Updates:
        if not (opened := visitor.opened) or not isinstance(opened.results.get("headline"), Headline):
            return {}
        return {self._summary: _summary(opened)}

    def _failed(self, error: InspectorError) -> Updates:
        if not isinstance(error, AmbiguousSourceError):
            return {self.news: notice(error)}
        options = [(source, source.rpartition("/")[2], size) for source, size in error.choices]
        return {self.news: render("app", "choices", str(error).partition("\n")[0], options, True)}


def _summary(opened: Opened, more_bytes: int = 0) -> str:
    return render("app", "summary", opened.results["headline"], opened.bytes_read + more_bytes, *_verdict(opened))


def _verdict(opened: Opened) -> tuple[str, str, str]:
    """Its few words, its tone, and what a click on it does."""
    scan, checked = opened.results.get("scan"), opened.check
    if isinstance(scan, Scan) and scan.finished:
        # A scan of some tensors may miss a fault that the check has.
        faults = [sum(map(each.count, ("error", "warning"))) if each else 0 for each in (scan, checked)]
        if faults[0] > faults[1]:
            return health.brief(scan), health.tone(scan), "health"
        if checked and checked.is_clear and health.tone(scan) == "good" and not scan.pattern:
            return "Loads, and its values are healthy", "good", "health"
    if checked:
        return check.brief(checked), check.tone(checked), "health"
    if opened.check_failure:
        return "Not checked", "note", "health"
    if opened.check_is_costly and not opened.is_checking:
        return f"Check whether it loads: reads {opened.unread_headers:,} headers", "offer", "check-now"
    return "Checking…", "note", "health"
