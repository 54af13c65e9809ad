"""The statistics panel of the Tensors tab, with profiles along its heatmap once they are asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gradio as gr

from inspector.checkpoint.survey import Survey
from inspector.checkpoint.tensor import Tensor
from inspector.core.job import Job
from inspector.errors import InspectorError, LimitError, UsageError
from inspector.operations.channels import edges
from inspector.operations.closer.tokens import TokenRows
from inspector.render import profiles
from inspector.render.html import render
from inspector.web.page import notice
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Opened, Visitor

_FIGURE, _SHOWN, _LANE = "profile-figure", "profiled", "profiles"


@dataclass
class _Shown:
    tensor: Tensor
    survey: Survey
    is_zoomed: bool
    found: edges.Edges | None = None
    tokens: TokenRows | None = None

    def is_current(self, opened: Opened) -> bool:
        return self.tensor is opened.results.get("tensor")

    def drawn(self, figure: str | None = None) -> str:
        view = profiles.of(self.found, figure, self.tokens) if self.found and figure else None
        return render("tensor", "survey", self.survey, self.tensor, self.is_zoomed, edges.has_edges(self.tensor), view)


class StatsPanel:
    def __init__(self, panel: gr.HTML, token_rows: Callable[[Opened, Tensor], TokenRows | None]) -> None:
        self._panel, self._token_rows = panel, token_rows

    def show(
        self, opened: Opened, tensor: Tensor, survey: Survey, is_zoomed: bool, is_costly: bool
    ) -> Iterator[Updates]:
        """Profiles that were asked for stay on from tensor to tensor, unless reading one again `is_costly`."""
        shown = opened.results[_SHOWN] = _Shown(tensor, survey, is_zoomed)
        yield {self._panel: shown.drawn()}
        if not is_costly and edges.has_edges(tensor) and (figure := opened.results.get(_FIGURE)):
            yield self._profiled(opened, shown, figure, tensor.job)

    def choose(self, visitor: Visitor, figure: Any) -> Task | Updates:
        """No `figure` hides the profiles."""
        opened = visitor.require_opened()
        if figure not in (None, *profiles.FIGURES):
            raise UsageError("The page sent something unexpected. Reload it.")
        opened.results[_FIGURE], shown = figure, opened.results.get(_SHOWN)
        if not shown or not shown.is_current(opened) or not edges.has_edges(shown.tensor):
            return {}
        if shown.found or not figure:
            return {self._panel: shown.drawn(figure)}

        def work(job: Job) -> Iterator[Updates]:
            yield {self._panel: shown.drawn() + render("tensor", "waiting", shown.tensor, "the profiles")}
            yield self._profiled(opened, shown, figure, job)

        def failed(error: InspectorError) -> Updates:
            return {self._panel: shown.drawn() + notice(error)} if shown.is_current(opened) else {}

        return Task(_LANE, work, failed)

    def stop(self, visitor: Visitor) -> None:
        visitor.dismiss(_LANE)

    def _profiled(self, opened: Opened, shown: _Shown, figure: str, job: Job) -> Updates:
        shown.tokens = self._token_rows(opened, shown.tensor.using(job))
        try:
            shown.found = edges.of(opened.checkpoint.using(job), shown.tensor.using(job))
        except LimitError as error:
            return {self._panel: shown.drawn() + notice(error)}
        return {self._panel: shown.drawn(figure)} if shown.is_current(opened) else {}
