"""Position ids that a merge has averaged: whether rounding gives back the only ids that they can have been."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import dtypes
from inspector.core.findings import Finding
from inspector.core.mends import ROUND
from inspector.errors import FormatError, LimitError

_MOST_IDS = 1 << 20


def settled(findings: Iterable[Finding], checkpoint: Checkpoint) -> Iterator[Finding]:
    """A profile shows that ids are not whole. Only the ids themselves show whether that can be mended."""
    for finding in findings:
        is_unsettled = finding.mend == ROUND and not _round_to_a_count(checkpoint, finding.tensor or "")
        yield replace(finding, mend=None) if is_unsettled else finding


def _round_to_a_count(checkpoint: Checkpoint, name: str) -> bool:
    tensor = checkpoint[name]
    if not tensor.ndim or tensor.count > _MOST_IDS:
        return False
    try:
        return bool((np.rint(dtypes.to_real(tensor.numpy())) == np.arange(tensor.shape[-1])).all())
    except (FormatError, LimitError):
        return False
