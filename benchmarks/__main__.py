"""Run every benchmark, or those named: `python -m benchmarks [NAME...]`."""

import compileall
import importlib
import os
import sys
import tempfile
from pathlib import Path

SUITES = (
    "reading",
    "statistics",
    "gguf_speed",
    "channels",
    "spectrum",
    "formats",
    "quantised",
    "whole_model",
    "check",
    "truth",
    "truth_gguf",
    "fit",
    "conversions",
    "optimiser_names",
    "history",
    "convert",
    "split",
    "app",
    "scale",
    "load",
)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SUITES):
        sys.exit(f"Unknown benchmark {', '.join(unknown)}. Choose from {', '.join(SUITES)}.")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    # As pip does on installing, and did for the peers. PYTHONDONTWRITEBYTECODE would have each run compile anew.
    compileall.compile_dir(Path(__file__).parent.parent / "inspector", quiet=1)
    print("| Work | Measured | Target | Met |\n|---|---|---|---|")
    for name in names or SUITES:
        with tempfile.TemporaryDirectory() as folder:
            for row in importlib.import_module(f"benchmarks.{name}").run(Path(folder)):
                print(f"| {row.work} | {row.measured} | {row.target} | {'yes' if row.met else 'no'} |", flush=True)


main(sys.argv[1:])
