"""Will it fit? In words, as tables and as JSON."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from inspector.core import words
from inspector.core.manifest import Table

if TYPE_CHECKING:
    from inspector.operations.info.memory import Memory
    from inspector.operations.info.quants import Quant

_QUANT_COLUMNS = ("file", "bits", "weights", "KV cache", "total")


def title(context: int) -> str:
    return f"Memory for {words.plural(context, 'token')}"


def _size(nbytes: int | None) -> str:
    return "unknown" if nbytes is None else words.size(nbytes)


def figures(result: "Memory") -> list[tuple[str, str]]:
    rows = [("weights", _size(result.weights)), ("KV cache", _size(result.kv_cache)), ("total", _size(result.total))]
    if result.active_parameters and result.parameters:
        share = f"{words.magnitude(result.active_parameters)} of {words.magnitude(result.parameters)}"
        rows.append(("active parameters", share))
    return rows


def _basis(runtime: str, left_out: Sequence[str]) -> str:
    return f"Weights as stored; a 16-bit cache for one sequence in {runtime}. Left out: {words.listed(left_out)}."


def sentences(result: "Memory") -> Iterator[str]:
    for each in result.layers:
        held = f", {words.plural(each.tokens, 'token')}, {words.size(each.nbytes)}" if each.tokens else ""
        yield f"{words.plural(each.layers, 'layer')}: {each.kind}{held}."
    if result.kv_cache == 0 and not result.layers:
        yield "An encoder keeps no cache."
    yield from result.notes
    yield _basis(result.runtime, result.left_out)


def quant_cells(quants: Sequence["Quant"]) -> list[Sequence[str]]:
    """With the headings first."""
    rows: list[Sequence[str]] = [_QUANT_COLUMNS]
    for each in quants:
        sizes = [text for _, text in figures(each.memory)[:3]] if each.memory else ["unknown"] * 3
        rows.append([each.path, f"{each.bits:.2f}" if each.bits else "", *sizes])
    return rows


def quant_sentences(quants: Sequence["Quant"]) -> Iterator[str]:
    """What holds for all is said once."""
    known = {each.path: each.memory for each in quants if each.memory}
    for note in dict.fromkeys(note for each in known.values() for note in each.notes):
        paths = [path for path, each in known.items() if note in each.notes]
        yield note if len(paths) == len(quants) else f"{words.some(paths)}: {note}"
    yield from (each.problem for each in quants if each.problem)
    if active := {figures(each)[-1][1] if each.active_parameters else "" for each in known.values()}:
        yield from (f"Active parameters: {each}." for each in active if each and len(active) == 1)
        yield _basis("llama.cpp", list(dict.fromkeys(part for each in known.values() for part in each.left_out)))


def quant_table(quants: Sequence["Quant"]) -> Table:
    fields = ("weights", "kv_cache", "total", "parameters", "active_parameters")
    rows = [
        (
            each.path,
            each.source,
            each.bits,
            *(each.memory and getattr(each.memory, key) for key in fields),
            each.problem,
        )
        for each in quants
    ]
    return Table("quants", "GGUFs", ("path", "source", "bits", *fields, "problem"), rows)
