"""What a tensor would lose in each of the usual quantised formats."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from inspector.checkpoint.kept import kept
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.core.displayed import Displayed
from inspector.core.views import as_float32
from inspector.core.windows import Transposed, Window
from inspector.errors import UsageError
from inspector.models import anatomy
from inspector.operations.closer.single import OfOneTensor, Plain, named, reduced, require_real_values
from inspector.operations.closer.size import finite_size_of
from inspector.quant.scheme import Scheme
from inspector.quant.simulated import TARGETS, Target

_CAVEATS = (
    "This is error in the weights, not in the model's answers.",
    "Values are rounded to nearest, without calibration such as GPTQ's, AWQ's or an importance matrix.",
)
_INPUTS_FIRST = re.compile(r"(^|\.)(c_attn|c_fc|c_proj)\.weight$|kernel(\.value)?$|experts\.(gate_up|down)_proj$")
"""Names that GPT-2, Flax, Keras, gpt-oss and Llama 4 store as [in, out], and some others do not."""
_PIECE = 1 << 16
_FLOAT32 = np.finfo(np.float32)
_WANTED = "quantisation loss"


@dataclass(frozen=True)
class Loss:
    """The figures are None where there is a `problem`."""

    format: str
    label: str
    bits: float
    """For each value, with its share of the scales."""
    rel_error: float | None = None
    """‖rounded - original‖ / ‖original‖."""
    max_abs_error: float | None = None
    zeroed: float | None = None
    """The share of all values that would become zero and were not."""
    problem: str | None = None


@dataclass(frozen=True)
class QuantisationLoss(Displayed):
    formats: tuple[Loss, ...]
    along: str
    """Groups run along `rows` or `columns`."""
    length: int
    """Of one of those."""
    notes: tuple[str, ...]
    kurtosis: float | None
    """None if all the values are equal."""

    def __getitem__(self, key: str) -> Loss:
        return {each.format: each for each in self.formats}[key.lower()]


@dataclass
class _Errors(Plain):
    by_format: dict[str, list[float]] = field(default_factory=dict)
    """The sum of squares, the largest magnitude, and how many values became zero."""

    def merge(self, other: "_Errors") -> None:
        for key, (squares, largest, zeroed) in other.by_format.items():
            known = self.by_format.get(key, [0.0, 0.0, 0])
            self.by_format[key] = [known[0] + squares, max(known[1], largest), known[2] + zeroed]


class _Rounding(OfOneTensor[tuple[int, float, str], _Errors, _Errors]):
    """Is given the length of a row, the tensor's largest magnitude, and whether its columns stand for rows."""

    result = _Errors
    label = "Rounding {size} of {subjects} in each format"

    def choose_windows(self) -> Sequence[Window]:
        row, _, along = self.subject.given
        self.values = Transposed(self.values) if along == "columns" else self.values
        return self.whole_rows(row)

    def examine(self, window: Window) -> _Errors:
        row, largest, _ = self.subject.given
        rows, errors = self.values.read(window, self.job).reshape(-1, row), _Errors()
        # A piece stays in the processor's cache while every format is tried on it.
        for start in range(0, len(rows), step := max(_PIECE // row, 1)):
            self.job.check()
            piece = np.ascontiguousarray(as_float32(rows[start : start + step]))
            for target in (each for each in TARGETS if _fits(each, row)):
                groups = piece.reshape(-1, target.group or row)
                with np.errstate(all="ignore"):
                    rounded = target.rounded(groups, largest)
                    error = np.abs(rounded - groups)
                    squares = float(np.square(error, dtype=np.float64).sum())
                zeroed = int(np.count_nonzero((rounded == 0) & (groups != 0)))
                errors.merge(_Errors({target.key: [squares, float(error.max()), zeroed]}))
        return errors

    def finish(self, merged: _Errors) -> _Errors:
        return merged


def quantisation_loss(tensor: Tensor, along: str = "rows") -> QuantisationLoss:
    row, tensor = length_along(tensor, along), kept(tensor)
    size = finite_size_of(tensor, _WANTED)
    if size.largest and not _FLOAT32.smallest_subnormal.item() <= size.largest <= _FLOAT32.max.item():
        raise UsageError(f"{named(tensor)} has values beyond float32, in which quantisers work. Take a slice.")
    errors = reduced(_Rounding, tensor, (row, size.largest, along)).by_format

    def loss(target: Target) -> Loss:
        about = target.key, target.label, target.bits(row)
        if not _fits(target, row):
            return Loss(*about, problem=f"{along} of {row:,} do not divide into groups of {target.group}")
        squares, largest, zeroed = errors[target.key]
        if not math.isfinite(squares):
            return Loss(*about, problem="the values are too large for its scales")
        return Loss(*about, math.sqrt(squares) / (size.l2 or 1), largest, zeroed / tensor.count)

    return QuantisationLoss(tuple(map(loss, TARGETS)), along, row, _notes(tensor, along), tensor.stats().kurtosis)


def length_along(tensor: Tensor, along: str) -> int:
    """A convolution's row is all of one output channel."""
    require_real_values(tensor, _WANTED)
    if tensor.full.dtype.kind != "float":
        raise UsageError(f"{named(tensor)} holds {tensor.dtype} values. Only floating-point weights are quantised.")
    if along == "rows":
        return math.prod(tensor.shape[1:] if _is_convolution(tensor) else tensor.shape[-1:])
    if along != "columns":
        raise UsageError(f"Groups cannot run along `{along}`. Choose rows or columns.")
    if not has_columns(tensor):
        raise UsageError(f"{named(tensor)} is no matrix, so it has no columns. Let the groups run along its rows.")
    return tensor.shape[-2]


def has_columns(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and not _is_convolution(tensor)


def _is_convolution(tensor: Tensor) -> bool:
    return tensor.ndim > 2 and tensor.shape[0] > 1 and not anatomy.has_stacked_experts(tensor.info)


def _fits(target: Target, row: int) -> bool:
    return not row % (target.group or row)


def _notes(tensor: Tensor, along: str) -> tuple[str, ...]:
    notes, encoding = list(_CAVEATS), tensor.encoding
    if isinstance(encoding, Scheme) or encoding.bits < 16:
        notes.append(f"It is {tensor.info.kind} already, so this comes on top of what it has lost.")
    if along == "rows" and has_columns(tensor) and _INPUTS_FIRST.search(tensor.name):
        notes.append("A weight of this name is often stored [in, out], and is then quantised along its columns.")
    if tensor.selection:
        notes.append("The slice is rounded as a tensor of its own.")
    if len(tensor.info.shape) < 2:
        notes.append(f"Quantisers usually leave a tensor of the shape {words.shape(tensor.info.shape)} as it is.")
    return tuple(notes)
