"""Every check. The rules are in docs/scan.md."""

from inspector.operations.scan.checks import emptiness, peers, scales, shapes, structure, tokens, values
from inspector.operations.scan.evidence import Check

CHECKS: tuple[Check, ...] = (
    values.non_finite,
    emptiness.emptied,
    emptiness.constant,
    emptiness.zeroed_norms,
    structure.missing,
    structure.missing_ends,
    shapes.against_config,
    values.too_large,
    peers.out_of_scale,
    emptiness.zero_rows,
    peers.identical,
    tokens.untrained_rows,
    emptiness.idle_lora,
    scales.bad_scales,
)
