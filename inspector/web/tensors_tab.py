"""The Tensors tab: the list, and one tensor's statistics, plots, values and downloads."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import gradio as gr

from inspector.checkpoint.tensor import Tensor
from inspector.core.job import Job
from inspector.core.slicing import around
from inspector.errors import CancelledError, InspectorError, SliceError, UsageError
from inspector.operations import show
from inspector.operations.export import writers
from inspector.render import facts
from inspector.render.html import render
from inspector.web import exports
from inspector.web.browse import NameIndex
from inspector.web.closer import CloserLooks
from inspector.web.page import BLANK, Page, Step, notice
from inspector.web.profiles import StatsPanel
from inspector.web.runner import Task, Updates
from inspector.web.source_bar import SourceBar
from inspector.web.visitor import Opened, Visitor

_ASK_FIRST_BYTES = 300_000_000
_LONGEST_TEXT = 300
_REAL, _STORED = "Real values", "As stored"


class TensorsTab:
    def __init__(self, page: Page, bar: SourceBar, tab: gr.Tab) -> None:
        self._page = page
        self._bar = bar
        self._closer = CloserLooks(page, self._take_slice)
        with gr.Row():
            with gr.Column(scale=3, min_width=300, elem_classes="wi-when"):
                self._search = page.box("search", "Search, or *.mlp.*", label="Search tensors")
                self._mode = page.output(
                    gr.Radio([_REAL, _STORED], value=_REAL, label="Quantised weights", container=False, elem_id="mode")
                )
                self._list = page.panel("names", key=True)
            with gr.Column(scale=8, min_width=320):
                self._heading = page.panel("heading", render("app", "welcome"))
                self._build_detail()
        page.on_typing(self._search, self._search_names)
        page.on([self._mode.input], self._choose_mode, [self._mode, self._slice])
        page.actions.update(
            {
                "tensor": self._select,
                "search": lambda visitor, query: self._search_names(visitor, query) | {self._search: query},
                "page": lambda visitor, number: self._listed(visitor.require_opened(), int(number)),
                "copy-names": self._copy_names,
                "measure": lambda visitor, _: self._task(visitor, confirmed=True),
                "whole": lambda visitor, _: self._take_slice(visitor, ""),
                "stored-part": lambda visitor, name: self._switch(visitor, _STORED, name),
                "tensor-link": self._jump,
                "zoom": self._zoom,
                "profiles": self._profiles.choose,
                "channel": lambda visitor, part: self._take_slice(visitor, part, is_zoom=True),
                "zoom-out": self._zoom_out,
                "cell": lambda visitor, index: self._take_slice(visitor, around([int(each) for each in index])),
            }
        )
        page.add_tab(tab, self._shown)
        page.follows_the_model(self._search, self._mode, self._list, self._heading, *self._detail, *self._closer.panels)

    def _build_detail(self) -> None:
        page = self._page
        with gr.Column(elem_classes="wi-when"):
            with gr.Row(elem_classes="inline"):
                self._slice = page.box("slice", "Slice, such as 0:8, :", label="Slice")
                for label, suffix in (("Download .pt", ".pt"), (".safetensors", ".safetensors"), (".npy", ".npy")):
                    variant: Any = "primary" if suffix == ".pt" else "secondary"
                    button = gr.Button(label, variant=variant, size="md", scale=0, min_width=20 + 9 * len(label))
                    page.on([button.click], partial(self._download, suffix), [self._slice])
                page.copy_link_button()
            self._saved = page.saved_panel("saved")
            self._stats = page.panel("stats", key=True)
            self._profiles = StatsPanel(self._stats, self._closer.token_rows)
            self._closer.build_finder()
            self._values = page.panel("values")
            self._closer.build_offers()
            with gr.Accordion("Copy as Python or CLI", open=False):
                code: dict[str, Any] = {
                    "interactive": False,
                    "wrap_lines": True,
                    "show_line_numbers": False,
                    "lines": 2,
                    "buttons": ["copy"],
                }
                self._python = page.output(gr.Code("", label="Python", language="python", **code))
                self._shell = page.output(gr.Code("", label="Command line", language="shell", **code))
            if not page.settings.public:
                keep = gr.Checkbox(
                    label="Download the whole shard into the Hub's cache, for use offline", container=False
                )
                page.on([keep.input], self._keep_shards, [keep])
        page.on([self._slice.submit], self._take_slice, [self._slice])
        self._detail = (self._slice, self._saved, self._stats, self._values, self._python, self._shell)

    def _shown(self, visitor: Visitor) -> Iterator[Step]:
        if not (opened := visitor.opened):
            return
        if visitor.must_draw("names"):
            if opened.name and opened.query and opened.name not in opened.index.matching(opened.query):
                opened.query = ""
            mode = _STORED if opened.checkpoint.raw else _REAL
            yield (
                self._listed(opened)
                | {self._search: opened.query, self._mode: mode}
                | self._page.effect(highlight="names")
            )
        if visitor.must_draw("tensor"):
            yield self._task(visitor) if opened.name else self._unpicked(opened)

    def _unpicked(self, opened: Opened) -> Updates:
        hint = "Choose one from the list to see its statistics and values, or to download it."
        prompt = ("Pick a tensor", hint) if len(opened.index) else ("No tensors", "This file holds metadata only.")
        shown = {self._heading: render("common", "empty", *prompt), self._stats: BLANK, self._values: BLANK}
        return shown | self._page.effect(mark=None)

    def follow(self, visitor: Visitor, link: Mapping[str, str]) -> Iterator[Step]:
        """Go to another place in the open model. It is drawn when the tab is."""
        opened, raw = visitor.require_opened(), link.get("raw") == "1"
        name, part = link.get("tensor"), link.get("slice", "")
        if (name, raw) != (opened.name, opened.checkpoint.raw):
            visitor.drawn -= {"names", "tensor"}
            opened.zoomed_from.clear()
        elif part != opened.part:
            visitor.drawn.discard("tensor")
        if "tensor" not in visitor.drawn:
            visitor.dismiss("view")
        opened.name, opened.part = name, part

        def work(job: Job) -> Iterator[Updates]:
            _set_mode(opened, raw, job)
            yield self._bar.drawn(opened, job)

        if visitor.must_draw("summary") or raw != opened.checkpoint.raw:
            yield Task("view", work, partial(self._failed, visitor))

    def _listed(self, opened: Opened, number: int | None = None) -> Updates:
        """With no `number`, the page that has the chosen tensor."""
        page, checkpoint = opened.index.page(opened.query, number, opened.name), opened.checkpoint
        quantised = checkpoint.has_quantised_weights
        return {self._list: render("app", "names", page, checkpoint.known_info, quantised, opened.name)}

    def _choose_mode(self, visitor: Visitor, mode: str, text: Any) -> Task:
        opened, part = visitor.require_opened(), str(text or "").strip()[:_LONGEST_TEXT]
        with suppress(SliceError, UsageError):
            self._tensor(opened, Job(), part)
            opened.part = part
        return self._switch(visitor, mode)

    def _switch(self, visitor: Visitor, mode: str, name: Any = None) -> Task:
        """Between real and stored values, staying on the same weight, and on its slice if the shapes agree."""
        opened, raw = visitor.require_opened(), mode != _REAL

        def work(job: Job) -> Iterator[Updates]:
            before = opened.name and opened.checkpoint.known_info(opened.name)
            _set_mode(opened, raw, job)
            checkpoint = opened.checkpoint.using(job)
            opened.name = str(name) if name else opened.name and checkpoint.counterpart(opened.name)
            if not before or not opened.name or checkpoint[opened.name].shape != before.shape:
                opened.part, opened.zoomed_from = "", []
            yield self._listed(opened) | {self._mode: mode} | self._bar.refreshed(opened, job)
            yield from self._show(visitor, job) if opened.name else [self._page.address(visitor)]

        return Task("view", work, partial(self._failed, visitor))

    def _search_names(self, visitor: Visitor, text: Any) -> Updates:
        opened, query = visitor.opened, str(text or "")[:_LONGEST_TEXT]
        if not opened or query == opened.query:
            return {}
        opened.query = query
        return self._listed(opened, 0)

    def _copy_names(self, visitor: Visitor, _: None) -> Updates:
        opened = visitor.require_opened()
        chosen = opened.index.matching(opened.query)
        return self._page.effect(copy="\n".join(chosen)) | self._page.say(f"Copied {len(chosen):,} names")

    def _select(self, visitor: Visitor, name: Any) -> Task:
        opened = visitor.require_opened()
        opened.name, opened.part, opened.zoomed_from = str(name), "", []
        return self._task(visitor)

    def _jump(self, visitor: Visitor, place: Any) -> Iterator[Step]:
        """From a finding, a map or a table in another tab."""
        opened = visitor.require_opened()
        link = opened.link() | {"tensor": str(place[0]), "slice": str(place[1])}
        if link["tensor"] not in opened.checkpoint:
            # Findings name real weights, which may be stored under other names.
            link.pop("raw", None)
        yield from self.follow(visitor, link)
        yield self._page.show_tab(visitor, "tensors") | self._page.address(visitor)
        yield from self._shown(visitor)

    def _take_slice(self, visitor: Visitor, text: Any, is_zoom: bool = False) -> Step:
        opened, part = visitor.require_opened(), str(text or "").strip()[:_LONGEST_TEXT]
        try:
            self._tensor(opened, Job(), part)
        except SliceError as error:
            return {self._saved: notice(error)}
        opened.part, opened.zoomed_from = part, [*_wider(opened), opened.part] if is_zoom else []
        return self._task(visitor)

    def _zoom(self, visitor: Visitor, target: Any) -> Task:
        opened = visitor.require_opened()
        rows, columns = (range(int(start), int(stop)) for start, stop in target["spans"])
        row, column = map(int, target["cell"])

        def work(job: Job) -> Iterator[Updates]:
            closer = str(show.zoomed(self._tensor(opened, job, opened.part), rows, columns, (row, column)).indices)
            opened.zoomed_from = [*_wider(opened), opened.part]
            opened.part = closer
            yield from self._show(visitor, job)

        return Task("view", work, partial(self._failed, visitor), _command(opened, "show", opened.part))

    def _zoom_out(self, visitor: Visitor, _: None) -> Task:
        opened = visitor.require_opened()
        *opened.zoomed_from, opened.part = _wider(opened) or [""]
        return self._task(visitor)

    def _keep_shards(self, visitor: Visitor, wanted: bool) -> Step:
        visitor.whole_shards = bool(wanted)
        return self._task(visitor) if wanted else {}

    def _tensor(self, opened: Opened, job: Job, part: str) -> Tensor:
        if opened.name is None:
            raise UsageError("Pick a tensor from the list first.")
        return opened.checkpoint.using(job)[opened.name][part]

    def _task(self, visitor: Visitor, confirmed: bool = False) -> Task:
        opened = visitor.require_opened()
        work = partial(self._show, visitor, confirmed=confirmed)
        return Task("view", work, partial(self._failed, visitor), _command(opened, "show", opened.part))

    def _show(self, visitor: Visitor, job: Job, confirmed: bool = False) -> Iterator[Updates]:
        """Shape and first values at once; the statistics follow."""
        opened = visitor.require_opened()
        checkpoint, part = opened.checkpoint.using(job), opened.part
        opened.results.pop("tensor", None)
        self._profiles.stop(visitor)
        headers_before = len(checkpoint.files.manifests)
        tensor = opened.results["tensor"] = self._tensor(opened, job, part)
        costly = tensor.nbytes > _ASK_FIRST_BYTES and checkpoint.is_remote and not confirmed
        yield {
            self._heading: render("tensor", "heading", tensor, checkpoint.title),
            self._slice: part,
            self._saved: BLANK,
            self._values: BLANK,
            self._stats: render("tensor", "cost" if costly else "waiting", tensor),
            self._python: facts.python_snippet(checkpoint.source, tensor, checkpoint.raw),
            self._shell: facts.shell_snippet(checkpoint.source, tensor, checkpoint.raw),
            **self._closer.cleared(visitor),
            **self._page.effect(reveal=["heading", "nearest"], mark=tensor.name),
            **self._page.address(visitor),
        }
        if len(checkpoint.files.manifests) > headers_before:
            yield self._bar.refreshed(opened, job)
        if visitor.whole_shards:
            checkpoint.keep_offline(tensor)
        size = (32, 32) if tensor.selection else (10, 10)
        corner = show.corner(tensor, *size)
        yield {self._values: render("tensor", "values", corner, tensor)} | self._closer.offered(opened, tensor)
        if survey := tensor.cached_survey() if costly else tensor.survey():
            is_large = tensor.nbytes > _ASK_FIRST_BYTES and checkpoint.is_remote
            yield from self._profiles.show(opened, tensor, survey, bool(_wider(opened)), is_large)
        # A vocabulary can be tens of megabytes, so it comes last.
        if rows := self._closer.token_rows(opened, tensor):
            labelled = render("tensor", "values", corner, tensor, rows)
            yield {self._values: labelled} | self._closer.finder(opened, rows, tensor)

    def _failed(self, visitor: Visitor, error: InspectorError) -> Updates:
        tensor = visitor.opened.results.get("tensor") if visitor.opened else None
        if not tensor:
            return {self._heading: notice(error), self._stats: BLANK}
        if isinstance(error, CancelledError):
            return {self._stats: render("tensor", "cost", tensor, "Stopped before the statistics were ready.")}
        return {self._stats: notice(error)}

    def _download(self, suffix: str, visitor: Visitor, text: Any) -> Task:
        """Of the slice in the box, whether or not Enter has shown it."""
        opened, part = visitor.require_opened(), str(text or "")[:_LONGEST_TEXT]

        def prepare(job: Job) -> exports.Export:
            tensor = self._tensor(opened, job, part)
            place = str(tensor.selection or "").replace(":", "-")
            ending = f"__stored{suffix}" if opened.checkpoint.raw else suffix
            return exports.of_tensor(
                tensor, writers.file_name(opened.checkpoint.title, tensor.name, place, suffix=ending)
            )

        command = _command(opened, "export", part, "-o", f"tensor{suffix}")
        return exports.task(self._page, visitor, prepare, self._saved, command)


def _set_mode(opened: Opened, raw: bool, job: Job) -> None:
    if raw != opened.checkpoint.raw:
        checkpoint = opened.checkpoint.as_stored(raw)
        opened.index, opened.checkpoint = NameIndex(checkpoint.using(job).names), checkpoint


def _wider(opened: Opened) -> list[str]:
    """The slices that were zoomed through, less any that Back has left since."""
    trail = opened.zoomed_from
    return trail[: trail.index(opened.part)] if opened.part in trail else trail


def _command(opened: Opened, verb: str, part: str, *options: str) -> str:
    return facts.job_command(
        verb, [opened.typed, opened.name], None, *facts.view(part, opened.checkpoint.raw), *options
    )
