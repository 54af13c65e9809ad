"""From an address to its view: for a link, a reload, Back, and a visit that has to begin again."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from inspector.core.job import Job
from inspector.errors import ChangedError, UsageError
from inspector.render.html import render
from inspector.web.account import Account
from inspector.web.compare_tab import CompareTab
from inspector.web.health_tab import HealthTab
from inspector.web.history_tab import HistoryTab
from inspector.web.page import Page, Step
from inspector.web.runner import Task, Updates
from inspector.web.source_bar import SourceBar
from inspector.web.tensors_tab import TensorsTab
from inspector.web.visitor import Visitor

_ENDED = (
    "This visit had ended, because the page was away too long, you signed out elsewhere or the server restarted. "
    "A pasted token and uploads went with it; the rest is opened again."
)
_INTERRUPTED = "The page reloaded or lost its connection, which stopped what was running. Start it again to go on."
_FIRST_STEPS = {
    "look": {"source": "demo", "tensor": "model.layers.1.mlp.up_proj.weight"},
    "scan": {"source": "demo-damaged", "tab": "health"},
    "compare": {"a": "demo", "b": "demo-damaged"},
}


class Navigation:
    def __init__(
        self,
        page: Page,
        account: Account,
        bar: SourceBar,
        tensors: TensorsTab,
        health: HealthTab,
        compare: CompareTab,
        history: HistoryTab,
    ) -> None:
        self._page = page
        self._account = account
        self._bar = bar
        self._tensors = tensors
        self._health = health
        self._compare = compare
        self._history = history
        page.actions["step-tensor"] = lambda visitor, cell: self._lead(visitor, history.link_to_tensor(visitor, cell))
        page.actions["step-compare"] = lambda visitor, at: self._lead(visitor, history.link_to_comparison(visitor, at))
        # `resume` does nothing itself: like any event, it begins the visit again if that has ended.
        page.actions.update({"first-step": self._first_step, "resume": lambda visitor, _: {}})

    def arrive(self, visitor: Visitor, link: Mapping[str, str], ended: bool) -> Iterator[Step]:
        """Draw everything: the page is new, or what it shows belongs to a visit that has `ended`."""
        page, news = self._page, _ENDED if ended else _INTERRUPTED if visitor.was_interrupted else ""
        visitor.begin_page()
        yield (
            (page.without_results() if ended else page.remembered(visitor))
            | self._account.shown(visitor)
            | page.effect(arrived=True)
            | self._show_tab(visitor, link)
        )
        if opened := visitor.opened:
            try:
                opened.checkpoint.files.source.confirm_unchanged()
            except ChangedError:
                visitor.close_model()
        yield from map(
            self._unrecorded, self._go(visitor, link, render("common", "notice", news, "warning") if news else "")
        )

    def follow(self, visitor: Visitor, link: Mapping[str, str], turn: int) -> Iterator[Step]:
        """Back or Forward. A later `turn` ends this one."""
        if visitor.dismiss("open"):
            visitor.drawn.discard("summary")
        yield self._show_tab(visitor, link)
        remaining = self._go(visitor, link)
        while visitor.turn == turn and (step := next(remaining, None)) is not None:
            yield self._unrecorded(step)

    def reopen_if_changed(self, visitor: Visitor) -> Iterator[Step]:
        if (opened := visitor.opened) and opened.has_changed:
            opened.has_changed = False
            yield self._unrecorded(self._bar.open(visitor, opened.typed, opened.link()))

    def _show_tab(self, visitor: Visitor, link: Mapping[str, str]) -> Updates:
        implied = "compare" if _compares(link) else "history" if link.get("run") else "tensors"
        return self._page.show_tab(visitor, link.get("tab", implied))

    def _go(self, visitor: Visitor, link: Mapping[str, str], news: str = "") -> Iterator[Step]:
        page, opened = self._page, visitor.opened
        if not link.get("source"):
            visitor.close_model()
            yield page.without_the_model() | page.dock(visitor, "Ready")
        elif not opened or opened.link()["source"] != link["source"]:
            yield self._bar.open(visitor, link["source"], link)
        else:
            yield from self._tensors.follow(visitor, link)
        if news:
            yield {self._bar.news: news}
        if _compares(link):
            yield from self._compare.follow(visitor, link)
        if link.get("run"):
            yield from self._history.follow(visitor, link)
        yield from page.fill_tab(visitor)

    def _lead(self, visitor: Visitor, link: Mapping[str, str]) -> Iterator[Step]:
        """To another view, as one step for Back."""
        page = self._page
        yield self._show_tab(visitor, link) | page.address(visitor, link) | page.effect(reveal=["top", "start"])
        yield from map(self._unrecorded, self._go(visitor, link))

    def _first_step(self, visitor: Visitor, name: Any) -> Iterator[Step]:
        if not (link := _FIRST_STEPS.get(str(name))):
            raise UsageError("The page sent something unexpected. Reload it.")
        yield self._show_tab(visitor, link)
        yield from self._go(visitor, link)
        if name == "scan":
            yield self._health.scan(visitor, "", "", None)

    def _unrecorded(self, step: Step) -> Step:
        """The address is already the browser's, so the step may add nothing to its history."""

        def without_address(updates: Updates) -> Updates:
            return {each: value for each, value in updates.items() if each is not self._page.effects["address"]}

        if not isinstance(step, Task):
            return without_address(step)
        task = step

        def work(job: Job) -> Iterator[Updates]:
            return map(without_address, task.work(job))

        return replace(task, work=work)


def _compares(link: Mapping[str, str]) -> bool:
    return bool(link.get("a") and link.get("b"))
