"""The address bar: opening a source, and the line that sums it up."""

from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from inspector import words
from inspector.checkpoint import Checkpoint
from inspector.errors import AmbiguousSourceError, InspectorError
from inspector.headline import Headline, headline
from inspector.job import Job
from inspector.render.html import render
from inspector.sources.address import tidy
from inspector.web.browse import NameIndex
from inspector.web.page import BLANK, Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.uploads import receive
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
        self.after_open: list[Callable[[Visitor, Job], Iterator[Updates]]] = []
        hint = "Hub repo or Hub URL" if page.settings.public else "Hub repo, URL or local path"
        with gr.Row(elem_classes="inline"):
            self._box = page.output(
                gr.Textbox(
                    START, label="Source", placeholder=hint, container=False, max_lines=1, elem_id="source", scale=1
                )
            )
            button = gr.Button("Open", variant="primary", size="md", scale=0, min_width=90)
            upload = gr.UploadButton(
                "Upload", file_count="multiple", size="md", scale=0, min_width=90, elem_id="upload"
            )
        page.on([upload.upload], lambda visitor, paths: self.open(visitor, receive(visitor, paths)), [upload])
        page.panel("examples", render("app", "examples", _EXAMPLES))
        self._summary = page.panel("summary")
        self._notes = page.panel("source-notes")
        page.on([button.click, self._box.submit], self.open, [self._box])
        page.actions["open"] = self.open
        page.resets.append(lambda: {self._summary: BLANK, self._notes: BLANK})
        page.on_rest = self._summary_line

    def open(self, visitor: Visitor, text: Any, raw: bool = False) -> Task:
        typed = tidy(str(text or ""))

        def work(job: Job) -> Iterator[Updates]:
            visitor.close_model(keep=job)
            yield self._page.cleared() | {self._box: typed}
            checkpoint = Checkpoint.open(typed, visitor.access, job, raw=raw)
            if not checkpoint.catalog.is_remote:
                checkpoint.catalog.load(checkpoint.catalog.sets, job)
            opened = Opened(typed, checkpoint, NameIndex(checkpoint.names))
            job.check()
            visitor.opened = opened
            yield self.refreshed(opened, job) | self._page.effect(query=opened.link())
            for step in self.after_open:
                yield from step(visitor, job)

        return Task("view", work, self._failed, then=lambda: visitor.tab(visitor) if visitor.tab else {})

    def refreshed(self, opened: Opened, job: Job) -> Updates:
        """The summary and the findings, which grow as more headers are read."""
        checkpoint = opened.checkpoint.using(job)
        line = opened.results["headline"] = headline(checkpoint)
        notes = render("common", "findings", checkpoint.known_findings(), 4)
        if others := checkpoint.alternatives:
            taken = words.some(list(dict.fromkeys(weights.path for weights in checkpoint.catalog.sets.values())), 1)
            lead = f"Opened {taken}. The source also holds {words.plural(len(others), 'other checkpoint')}."
            notes += render("app", "choices", lead, [(each.source, each.path, each.size) for each in others], False)
        summary = render("app", "summary", line, opened.bytes_read + job.bytes_read)
        return {self._summary: summary, self._notes: notes.strip() or BLANK}

    def _summary_line(self, visitor: Visitor) -> Updates:
        if not (opened := visitor.opened) or not isinstance(line := opened.results.get("headline"), Headline):
            return {}
        return {self._summary: render("app", "summary", line, opened.bytes_read)}

    def _failed(self, error: InspectorError) -> Updates:
        if not isinstance(error, AmbiguousSourceError):
            return {self._notes: notice(error)}
        options = [(source, source.rpartition("/")[2], size) for source, size in error.choices]
        return {self._notes: render("app", "choices", str(error).partition("\n")[0], options, True)}
