"""Finds the convolution that each BatchNorm of the original was folded into."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from inspector.core import names, words
from inspector.core.dtypes import Array
from inspector.core.findings import Rule
from inspector.core.job import Job
from inspector.core.wiring import Use
from inspector.operations.diff.graphs import places
from inspector.operations.diff.graphs.export import Export
from inspector.operations.diff.graphs.norm_values import Norm
from inspector.operations.diff.matching import lookalikes
from inspector.operations.diff.operand import Operand

FOLDED_BATCH_NORM = Rule(
    "folded-batch-norm",
    "note",
    "values",
    "An exporter folded BatchNorms into the layers before them. The fold was computed, and compared.",
    "A checkpoint does not hold its epsilon, so the usual value that fits was taken.",
)

_EPSILONS = (1e-5, 1e-3, 1e-4, 2e-5, 1e-6, 1.001e-5)
_FITS, _SAME, _PARALLEL = 0.15, 0.01, 0.98


@dataclass(eq=False)
class _Layer:
    """A paired weight that a norm may be folded into."""

    number: int
    original: Operand
    used: Operand
    use: Use
    _corners: tuple[Array, Array] | None = None

    @property
    def axis(self) -> int:
        return int(self.use.inputs_first and not self.use.is_matrix)

    def misfit(self, factors: Array, job: Job) -> float:
        """How far the graph's weight is from the original's times `factors`, on a few values of every channel."""
        if self._corners is None:
            lengths = [4, 4, 3]
            lengths[self.axis] = len(factors)
            before, after = (each.corner(job, *lengths).swapaxes(0, self.axis) for each in (self.original, self.used))
            self._corners = before.reshape(len(factors), -1), after.reshape(len(factors), -1)
        before, after = self._corners
        with np.errstate(all="ignore"):
            return float(
                np.nan_to_num(np.linalg.norm(before * factors[:, None] - after) / np.linalg.norm(after), nan=9)
            )


def unfold(export: Export) -> None:
    if not (norms := sorted(_norms(export), key=lambda norm: -norm.module.count("."))):
        return
    with export.original.looking():
        _pair_unnamed(export)
    layers = [
        _Layer(number, original, used, use)
        for number, original, used in export.pairs()
        for use in export.uses(used)[:1]
        if use.is_learned and use.role == "weight" and original.shape == used.shape and len(used.shape) > 1
    ]
    folds = []
    for norm in norms:
        if layer := _layer_of(norm, layers, export):
            layers.remove(layer)
            folds.append((norm, layer))
    epsilons = {_fold(export, _with_epsilon(norm, layer, export), layer) for norm, layer in _in_order(folds)}
    if folds:
        message = (
            f"{words.plural(len(folds), 'BatchNorm')} folded into the layer before: the fold was computed with an "
            f"epsilon of {words.listed([f'{each:g}' for each in sorted(epsilons)])}, and compared."
        )
        export.findings.append(FOLDED_BATCH_NORM.found(message))


def _norms(export: Export) -> Iterator[Norm]:
    left = {operand.name: operand for operand in export.original.left.values()}
    for name, variance in left.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "running_var" and (mean := left.get(f"{module}.running_mean")):
            norm = Norm(module, mean, variance, left.get(f"{module}.weight"), left.get(f"{module}.bias"))
            if len(variance.shape) == 1 and variance.count and all(part.shape == mean.shape for part in norm.parts):
                yield norm


def _pair_unnamed(export: Export) -> None:
    """A fold changes the length of each filter and keeps its direction."""

    def directions(operand: Operand) -> Array:
        rows = operand.corner(export.job, 16, 16, 3)
        rows = rows.reshape(len(rows), -1)
        with np.errstate(all="ignore"):
            return np.asarray(np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True)))

    originals, graph = export.original.left, export.graph.left
    filters = {key: directions(each) for key, each in originals.items() if len(each.shape) > 2 and each.count}
    for key, used in list(graph.items()):
        alike = [each for each in filters if originals[each].shape == used.shape]
        if alike and not places.is_optional(used):
            theirs = directions(used)
            fits = [each for each in alike if np.median(np.abs((filters[each] * theirs).sum(axis=1))) > _PARALLEL]
            if len(fits) == 1:
                del filters[fits[0]]
                export.add(originals.pop(fits[0]), graph.pop(key), lookalikes.HOW)


def _layer_of(norm: Norm, layers: Sequence[_Layer], export: Export) -> _Layer | None:
    """Among those nearest by name, the one that the graph names, or whose values fit, or else its neighbour."""
    path, job = norm.module.split("."), export.job
    fitting = [each for each in layers if each.used.shape[each.axis] == norm.mean.count]
    if traced := [each for each in fitting if f".{each.use.module}".endswith(f".{norm.module}")]:
        return traced[0]
    shared = {each: _shared_length(each.original.name.split("."), path) for each in fitting}
    nearest = [each for each in fitting if shared[each] == max(shared.values())]
    with export.original.looking():
        factors = [replace(norm, epsilon=epsilon).factors(job) for epsilon in _EPSILONS[:2]]
        misfits = {layer: min(layer.misfit(each, job) for each in factors) for layer in nearest}
        if misfits and min(misfits.values()) < _FITS:
            return min(misfits, key=misfits.__getitem__)
    beside = [each for each in nearest if each.original.name.split(".")[:-2] == path[:-1]]
    own = _number(norm.module)
    return min(beside, key=lambda each: (own - _number(each.original.name)) % 1000, default=None)


def _shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(first[:length] == second[:length] for length in range(1, len(second) + 1))


def _number(name: str) -> int:
    return int(["0", *re.findall(r"\d{1,9}", name)][-1])


def _in_order(folds: Sequence[tuple[Norm, _Layer]]) -> Iterator[tuple[Norm, _Layer]]:
    """Numbered norms of one module follow its layers in order, whatever the values say."""
    groups = defaultdict(list)
    for norm, layer in folds:
        parent, _, own = norm.module.rpartition(".")
        kind = re.sub(r"\d+", "", layer.original.name)
        groups[parent, re.sub(r"\d+", "", own), kind, norm.mean.count].append((norm, layer))
    for group in groups.values():
        norms = sorted((norm for norm, _ in group), key=lambda each: names.natural_key(each.module))
        layers = sorted((layer for _, layer in group), key=lambda each: names.natural_key(each.original.name))
        yield from zip(norms, layers, strict=True)


def _with_epsilon(norm: Norm, layer: _Layer, export: Export) -> Norm:
    stated = export.original.config.get("batch_norm_eps")
    best, *others = (replace(norm, epsilon=each) for each in ([stated] if isinstance(stated, float) else _EPSILONS))
    with export.original.looking():
        misfits = [layer.misfit(each.factors(export.job), export.job) for each in (best, *others)]
        if 2 * min(misfits) < misfits[0]:
            return others[misfits.index(min(misfits)) - 1]
    return best


def _fold(export: Export, norm: Norm, layer: _Layer) -> float:
    """Revises the layer's pairs, and returns the epsilon."""
    original, graph = export.original, export.graph
    export.put(layer.number, norm.weight(layer.original, layer.axis, layer.used), layer.used)
    own = original.all.get(layer.original.name.removesuffix("weight") + "bias")
    own = own if own and own.shape == norm.mean.shape else None
    exported = next((each for each in graph.all.values() if _is_bias_of(export.uses(each), layer.use)), None)
    exported = exported or _added_later(norm.bias(own, None), export)
    bias = norm.bias(own, exported if exported and exported.shape == norm.mean.shape else None)
    taken = {part.name for part in (*norm.parts, bias)}
    original.left = {key: each for key, each in original.left.items() if each.name not in taken}
    original.expected += taken - {bias.name}
    if paired := [(number, used) for number, each, used in export.pairs() if each.name == bias.name]:
        export.put(paired[0][0], bias, exported or paired[0][1])
    elif exported:
        export.add(bias, exported)
    else:
        original.left[bias.name] = bias
    if exported:
        graph.left = {key: each for key, each in graph.left.items() if each.name != exported.name}
    return norm.epsilon


def _added_later(bias: Operand, export: Export) -> Operand | None:
    """A quantised convolution leaves its bias to a node of its own."""
    with export.original.looking():
        wanted = bias.corner(export.job, 64)
        for each in export.graph.left.values():
            if each.shape == bias.shape and np.linalg.norm(
                each.corner(export.job, 64) - wanted
            ) < _SAME * np.linalg.norm(wanted):
                return each
    return None


def _is_bias_of(uses: Sequence[Use], weight: Use) -> bool:
    return any(use.node == weight.node and use.role == "bias" for use in uses)
