"""The Tensors tab: the list, and one tensor's statistics, plots, values and downloads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import gradio as gr

from inspector import detail, export
from inspector.errors import CancelledError, InspectorError, SliceError, UsageError
from inspector.job import Job
from inspector.render import facts
from inspector.render.html import render
from inspector.slicing import around
from inspector.stats.heatmap import Grid
from inspector.tensor import Tensor
from inspector.web.browse import NameIndex
from inspector.web.page import BLANK, Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.source_bar import SourceBar
from inspector.web.visitor import Opened, Visitor

_ASK_FIRST_BYTES = 300_000_000
_REAL, _STORED = "Real values", "As stored"


class TensorsTab:
    def __init__(self, page: Page, bar: SourceBar) -> None:
        self._page = page
        self._bar = bar
        with gr.Row():
            with gr.Column(scale=3, min_width=300, elem_classes="wi-when"):
                self._search = gr.Textbox(
                    label="Search tensors",
                    placeholder="Search, or *.mlp.*",
                    container=False,
                    max_lines=1,
                    elem_id="search",
                )
                self._mode = gr.Radio(
                    [_REAL, _STORED], value=_REAL, label="Quantised weights", container=False, elem_id="mode"
                )
                self._list = page.panel("names", key=True)
            with gr.Column(scale=8, min_width=320):
                self._heading = page.panel("heading", self._welcome())
                self._build_detail()
        for component in (self._search, self._mode, self._slice, self._python, self._shell):
            page.output(component)
        page.on([self._search.input], self.search, [self._search], mode="always_last")
        page.on([self._mode.input], self.switch, [self._mode])
        page.actions.update(
            {
                "tensor": self.select,
                "search": lambda visitor, query: self.search(visitor, query) | {self._search: query},
                "page": lambda visitor, number: self._listed(visitor.require_opened(), int(number)),
                "copy-names": self._copy_names,
                "measure": lambda visitor, _: self._task(visitor, confirmed=True),
                "whole": lambda visitor, _: self.slice(visitor, ""),
                "stored-part": lambda visitor, name: self.switch(visitor, _STORED, name),
                "tensor-link": lambda visitor, link: self.select(visitor, link[0], str(link[1]), reveal_tab=True),
                "zoom": self._zoom,
                "cell": self._go_to_cell,
            }
        )
        page.resets.append(self._reset)
        bar.after_open.append(self._opened)

    def _build_detail(self) -> None:
        page = self._page
        with gr.Column(elem_classes="wi-when"):
            with gr.Row(elem_classes="inline"):
                self._slice = gr.Textbox(
                    label="Slice", placeholder="Slice, such as 0:8, :", container=False, max_lines=1, elem_id="slice"
                )
                for label, suffix in (("Download .pt", ".pt"), (".safetensors", ".safetensors"), (".npy", ".npy")):
                    variant: Any = "primary" if suffix == ".pt" else "secondary"
                    button = gr.Button(label, variant=variant, size="md", scale=0, min_width=20 + 9 * len(label))
                    page.on([button.click], partial(self._download, suffix))
                page.copy_link_button()
            self._saved = page.panel("saved")
            self._stats = page.panel("stats", key=True)
            self._values = page.panel("values")
            with gr.Accordion("Copy as Python or CLI", open=False):
                code: dict[str, Any] = {
                    "interactive": False,
                    "wrap_lines": True,
                    "show_line_numbers": False,
                    "lines": 2,
                }
                self._python = gr.Code(label="Python", language="python", buttons=["copy"], **code)
                self._shell = gr.Code(label="Command line", language="shell", buttons=["copy"], **code)
            if not page.settings.public:
                keep = gr.Checkbox(
                    label="Download the whole shard into the Hub's cache, for use offline", container=False
                )
                page.on([keep.input], self._keep_shards, [keep])
        page.on([self._slice.submit], self.slice, [self._slice])

    def _welcome(self) -> str:
        hint = "Open a model above. Only its headers are read, and then only the bytes of the tensors you look at."
        return render("common", "empty", "See inside any checkpoint", hint)

    def _reset(self) -> Updates:
        return {
            self._heading: self._welcome(),
            self._list: BLANK,
            self._search: "",
            self._stats: BLANK,
            self._mode: _REAL,
        }

    def _opened(self, visitor: Visitor, job: Job) -> Iterator[Updates]:
        opened = visitor.require_opened()
        hint = "Choose one from the list to see its statistics and values, or to download it."
        prompt = ("Pick a tensor", hint) if len(opened.index) else ("No tensors", "This file holds metadata only.")
        yield self._listed(opened) | {
            self._mode: _STORED if opened.checkpoint.raw else _REAL,
            self._heading: render("common", "empty", *prompt),
        }

    def _listed(self, opened: Opened, number: int = 0) -> Updates:
        return {
            self._list: render(
                "app",
                "names",
                opened.index.page(opened.query, number),
                opened.checkpoint.known_info,
                opened.checkpoint.binder.has_groups,
            )
        }

    def switch(self, visitor: Visitor, mode: str, name: Any = None) -> Task:
        """Between real and stored values, staying on the same weight."""
        opened, raw = visitor.require_opened(), mode != _REAL

        def work(job: Job) -> Iterator[Updates]:
            checkpoint = opened.checkpoint.using(job).as_stored(raw)
            opened.name = str(name) if name else opened.name and checkpoint.counterpart(opened.name)
            opened.checkpoint, opened.part = opened.checkpoint.as_stored(raw), ""
            opened.index = NameIndex(checkpoint.names)
            yield self._listed(opened) | {self._mode: mode} | self._bar.refreshed(opened, job)
            yield from self.show(visitor, job) if opened.name else [self._page.effect(query=opened.link())]

        return Task("view", work, partial(self._failed, visitor))

    def search(self, visitor: Visitor, query: Any) -> Updates:
        opened = visitor.require_opened()
        opened.query = str(query or "")[:300]
        return self._listed(opened)

    def _copy_names(self, visitor: Visitor, _: None) -> Updates:
        opened = visitor.require_opened()
        chosen = opened.index.matching(opened.query)
        return self._page.effect(copy="\n".join(chosen)) | self._page.say(f"Copied {len(chosen):,} names")

    def select(self, visitor: Visitor, name: Any, part: str = "", reveal_tab: bool = False) -> Task:
        opened = visitor.require_opened()
        opened.name, opened.part = str(name), part
        return replace(self._task(visitor), first=self._page.effect(tab="Tensors") if reveal_tab else {})

    def slice(self, visitor: Visitor, text: Any) -> Task | Updates:
        opened, part = visitor.require_opened(), str(text or "")[:300]
        try:
            _ = self._tensor(opened, Job(), "")[part]
        except SliceError as error:
            return {self._saved: notice(error)}
        opened.part = part
        return self._task(visitor)

    def _zoom(self, visitor: Visitor, spans: Any) -> Task | Updates:
        opened = visitor.require_opened()
        tensor = self._tensor(opened, Job(), opened.part)
        rows, columns = (range(int(start), int(stop)) for start, stop in spans)
        return self.slice(visitor, str(tensor[Grid(tensor.shape).zoom(rows, columns)].indices))

    def _go_to_cell(self, visitor: Visitor, index: Any) -> Task | Updates:
        return self.slice(visitor, around([int(number) for number in index]))

    def _keep_shards(self, visitor: Visitor, wanted: bool) -> Task | Updates:
        visitor.whole_shards = bool(wanted)
        return self._task(visitor) if wanted else {}

    def _tensor(self, opened: Opened, job: Job, part: str) -> Tensor:
        if opened.name is None:
            raise UsageError("Pick a tensor from the list first.")
        return opened.checkpoint.using(job)[opened.name][part]

    def _task(self, visitor: Visitor, confirmed: bool = False) -> Task:
        return Task(
            "view",
            lambda job: self.show(visitor, job, confirmed),
            partial(self._failed, visitor),
            command=_command(visitor, "show"),
        )

    def show(self, visitor: Visitor, job: Job, confirmed: bool = False) -> Iterator[Updates]:
        """Shape and first values at once; the statistics follow."""
        opened = visitor.require_opened()
        checkpoint, part = opened.checkpoint.using(job), opened.part
        opened.results.pop("tensor", None)
        headers_before = len(checkpoint.catalog.manifests)
        tensor = opened.results["tensor"] = self._tensor(opened, job, part)
        costly = tensor.nbytes > _ASK_FIRST_BYTES and checkpoint.catalog.is_remote and not confirmed
        yield {
            self._heading: render("tensor", "heading", tensor, checkpoint.title),
            self._slice: part,
            self._saved: BLANK,
            self._values: BLANK,
            self._stats: render("tensor", "cost" if costly else "waiting", tensor),
            self._python: facts.python_snippet(checkpoint.source, tensor, checkpoint.raw),
            self._shell: facts.shell_snippet(checkpoint.source, tensor, checkpoint.raw),
            **self._page.effect(query=opened.link(), reveal="heading"),
        }
        if len(checkpoint.catalog.manifests) > headers_before:
            yield self._bar.refreshed(opened, job)
        if visitor.whole_shards:
            checkpoint.keep_offline(tensor)
        size = (32, 32) if tensor.selection else (10, 10)
        yield {self._values: render("tensor", "values", detail.corner(tensor, *size), tensor)}
        if survey := tensor.cached_survey() if costly else tensor.survey():
            yield {self._stats: render("tensor", "survey", survey, tensor)}

    def _failed(self, visitor: Visitor, error: InspectorError) -> Updates:
        tensor = visitor.opened.results.get("tensor") if visitor.opened else None
        if not tensor:
            return {self._heading: notice(error), self._stats: BLANK}
        if isinstance(error, CancelledError):
            return {self._stats: render("tensor", "cost", tensor, "Stopped before the statistics were ready.")}
        return {self._stats: notice(error)}

    def _download(self, suffix: str, visitor: Visitor) -> Task:
        def work(job: Job) -> Iterator[Updates]:
            opened = visitor.require_opened()
            tensor = self._tensor(opened, job, opened.part)
            part = str(tensor.selection or "").replace(":", "-")
            name = export.file_name(opened.checkpoint.title, tensor.name, part, suffix=suffix)
            path = visitor.new_export(name, export.size(tensor, suffix))
            yield {self._saved: BLANK}
            yield self._page.deliver(visitor, path, self._saved, export.save(tensor, path).notes)

        command = _command(visitor, "export", "-o", f"tensor{suffix}")
        return Task("export", work, lambda error: {self._saved: notice(error)}, command=command)


def _command(visitor: Visitor, verb: str, *options: str) -> str:
    opened = visitor.require_opened()
    view = [f"--slice={opened.part}"] * bool(opened.part) + ["--raw"] * opened.checkpoint.raw
    return facts.job_command(verb, [opened.typed, opened.name], None, *view, *options)
