"""The History tab: a run's steps, its first anomaly, and the way from there to a tensor or a comparison."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gradio as gr

from inspector.core.job import Job
from inspector.engine import budget
from inspector.errors import UsageError
from inspector.operations.history import follower, steps
from inspector.operations.history.reading import Options
from inspector.operations.history.result import History
from inspector.render import facts, history_plots, reports
from inspector.render.html import render
from inspector.sources.address import tidy
from inspector.web import exports
from inspector.web.page import BLANK, Page, Step, notice
from inspector.web.runner import Task, Updates
from inspector.web.uploads import upload_button
from inspector.web.visitor import Visitor

_FIELDS = ("run", "revisions", "pattern", "budget", "commits")
"""The text boxes and then the tick. The address has these, and the view's `metric` and `layer`."""
_UNEXPECTED = "The page sent something unexpected. Reload it."


@dataclass(frozen=True)
class _Followed:
    typed: Mapping[str, str]
    result: History


class HistoryTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self._page = page
        with gr.Row(elem_classes="inline"):
            first = "A Hub repo" if page.settings.public else "A run's folder, a Hub repo"
            run = page.box("history-run", f"{first}, or several checkpoints", label="Run", remember=True)
            upload_button(
                page,
                "history-upload",
                "Upload steps",
                lambda visitor, source: page.fill_boxes(visitor, {run: source}),
                lambda visitor, source: self._command_for({"run": source}),
                lambda: self._verdict,
            )
        with gr.Row(elem_classes="inline"):
            hints = ("Branches or tags, e.g. step*", "All weights, or a pattern", "Budget, e.g. 200MB")
            named = zip(_FIELDS[1:], hints, strict=False)
            self._boxes = [run, *(page.box(f"history-{name}", hint, remember=True) for name, hint in named)]
            with gr.Column(scale=0, min_width=110):
                self._commits = page.output(gr.Checkbox(label="Commits", container=False))
            start = gr.Button("Follow the run", variant="primary", size="md", scale=0, min_width=140)
        hint = "Each checkpoint is measured against the one before, and the first that leaves the trend is named."
        self._verdict = page.panel("history-verdict", render("common", "empty", "When did the run go wrong?", hint))
        with gr.Column(elem_classes="wi-when"):
            self._views = page.panel("history-views", key=True)
            with gr.Row(elem_classes="inline"):
                exports.report_buttons(page, reports.RESULT_SUFFIXES, self._report, self._command, lambda: self._saved)
                page.copy_link_button()
            self._saved = page.saved_panel("history-saved")
        page.on([start.click, *(box.submit for box in self._boxes)], self._start, [*self._boxes, self._commits])
        page.actions["history-view"] = self._change_view
        page.add_tab(tab, self._shown)

    def follow(self, visitor: Visitor, link: Mapping[str, str]) -> Iterator[Step]:
        """From the address."""
        *texts, commits = wanted = [link.get(name, "") for name in _FIELDS]
        yield self._page.fill_boxes(visitor, dict(zip(self._boxes, texts, strict=True))) | {
            self._commits: bool(commits)
        }
        if "history" not in visitor.results or wanted != [visitor.run.get(name, "") for name in _FIELDS]:
            yield self._start(visitor, *wanted)
        if "history" in visitor.results:
            self._set_view(visitor, link.get("metric", ""), link.get("layer", ""))
            visitor.drawn.discard("history")
            yield self._shown(visitor)

    def _start(self, visitor: Visitor, *values: Any) -> Task:
        texts = [*(str(value or "").strip() for value in values[:-1]), "1" if values[-1] else ""]
        typed = dict(zip(_FIELDS, texts, strict=True))

        def work(job: Job) -> Iterator[Updates]:
            visitor.results.pop("history", None)
            visitor.run = {}
            waiting = render("common", "empty", "Following the run…", "The log below shows how far it is.")
            yield {self._verdict: waiting, self._views: BLANK, self._saved: BLANK}
            sources, options = self._sources(typed["run"]), Options(typed["pattern"] or None, budget.parse(texts[3]))
            result = follower.follow(sources, typed["revisions"], bool(typed["commits"]), options, visitor.access, job)
            job.check()
            visitor.results["history"] = _Followed(typed, result)
            shown = typed | {"run": " ".join(map(steps.without_secrets, sources))}
            visitor.run = {name: value for name, value in shown.items() if value}
            visitor.drawn.discard("history")
            yield self._shown(visitor) | self._page.address(visitor)

        return Task("history", work, lambda error: {self._verdict: notice(error)}, self._command_for(typed))

    def _sources(self, text: str) -> list[str]:
        """Spaces lie between sources, unless they are part of one path."""
        is_one = not self._page.settings.public and os.path.exists(os.path.expanduser(tidy(text)))
        return [tidy(text)] if is_one else [tidy(each.rstrip(",")) for each in text.split()]

    def _shown(self, visitor: Visitor) -> Updates:
        if "history" not in visitor.results or not visitor.must_draw("history"):
            return {}
        followed = self._followed(visitor)
        return {
            self._verdict: render("history", "verdict", followed.result, True),
            self._commits: bool(followed.typed["commits"]),
        } | self._view(visitor)

    def _view(self, visitor: Visitor) -> Updates:
        metric, layer = visitor.run.get("metric", "update"), visitor.run.get("layer")
        return {self._views: render("history", "views", self._followed(visitor).result, [metric], layer, True)}

    def _set_view(self, visitor: Visitor, metric: str, layer: str) -> None:
        view = {"metric": metric if metric in history_plots.METRICS else "", "layer": layer}
        visitor.run = {name: value for name, value in (visitor.run | view).items() if value}

    def _change_view(self, visitor: Visitor, view: Any) -> Updates:
        match view:
            case [str(metric), str(layer)] if layer in history_plots.layers(self._followed(visitor).result):
                is_new = layer != history_plots.chosen_layer(self._followed(visitor).result, visitor.run.get("layer"))
                self._set_view(visitor, metric, layer)
                reveal = self._page.effect(reveal=["history-layer", "nearest"]) if is_new else {}
                return self._view(visitor) | self._page.address(visitor) | reveal
        raise UsageError(_UNEXPECTED)

    def link_to_tensor(self, visitor: Visitor, cell: Any) -> dict[str, str]:
        result, place, tensor = self._cell(visitor, cell)
        return {"source": result.steps[place].source, "tensor": tensor}

    def link_to_comparison(self, visitor: Visitor, cell: Any) -> dict[str, str]:
        """Of a step with the last one before it that was read: of one tensor, or else as far as the history went."""
        result, place, tensor = self._cell(visitor, cell)
        if not (before := [step for step in result.steps[:place] if not step.problem]):
            raise UsageError("No step before that one could be read, so there is nothing to compare it with.")
        typed = self._followed(visitor).typed
        link = {"tab": "compare", "a": before[-1].source, "b": result.steps[place].source}
        link |= {"pattern": tensor or typed["pattern"], "budget": typed["budget"], "pair": tensor}
        return (visitor.opened.link() if visitor.opened else {}) | {key: text for key, text in link.items() if text}

    def _cell(self, visitor: Visitor, cell: Any) -> tuple[History, int, str]:
        result = self._followed(visitor).result
        match cell:
            case [int(place), str(tensor)] if 0 <= place < len(result.steps):
                return result, place, tensor
        raise UsageError(_UNEXPECTED)

    def _followed(self, visitor: Visitor) -> _Followed:
        if not isinstance(followed := visitor.results.get("history"), _Followed):
            raise UsageError("There is no history yet. Press Follow the run.")
        return followed

    def _report(self, visitor: Visitor, job: Job) -> tuple[str, reports.Report]:
        return "history", reports.of_history(self._followed(visitor).result)

    def _command(self, visitor: Visitor, *options: str) -> str:
        return self._command_for(self._followed(visitor).typed, *options)

    def _command_for(self, typed: Mapping[str, str], *options: str) -> str:
        named = {"--revisions": typed.get("revisions"), "--only": typed.get("pattern")}
        flags = [f"{flag}={value}" for flag, value in named.items() if value]
        flags += ["--commits"] if typed.get("commits") else []
        sources = map(steps.without_secrets, self._sources(typed["run"]))
        return facts.job_command("history", [*sources], typed.get("budget"), *flags, *options)
