"""The registry of rules. `python -m inspector.operations.rules` writes the manual's page from it."""

from functools import cache
from importlib import import_module
from pathlib import Path

from inspector.core import names
from inspector.core.findings import SEVERITIES, Rule
from inspector.errors import UsageError

_PACKAGE = Path(__file__).parent.parent
_INTRODUCTION = """# Rules

Every finding has the code of one of these rules in its `check` field. `weight-inspector rules CODE` adds why it matters
and what to do. An **error** means that the model cannot work as stored, a **warning** that it probably does not work as
meant, and a **note** that something looks odd but is usual.

A *matrix* is a float tensor with two or more axes longer than one, unless its name marks it as a mask, a computed table
or optimiser state. Its *bulk* is the larger magnitude of its 1st and 99th percentiles.

`make rules` writes this page from the code.

| Code | Severity | Raised when |
|---|---|---|
"""
_MENDING = """
## What `convert --fix` mends

A finding shows the command only where its remedy is settled.

| Code | Remedy |
|---|---|
"""


@cache
def all_rules() -> tuple[Rule, ...]:
    """Worst first, then by code. A rule is registered by being a constant of a module."""
    # Importing every module to look would load torch, Numba and Gradio.
    files = [path for path in _PACKAGE.rglob("*.py") if b"Rule(" in path.read_bytes()]
    parts = (path.relative_to(_PACKAGE.parent).with_suffix("").parts for path in files)
    homes = [import_module(".".join(each).removesuffix(".__init__")) for each in parts]
    found = {value for home in homes for value in vars(home).values() if isinstance(value, Rule)}
    return tuple(sorted(found, key=lambda rule: (SEVERITIES.index(rule.severity), rule.code)))


def find(code: str) -> Rule:
    by_code = {rule.code: rule for rule in all_rules()}
    if code not in by_code:
        close = names.nearest(code, by_code)
        hint = f"Did you mean {' or '.join(close)}?" if close else "`weight-inspector rules` lists them."
        raise UsageError(f"There is no rule `{code}`. {hint}")
    return by_code[code]


def manual_page() -> str:
    rules = all_rules()
    raised = "".join(f"| `{rule.code}` | {rule.severity} | {rule.summary} |\n" for rule in rules)
    return (
        _INTRODUCTION + raised + _MENDING + "".join(f"| `{rule.code}` | {rule.fix} |\n" for rule in rules if rule.fix)
    )


if __name__ == "__main__":
    Path("docs/rules.md").write_text(manual_page(), encoding="utf-8")
