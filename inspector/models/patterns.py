"""A config's regular expressions. One can run for hours, and `re` cannot be stopped, so a child runs them."""

import json
import subprocess
import sys
from collections.abc import Sequence

from inspector.models.fit import Refusal, Undecided

_SECONDS = 5
_CHILD = """
import json, re, sys
patterns, names = json.load(sys.stdin)
try:
    compiled = [re.compile(pattern) for pattern in patterns]
except (re.error, OverflowError, RecursionError) as error:
    print(json.dumps(str(error)))
else:
    print(json.dumps([list(filter(pattern.fullmatch, names)) for pattern in compiled]))
"""


def matches(patterns: Sequence[str], names: Sequence[str]) -> dict[str, frozenset[str]] | Refusal | Undecided:
    """For each pattern, the names that it matches in full."""
    if not patterns:
        return {}
    command, request = [sys.executable, "-I", "-S", "-c", _CHILD], json.dumps([patterns, names])
    try:
        done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=_SECONDS, check=True)
    except subprocess.SubprocessError:
        return Undecided(f"the patterns of its config take over {_SECONDS} s or too much memory to match")
    answer = json.loads(done.stdout)
    if isinstance(answer, str):
        return Refusal(f"one of its patterns is no regular expression: {answer[:200]}")
    return dict(zip(patterns, map(frozenset, answer), strict=True))
