"""The verb `diff`."""

from typing import Annotated

import typer

from inspector.cli.console import (
    Budget,
    Force,
    Json,
    Output,
    Pattern,
    Raw,
    Scheduler,
    Source,
    open_checkpoint,
    running,
    warn,
)
from inspector.cli.release import AcceptOption, FailOnOption, PolicyOption, Release
from inspector.engine import budget as budgets
from inspector.errors import UsageError
from inspector.models.naming import parse_renames
from inspector.operations import policy as policies
from inspector.operations.diff import error_limit
from inspector.operations.diff.comparison import Comparison
from inspector.operations.diff.lineage import suggested_base
from inspector.render import compare as rendering
from inspector.render.check import SUFFIXES_WITH_A_TABLE


def diff(
    a: Source,
    b: Annotated[str | None, typer.Argument(help="The conversion or fine-tune; errors are relative to A.")] = None,
    pattern: Pattern = None,
    budget: Budget = None,
    base: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="What A was fine-tuned from: says how much of A's change B carries."),
    ] = None,
    max_error: Annotated[
        float | None, typer.Option(metavar="X", help="Fail a pair above this relative error; tolerate a change within.")
    ] = None,
    rename: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Replace text in names first.")] = None,
    singular_values: Annotated[
        int, typer.Option(min=0, max=256, help="This many, for the ten most changed deltas.")
    ] = 0,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Judge the tensors alone.")] = False,
    fail_on: FailOnOption = None,
    accept: AcceptOption = None,
    policy: PolicyOption = None,
    output: Output = None,
    scheduler: Scheduler = None,
    raw: Raw = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints on their real values. Exits with 1 if they differ, and 2 if it cannot tell."""
    limit, renames, max_error = budgets.parse(budget), parse_renames(rename or ()), error_limit.parse(max_error)
    release = Release(policies.parse(fail_on, accept or (), policy), output, SUFFIXES_WITH_A_TABLE, force, as_json)
    with running() as job:
        first = open_checkpoint(a, job, raw)
        if b is None:
            raise UsageError(_lacking_b(a, base or suggested_base(first)))
        second = open_checkpoint(b, job, raw)
        origin = None if base is None else open_checkpoint(base, job, raw)
        release.protect(*(each for each in (first, second, origin) if each is not None))
        comparison = Comparison(first, second, pattern, limit, renames, weights_only, origin, max_error)
        result = comparison.run(singular_values, announce=lambda line: warn([line]), scheduler=scheduler)
    release.conclude(result, job, rendering.lines, rendering.document)


def _lacking_b(a: str, base: str | None) -> str:
    if not base:
        return "Name two checkpoints."
    return (
        f"Name two checkpoints. This one's base is {base}: try `diff {base} {a}` to see what it changed, "
        f"or `diff {a} B --base {base}` to see whether B carries that."
    )
