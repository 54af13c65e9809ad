"""Results as whole files: TXT, JSON, CSV, or one HTML page that loads nothing."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from inspector.core import words
from inspector.core.atomic import atomic_write, refuse_existing
from inspector.core.findings import Finding, Rule
from inspector.core.manifest import Table
from inspector.errors import OutputError
from inspector.operations.check.result import Check, Judged
from inspector.operations.diff.result import Diff
from inspector.operations.history.result import History
from inspector.operations.info.overview import Overview
from inspector.operations.scan.result import Scan
from inspector.render import check, compare, documents, health, history, markdown, rules, sections, survival, text

OVERVIEW_SUFFIXES = (".html", ".json", ".txt")
RESULT_SUFFIXES = check.SUFFIXES_WITH_A_TABLE


@dataclass(frozen=True)
class Report:
    """One result, and for each suffix the way to write it."""

    writers: Mapping[str, Callable[[], str]]

    def content(self, suffix: str) -> bytes:
        return (self.writers[suffix.lower()]().rstrip("\r\n") + "\n").encode(errors="backslashreplace")

    def write(self, path: Path, *, force: bool = False) -> Path:
        with atomic_write(path, force=force) as file:
            file.write(self.content(path.suffix))
        return path


def check_destination(path: Path, suffixes: tuple[str, ...], force: bool) -> None:
    """Fail before anything is read."""
    if path.suffix.lower() not in suffixes:
        raise OutputError(f"Cannot tell the format from the name {path.name}. End it in {' or '.join(suffixes)}.")
    refuse_existing(path, force)


def _page(title: str, source: str, template: str, *arguments: object) -> str:
    from inspector.render import html

    return html.page(title, source, html.render(template, "report", *arguments))


def of_overview(result: Overview, details: sections.Details | None, title: str | None, bytes_read: int) -> Report:
    title = title or result.headline.title
    found = [*sections.of_overview(result), sections.tensor_table(result, details)]
    fields = {"title": title, **documents.overview(result), "tensors": documents.described(result.tensors, details)}
    return Report(
        {
            ".html": lambda: _page(title, result.source, "overview", result, found),
            ".json": lambda: documents.dumps(documents.document(result.source, bytes_read, fields)),
            ".txt": lambda: text.joined([words.printable(title), *text.overview(result, found, None)]),
        }
    )


def _csv(table: Table) -> str:
    def cell(column: str, value: object) -> object:
        if value is None or isinstance(value, int | float):
            return value
        text = words.printable(sections.cell(column, value))
        # A spreadsheet runs a cell that starts like a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(
        [table.columns, *(map(cell, table.columns, row) for row in table.rows)]
    )
    return output.getvalue()


def _with_findings(table: Table, findings: Sequence[Finding], name_columns: int) -> Table:
    """Each finding goes into the rows that name its tensor in their first columns, or else into a row of its own."""
    by_tensor = defaultdict(list)
    for finding in findings:
        by_tensor[finding.tensor].append(finding)
    named = {name for row in table.rows for name in row[:name_columns] if name}
    rows = []
    for row in table.rows:
        found = [finding for name in dict.fromkeys(row[:name_columns]) if name for finding in by_tensor[name]]
        rows.append((dict(zip(table.columns, row, strict=True)), found))
    rows += [({table.columns[0]: each.tensor}, [each]) for each in findings if each.tensor not in named]
    columns = tuple(dict.fromkeys([*table.columns, "findings", "messages"]))
    filled = (
        cells | {"findings": list(map(check.code_of, found)), "messages": " ".join(text.findings(found))}
        for cells, found in rows
    )
    return Table(table.key, table.title, columns, [list(map(cells.get, columns)) for cells in filled])


def of_rules(chosen: Sequence[Rule]) -> Report:
    return Report(
        {
            ".json": lambda: documents.dumps(documents.document(None, 0, rules.document(chosen))),
            ".txt": lambda: text.joined(rules.lines(chosen)),
        }
    )


def of_check(result: Check) -> Report:
    document = documents.document(result.source, result.bytes_read, check.document(result))
    return Report(
        {
            ".html": lambda: _page("Check", result.source, "check", result),
            ".json": lambda: documents.dumps(document),
            ".md": lambda: markdown.report("Check", result),
        }
    )


def of_scan(result: Scan) -> Report:
    return Report(
        {
            ".html": lambda: _page("Health scan", result.source, "health", result),
            ".json": lambda: documents.dumps(
                documents.document(result.source, result.bytes_read, health.document(result))
            ),
            ".csv": lambda: _csv(_with_findings(health.table(result), result.findings, name_columns=1)),
            ".md": lambda: markdown.report(
                "Health scan", result, f"Examined {words.percent(result.coverage)} of {words.size(result.nbytes)}"
            ),
        }
    )


def of_diff(result: Diff) -> Report:
    return Report(
        {
            ".html": lambda: _page("Comparison", f"{result.a} and {result.b}", "compare", result),
            ".json": lambda: documents.dumps(
                documents.document(result.sources, result.bytes_read, compare.document(result))
            ),
            ".csv": lambda: _csv(_with_findings(compare.table(result), result.findings, name_columns=2)),
            ".md": lambda: _diff_as_markdown(result),
        }
    )


def _diff_as_markdown(result: Diff) -> str:
    tables = [survival.table(result), compare.places(result), compare.settings(result)]
    parts = [*map(markdown.table, tables), markdown.text_diff("Chat template", result.template_diff)]
    figures = filter(None, [result.figures, *compare.largest_changes(result), compare.hint(result)])
    return markdown.report("Comparison", result, *figures, sections=parts)


def of_history(result: History) -> Report:
    steps = history.steps_table(result, most=20)
    return Report(
        {
            ".html": lambda: _page("History", result.source, "history", result),
            ".json": lambda: documents.dumps(
                documents.document(result.source, result.bytes_read, history.document(result))
            ),
            ".csv": lambda: _csv(history.table(result)),
            ".md": lambda: markdown.report("History", result, sections=[markdown.table(steps)]),
        }
    )


def of_judged(result: Judged) -> Report:
    if isinstance(result, Check):
        return of_check(result)
    if isinstance(result, Scan):
        return of_scan(result)
    if isinstance(result, History):
        return of_history(result)
    assert isinstance(result, Diff)
    return of_diff(result)
