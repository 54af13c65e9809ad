"""Weights, or parts of them, that hold nothing."""

import math
import re
from collections.abc import Iterator

from inspector.checkpoint.tensor import TensorInfo
from inspector.core import names, words
from inspector.core.findings import Finding, Rule
from inspector.models import adapters, anatomy, families
from inspector.operations.scan.evidence import Evidence
from inspector.operations.scan.profile import Profile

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
ZERO_ROWS = Rule(
    "zero-rows",
    "warning",
    "values",
    "Eight or more zero rows in a row, unless dead rows are common enough to line up by chance.",
    "Those outputs are always zero.",
    "An interrupted write or a lost shard leaves such a hole. Unless they are padding, save or download it again.",
)
IDLE_LORA = Rule(
    "idle-lora",
    "warning",
    "values",
    "Every LoRA B matrix is zero. A note if only some are.",
    "The adapter changes nothing.",
    "It was saved before training, or no gradient reached it. Check what was trained and saved.",
)

_NORM = re.compile(r"(norm\d?|ln_\w+|ln\d?|LayerNorm)\.weight$")
_LONG_RUN, _LEAST_ROW, _LEAST_AXIS = 8, 16, 3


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
            yield ZERO_WEIGHT.found(f"{name} is {state}.", name)
        else:
            yield CONSTANT_WEIGHT.found(f"{name} is {state}.", name)


def zeroed_norms(evidence: Evidence) -> Iterator[Finding]:
    """Some architectures store a norm's gain less one, so zero is damage only among gains that are not near zero."""
    norms = [
        (info.name, profile) for info, profile in evidence.scanned() if len(info.shape) == 1 and _NORM.search(info.name)
    ]
    alive = [profile.stats for _, profile in norms if not is_zero(profile)]
    less_one = families.of(evidence.config.get("model_type")).norms_less_one
    if not less_one and 2 * sum((stats.percentiles["25"] or 0) > 0 for stats in alive) > len(norms):
        for name in (name for name, profile in norms if is_zero(profile) and profile.coverage == 1):
            yield ZERO_WEIGHT.found(f"{name} is all zeros, so nothing gets through that norm.", name)


def zero_rows(evidence: Evidence) -> Iterator[Finding]:
    for info, profile in evidence.matrices:
        explained = profile.usage and profile.usage.zero_scales
        if profile.zero_rows and not (
            is_zero(profile) or explained or anatomy.is_token_table(info) or adapters.starts_at_zero(info.name)
        ):
            yield from _zero_rows(info, profile)


def _zero_rows(info: TensorInfo, profile: Profile) -> Iterator[Finding]:
    stacked, name = anatomy.has_stacked_experts(info), info.name
    rows = math.prod(info.shape[: 2 if stacked else 1])
    if stacked:
        each = info.shape[1]
        if dead := [expert for start, stop in profile.zero_rows for expert in range(-(-start // each), stop // each)]:
            yield ZERO_WEIGHT.found(f"Expert {names.spans(dead)} of {name} is all zeros.", name, str(dead[0]))
            return
    start, stop = max(profile.zero_rows, key=lambda run: run[1] - run[0])
    scattered = sum(last - first for first, last in profile.zero_rows if last - first < _LONG_RUN) / rows
    # Training kills single rows here and there. A run is damage once chance cannot have lined them up.
    if stop - start < _LONG_RUN or info.numel // rows < _LEAST_ROW or rows * scattered ** (stop - start) > 1e-3:
        return
    expert, first = divmod(start, info.shape[1]) if stacked else (0, start)
    last = first + stop - start
    where, index = (f"expert {expert} of {name}", f"{expert}, ") if stacked else (name, "")
    message = f"Rows {first} to {last - 1} of {where} are all zero ({stop - start:,} of {rows:,} rows)."
    yield ZERO_ROWS.found(message, name, f"{index}{max(first - 2, 0)}:{last + 2}")


def idle_lora(evidence: Evidence) -> Iterator[Finding]:
    updates = {
        info.name: is_zero(profile)
        for info, profile in evidence.scanned()
        if adapters.starts_at_zero(info.name) and len(info.shape) > 1
    }
    if zero := [name for name, idle in updates.items() if idle]:
        if len(zero) == len(updates):
            message = f"All {len(zero):,} LoRA B matrices are zero, so the adapter changes nothing."
            yield IDLE_LORA.found(message, zero[0])
        else:
            message = (
                f"{len(zero):,} of {len(updates):,} LoRA B matrices are zero, such as {zero[0]}: "
                "those layers were not trained."
            )
            yield IDLE_LORA.found(message, zero[0], severity="note", remedy="")
