"""All that the checks need to know of one tensor, gathered in the one pass over its bytes."""

import json
import math
import operator
import zlib
from array import array
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from inspector.checkpoint.pieced import PiecedValues
from inspector.checkpoint.stored import StoredValues
from inspector.checkpoint.tensor import Tensor
from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.manifest import Shape
from inspector.core.windows import Window
from inspector.engine import budget
from inspector.engine.reducer import Planned, Reducer
from inspector.formats.archive import summed_member
from inspector.models import anatomy
from inspector.operations.scan import crc, experts
from inspector.operations.scan.pieces import SummedPieces
from inspector.quant.usage import CodeUsage, UsageCounter
from inspector.quant.weight import Dequantised
from inspector.stats.peaks import Standouts, line_peaks, standouts
from inspector.stats.result import Stats
from inspector.stats.summary import EXACT_VALUES, Summary

_WORTH_COMPILING, _OVERHEAD_VALUES = 30_000_000, 60_000
_FAINT = 0.01
_MOST_ROWS, _MOST_RUNS = 1 << 22, 2000
_ENOUGH_SAMPLED_ROWS = 8
_ESTIMATED = (
    *("count", "min", "max", "mean", "std", "nan", "inf", "zeros", "sparsity", "l2", "percentiles", "histogram"),
    "kurtosis",
)
_NO_VALUES = Stats(0, l2=0.0)
_RANK_ARCHIVES = (".pt", ".pth")
_ENCODER = json.JSONEncoder(
    check_circular=False, default=lambda part: part.tobytes().hex() if type(part) is array else vars(part)
)

Runs = tuple[tuple[int, int], ...]
"""Stretches of rows or columns, each from its first to one past its last."""


class Fraction(NamedTuple):
    """The value of which a cast to integers cuts off the most."""

    lost: float
    value: float
    at: Shape


@dataclass(frozen=True)
class Profile:
    """Rows run along the first axis, or the first two where experts are stacked.

    Columns are numbered through stacked experts likewise, and a vector is one row. A convolution's are its axis 1.
    A faint row is zero or nearly so. With `coverage` under 1, everything is of the sampled windows only.
    `stretches` are what was read of the tensor's member of an archive, and `piece_stretches` of each rank's.
    Only a tensor that was read whole and is all finite has `high_rows` and `high_columns`.
    """

    stats: Stats = _NO_VALUES
    coverage: float = 1.0
    peak_at: Shape | None = None
    zero_rows: Runs = ()
    faint_rows: Runs = ()
    fingerprint: int = 0
    usage: CodeUsage | None = None
    saturation_limit: float = 1.0
    stretches: tuple[crc.Stretch, ...] = ()
    zero_columns: Runs = ()
    expert_peaks: tuple[float, ...] = ()
    twin_experts: tuple[Shape, ...] = ()
    fraction: Fraction | None = None
    piece_stretches: tuple[tuple[str, tuple[crc.Stretch, ...]], ...] = ()
    spoilt_files: tuple[str, ...] = ()
    """Those in which one of its pieces fails its CRC."""
    high_rows: Standouts = ()
    high_columns: Standouts = ()

    def to_bytes(self) -> bytes:
        """A histogram's arrays go as hex, because printing 65 floats takes longer than all the rest."""
        return _ENCODER.encode(self).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Profile":
        fields = json.loads(data)
        if histogram := fields["stats"]["histogram"]:
            fields["stats"]["histogram"] = {name: bytes.fromhex(text) for name, text in histogram.items()}
        fraction = fields["fraction"]
        return replace(
            cls(**fields),
            zero_columns=tuple(map(tuple, fields["zero_columns"])),
            high_rows=tuple(map(tuple, fields["high_rows"])),
            high_columns=tuple(map(tuple, fields["high_columns"])),
            expert_peaks=tuple(fields["expert_peaks"]),
            twin_experts=tuple(map(tuple, fields["twin_experts"])),
            fraction=fraction and Fraction(fraction[0], fraction[1], tuple(fraction[2])),
            stats=Stats.from_dict(fields["stats"]),
            peak_at=None if fields["peak_at"] is None else tuple(fields["peak_at"]),
            zero_rows=tuple(map(tuple, fields["zero_rows"])),
            faint_rows=tuple(map(tuple, fields["faint_rows"])),
            usage=fields["usage"] and CodeUsage.from_dict(fields["usage"]),
            stretches=tuple(map(crc.Stretch._make, fields.get("stretches", ()))),
            spoilt_files=tuple(fields.get("spoilt_files", ())),
            piece_stretches=tuple(
                (file, tuple(map(crc.Stretch._make, read))) for file, read in fields.get("piece_stretches", ())
            ),
        )


