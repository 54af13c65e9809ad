"""What an exporter computed ahead: from the original's tensors, or from none."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from inspector.core import names, windows, words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.views import View, as_float64
from inspector.core.windows import Pace, Window
from inspector.models import anatomy
from inspector.operations.diff.graphs import places
from inspector.operations.diff.graphs.export import Export
from inspector.operations.diff.matching.converted import plus_one
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.matching.spellings import AXES_DROPPED
from inspector.operations.diff.operand import Operand

PRECOMPUTED_WEIGHT = Rule(
    "precomputed-weight",
    "warning",
    "values",
    "A graph holds something computed from a weight, and not the weight. It was not compared.",
    "The exporter folded the module's own arithmetic into a constant.",
    "Compare the two models' outputs, or export without constant folding.",
    gap="partial",
)
GRAPH_CONSTANTS = Rule(
    "graph-constants",
    "note",
    "values",
    "A graph holds constants that are no weights, such as shapes, masks and rotary tables. They were not compared.",
    "The original computes them in code.",
)

_TABLE = re.compile(r"emb|wpe|token|(^|[._])pos(itions?)?([._]|$)|relative_(attention|position)_bias")
RELATIVE = re.compile(r"rel_(embeddings|pos)|relative_(attention|position)_bias|\.pos_(\w+_)?proj\.")
"""What works on relative positions alone, which a fixed shape makes constant."""
_POSITIONS = re.compile(r"wpe|token_type|(^|[._])pos(itions?|itional)?[._]emb")
_WEIGHT_NORM = re.compile(r"\.(parametrizations\.weight\.original\d|weight_[gv])$")
_MOST_VALUES = 1 << 22


@dataclass(frozen=True)
class _Rows(View):
    """`length` rows of a table from `first`, or that one row throughout, repeated to fill a shape."""

    filled: Shape
    first: int
    length: int

    @property
    def shape(self) -> Shape:
        return self.filled

    def pace(self) -> Pace:
        return Pace(1, _MOST_VALUES, tuple(range(len(self.filled))))

    def read(self, window: Window, job: Job) -> Array:
        *leading, _, width = (1, *self.base.shape)
        rows = (*map(range, leading), range(self.first, self.first + self.length), range(width))[1:]
        values = self.base.read(rows, job).reshape(-1)
        chosen: Array = values[windows.flat_positions(window, self.filled) % values.size]
        return chosen.reshape(windows.shape_of(window))


def is_constant(side: Side, operand: Operand) -> bool:
    """Nameless, and not where a node expects a parameter."""
    uses = places.uses_of(side, operand)
    if not uses or not operand.count:
        return not operand.count or "." not in operand.name or "/" in operand.name
    is_large = sum(length > 1 for length in operand.shape) > 1 or uses[0].role == "bias"
    return all(use.anonymous and not (use.is_learned and is_large) for use in uses)


def pair_looked_up(export: Export, keys: Collection[str] | None = None) -> None:
    """With fixed shapes, a table of positions or token types is looked up once, and only those rows are kept."""
    for key in list(export.original.left if keys is None else keys):
        table = export.original.left[key]
        if not _TABLE.search(table.name) or len(table.shape) < 2 or not table.count:
            continue
        for place, used in export.graph.left.items():
            fits = used.shape[-1:] == table.shape[-1:] and 0 < used.count <= _MOST_VALUES
            if fits and is_constant(export.graph, used) and (rows := _rows_in(table, used, export)):
                export.add(rows, used)
                del export.original.left[key], export.graph.left[place]
                break


def _rows_in(table: Operand, used: Operand, export: Export) -> Operand | None:
    length, job = (1, *used.shape)[-2], export.job
    with export.original.looking(), np.errstate(all="ignore"):
        wanted = used.corner(job, 4, 4, 64)
        for first, count in ((0, 1), (0, length), (2, length), (1, length), (1, 1)):
            if first + count <= table.shape[-2] and table.count == table.shape[-1] * table.shape[-2]:
                rows = table.through(_Rows(table.values, used.shape, first, count), "rows that the exporter looked up")
                if np.linalg.norm(rows.corner(job, 4, 4, 64) - wanted) < 0.1 * np.linalg.norm(wanted):
                    return rows
    return None


def flatten_vectors(export: Export) -> None:
    """An exporter gives a vector the axes that it is broadcast along."""
    wanted = {each.shape for each in export.original.left.values()}
    for key, used in export.graph.left.items():
        if used.shape not in wanted and (used.count,) in wanted and used.count == max(used.shape, default=0) > 1:
            chosen = tuple(0 if length == 1 else slice(None) for length in used.shape)
            export.graph.left[key] = used.sliced(chosen, AXES_DROPPED)


def add_one_to_norms(export: Export) -> None:
    """Gemma's norms multiply by 1 + weight, and an exporter may keep just the sum."""

    def is_sum(used: Operand) -> bool:
        return len(used.shape) == 1 and {(use.anonymous, use.role) for use in export.uses(used)} == {(True, "weight")}

    if not export.original.family.norms_less_one:
        return
    for number, original, used in export.pairs():
        if "norm" in original.name and is_sum(used):
            export.put(number, plus_one(original), used)
    shapes = {used.shape for used in export.graph.left.values() if is_sum(used)}
    for key, original in export.original.left.items():
        if "norm" in original.name and original.shape in shapes:
            export.original.left[key] = plus_one(original)


