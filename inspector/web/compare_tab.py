"""The Compare tab: two sources, their verdict, and one pair up close."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import gradio as gr

from inspector import budget, export, reports
from inspector.checkpoint import Checkpoint
from inspector.compare import Comparison, delta
from inspector.compare.lineage import suggested_base
from inspector.compare.naming import parse_renames
from inspector.compare.operand import Match
from inspector.compare.result import Diff, Pair
from inspector.errors import UsageError
from inspector.job import Job
from inspector.render import compare, facts
from inspector.render.html import render
from inspector.sources.address import tidy
from inspector.web.model_tab import download_buttons, ranked, require_both, source_boxes
from inspector.web.page import BLANK, Page, notice
from inspector.web.runner import Task, Updates
from inspector.web.visitor import Visitor

FIELDS = ("a", "b", "pattern", "budget", "rename")
_PLOTTED_BYTES = 100_000_000
_SINGULAR_VALUES = 16


@dataclass(frozen=True)
class _Compared:
    result: Diff
    matches: list[Match]


class CompareTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self._page = page
        self._boxes = source_boxes(page, "compare", "A: the original or base", "B: the conversion or fine-tune")
        with gr.Row(elem_classes="inline"):
            hints = ("All tensors, or a pattern", "Budget, e.g. 20MB", "Renames: OLD=NEW …")
            self._boxes += [
                page.search_box(f"compare-{name}", hint) for name, hint in zip(FIELDS[2:], hints, strict=True)
            ]
            start = gr.Button("Compare", variant="primary", size="md", scale=0, min_width=100)
        self._verdict = page.panel("compare-verdict", self._invitation())
        with gr.Column(elem_classes="wi-when"):
            with gr.Row(elem_classes="inline"):
                download_buttons(page, reports.RESULT_SUFFIXES, self._report, lambda: self._saved)
                page.copy_link_button()
            self._saved = page.panel("compare-saved")
            self._pair = page.panel("pair")
            self._views = page.panel("compare-views")
            self._table = page.panel("compare-table", key=True)
        page.on([start.click, *(box.submit for box in self._boxes)], self.compare, self._boxes)
        page.actions.update(
            pair=self._show_pair, singular=lambda visitor, link: self._show_pair(visitor, link, True), delta=self._delta
        )
        page.actions["compare-table"] = lambda visitor, place: self._ranked(self._compared(visitor).result, place)
        page.when_shown(tab, self._suggest)
        page.sign_out_resets.append(lambda: {self._verdict: self._invitation(), self._table: BLANK, self._pair: BLANK})

    def _invitation(self) -> str:
        hint = "Any two sources, in any formats. They are streamed side by side, and neither is downloaded."
        return render("common", "empty", "Is the conversion right? What did the fine-tune change?", hint)

    def _suggest(self, visitor: Visitor) -> Task | Updates:
        opened = visitor.opened
        if not opened or "compared" in visitor.results or "compare" in visitor.jobs or "suggested" in opened.results:
            return {}
        opened.results["suggested"] = True

        def work(job: Job) -> Iterator[Updates]:
            base = suggested_base(opened.checkpoint.using(job))
            yield {self._boxes[0]: base, self._boxes[1]: opened.typed} if base else {self._boxes[0]: opened.typed}

        return Task("suggest", work, lambda error: {})

    def follow(self, visitor: Visitor, values: list[str]) -> Task:
        """From a shared link."""
        shown = dict(zip(self._boxes, values, strict=True)) | self._page.effect(tab="Compare")
        return replace(self.compare(visitor, *values), first=shown)

    def compare(self, visitor: Visitor, *typed: Any) -> Task:
        a, b, pattern, limit, renames = (str(value or "").strip() for value in typed)

        def work(job: Job) -> Iterator[Updates]:
            visitor.results.pop("compared", None)
            yield {
                self._verdict: render("common", "empty", "Comparing…", "The log below shows how far it is."),
                self._table: BLANK,
            }
            require_both(a, b)
            options = (pattern, budget.parse(limit), parse_renames(renames.split()))
            first, second = (Checkpoint.open(source, visitor.access, job) for source in (a, b))
            comparison = Comparison(first, second, *options)
            result = comparison.run()
            visitor.results["compared"] = _Compared(result, comparison.matches)
            shown = [
                tidy(given) if each.catalog.source.commit else each.source for given, each in ((a, first), (b, second))
            ]
            query = {
                name: value for name, value in zip(FIELDS, (*shown, pattern, limit, renames), strict=True) if value
            }
            drawn = {
                self._verdict: render("compare", "verdict", result),
                self._views: render("compare", "views", result).strip() or BLANK,
            }
            yield (
                drawn
                | {self._pair: BLANK, self._saved: BLANK}
                | self._ranked(result, (None, False, 0))
                | self._page.effect(query=query)
            )

        return Task(
            "compare",
            work,
            lambda error: {self._verdict: notice(error)},
            command=facts.job_command("diff", [a, b, pattern], limit),
        )

    def _ranked(self, result: Diff, place: Any) -> Updates:
        return {self._table: ranked(compare.table(result), place, "compare", "pair")}

    def _compared(self, visitor: Visitor) -> _Compared:
        if not isinstance(compared := visitor.results.get("compared"), _Compared):
            raise UsageError("There is no comparison yet. Press Compare.")
        return compared

    def _find(self, visitor: Visitor, name: Any) -> tuple[Pair, Match]:
        """Of the parts of a fused tensor, the worst."""
        compared = self._compared(visitor)
        found = [
            (pair, match)
            for pair, match in zip(compared.result.pairs, compared.matches, strict=True)
            if name in (pair.a, pair.label)
        ]
        if not found:
            raise UsageError("That tensor has no counterpart, so there is no pair to show.")
        return max(found, key=lambda each: each[0].rel_error or 0)

    def _show_pair(self, visitor: Visitor, link: Any, decompose: bool = False) -> Task:
        def work(job: Job) -> Iterator[Updates]:
            pair, match = self._find(visitor, link[0])
            yield {self._pair: render("compare", "pair", pair, [], False), **self._page.effect(reveal="pair")}
            tensors = [("A", delta.as_tensor(match.a, job)), ("B", delta.as_tensor(match.b, job))]
            tensors += [("B - A", delta.difference(match, job))] if match.a.shape == match.b.shape else []
            share = _PLOTTED_BYTES / max(match.a.nbytes, match.b.nbytes, 1)
            surveys = [
                (title, (each[: max(int(share * each.shape[0]), 1)] if share < 1 else each).survey())
                for title, each in tensors
            ]
            if decompose and match.a.count and match.a.shape:
                pair = replace(pair, singular_values=delta.singular_values(match, _SINGULAR_VALUES, job))
            yield {self._pair: render("compare", "pair", pair, surveys, share < 1), **self._page.effect(reveal="pair")}

        return Task("pair", work, lambda error: {self._pair: notice(error)})

    def _delta(self, visitor: Visitor, name: Any) -> Task:
        def work(job: Job) -> Iterator[Updates]:
            tensor = delta.difference(self._find(visitor, name)[1], job)
            path = visitor.new_export(export.file_name(tensor.name, suffix=".pt"), export.size(tensor, ".pt"))
            yield self._page.deliver(visitor, export.save(tensor, path).path, self._saved)

        return Task("export", work, lambda error: {self._saved: notice(error)})

    def _report(self, visitor: Visitor, job: Job) -> tuple[str, reports.Report]:
        return "comparison", reports.of_diff(self._compared(visitor).result)
