"""The Compare tab: two sources, their verdict, and one pair up close."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gradio as gr

from inspector.core.job import Job
from inspector.engine import budget
from inspector.errors import InspectorError, UsageError
from inspector.models.naming import parse_renames
from inspector.models.opening import open_named
from inspector.operations.diff import delta, error_limit
from inspector.operations.diff.comparison import Comparison
from inspector.operations.diff.lineage import suggested_base
from inspector.operations.diff.operand import Match
from inspector.operations.diff.result import Diff, Pair
from inspector.operations.export import writers
from inspector.render import compare, facts, reports
from inspector.render.html import render
from inspector.sources.address import tidy
from inspector.web import exports
from inspector.web.model_tab import ranked, require_both, source_boxes
from inspector.web.page import BLANK, Page, Step, notice
from inspector.web.runner import Task, Updates
from inspector.web.uploads import upload_button
from inspector.web.visitor import Visitor

FIELDS = ("a", "b", "base", "pattern", "budget", "rename", "max_error")
"""The text boxes. The address has these, and `weights_only` if that is ticked."""
_IN_ADDRESS = (*FIELDS, "weights_only")
_PLOTTED_BYTES = 100_000_000
_SINGULAR_VALUES = 16


@dataclass(frozen=True)
class _Compared:
    typed: Mapping[str, str]
    result: Diff
    matches: list[Match]


class CompareTab:
    def __init__(self, page: Page, tab: gr.Tab) -> None:
        self._page = page
        sides = ("A: the original, or the fine-tune to look for", "B: the conversion, merge or fine-tune")
        self._boxes = source_boxes(page, "compare", sides, _command, lambda: self._verdict)
        self._boxes.append(self._base_box())
        with gr.Row(elem_classes="inline"):
            hints = ("All tensors, or a pattern", "Budget, e.g. 20MB", "Renames: OLD=NEW …", "Max error, e.g. 0.01")
            self._boxes += [
                page.box(f"compare-{name}", hint, remember=True) for name, hint in zip(FIELDS[3:], hints, strict=True)
            ]
            # Gradio wraps a checkbox in a form, which would shrink to nothing on a phone.
            with gr.Column(scale=0, min_width=136):
                self._weights_only = page.output(gr.Checkbox(label="Weights only", container=False))
            start = gr.Button("Compare", variant="primary", size="md", scale=0, min_width=100)
        self._verdict = page.panel("compare-verdict", self._invitation())
        with gr.Column(elem_classes="wi-when"):
            with gr.Row(elem_classes="inline"):
                exports.report_buttons(page, reports.RESULT_SUFFIXES, self._report, self._command, lambda: self._saved)
                page.copy_link_button()
            self._saved = page.saved_panel("compare-saved")
            self._pair = page.panel("pair")
            self._views = page.panel("compare-views")
            self._table = page.panel("compare-table", key=True)
        page.on([start.click, *(box.submit for box in self._boxes)], self.compare, [*self._boxes, self._weights_only])
        page.actions.update(
            pair=self._show_pair, singular=lambda visitor, link: self._show_pair(visitor, link, True), delta=self._delta
        )
        page.actions["compare-table"] = lambda visitor, place: self._ranked(self._compared(visitor).result, place)
        page.actions["use-base"] = self._use_base
        page.add_tab(tab, self._shown)

    def _base_box(self) -> gr.Textbox:
        def received(visitor: Visitor, source: str) -> Updates:
            return self._page.fill_boxes(visitor, {box: source})

        def command_with(visitor: Visitor, source: str) -> str:
            return _command(visitor.typed | {"compare-base": source})

        with gr.Row(elem_classes="inline"):
            box = self._page.box("compare-base", "Optional: A's base, to see if its fine-tune survived", remember=True)
            upload_button(
                self._page, "compare-upload-base", "Upload base", received, command_with, lambda: self._verdict
            )
        return box

    def _invitation(self) -> str:
        hint = "Any two sources, in any formats. They are streamed side by side, and neither is downloaded."
        return render("common", "empty", "Is the conversion right? What did the fine-tune change?", hint)

    def _shown(self, visitor: Visitor) -> Step:
        if isinstance(compared := visitor.results.get("compared"), _Compared):
            is_ticked = {self._weights_only: bool(compared.typed["compare-weights_only"])}
            return self._drawn(compared.result) | is_ticked if visitor.must_draw("compare") else {}
        opened = visitor.opened
        if not opened or "compare" in visitor.jobs or not visitor.must_draw("suggestion"):
            return {}

        def work(job: Job) -> Iterator[Updates]:
            base = suggested_base(opened.checkpoint.using(job))
            ours = {"", *visitor.results.get("suggested", ())}
            if {visitor.typed.get(f"compare-{name}", "") for name in FIELDS[:3]} <= ours:
                sources = visitor.results["suggested"] = (base, opened.typed, "") if base else (opened.typed, "", "")
                yield self._page.fill_boxes(visitor, dict(zip(self._boxes, sources, strict=False)))

        return Task("suggest", work, lambda error: {})

    def follow(self, visitor: Visitor, link: Mapping[str, str]) -> Iterator[Step]:
        """From the address."""
        wanted, shown = ([each.get(name, "") for name in _IN_ADDRESS] for each in (link, visitor.comparison))
        if wanted != shown or "compared" not in visitor.results:
            yield self._filled(visitor, wanted)
            yield self.compare(visitor, *wanted)
        if "compared" in visitor.results:
            visitor.comparison = {name: value for name, value in visitor.comparison.items() if name != "pair"}
            visitor.dismiss("pair")
            yield self._shown(visitor)
            yield self._show_pair(visitor, [link["pair"]]) if link.get("pair") else {self._pair: BLANK}

    def _filled(self, visitor: Visitor, values: Sequence[str]) -> Updates:
        *texts, weights_only = values
        boxes = self._page.fill_boxes(visitor, dict(zip(self._boxes, texts, strict=True)))
        return boxes | {self._weights_only: bool(weights_only)}

    def _use_base(self, visitor: Visitor, base: Any) -> Iterator[Step]:
        typed = {**self._compared(visitor).typed, "compare-base": str(base)}
        values = [typed[f"compare-{name}"] for name in _IN_ADDRESS]
        yield self._filled(visitor, values)
        yield self.compare(visitor, *values)

    def compare(self, visitor: Visitor, *values: Any) -> Task:
        texts = [*(str(value or "").strip() for value in values[:-1]), "1" if values[-1] else ""]
        a, b, base, pattern, limit, renames, max_error, weights_only = texts
        typed = {f"compare-{name}": text for name, text in zip(_IN_ADDRESS, texts, strict=True)}

        def work(job: Job) -> Iterator[Updates]:
            visitor.results.pop("compared", None)
            visitor.comparison = {}
            waiting = render("common", "empty", "Comparing…", "The log below shows how far it is.")
            yield {self._verdict: waiting} | dict.fromkeys((self._table, self._views, self._pair, self._saved), BLANK)
            require_both(a, b)
            options = (pattern, budget.parse(limit), parse_renames(renames.split()), bool(weights_only))
            largest = error_limit.parse(max_error)
            opened = [open_named(source, visitor.access, job) for source in (a, b, base) if source]
            comparison = Comparison(
                opened[0],
                opened[1],
                *options,
                opened[2] if base else None,
                largest,
                self._page.visitors.gate.transformers(),
            )
            result = comparison.run()
            job.check()
            visitor.results["compared"] = _Compared(typed, result, comparison.matches)
            shown = dict(zip(_IN_ADDRESS, texts, strict=True))
            for name, each in zip(FIELDS, opened, strict=False):
                shown[name] = tidy(shown[name]) if each.files.source.commit else each.source
            visitor.comparison = {name: value for name, value in shown.items() if value}
            visitor.drawn.add("compare")
            yield self._drawn(result) | self._page.address(visitor)

        visitor.dismiss("pair")
        return Task("compare", work, lambda error: {self._verdict: notice(error)}, _command(typed))

    def _drawn(self, result: Diff) -> Updates:
        return {
            self._verdict: render("compare", "verdict", result, True),
            self._views: render("compare", "views", result).strip() or BLANK,
        } | self._ranked(result, (None, False, 0))

    def _command(self, visitor: Visitor, *options: str) -> str:
        return _command(self._compared(visitor).typed, *options)

    def _ranked(self, result: Diff, place: Any) -> Updates:
        table = compare.table(result)
        return {self._table: ranked(table, place, "compare", "pair") if table.rows else BLANK}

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
            visitor.comparison = visitor.comparison | {"pair": pair.label}
            reveal = self._page.effect(reveal=["pair", "start"])
            yield {self._pair: render("compare", "pair", pair, [], False)} | reveal | self._page.address(visitor)
            tensors = [("A", delta.as_tensor(match.a, job)), ("B", delta.as_tensor(match.b, job))]
            tensors += [("B - A", delta.difference(match, job))] if match.a.shape == match.b.shape else []
            share = _PLOTTED_BYTES / max(match.a.nbytes, match.b.nbytes, 1)
            surveys = [
                (title, (each[: max(int(share * each.shape[0]), 1)] if share < 1 else each).survey())
                for title, each in tensors
            ]
            if decompose and match.a.count and match.a.shape:
                pair = replace(pair, singular_values=delta.singular_values(match, _SINGULAR_VALUES, job))
            yield {self._pair: render("compare", "pair", pair, surveys, share < 1)} | self._page.effect(
                reveal=["pair", "start"]
            )

        def failed(error: InspectorError) -> Updates:
            return {self._pair: notice(error)} | self._page.effect(reveal=["pair", "nearest"])

        return Task("pair", work, failed, self._command(visitor))

    def _delta(self, visitor: Visitor, name: Any) -> Task:
        def prepare(job: Job) -> exports.Export:
            tensor = delta.difference(self._find(visitor, name)[1], job)
            return exports.of_tensor(tensor, writers.file_name(tensor.name, suffix=".pt"))

        return exports.task(self._page, visitor, prepare, self._saved, "weight-inspector serve")

    def _report(self, visitor: Visitor, job: Job) -> tuple[str, reports.Report]:
        return "comparison", reports.of_diff(self._compared(visitor).result)


def _command(typed: Mapping[str, str], *options: str) -> str:
    a, b, base, pattern, limit, renames, max_error, weights_only = (
        typed.get(f"compare-{name}", "").strip() for name in _IN_ADDRESS
    )
    options = (*compare.options(base, bool(weights_only), max_error), *options)
    renaming = [f"--rename={each}" for each in renames.split()]
    return facts.job_command("diff", [a or "A", b or "B", pattern], limit, *renaming, *options)
