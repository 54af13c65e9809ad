"""For each value of a quantised tensor, the step of the grid that it was rounded to."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from inspector.checkpoint.stored import StoredValues
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.native.loop import Loop, are_loaded
from inspector.core.slicing import SlicedValues
from inspector.core.views import View, as_float32
from inspector.core.windows import Transposed, Values, Window
from inspector.operations.diff.operand import Match, Operand, Unpermuted
from inspector.quant.weight import Dequantised

_compiled_steps = Loop("inspector.operations.diff.values.kernels", "block_steps")


class Grain(NamedTuple):
    """A GGUF type's `step`, as a share of the largest value among the `run` that share a scale.

    Those scales are rounded in their turn, so a run counts as holding at least the share `shared` of the largest value
    of its `block`. An importance matrix may cost a weight the share `give` of itself; where it `clips`, any share of
    one that ends up as the largest of its run. No step is below `least`, where the scale's own type ends.
    """

    step: float
    block: int = 32
    shared: float = 0.25
    give: float = 0.6
    clips: bool = False
    run: int = 32
    least: float = 0.0


# Where a grid is uneven, the step is √12 times the error that llama.cpp's quantiser leaves on real weights.
_GRAINS = MappingProxyType(
    {
        "Q8_0": Grain(1 / 127, give=0),
        "Q8_1": Grain(1 / 127, give=0),
        "Q8_K": Grain(1 / 127, 256, 1, give=0),
        "Q6_K": Grain(0.026, 256),
        "Q5_K": Grain(0.055, 256),
        "Q5_0": Grain(1 / 16),
        "Q5_1": Grain(0.058),
        "Q4_K": Grain(0.11, 256),
        "Q4_0": Grain(1 / 8),
        "Q4_1": Grain(0.12),
        "IQ4_NL": Grain(0.115, clips=True),
        "IQ4_XS": Grain(0.115, 256, 1 / 16, clips=True),
        "MXFP4": Grain(0.2, give=0),
        "NVFP4": Grain(0.16, 16, give=0, run=16, least=0.005),
        "Q3_K": Grain(0.22, 256),
        "IQ3_S": Grain(0.24, 256, give=math.inf),
        "IQ3_XXS": Grain(0.3, 256, give=math.inf),
        "Q2_K": Grain(0.44, 256),
        "IQ2_S": Grain(0.4, 256, give=math.inf),
        "IQ2_XS": Grain(0.45, 256, give=math.inf),
        "IQ2_XXS": Grain(0.6, 256, give=math.inf),
        "IQ1_M": Grain(0.8, 256, give=math.inf),
        "IQ1_S": Grain(0.9, 256, give=math.inf),
        "Q2_0": Grain(1, 64, 1, give=0),
        "TQ1_0": Grain(1, 256, 1, give=0),
        "TQ2_0": Grain(1, 256, 1, give=0),
        "Q1_0": Grain(1, 128, 1, give=0),
    }
)

SIGNS_ONLY, TERNARY = ("Q1_0",), ("TQ1_0", "TQ2_0")
WITH_SIGN_BITS = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS")


class Reading(NamedTuple):
    """`squared_step` is the mean over the values. There is one of the `steps` for each `run` along the last axis."""

    values: Array
    squared_step: float
    steps: Array | None = None
    run: int = 1

    def every_step(self) -> Array:
        assert self.steps is not None
        return self.steps if self.run == 1 else self.steps.repeat(self.run, axis=-1)


def added(readings: Iterable[Reading]) -> tuple[Array, int]:
    """The flat sum of the steps of those that have any, and how many values share each."""
    first, *others = (each for each in readings if each.steps is not None)
    if not others and first.steps is not None:
        return as_float32(first.steps).reshape(-1), first.run
    return as_float32(sum(each.every_step() for each in others) + first.every_step()).reshape(-1), 1


def kind_of(operand: Operand) -> str:
    weight = operand.tensor.weight
    return weight.encoding.kind if weight else operand.tensor.dtype


def has_kind(match: Match, kinds: tuple[str, ...]) -> bool:
    return kind_of(match.a) in kinds or kind_of(match.b) in kinds


def grain_of(operand: Operand) -> Grain | None:
    weight = operand.tensor.weight
    return None if weight and weight.encoding.method != "GGUF" else _GRAINS.get(kind_of(operand))


def give_of(match: Match) -> float:
    return max(grain.give if (grain := grain_of(each)) else 0 for each in (match.a, match.b))


def block_axis(match: Match) -> int:
    """The last, unless a GGUF's matrix was turned to meet the other side."""
    axes = (each.values.pace().order[-1] for each in (match.a, match.b) if grain_of(each))
    return min(axes, default=len(match.a.shape) - 1)


