"""Tensors and results as tidy pandas frames: a row for each thing, and numbers as numbers."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint, TensorList
from inspector.checkpoint.tensor import Tensor, TensorInfo
from inspector.core import optional, words
from inspector.core.findings import Finding
from inspector.core.manifest import Table
from inspector.errors import LimitError, UsageError
from inspector.operations.channels.result import FIGURES, Channels, Outlier
from inspector.operations.check.result import Check, Checked
from inspector.operations.closer.loss import Loss, QuantisationLoss
from inspector.operations.closer.spectrum import Spectrum
from inspector.operations.convert.leftovers import Left
from inspector.operations.convert.plan import Change
from inspector.operations.convert.result import Conversion, Written
from inspector.operations.diff.result import Diff, Pair
from inspector.operations.history.result import History, HistoryStep
from inspector.operations.info.memory import CachedLayers, Memory
from inspector.operations.info.overview import FileInfo, Overview, Share
from inspector.operations.info.quants import Quants
from inspector.operations.scan.channels import Channel
from inspector.operations.scan.result import Scan
from inspector.operations.trace.comparison import TraceDiff
from inspector.operations.trace.steps import Step
from inspector.render import history, memory
from inspector.stats.result import PERCENTILES, Stats

if TYPE_CHECKING:
    import pandas

_MOST_VALUES = 1 << 24
_STATS = tuple(
    field.name
    for field in dataclasses.fields(Stats)
    if field.name not in ("percentiles", "histogram", "nan_at", "inf_at")
)
_STAT_COLUMNS = (*_STATS, *(f"p{percent}" for percent in PERCENTILES))

Tables = dict[str, Callable[[], Table]]


def frame(shown: Any, table: str | None) -> "pandas.DataFrame":
    optional.require("pandas", "pandas", "to_pandas()")
    import pandas

    tables: Tables = {} if isinstance(shown, Tensor) else _tables(shown)
    known = list(tables) or ["values"]
    if table not in (None, *known):
        raise UsageError(f"It has no table `{table}`. Choose from {words.listed(known)}.")
    if isinstance(shown, Tensor):
        return pandas.DataFrame(_values(shown))
    content = tables[table or known[0]]()
    return pandas.DataFrame(list(content.rows), columns=list(content.columns))


def _tables(shown: Any) -> Tables:
    """The main one comes first."""
    findings: Tables = {"findings": lambda: _records(Finding, shown.findings)}
    judged = findings | {"checked": lambda: _records(Checked, shown.checked)}
    match shown:
        case Stats():
            return {"stats": lambda: _table(_STAT_COLUMNS, [_stat_row(shown)]), "histogram": lambda: _bins(shown)}
        case Channels():
            return {"channels": lambda: _channels(shown), "outliers": lambda: _records(Outlier, shown.outliers())}
        case Spectrum():
            return {"singular_values": lambda: _table(("rank", "value"), enumerate(shown.singular_values, 1))}
        case QuantisationLoss():
            return {"formats": lambda: _records(Loss, shown.formats)}
        case Checkpoint():
            return {"tensors": lambda: _listing(shown.listing().tensors)} | findings
        case TensorList():
            return {"tensors": lambda: _listing(shown.tensors)} | findings
        case Overview():
            return {
                "tensors": lambda: _listing(shown.tensors),
                "dtypes": lambda: _records(Share, shown.dtypes),
                "files": lambda: _records(FileInfo, shown.files),
                "quants": lambda: memory.quant_table(shown.quants),
            } | findings
        case Memory():
            return {"layers": lambda: _records(CachedLayers, shown.layers)}
        case Quants():
            return {"quants": lambda: memory.quant_table(shown.quants)}
        case Check():
            return judged
        case Scan():
            return {"tensors": lambda: _scanned(shown)} | judged
        case Diff():
            return {"pairs": lambda: _pairs(shown)} | judged
        case History():
            return {
                "tensors": lambda: history.table(shown),
                "steps": lambda: _records(HistoryStep, shown.steps),
            } | judged
        case Conversion():
            return {
                "files": lambda: _records(Written, shown.files),
                "changes": lambda: _records(Change, shown.changes),
                "left": lambda: _records(Left, shown.left),
            }
        case TraceDiff():
            return {"steps": lambda: _records(Step, shown.steps)} | judged
    raise TypeError(f"{type(shown).__name__} has no table")


def _table(columns: Iterable[str], rows: Iterable[Sequence[Any]]) -> Table:
    return Table("", "", tuple(columns), list(rows))


def _records(kind: Any, items: Iterable[Any]) -> Table:
    columns = [field.name for field in dataclasses.fields(kind)]
    return _table(columns, ([getattr(item, column) for column in columns] for item in items))


def _listing(infos: Iterable[TensorInfo]) -> Table:
    columns = ("name", "shape", "dtype", "scheme", "numel", "nbytes", "file", "problem")
    return _table(columns, ([getattr(info, column) for column in columns] for info in infos))


def _stat_row(stats: Stats | None) -> list[Any]:
    if stats is None:
        return [None] * len(_STAT_COLUMNS)
    return [*(getattr(stats, name) for name in _STATS), *(stats.percentiles[str(each)] for each in PERCENTILES)]


def _bins(stats: Stats) -> Table:
    edges, counts = (stats.histogram.edges, stats.histogram.counts) if stats.histogram else ((), ())
    return _table(("low", "high", "count"), zip(edges[:-1], edges[1:], counts, strict=True))


def _channels(result: Channels) -> Table:
    figures = (*FIGURES, "not_finite")
    return _table(("label", *figures), zip(result.labels, *(getattr(result, each) for each in figures), strict=True))


def _scanned(result: Scan) -> Table:
    rows = (
        (each.name, each.shape, each.dtype, each.coverage, *_stat_row(each.stats), *_worst(each.worst_channel))
        for each in result.tensors
    )
    return _table(("name", "shape", "dtype", "coverage", *_STAT_COLUMNS, "worst_channel", "channel_ratio"), rows)


def _worst(channel: Channel | None) -> tuple[str | None, float | None]:
    return (channel.label, channel.ratio) if channel else (None, None)


def _pairs(result: Diff) -> Table:
    """A tensor without a partner has a row too, so that a filter on `verdict` cannot miss it."""
    pairs = _records(Pair, result.pairs)
    lone: list[dict[str, Any]] = [{"a": name, "verdict": "only in A"} for name in result.only_a]
    lone += [{"b": name, "verdict": "only in B"} for name in result.only_b]
    usual = {"accepted": False, "tolerated": False, "coverage": 0.0}
    return _table(pairs.columns, [*pairs.rows, *(list(map((usual | each).get, pairs.columns)) for each in lone)])


def _values(tensor: Tensor) -> dict[str, Any]:
    """A row for each value, with its index in the full tensor."""
    if tensor.count > _MOST_VALUES:
        raise LimitError(
            f"{tensor.name} has {tensor.count:,} values, and a frame takes {_MOST_VALUES:,}. "
            "Take a slice, or use stats().to_pandas()."
        )
    axes = [[item] if isinstance(item, int) else item for item in tensor.indices.items if item is not None]
    grids = np.meshgrid(*(np.array(axis, np.int64) for axis in axes), indexing="ij")
    return {f"axis_{axis}": grid.ravel() for axis, grid in enumerate(grids)} | {"value": tensor.numpy().ravel()}
