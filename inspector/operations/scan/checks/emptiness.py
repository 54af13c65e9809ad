"""Weights, or parts of them, that hold nothing."""

import re
from collections.abc import Iterator

from inspector.core import words
from inspector.core.findings import Finding, Rule
from inspector.models import anatomy, families
from inspector.models.adapting import adapters
from inspector.operations.scan.evidence import Evidence
from inspector.operations.scan.profile import Profile, Runs

ZERO_WEIGHT = Rule(
    "zero-weight",
    "error",
    "values",
    "A matrix, or a whole stacked expert, of zeros; a zero norm among norms with positive gains.",
    "Nothing gets through it.",
    "It was never loaded, or was lost in saving or download. Save or download the model again.",
)
CONSTANT_WEIGHT = Rule(
    "constant-weight",
    "warning",
    "values",
    "A matrix with one value. A note for tables of under three rows.",
    "All its outputs are the same.",
    "It was filled in, not trained. Check how it was made.",
)
ZERO_GAINS = Rule(
    "zero-gains",
    "warning",
    "values",
    "Among norms with positive gains, one that is half zeros or more, or has eight in a row beyond chance.",
    "Those channels never get through.",
    "A piece that was never gathered or written leaves such a hole. Unless it is padding, save the model again.",
)
IDLE_LORA = Rule(
    "idle-lora",
    "warning",
    "values",
    "Every LoRA B matrix is zero. A note if only some are.",
    "The adapter changes nothing.",
    "It was saved before training, or no gradient reached it. Check what was trained and saved.",
)

_NORM = re.compile(r"(norm\d?|ln_\w+|ln\d?|LayerNorm)\.(weight|gamma)$")
LONG_RUN, _LEAST_AXIS = 8, 3


def is_zero(profile: Profile) -> bool:
    return 0 < profile.stats.count == profile.stats.zeros


def constant(evidence: Evidence) -> Iterator[Finding]:
    for info, profile in evidence.matrices:
        stats, name = profile.stats, info.name
        if stats.min != stats.max or stats.finite < max(stats.count, 4) or adapters.starts_at_zero(name):
            continue
        state = "all zeros" if is_zero(profile) else f"constant: every value is {words.number(stats.min)}"
        if sorted(info.shape)[-2] < _LEAST_AXIS or "token_type" in name:
            message = f"{name} is {state}. A table this small may simply be unused."
            yield CONSTANT_WEIGHT.found(message, name, severity="note", remedy="")
        elif profile.coverage < 1:
            if not anatomy.is_token_table(info):
                message = f"{name} is {state}, in all that was sampled."
                yield CONSTANT_WEIGHT.found(message, name, remedy="Scan it without a budget.")
        elif is_zero(profile):
            erased = profile.usage and profile.usage.zero_scales
            remedy = "It has scales of zero. Unless the original is zero too, quantise it again." if erased else None
            yield ZERO_WEIGHT.found(f"{name} is {state}.", name, remedy=remedy)
        else:
            yield CONSTANT_WEIGHT.found(f"{name} is {state}.", name)


def beyond_chance(runs: Runs, length: int) -> Runs:
    """Training kills single rows here and there. A run is damage once chance cannot have lined them up."""
    scattered = sum(stop - start for start, stop in runs if stop - start < LONG_RUN) / length
    long = ((start, stop) for start, stop in runs if stop - start >= LONG_RUN)
    return tuple((start, stop) for start, stop in long if length * scattered ** (stop - start) <= 1e-3)


def zeroed_norms(evidence: Evidence) -> Iterator[Finding]:
    """Some architectures store a norm's gain less one, so zero is damage only among gains that are not near zero."""
    norms = [
        (info, profile) for info, profile in evidence.scanned() if len(info.shape) == 1 and _NORM.search(info.name)
    ]
    alive = [profile.stats for _, profile in norms if not is_zero(profile)]
    positive = sum((stats.percentiles["25"] or 0) > 0 or stats.min == 0 for stats in alive)
    family = families.of(model_type := evidence.config.get("model_type"))
    holds_gains = model_type in tuple(family.blueprints) or 2 * positive > len(norms)
    if family.norms_less_one or not holds_gains:
        return
    for info, profile in norms:
        name, zeros = info.name, profile.stats.zeros
        if is_zero(profile) and profile.coverage == 1:
            yield ZERO_WEIGHT.found(f"{name} is all zeros, so nothing gets through that norm.", name)
        elif zeros and ((runs := beyond_chance(profile.zero_columns, info.numel)) or 2 * zeros >= info.numel):
            start, stop = max(runs, key=lambda run: run[1] - run[0], default=(0, 0))
            stretch = f", with all from {start} to {stop - 1}" if runs else ""
            message = f"{zeros:,} of the {info.numel:,} gains of {name} are zero{stretch}."
            yield ZERO_GAINS.found(message, name, f"{max(start - 2, 0)}:{stop + 2}" if runs else None)


def idle_lora(evidence: Evidence) -> Iterator[Finding]:
    updates = {
        info.name: is_zero(profile)
        for info, profile in evidence.scanned()
        if adapters.starts_at_zero(info.name) and len(info.shape) > 1
    }
    if zero := [name for name, idle in updates.items() if idle]:
        if len(zero) == len(updates):
            message = f"All {len(zero):,} LoRA B matrices are zero, so the adapter changes nothing."
            yield IDLE_LORA.found(message, zero[0], others=zero[1:])
        else:
            message = (
                f"{len(zero):,} of {len(updates):,} LoRA B matrices are zero, such as {zero[0]}: "
                "those layers were not trained."
            )
            yield IDLE_LORA.found(message, zero[0], others=zero[1:], severity="note", remedy="")