def may_pass_errors_on(operand: Operand) -> bool:
    """GPTQ, clipping and tuned scales can be written in nearly any maker's layout, and leave no mark on it."""
    weight = operand.tensor.weight
    return weight is not None and weight.encoding.method not in ("bitsandbytes", "GGUF")


@dataclass(frozen=True)
class _Instead(View):
    reading: Callable[[Values, Window, Job], Array]

    def read(self, window: Window, job: Job) -> Array:
        return self.reading(self.base, window, job)


def _stored(values: Any) -> Values | None:
    while values is not None and not isinstance(values, Dequantised | StoredValues):
        values = getattr(values, "base", None)
    stored: Values | None = values
    return stored


def _over(values: Any, reading: Callable[[Values, Window, Job], Array]) -> Values:
    """The same views, over another way of reading what is stored."""
    if isinstance(values, Dequantised | StoredValues):
        return _Instead(values, reading)
    rebuilt: Values = replace(values, base=_over(values.base, reading))
    return rebuilt


def read(operand: Operand, window: Window, job: Job) -> Reading:
    """Reads no byte more than the values take."""
    stored, grain = _stored(operand.values), grain_of(operand)
    if stored is None or not (grain or isinstance(stored, Dequantised)):
        return Reading(*operand.read(window, job))
    kept: dict[Window, Reading] = {}

    def keep(base: Any, part: Window, job: Job) -> Array:
        kept[part] = _of_blocks(base, grain, part, job) if grain else _reading(*base.read_with_steps(part, job))
        return kept[part].values

    def through_views(instead: Callable[[Reading], Any]) -> Array:
        return _over(operand.values, lambda base, part, job: instead(kept[part])).read(window, job)

    values = _over(operand.values, keep).read(window, job)
    if operand.values is stored:
        return kept[window]
    # Whole rows take their runs with them. In a vector, it is the values of a run that move.
    moves_rows = isinstance(operand.values, Unpermuted) and operand.values.base is stored and len(window) > 1
    if moves_rows and len(kept) == 1:
        (part,) = kept.values()
        return _reading(values, through_views(lambda reading: reading.steps), part.run)
    if _only_moves(operand.values):
        return _reading(values, through_views(Reading.every_step))
    with np.errstate(all="ignore"):
        # Other views rescale values. Sent through them again, one step further, each shows its own step.
        further = through_views(lambda reading: reading.values + reading.every_step())
        return _reading(values, np.abs(as_float32(further) - as_float32(values)))


def _only_moves(values: Any) -> bool:
    while isinstance(values, Unpermuted | Transposed | SlicedValues):
        values = values.base
    return isinstance(values, Dequantised | StoredValues)


def _reading(values: Array, steps: Array, run: int = 1) -> Reading:
    with np.errstate(all="ignore"):
        mean = float(np.square(steps).mean())
    return Reading(values, mean if math.isfinite(mean) else 0.0, steps, run)


def _of_blocks(stored: Values, grain: Grain, window: Window, job: Job) -> Reading:
    wanted, block = window[-1], grain.block
    start, stop = wanted[0] // block * block, (wanted[-1] // block + 1) * block
    around = range(start, min(stop, stored.shape[-1]))
    values = stored.read((*window[:-1], around), job)
    steps = _run_steps(values.reshape(-1), grain).reshape(*values.shape[:-1], -1)
    if around == wanted:
        return _reading(values, steps, grain.run)
    inside = slice(wanted.start - start, wanted.stop - start, wanted.step)
    return _reading(values[..., inside], steps.repeat(grain.run, axis=-1)[..., inside])


def _run_steps(values: Array, grain: Grain) -> Array:
    """Both ways give the same bits."""
    if are_loaded() and not len(values) % grain.block:
        bits, steps = np.ascontiguousarray(values).view(np.int32), np.empty(len(values) // grain.run, np.int32)
        _compiled_steps(bits, grain.block, grain.run, *map(float, (grain.step, grain.shared, grain.least)), steps)
        return steps.view(np.float32)
    largest = np.abs(values)
    # Halving is several times faster than NumPy's maximum along a short axis.
    for _ in range(grain.run.bit_length() - 1):
        largest = np.maximum(largest[::2], largest[1::2])
    if grain.block > grain.run:
        runs = largest.reshape(-1, grain.block // grain.run)
        largest = np.maximum(runs, np.float32(grain.shared) * runs.max(axis=1, keepdims=True))
    return np.asarray(np.maximum(np.float32(grain.step) * largest, np.float32(grain.least))).reshape(-1)
