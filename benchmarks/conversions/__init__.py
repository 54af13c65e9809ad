"""Is `diff` true? Sound and spoilt conversions, each judged by whether its real runtime's output moves.

Each module says what it needs. `INSPECTOR_BENCH_PARTS=settings,exports` runs only those.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.conversions.outcome import Outcome
from benchmarks.measure import Row

PARTS = {
    "quantisations": "Quantisations",
    "architectures": "GGUF architectures",
    "settings": "Settings, tokenizers and templates",
    "exports": "ONNX exports and ports",
    "merges": "Adapter merges",
    "traces": "Traces",
}
_LEAST_CAUGHT = 0.98


def _row(work: str, outcomes: list[Outcome]) -> Row:
    spoilt = [each.failed_by_diff for each in outcomes if each.spoilt]
    sound = [each.failed_by_diff for each in outcomes if not each.spoilt]
    share = sum(spoilt) / len(spoilt)
    measured = (
        f"{sum(spoilt):,} of {len(spoilt):,} spoilt caught ({share:.1%}); {sum(sound)} of {len(sound):,} sound failed"
    )
    return Row(work, measured, "98 %; none", share >= _LEAST_CAUGHT and not any(sound))


def run(folder: Path) -> Iterator[Row]:
    for part in os.environ.get("INSPECTOR_BENCH_PARTS", ",".join(PARTS)).split(","):
        (folder / part).mkdir()
        try:
            outcomes = list(importlib.import_module(f"{__name__}.{part}").outcomes(folder / part))
        except (ModuleNotFoundError, FileNotFoundError) as error:
            yield Row(PARTS[part], f"not run: {error}; its module says what it needs", "98 %; none", False)
            continue
        for each in outcomes:
            if each.spoilt != each.failed_by_diff:
                print("Missed:" if each.spoilt else "False alarm:", each.label, file=sys.stderr)
        yield _row(PARTS[part], outcomes)
