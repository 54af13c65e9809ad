"""A calibrated quantiser moves some weights far on purpose. Where there was none, nothing excuses such a weight."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from inspector import formats
from inspector.checkpoint.tensor import Tensor
from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.core.job import Job
from inspector.errors import BudgetError, FormatError
from inspector.operations.diff.operand import Operand
from inspector.operations.diff.values import diagnosis, rounding, steps
from inspector.operations.diff.values.judgements import Judgements
from inspector.sources.header import HeaderReader

CALIBRATED = Rule(
    "calibrated",
    "note",
    "values",
    "Some weights are several steps off, as a calibrated quantiser leaves them. They count as rounded.",
    "Damage of that size cannot be told from calibration by the weights alone.",
)

_ENOUGH_TO_TELL, _USUAL_FOR_GPTQ = 4, 1.9
_NEEDS_IMPORTANCE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS")


def withdraw_excuses(judged: Judgements) -> list[Finding]:
    @cache
    def has_importance(side: int) -> bool:
        return _has_importance_matrix([match.tensors[side] for match in judged.matches], judged.job)

    quantised = [number for number in judged.sums if rounding.has_steps(judged.matches[number])]
    excused = _noisy_but_excused(judged, [number for number in quantised if judged.pairs[number].verdict == "rounded"])
    for number in quantised:
        match, spots, verdict = judged.matches[number], judged.sums[number].spots, judged.pairs[number].verdict
        if not spots or verdict not in ("rounded", "changed"):
            continue
        if not any(_may_be_calibrated(each, side, has_importance) for side, each in enumerate((match.a, match.b))):
            judged.condemn(number, diagnosis.of_spot(spots[0]))
        elif verdict == "rounded":
            excused.add(number)
    if not excused:
        return []
    worst = judged.pairs[max(sorted(excused), key=lambda number: judged.sums[number].max_abs)]
    message = (
        f"In {words.plural(len(excused), 'pair')}, weights are further off than plain rounding leaves them: by up to "
        f"{words.number(worst.max_abs, 3)}, at {words.shape(worst.max_abs_at or ())} of {worst.label}. An importance "
        "matrix, GPTQ and clipping do that on purpose, so they count as rounded."
    )
    return [CALIBRATED.found(message)]


def _noisy_but_excused(judged: Judgements, rounded: list[int]) -> set[int]:
    """GPTQ doubles the error of a few matrices. Where that of most is doubled, the model has changed."""

    def beyond(margin: float, numbers: Iterable[int]) -> set[int]:
        return {n for n in numbers if not rounding.fits_overall(judged.matches[n], judged.sums[n], margin)}

    noisy = beyond(rounding.PLAIN_MARGIN, rounded)
    if 2 * len(beyond(_USUAL_FOR_GPTQ, noisy)) <= len(rounded) or len(rounded) < _ENOUGH_TO_TELL:
        return noisy
    for number in noisy:
        judged.settle(number, replace(judged.pairs[number], verdict="changed"))
    return set()


def _may_be_calibrated(operand: Operand, side: int, has_importance: Callable[[int], bool]) -> bool:
    if grain := steps.grain_of(operand):
        return steps.kind_of(operand) in _NEEDS_IMPORTANCE or (grain.give > 0 and has_importance(side))
    return steps.may_pass_errors_on(operand)


def _has_importance_matrix(tensors: list[Tensor], job: Job) -> bool:
    """llama-quantize notes it in the first file. True as well if that file cannot be asked."""
    first = min((tensor for tensor in tensors if tensor.files), key=lambda tensor: tensor.files[0].name)
    try:
        metadata = formats.parse(HeaderReader(first.files[0], first.cache, job)).metadata
    except (BudgetError, FormatError):
        return True
    is_first = "general.architecture" in metadata and not metadata.get("split.no")
    return not is_first or any(key.startswith("quantize.imatrix.") for key in metadata)
