"""Every check of values."""

from inspector.operations.scan.checks import (
    emptiness,
    holes,
    optimiser,
    optimiser_settings,
    peers,
    scales,
    tokens,
    values,
)
from inspector.operations.scan.evidence import Check

CHECKS: tuple[Check, ...] = (
    values.non_finite,
    emptiness.constant,
    emptiness.zeroed_norms,
    values.too_large,
    values.fractional_ids,
    peers.out_of_scale,
    holes.holes,
    peers.identical,
    tokens.untrained_rows,
    emptiness.idle_lora,
    scales.bad_scales,
    optimiser.examine,
    optimiser_settings.examine,
)