def drop_zero_biases(export: Export) -> None:
    """An exporter leaves out the addition of nothing."""
    for key, bias in list(export.original.left.items()):
        if bias.name.endswith("bias") and bias.count == max(bias.shape, default=0) <= _MOST_VALUES:
            with export.original.looking():
                if not as_float64(bias.values.read(windows.whole(bias.shape), export.job)).any():
                    export.original.expected.append(export.original.left.pop(key).name)


def set_aside_precomputed(export: Export) -> None:
    """Only where the graph has a nameless constant in the very module, and the tensor is no plain weight or bias."""
    homes: dict[str, list[str]] = {}
    for key, used in export.graph.left.items():
        if used.count > 1 and anatomy.is_float(used.tensor.info):
            for use in export.uses(used):
                for home in dict.fromkeys((_last(use.module), use.module)):
                    homes.setdefault(home, []).extend([key] if use.anonymous else [])
    sources, results = [], set()
    for key, operand in list(export.original.left.items()):
        module = _computed_in(operand.name)
        # transformers saves some attention modules with a level that its classes no longer have.
        if module and (made := homes.get(_last(module)) or homes.get(module.removesuffix(".self"))):
            sources.append(export.original.left.pop(key).name)
            results.update(made)
    _give_up(export, sources, results)
    _set_aside_positions(export, [key for key, each in export.original.left.items() if RELATIVE.search(each.name)])


def settle_positions(export: Export) -> None:
    """For two graphs, of which the `original` still has tables of positions that the other has looked up."""
    shapes = {tuple(sorted(each.shape)) for each in export.graph.left.values() if not is_constant(export.graph, each)}
    keys = [
        key
        for key, each in export.original.left.items()
        if (RELATIVE.search(each.name) or _POSITIONS.search(each.name)) and not is_constant(export.original, each)
        if each.name not in export.graph.all and (RELATIVE.search(each.name) or tuple(sorted(each.shape)) not in shapes)
        if not any(name.endswith(places.tail(each.name)) for name in export.graph.all)
    ]
    pair_looked_up(export, keys)
    _set_aside_positions(export, [key for key in keys if key in export.original.left])


def _set_aside_positions(export: Export, keys: list[str]) -> None:
    """Where the same layer of the graph has a nameless table that may have been computed from them."""
    left = export.original.left
    layers = {
        names.counters(use.module) if use.module else None
        for used in export.graph.all.values()
        if sum(length > 1 for length in used.shape) > 1 and anatomy.is_float(used.tensor.info)
        if is_constant(export.graph, used)
        for use in export.uses(used)
    }
    computed = [key for key in keys if layers and _is_among(left[key].name, layers)]
    # DeBERTa's encoder has a norm for its relative embeddings alone.
    encoders = [left[key].name.removesuffix("rel_embeddings.weight") for key in computed]
    norms = tuple(f"{encoder}LayerNorm." for encoder in encoders)
    computed += [key for key, each in left.items() if each.name.startswith(norms)]
    _give_up(export, [left.pop(key).name for key in computed], ())


def _is_among(name: str, layers: Collection[object]) -> bool:
    return None in layers or not names.counters(name) or names.counters(name) in layers


def set_aside_weight_norms(export: Export) -> None:
    """Where the graph holds the weight that a direction and a length make."""
    left = export.original.left
    for module in {_computed_in(each.name) for each in left.values() if _WEIGHT_NORM.search(each.name)}:
        parts = {key: each for key, each in left.items() if _WEIGHT_NORM.sub("", each.name) == module}
        results = [
            key
            for key, used in export.graph.left.items()
            for use in export.uses(used)[:1]
            if use.is_learned and _last(use.module) == _last(module or "") and not _WEIGHT_NORM.search(use.name)
            if any(used.shape == each.shape for each in parts.values())
        ]
        if results:
            _give_up(export, [left.pop(key).name for key in parts], results[:1])


def _give_up(export: Export, sources: list[str], results: Iterable[str]) -> None:
    if sources:
        export.original.expected += sources
        export.graph.expected += [export.graph.left.pop(key).name for key in results]
        first, *others = sources = names.natural_sorted(sources)
        message = f"The graph holds only what the exporter computed from {words.some(sources)}, which is not compared."
        export.findings.append(PRECOMPUTED_WEIGHT.found(message, first, others=others))


def _last(module: str) -> str:
    """A module's own name, with its number if it is an item of a list."""
    return places.tail(module) if module.rpartition(".")[2].isdecimal() else module.rpartition(".")[2]


def _computed_in(name: str) -> str | None:
    module, _, leaf = name.rpartition(".")
    if normed := _WEIGHT_NORM.search(name):
        return name[: normed.start()]
    if module.endswith("relative_attention_bias"):
        return module.rpartition(".")[0]
    return None if leaf in ("weight", "bias") or leaf.startswith("running_") else module


def set_aside(side: Side) -> list[Finding]:
    keys = [key for key, operand in side.left.items() if is_constant(side, operand)]
    constants = [side.left.pop(key) for key in keys]
    side.expected += [each.name for each in constants]
    tables = names.natural_sorted(
        {each.name for each in constants if each.count > 1 and anatomy.is_float(each.tensor.info)}
    )
    if not tables:
        return []
    message = f"Not compared, as the other side has no such tensor: {words.plural(len(tables), 'table')} of the graph"
    return [GRAPH_CONSTANTS.found(f"{message}, such as masks and rotary angles ({words.some(tables)}).")]
