"""The open model's check. It starts by itself, in a lane of its own, unless it needs many requests."""

from collections.abc import Callable, Iterator
from typing import Any

from inspector.core.job import Job
from inspector.errors import InspectorError
from inspector.operations.check import checker
from inspector.render import facts
from inspector.web.page import Page, Step
from inspector.web.runner import Task, Updates
from inspector.web.source_bar import SourceBar
from inspector.web.visitor import Opened, Visitor


class Checking:
    """`in_the_tab` draws the check where the Health tab has it."""

    def __init__(self, page: Page, bar: SourceBar, in_the_tab: Callable[[Opened], Updates]) -> None:
        self._bar = bar
        self._in_the_tab = in_the_tab
        # The page sends `check` as an event of its own, so that nothing else in the opening waits for it.
        page.actions.update({"check": self._if_due, "check-now": lambda visitor, _: self._start(visitor)})

    def _if_due(self, visitor: Visitor, _: Any) -> Step:
        opened = visitor.opened
        if not opened or "check" in visitor.jobs:
            return {}
        if opened.check or opened.check_is_costly:
            return self._drawn(opened)
        return self._start(visitor, unasked=True)

    def _start(self, visitor: Visitor, unasked: bool = False) -> Step:
        opened = visitor.require_opened()
        if "check" in visitor.jobs:
            return {}

        def work(job: Job) -> Iterator[Updates]:
            yield self._drawn(opened)
            result = checker.check(opened.checkpoint.using(job), visitor.server.gate.transformers())
            job.check()
            opened.check, opened.is_checking = result, False
            yield self._bar.refreshed(opened, job) | self._in_the_tab(opened)

        def failed(error: InspectorError) -> Updates:
            opened.check_failure, opened.is_checking = error, False
            return self._drawn(opened)

        opened.check_failure, opened.is_checking = None, True
        return Task("check", work, failed, facts.job_command("check", [opened.typed]), unasked)

    def _drawn(self, opened: Opened) -> Updates:
        return self._bar.standing(opened) | self._in_the_tab(opened)