@dataclass
class PartialProfile:
    """What some windows of a tensor showed."""

    summary: Summary
    rows: list[tuple[Window, Array]]
    peak: tuple[float, Shape] | None
    checksum: int
    columns: dict[Window, Array] = field(default_factory=dict)
    """The largest magnitudes, under the experts and columns that they are of."""
    first_column: list[tuple[Window, Array]] = field(default_factory=list)
    fraction: Fraction | None = None

    def merge(self, other: "PartialProfile") -> None:
        self.summary.merge(other.summary)
        self.rows += other.rows
        self.peak = max(filter(None, (self.peak, other.peak)), default=None)
        self.checksum ^= other.checksum
        for place, largest in other.columns.items():
            self.columns[place] = np.maximum(self.columns.get(place, largest), largest)
        self.first_column += other.first_column
        if other.fraction:
            self.fraction = max(self.fraction or other.fraction, other.fraction)


class Profiler(Reducer[Tensor, PartialProfile, Profile]):
    result, label, noun = Profile, "Scanning {size} of {subjects}", "tensor"

    def __init__(self, planned: Planned[Tensor], job: Job, among: int, compiled: bool) -> None:
        super().__init__(planned, job, among, compiled)
        tensor, share = planned.subject, planned.share
        self.nbytes = tensor.nbytes
        self._counter = UsageCounter(tensor.weight) if tensor.weight else None
        self._values = tensor.observed(self._counter)
        self._stretches: list[crc.Stretch] = []
        if share >= 1 and isinstance(self._values, StoredValues) and summed_member(self._values.entry.container):
            summing = crc.Summing(self._values.file, self._values.entry.offset)
            self._values, self._stretches = replace(self._values, file=summing), summing.stretches
        self._summed_ranks: dict[str, crc.Summing] = {}
        if share >= 1 and isinstance(self._values, PiecedValues):
            files = self._values.files
            self._summed_ranks = {name: crc.Summing(files[name], 0) for name in files if name.endswith(_RANK_ARCHIVES)}
            self._values = SummedPieces(self._values.entry, {**files, **self._summed_ranks})
        self.windows = budget.sample(tensor.name, tensor.shape, self._values.pace(), share, self.nbytes, among)
        self._sampled = sum(map(windows.count_of, self.windows))
        self._row_axes = 2 if anatomy.has_stacked_experts(tensor.info) else min(1, max(tensor.ndim - 1, 0))
        if math.prod(tensor.shape[: self._row_axes]) > _MOST_ROWS:
            self._row_axes = 0
        is_gain = tensor.ndim == 1 and tensor.name.endswith(("weight", "gamma"))
        self._has_columns = (is_gain or self._row_axes > 0) and (
            tensor.shape[self._row_axes] * (tensor.shape[0] if self._row_axes == 2 else 1) <= _MOST_ROWS
        )

    @staticmethod
    def tensors_of(subject: Tensor) -> tuple[Tensor]:
        return (subject,)

    @staticmethod
    def worth_compiling(values: float, subjects: int) -> bool:
        return values + _OVERHEAD_VALUES * subjects > _WORTH_COMPILING

    def examine(self, window: Window) -> PartialProfile:
        chunk, summary = self._summarised(window)
        if self._values.dtype.kind != "float":
            return PartialProfile(summary, [], None, 0)
        largest, index, columns = line_peaks(
            chunk, self._values.dtype, self._row_axes, self.compiled, self._has_columns
        )
        peak = float(largest[index[: self._row_axes]]), tuple(map(operator.getitem, window, index))
        checksum = zlib.crc32(chunk.flat[:256].tobytes())
        partial = PartialProfile(
            summary, [(window[: self._row_axes], largest)], peak if math.isfinite(peak[0]) else None, checksum
        )
        if columns is not None:
            partial.columns[_as_stack(window[: self._row_axes + 1])[::2]] = columns
        if self._row_axes == 2 and window[2].start == 0:
            partial.first_column.append((window[:2], chunk[:, :, 0].copy()))
        if self.subject.name.endswith("_ids"):
            partial.fraction = _largest_fraction(chunk, window)
        return partial

    def _summarised(self, window: Window) -> tuple[Array, Summary]:
        values, is_exact = self._values, self._sampled <= EXACT_VALUES
        if isinstance(values, Dequantised) and self.compiled and is_exact and values.is_countable:
            chunk, counted = values.read_counted(window, self.job)
            return chunk, Summary.of_counted(chunk, window, *counted)
        chunk = values.read(window, self.job)
        return chunk, Summary.of(chunk, window, self._sampled, self.compiled)

    def _columns(self, merged: PartialProfile) -> Array:
        """The largest magnitude in each column, or -1 where none of it was read."""
        if not merged.columns:
            return np.empty(0)
        if len(merged.columns) == 1 and self._sampled == self.count:
            return next(iter(merged.columns.values())).ravel()
        whole = _as_stack(windows.whole(self.subject.shape[: self._row_axes + 1]))[::2]
        columns = np.full(windows.shape_of(whole), -1.0)
        for window, largest in merged.columns.items():
            place = windows.position(window, whole)
            np.maximum(columns[place], largest, out=columns[place])
        return columns.ravel()

    def _zero_columns(self, columns: Array) -> Runs:
        """Those that were zero in every row that was read, if that is enough rows to tell."""
        if self._sampled == self.count:
            return _runs(columns == 0)
        whole = _as_stack(windows.whole(self.subject.shape))
        read = np.zeros((len(whole[0]), len(whole[2])), np.int64)
        for stack in map(_as_stack, self.windows):
            read[windows.position(stack, whole)[::2]] += len(stack[1])
        return _runs((columns == 0) & (read.ravel() >= min(_ENOUGH_SAMPLED_ROWS, len(whole[1]))))

    def _rows(self, merged: PartialProfile) -> Array:
        """The largest magnitude in each row, or -1 where none of it was read."""
        if len(merged.rows) == 1 and self._sampled == self.count:
            return merged.rows[0][1].ravel()
        rows = np.full(self.subject.shape[: self._row_axes], -1.0)
        for window, largest in merged.rows:
            place: Any = (*windows.position(window, windows.whole(rows.shape)), ...)
            np.maximum(rows[place], largest, out=rows[place])
        return rows.ravel()

    def finish(self, merged: PartialProfile) -> Profile:
        tensor, stats = self.subject, merged.summary.stats(self.compiled)
        coverage = self._sampled / self.count
        if coverage < 1:
            stats = replace(stats, unique=None, approximate=_ESTIMATED)
        rows = self._rows(merged)
        faint: Runs = ()
        if anatomy.is_token_table(tensor.info) and len(alive := rows[rows > 0]):
            faint = _runs((rows >= 0) & (rows <= _FAINT * np.percentile(alive, 75)))
        # A matrix of nothing but zeros has a rule of its own.
        has_zero_columns = merged.columns and stats.zeros and (stats.zeros < stats.count or tensor.ndim == 1)
        # A convolution that was widened for inpainting or a control image starts with input channels of zero.
        has_zero_columns = has_zero_columns and tensor.ndim == self._row_axes + 1
        columns, is_ranked = self._columns(merged), coverage == 1 and stats.finite == stats.count
        profile = Profile(
            stats,
            coverage,
            merged.peak and merged.peak[1],
            _runs(rows == 0),
            faint,
            zlib.crc32(rows.data, merged.checksum),
            stretches=crc.joined(self._stretches),
            spoilt_files=tuple(sorted(self._values.spoilt)) if isinstance(self._values, SummedPieces) else (),
            piece_stretches=tuple((name, crc.joined(each.stretches)) for name, each in self._summed_ranks.items()),
            zero_columns=self._zero_columns(columns) if has_zero_columns else (),
            high_rows=standouts(rows) if is_ranked and self._row_axes else (),
            high_columns=standouts(columns) if is_ranked and merged.columns else (),
            fraction=merged.fraction,
        )
        if self._row_axes == 2 and merged.rows:
            by_expert = rows.reshape(tensor.shape[:2])
            twins = experts.twins(by_expert, merged.first_column, self.windows, tensor.shape[2])
            profile = replace(profile, expert_peaks=tuple(experts.peaks(by_expert).tolist()), twin_experts=twins)
        if not self._counter or not tensor.weight:
            return profile
        usage = self._counter.usage(stats.sparsity, tensor.job)
        # Each scale puts one value at the end of the range by design, and few levels put many there.
        limit = 0.02 + 3 / math.prod(tensor.weight.core.scale.blocks) + 5 / max(len(usage.codes), 1)
        return replace(profile, usage=replace(usage, codes=()), saturation_limit=limit)


def _as_stack(window: Window) -> Window:
    return (range(1),) * (3 - len(window)) + window


def _largest_fraction(chunk: Array, window: Window) -> Fraction | None:
    with np.errstate(invalid="ignore"):
        values = chunk.astype(np.float64).ravel()
        lost = np.nan_to_num(np.abs(values - np.trunc(values)))
    place = int(lost.argmax())
    at = tuple(map(operator.getitem, window, windows.unravel(place, chunk.shape)))
    return Fraction(float(lost[place]), float(values[place]), at) if lost[place] else None


def _runs(mask: Array) -> Runs:
    if not np.count_nonzero(mask):
        return ()
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    edges = (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2)
    if len(edges) > _MOST_RUNS:
        edges = edges[np.sort(np.argsort(edges[:, 0] - edges[:, 1], kind="stable")[:_MOST_RUNS])]
    return tuple(map(tuple, edges.tolist()))
