"""An optimiser's learning rate, betas and the like, held to the ranges that its step needs."""

import math
from collections import defaultdict
from collections.abc import Iterator

from inspector.core import words
from inspector.core.findings import Finding, Rule, Severity
from inspector.models.training import training_state
from inspector.operations.scan.evidence import Evidence

BAD_OPTIMISER_SETTING = Rule(
    "bad-optimiser-setting",
    "error",
    "values",
    "An optimiser's learning rate, betas, eps, momentum or weight decay is NaN or infinite. A warning if it is "
    "negative, or if a beta is 1 or more.",
    "Resuming restores it unchecked, and the next step writes NaN into the weights or moves them the wrong way.",
    "Check the schedule, and set it anew after loading the optimiser's state.",
)

_KEYS = ("lr", "initial_lr", "learning_rate", "betas", "eps", "momentum", "weight_decay")
_ROUNDING = 1e-12
"""A schedule that ends at zero may miss it by this much."""


def examine(evidence: Evidence) -> Iterator[Finding]:
    yield from _plain(evidence)
    yield from _in_tensors(evidence)


def _plain(evidence: Evidence) -> Iterator[Finding]:
    faulty = defaultdict(list)
    for setting in evidence.optimiser_settings:
        faults = {_fault(setting.key, value) for value in setting.values if isinstance(value, float)}
        if fault := min(filter(None, faults), default=None):
            faulty[setting.key, fault].append(setting)
    for (_, (severity, needed)), (first, *others) in faulty.items():
        more = f" The same in {words.plural(len(others), 'more group')}." if others else ""
        yield BAD_OPTIMISER_SETTING.found(
            f"{first.name} is {first.text}, and must be {needed}.{more}", severity=severity
        )


def _in_tensors(evidence: Evidence) -> Iterator[Finding]:
    """NaN and Inf in these are `non-finite`, as in any tensor."""
    for name, state in evidence.state.items():
        profile, shape = evidence.profiles.get(name), evidence.tensors[name].shape
        if state.parameter is not None or shape or not profile or (value := profile.stats.min) is None:
            continue
        key = training_state.keras_scalar(name) or ("betas" if state.owner.endswith(".betas.") else state.key)
        if fault := _fault(key, value):
            message = f"{name} is {words.number(value, 4)}, and must be {fault[1]}."
            yield BAD_OPTIMISER_SETTING.found(message, name, severity=fault[0])


def _fault(key: str, value: float) -> tuple[Severity, str] | None:
    """How bad the value is, and what it would have to be."""
    if key not in _KEYS:
        return None
    if not math.isfinite(value):
        return "error", "finite"
    if key == "betas":
        return None if 0 <= value < 1 else ("warning", "at least 0 and below 1")
    return ("warning", "0 or more") if value < (0 if key == "eps" else -_ROUNDING) else None
