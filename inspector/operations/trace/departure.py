"""Tells a fault from rounding, by the noise that the run itself shows before each step."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inspector.operations.trace.steps import Step

SHARED_ROUNDING = 0.5
"""llama.cpp rounds activations to 8 bits for quantised weights. On SmolLM2 that alone reaches 0.3."""
_JUMP, _NEVER_PRECISION = 8, 0.6
# Under quantisation, sound steps of SmolLM2 reach six times the ninth decile of those before them.
_QUANTISED_JUMP, _SHARED_JUMP = 10, 6
_SIXTEEN_BIT_TABLE, _SIXTEEN_BIT_PRODUCT, _COARSEST = 0.004, 0.0025, 0.7
_SAME_WEIGHTS_AT_FIRST, _SAME_WEIGHTS_USUALLY = 0.05, 0.15
_SIBLINGS = (("attn_q", "attn_k", "attn_v"), ("attn_qkv",), ("ffn_gate", "ffn_up"))


@dataclass(frozen=True)
class Departure:
    """`first` stands out from the noise. Without one, `doubtful` is the worst step that precision does not explain.

    `rounding` is the error that quantised weights seem to cause in the first layer, or 0.
    """

    first: Step | None
    doubtful: Step | None
    rounding: float


def find(steps: Sequence[Step], allowed: float, shared: float | None = None) -> Departure:
    """`shared` is the error to be expected where both runs had the same quantised weights."""
    signs = _signs_of_rounding(steps)
    if shared is not None and max(signs.values(), default=0) > _SAME_WEIGHTS_AT_FIRST:
        shared = None
    errors, rounding = [step.error for step in steps], 0.0
    for place, step in enumerate(steps):
        rounding = max(rounding, signs.get(place, 0))
        if step.error > allowed and step.error > _bar(errors[:place], rounding, allowed, shared is not None):
            return Departure(step, None, rounding)
    if shared is not None and steps and statistics.median(errors) <= _SAME_WEIGHTS_USUALLY:
        allowed = shared
    worst = max(steps, key=lambda step: step.error, default=None)
    return Departure(None, worst if worst and worst.error > allowed else None, rounding)


def _bar(before: Sequence[float], rounding: float, allowed: float, is_shared: bool) -> float:
    if not rounding and not is_shared:
        return min(_JUMP * statistics.median(before[-24:] or [0]), _NEVER_PRECISION)
    noise = max(float(np.quantile(before or [0], 0.9)), rounding)
    return min(_QUANTISED_JUMP * noise, allowed + _SHARED_JUMP * noise) if is_shared else _QUANTISED_JUMP * noise


def _signs_of_rounding(steps: Sequence[Step]) -> dict[int, float]:
    """A log does not name its weights' types, but its first layer shows them. By the place where each sign begins.

    A fault spoils one of the matrices that read the same input. Rounding moves all of them, and none very far.
    """
    signs, places = {}, {step.weight: place for place, step in enumerate(steps)}
    # A wrong scale on the embedding is gone after the first norm, and rounding is not.
    if places.get("token_embd") == 0 and steps[1:] and steps[1].error > steps[0].error / 4:
        signs[0] = steps[0].error if _SIXTEEN_BIT_TABLE < steps[0].error < _COARSEST else 0
    for roles in _SIBLINGS:
        found = [places[key] for role in roles if (key := f"blk.0.{role}") in places]
        if len(found) == len(roles):
            least, start = min(steps[place].error for place in found), min(found)
            inherited = steps[start - 1].error if start else 0
            signs[start] = least if max(_SIXTEEN_BIT_PRODUCT, 2 * inherited) < least < _COARSEST else 0
    return signs
