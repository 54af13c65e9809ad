"""An overview as a list of tables and texts, which the terminal, the app and the HTML report all show."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from inspector.core import words
from inspector.core.manifest import Section, Table, Text
from inspector.operations.info.overview import Module, Overview
from inspector.operations.show import Detail

if TYPE_CHECKING:
    from inspector.operations.info.expected import Expectation

Details = Mapping[str, Detail | str]
_SHARE_COLUMNS = ("tensors", "parameters", "nbytes")
_HEADINGS = {"nbytes": "size", "compressed_nbytes": "compressed", "nan": "NaN", "inf": "Inf"}
_COUNTS = ("tensors", "parameters", "count", "nan", "inf", "zeros")
_FIGURES = ("min", "max", "mean", "std")
_SHARES = ("sparsity", "coverage", "changed")
_ERRORS = ("rel_error", "cosine", "max_abs", "rmse", "survival", "survival_margin")
INDENT = "\N{NO-BREAK SPACE}" * 3


def heading(column: str) -> str:
    return _HEADINGS.get(column, column)


def is_numeric(column: str) -> bool:
    return column in (*_COUNTS, *_FIGURES, *_SHARES, *_ERRORS) or column.endswith("nbytes")


def cell(column: str, value: Any, depth: int = 0) -> str:
    if value is None:
        return ""
    if column.endswith("nbytes"):
        return words.size(value)
    if column in _COUNTS and isinstance(value, int):
        return f"{value:,}"
    if column in _SHARES:
        return words.percent(value)
    if isinstance(value, float | complex):
        return words.number(value)
    if depth > 8:
        return "…"
    if isinstance(value, Mapping):
        text = ", ".join(f"{key}={cell('', item, depth + 1)}" for key, item in value.items())
        return f"{{{text}}}" if depth else text
    if isinstance(value, list | tuple):
        text = ", ".join(cell("", item, depth + 1) for item in value)
        return f"[{text}]" if depth or column in ("shape", "value") else text
    return str(value)


def cells(table: Table, most: int | None = None) -> list[list[str]]:
    return [list(map(cell, table.columns, row)) for row in table.rows[:most]]


def walk(modules: Iterable[Module], depth: int = 0) -> Iterator[tuple[int, Module]]:
    for module in modules:
        yield depth, module
        yield from walk(module.children, depth + 1)


def schemes(result: Overview) -> dict[str, str]:
    """How each matrix is stored, if they are not all stored alike or are quantised."""
    kinds = {info.name: info.kind for info in result.tensors if len(info.shape) > 1}
    return kinds if set(kinds.values()) - {"F32", "F16", "BF16"} else {}


def of_overview(result: Overview) -> list[Section]:
    texts = {section.text for section in result.sections if isinstance(section, Text)}
    metadata = [
        (key, "see below" if isinstance(value, str) and value in texts else value)
        for key, value in result.metadata.items()
    ]
    modules = [(INDENT * depth + m.name, m.tensors, m.parameters, m.nbytes) for depth, m in walk(result.modules)]
    shares = [(share.name, share.tensors, share.parameters, share.nbytes) for share in result.dtypes]
    files = [(file.name, file.format, file.tensors, file.nbytes) for file in result.files]
    tables = [
        Table("dtypes", "By dtype", ("dtype", *_SHARE_COLUMNS), shares),
        Table("files", "Files", ("name", "format", "tensors", "nbytes"), files),
        Table("modules", "Module tree", ("module", *_SHARE_COLUMNS), modules),
        Table("tied", "Tied weights", ("names", "reason"), [(tie.tensors, tie.reason) for tie in result.tied]),
        Table("metadata", "Metadata", ("key", "value"), [row for row in metadata if row[1] != ""]),
    ]
    config = (
        [Text("config", "Config", json.dumps(result.config, indent=2, ensure_ascii=False))] if result.config else []
    )
    return [*(table for table in tables if table.rows), *config, *result.sections]


def tensor_table(result: Overview, details: Details | None) -> Table:
    columns: tuple[str, ...] = ("name", "shape", "dtype", "nbytes")
    rows: list[tuple[Any, ...]] = [(info.name, info.shape, info.kind, info.nbytes) for info in result.tensors]
    if details is not None:
        figures = (*_FIGURES, "zeros", "nan", "inf")
        columns += (*figures, "first", "last")
        for place, info in enumerate(result.tensors):
            if isinstance(found := details[info.name], str):
                rows[place] += (*[None] * len(figures), found, None)
            else:
                rows[place] += (
                    *(getattr(found.stats, name) for name in figures),
                    found.first[:10].tolist(),
                    found.last.tolist(),
                )
    return Table("tensors", "Tensors", columns, rows)


def of_expectation(found: "Expectation") -> Section:
    rows = [(name, "missing from the checkpoint") for name in found.missing]
    rows += [(name, "unexpected") for name in found.unexpected]
    rows += [
        (each.name, f"is {words.shape(each.stored)}, expected {words.shape(each.expected)}")
        for each in found.mismatched
    ]
    title = f"As transformers' {found.model} sees it"
    return (
        Table("transformers", title, ("name", "problem"), rows)
        if rows
        else Text("transformers", title, "Every parameter fits.")
    )


def searched(sections: Sequence[Section], query: str) -> list[Section]:
    needle = query.strip().lower()
    found: list[Section] = []
    for section in sections:
        if needle in section.title.lower() or (isinstance(section, Text) and needle in section.text.lower()):
            found.append(section)
        elif isinstance(section, Table) and (rows := [row for row in section.rows if needle in str(row).lower()]):
            found.append(replace(section, rows=rows))
    return found
