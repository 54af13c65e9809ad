"""A fused quantised operator takes its bias as integers, in steps of its input's scale times its weight's."""

from collections import defaultdict
from dataclasses import dataclass, replace

from inspector.core import windows
from inspector.core.dtypes import Array
from inspector.core.job import Job
from inspector.core.views import Remembered, View
from inspector.core.windows import Values, Window
from inspector.core.wiring import Use
from inspector.operations.diff.graphs import places
from inspector.operations.diff.matching.side import Side
from inspector.operations.diff.operand import Operand
from inspector.quant.parts import granularity
from inspector.quant.scheme import Scheme
from inspector.quant.weight import BlockValues, Dequantised, Weight


@dataclass(frozen=True)
class _Steps(View):
    """A weight's one scale, or one for each output, times `factor`."""

    factor: Values

    @property
    def shape(self) -> tuple[int]:
        return (windows.count_of(windows.whole(self.base.shape)),)

    def read(self, window: Window, job: Job) -> Array:
        scales, factor = (each.read(windows.whole(each.shape), job).reshape(-1) for each in (self.base, self.factor))
        steps: Array = scales[window[0].start : window[0].stop : window[0].step] * factor
        return steps


def decode(side: Side) -> None:
    by_node: dict[int, list[tuple[Use, Operand]]] = defaultdict(list)
    for operand in side.left.values():
        for use in places.uses_of(side, operand):
            by_node[use.node].append((use, operand))
    for key, operand in list(side.left.items()):
        uses = places.uses_of(side, operand)
        is_bias = bool(uses) and uses[0].is_learned and uses[0].role == "bias" and len(operand.shape) == 1
        steps = _steps(by_node[uses[0].node]) if is_bias and operand.tensor.dtype == "I32" else None
        if steps and operand.count and steps.shape in ((1,), operand.shape):
            del side.left[key]
            plain = key.removesuffix("_quantized")
            side.left[key if plain in side.left else plain] = side.all[operand.name] = _scaled(operand, steps)


def _steps(inputs: list[tuple[Use, Operand]]) -> _Steps | None:
    weight = next((each.tensor.weight for use, each in inputs if use.role == "weight"), None)
    factor = next((each for use, each in inputs if use.position == 1 and each.count == 1), None)
    return _Steps(weight.core.scale.part.base, factor.values) if weight and factor else None


def _scaled(bias: Operand, steps: _Steps) -> Operand:
    block = (bias.count // steps.shape[0],)
    scale = BlockValues(Remembered(steps), block)
    scheme = Scheme("I32", 32, granularity(scale))
    weight = Weight(scheme, Dequantised(bias.values, None, scale))
    info = bias.tensor.info._replace(dtype="F32", scheme=scheme.label)
    tensor = replace(bias.tensor, info=info, full=weight.values(), weight=weight)
    return Operand(tensor, tensor.values, ("scaled as its node does",))
