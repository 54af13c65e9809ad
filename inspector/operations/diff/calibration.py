"""A calibrated quantiser moves some weights far on purpose. Where there was none, nothing excuses such a weight."""

from collections.abc import Callable
from functools import cache

from inspector import formats
from inspector.checkpoint.tensor import Tensor
from inspector.core.job import Job
from inspector.errors import BudgetError, FormatError
from inspector.operations.diff import diagnosis, rounding, steps
from inspector.operations.diff.judgements import Judgements
from inspector.operations.diff.operand import Operand
from inspector.sources.header import HeaderReader

_NEEDS_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")


def withdraw_excuses(judged: Judgements) -> None:
    @cache
    def has_importance(side: int) -> bool:
        return _has_importance_matrix([match.tensors[side] for match in judged.matches], judged.job)

    for number, sums in judged.sums.items():
        match = judged.matches[number]
        if (
            not sums.spots
            or not rounding.has_steps(match)
            or judged.pairs[number].verdict not in ("rounded", "changed")
        ):
            continue
        if not any(_may_be_calibrated(each, side, has_importance) for side, each in enumerate((match.a, match.b))):
            judged.condemn(number, diagnosis.of_spot(sums.spots[0]))


def _may_be_calibrated(operand: Operand, side: int, has_importance: Callable[[int], bool]) -> bool:
    if grain := steps.grain_of(operand):
        return steps.kind_of(operand) in _NEEDS_IMPORTANCE or (grain.give > 0 and has_importance(side))
    # GPTQ, clipping and tuned scales can be written in any maker's layout, and leave no mark on it.
    weight = operand.tensor.weight
    return weight is not None and weight.encoding.method != "bitsandbytes"


def _has_importance_matrix(tensors: list[Tensor], job: Job) -> bool:
    """llama-quantize notes it in the first file. True as well if that file cannot be asked."""
    first = min((tensor for tensor in tensors if tensor.files), key=lambda tensor: tensor.files[0].name)
    try:
        metadata = formats.parse(HeaderReader(first.files[0], first.cache, job)).metadata
    except (BudgetError, FormatError):
        return True
    is_first = "general.architecture" in metadata and not metadata.get("split.no")
    return not is_first or any(key.startswith("quantize.imatrix.") for key in metadata)
