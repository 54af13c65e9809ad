"""Two saves of a LoRA: equal factors make equal updates only if their alphas agree too."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from inspector.core import words
from inspector.core.dtypes import Array
from inspector.core.findings import Finding, Rule
from inspector.errors import BudgetError
from inspector.models.adapting import adapter_strength, adapters
from inspector.models.adapting.adapter_names import flattened
from inspector.models.adapting.adapter_rules import labels
from inspector.models.adapting.adapter_strength import Strengths
from inspector.operations.diff.matching.side import Side

ADAPTER_STRENGTH = Rule(
    "adapter-strength",
    "error",
    "values",
    "Two adapters multiply the same update by different factors, through their alphas or rsLoRA.",
    "One has a weaker effect than the other, though their matrices may be equal.",
    "Save it again with the original's alphas. Where a file has none, loaders take the rank.",
)

_CORNER = 32
_CLOSE = 0.01


class _Module(NamedTuple):
    """The keys of its factors, and what their product is multiplied by."""

    name: str
    factors: tuple[str, str]
    strength: float


def compare(sides: Sequence[Side]) -> list[Finding]:
    """The alphas of the modules that both have are judged here, and need no partner."""
    first, second = map(_modules, sides)
    by_ratio = defaultdict(list)
    for key in sorted(first.keys() & second.keys()):
        modules = (first[key], second[key])
        alphas = [side.left.get(f"{module.name}.alpha") for side, module in zip(sides, modules, strict=True)]
        is_same = math.isclose(modules[0].strength, modules[1].strength, rel_tol=1e-6)
        if is_wrong := not is_same and not _unfold(sides, modules):
            ratio = modules[1].strength / modules[0].strength if modules[0].strength else math.inf
            by_ratio[_in_words(ratio)].append(modules)
        if not (is_same and all(alphas)):
            for side, module in zip(sides, modules, strict=True):
                if (alpha := side.left.pop(f"{module.name}.alpha", None)) and not is_wrong:
                    side.expected.append(alpha.name)
    return [
        ADAPTER_STRENGTH.found(
            f"B's alphas make the LoRA {how} in {words.plural(len(found), 'module')}: the update of "
            f"{labels([found[0][0].name])} is multiplied by {words.number(found[0][0].strength, 4)} in A and by "
            f"{words.number(found[0][1].strength, 4)} in B."
        )
        for how, found in by_ratio.items()
    ]


def _in_words(ratio: float) -> str:
    if not 0 < ratio < math.inf:
        return "do nothing" if ratio == 0 else "act differently"
    return f"{words.number(max(ratio, 1 / ratio), 3)} × {'weaker' if ratio < 1 else 'stronger'}"


def _modules(side: Side) -> dict[str, _Module]:
    """Without those of PEFT that have lost their config, whose strength is not known."""
    factors, tensors = adapters.pairs(side.left), {key: operand.tensor for key, operand in side.left.items()}
    strengths = adapter_strength.read(adapter_strength.config_of(side.checkpoint), tensors, list(factors))
    if not isinstance(strengths, Strengths):
        return {}
    return {
        flattened(module): _Module(module, keys, strengths.of(module, tensors[keys[0]].shape[0]))
        for module, keys in factors.items()
        if tensors[keys[0]].ndim > 1 and (strengths.knows(module) or not module.startswith(adapters.PEFT_PREFIX))
    }


def _unfold(sides: Sequence[Side], modules: Sequence[_Module]) -> bool:
    """Converters multiply an alpha into the factors. If B's make up for its strength, that is divided out."""
    (a, b), job = sides, sides[0].checkpoint.job
    with suppress(BudgetError), np.errstate(all="ignore"):
        sizes = [
            np.array([np.linalg.norm(side.left[key].corner(job, _CORNER)) for key in module.factors])
            for side, module in zip((a, b), modules, strict=True)
        ]
        gains, wanted = sizes[1] / sizes[0], np.float64(modules[0].strength) / modules[1].strength
        if abs(wanted - 1) > 3 * _CLOSE and abs(gains.prod() / wanted - 1) < _CLOSE:
            # All of it went into one factor, or its root into each.
            shares = min(
                ((0, 1), (1, 0), (0.5, 0.5)), key=lambda each: np.abs(wanted ** np.array(each) / gains - 1).max()
            )
            for key, share in zip(modules[1].factors, shares, strict=True):
                if share:
                    gain = np.float32(wanted**share)
                    b.left[key] = b.left[key].changed(partial(_divided, gain), "alpha folded into a factor")
            return True
    return False


def _divided(gain: np.float32, values: Array, *place: object) -> Array:
    return values / gain
