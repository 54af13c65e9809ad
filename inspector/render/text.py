"""Results as lines of plain text. `joined` makes them safe for a terminal."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from inspector.checkpoint.checkpoint import TensorList
from inspector.checkpoint.discovery import Alternative
from inspector.checkpoint.graph_names import Stored
from inspector.checkpoint.tensor import Tensor
from inspector.core import windows, words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding
from inspector.core.manifest import Section, Shape, Text
from inspector.operations.info.overview import Overview
from inspector.operations.show import Detail
from inspector.render import facts, memory, sections
from inspector.sources.disk_usage import StorageReport
from inspector.stats.result import BINS

if TYPE_CHECKING:
    from inspector.operations.info.quants import Quant

_BARS = " ▁▂▃▄▅▆▇█"
_WIDEST_COLUMN = 100
_VALUES_A_LINE = 6
_FIRST_VALUES, _LAST_VALUES, _ALL_VALUES = 12, 6, 64


def joined(lines: Iterable[str]) -> str:
    return "\n".join(map(words.printable, lines))


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "") -> Iterator[str]:
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    template = indent + "  ".join(
        f"%{'' if place in right else '-'}{width or 1}s" for place, width in enumerate(widths)
    )
    return ((template % tuple(row)).rstrip() for row in rows)


def findings(found: Iterable[Finding]) -> Iterator[str]:
    return (finding.line() for finding in found)


def alternatives(others: Sequence[Alternative], files: Sequence[str]) -> Iterator[str]:
    if others:
        yield f"Opened {words.some(files, 1)}. The source also holds:"
        yield from table([(other.source, words.size(other.size)) for other in others[:10]], right={1}, indent="  ")
        if len(others) > 10:
            yield f"  and {len(others) - 10:,} more"


def listing(result: TensorList) -> Iterator[str]:
    # A large model repeats a few shapes and types, so all that follows a name is laid out once for each.
    numbers: dict[tuple[Shape, str, int | None, str], int] = {}
    names, rests, total = [], [], 0
    for name, shape, dtype, nbytes, _, problem, scheme, _ in result.tensors:
        stored = _as_stored(result.stored_as.get(name)) if result.stored_as else ""
        names.append(name)
        rests.append(numbers.setdefault((shape, scheme or dtype, None if problem else nbytes, stored), len(numbers)))
        total += nbytes
    rows = [
        (words.shape(shape), kind, "unreadable" if nbytes is None else words.size(nbytes), stored)
        for shape, kind, nbytes, stored in numbers
    ]
    laid_out = list(table(rows, right={2}, indent="  "))
    width = min(max(map(len, names), default=0), _WIDEST_COLUMN) or 1
    yield from [name.ljust(width) + laid_out[rest] for name, rest in zip(names, rests, strict=True)]
    yield f"{words.plural(len(names), 'tensor')}, {words.size(total)}, in {result.source}"
    yield from findings(result.findings)


def _as_stored(stored: Stored | None) -> str:
    if not stored:
        return ""
    return f"stored {'transposed, ' if stored.transposed else ''}as {stored.name}"


def detail(result: Detail, values: int | None = None) -> Iterator[str]:
    tensor, stats = result.tensor, result.stats
    yield tensor.name + (f"[{tensor.selection}]" if tensor.selection else "")
    yield facts.tensor_line(tensor)
    yield from findings([tensor.caveat] if tensor.caveat else [])
    if result.usage:
        yield ""
        yield from table([(part.name, words.shape(part.shape), part.dtype) for part in tensor.parts], indent="  ")
        yield "  " + " · ".join([facts.bits(tensor.info), *map(" ".join, facts.usage_rows(result.usage))])
        if 0 < len(result.usage.codes) <= 2 * BINS:
            yield f"  use of each code: {_sparkline([count for _, count in result.usage.codes])}"
    yield ""
    left, right = facts.stat_rows(stats), facts.percentile_rows(stats)
    right += [("", "")] * (len(left) - len(right))
    yield from table([(*one, "", *other) for one, other in zip(left, right, strict=True)], indent="  ")
    for kind, count, indices in facts.located(stats):
        more = f" and {count - len(indices):,} more" if count > len(indices) else ""
        yield f"  {kind} at {', '.join(map(words.shape, indices))}{more}"
    if stats.histogram and len(stats.histogram.counts) > 1:
        yield ""
        yield f"  {words.number(stats.min, 3)} {_sparkline(stats.histogram.counts)} {words.number(stats.max, 3)}"
    if tensor.count and values != 0:
        yield ""
        yield from _ends(result, values or (_ALL_VALUES if tensor.count <= _ALL_VALUES else _FIRST_VALUES))


def _ends(result: Detail, wanted: int) -> Iterator[str]:
    tensor = result.tensor
    if tensor.count <= wanted + _LAST_VALUES:
        wanted = tensor.count
    first = result.first[:wanted] if wanted <= len(result.first) else tensor.first(wanted)
    yield "Values" if wanted == tensor.count else f"First {words.plural(wanted, 'value')}"
    yield from _values(tensor, first, 0)
    if wanted < tensor.count:
        yield f"Last {_LAST_VALUES} values; --values N shows more"
        yield from _values(tensor, result.last[-_LAST_VALUES:], tensor.count - _LAST_VALUES)


def _sparkline(counts: Sequence[int]) -> str:
    tallest = max(*counts, 1)
    return "".join(_BARS[-(-count * (len(_BARS) - 1) // tallest)] for count in counts)


def _values(tensor: Tensor, values: Array, start: int) -> Iterator[str]:
    """Each line starts with the index of its first value, and ends where a row of the tensor does."""
    rows: list[list[str]] = []
    for flat, value in enumerate(values.tolist(), start):
        index = windows.unravel(flat, tensor.shape)
        if not rows or len(rows[-1]) > _VALUES_A_LINE or index[-1] == 0:
            rows.append([words.shape(tensor.indices.full_index(index))])
        rows[-1].append(words.number(value))
    width = _VALUES_A_LINE + 1
    return table([row + [""] * (width - len(row)) for row in rows], right=range(1, width), indent="  ")


def day(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))


def storage(report: StorageReport) -> Iterator[str]:
    places = (("Exports", report.exports), ("Inspector cache", report.cache), ("Hub cache", report.hub))
    rows = [
        (name, words.size(use.nbytes), words.plural(use.files, "file"), use.folder or "") for name, use in places if use
    ]
    yield from table(rows, right={1, 2})
    if report.repos:
        yield ""
        repos = [
            (repo.repo, words.size(repo.nbytes), words.some([each[:7] for each in repo.revisions]), day(repo.last_used))
            for repo in report.repos
        ]
        yield from table([("Repo", "Size", "Revisions", "Last used"), *repos], right={1})


def overview(result: Overview, found: Sequence[Section], most: int | None) -> Iterator[str]:
    yield result.source
    yield " · ".join([*facts.headline_parts(result.headline), words.size(result.headline.nbytes)])
    yield from findings(result.findings)
    if result.memory:
        yield from ("", memory.title(result.memory.context))
        yield from table(memory.figures(result.memory), right={1}, indent="  ")
        yield from (f"  {sentence}" for sentence in memory.sentences(result.memory))
        if result.quants:
            yield from ("", *quants(result.quants, result.memory.context))
    for each in found:
        yield ""
        yield from section(each, most)


def quants(found: Sequence["Quant"], context: int) -> Iterator[str]:
    yield f"{memory.title(context)}, for each GGUF"
    yield from table(memory.quant_cells(found), right=range(1, 5), indent="  ")
    yield from (f"  {sentence}" for sentence in memory.quant_sentences(found))


def section(content: Section, most: int | None = None, flag: str = "--all") -> Iterator[str]:
    yield content.title
    if isinstance(content, Text):
        lines = content.text.expandtabs().splitlines()
        total = len(lines)
        yield from (f"  {line}" for line in lines[:most])
    else:
        total, rows = len(content.rows), sections.cells(content, most)
        rows = [[text.replace("\N{NO-BREAK SPACE}", " ")[: most and 300] for text in row] for row in rows]
        right = {place for place, column in enumerate(content.columns) if sections.is_numeric(column)}
        yield from table([list(map(sections.heading, content.columns)), *rows], right, "  ")
    if most and total > most:
        yield f"  … and {total - most:,} more; {flag} shows them"
