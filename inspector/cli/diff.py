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
from inspector.operations.diff.comparison import Comparison
from inspector.operations.diff.lineage import suggested_base
from inspector.render import compare as rendering
from inspector.render.check import SUFFIXES_WITH_A_TABLE


def diff(
    a: Source,
    b: Annotated[str | None, typer.Argument(help="The conversion or fine-tune; errors are relative to A.")] = None,
    pattern: Pattern = None,
    budget: Budget = None,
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
    """Compare two checkpoints on their real values. Exits with 1 if they differ beyond rounding, 2 if none was read."""
    limit, renames = budgets.parse(budget), parse_renames(rename or ())
    release = Release(policies.parse(fail_on, accept or (), policy), output, SUFFIXES_WITH_A_TABLE, force, as_json)
    with running() as job:
        first = open_checkpoint(a, job, raw)
        if b is None:
            base = suggested_base(first)
            raise UsageError(
                "Name two checkpoints." + (f" This one's base is {base}: try `diff {base} {a}`." if base else "")
            )
        second = open_checkpoint(b, job, raw)
        release.protect(first, second)
        comparison = Comparison(first, second, pattern, limit, renames, weights_only)
        result = comparison.run(singular_values, announce=lambda line: warn([line]), scheduler=scheduler)
    release.conclude(result, job, rendering.lines, rendering.document)
