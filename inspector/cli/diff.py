"""The verb `diff`."""

from typing import Annotated

import typer

from inspector.cli.console import (
    FAILED,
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
    say,
    say_json,
    warn,
)
from inspector.engine import budget as budgets
from inspector.errors import UsageError
from inspector.models.naming import parse_renames
from inspector.operations.diff.comparison import Comparison
from inspector.operations.diff.lineage import suggested_base
from inspector.operations.export.origin import refuse_own_file
from inspector.render import compare as rendering


def diff(
    a: Source,
    b: Annotated[str | None, typer.Argument(help="The conversion or fine-tune; errors are relative to A.")] = None,
    pattern: Pattern = None,
    budget: Budget = None,
    rename: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Replace text in names first.")] = None,
    singular_values: Annotated[
        int, typer.Option(min=0, max=256, help="This many, for the ten most changed deltas.")
    ] = 0,
    output: Output = None,
    scheduler: Scheduler = None,
    raw: Raw = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints on their real values. Exits with 1 if they differ beyond rounding, 2 if none was read."""
    limit, renames = budgets.parse(budget), parse_renames(rename or ())
    if output:
        from inspector.render import reports

        reports.check_destination(output := output.expanduser(), reports.RESULT_SUFFIXES, force)
    with running() as job:
        first = open_checkpoint(a, job, raw)
        if b is None:
            base = suggested_base(first)
            raise UsageError(
                "Name two checkpoints." + (f" This one's base is {base}: try `diff {base} {a}`." if base else "")
            )
        second = open_checkpoint(b, job, raw)
        if output:
            refuse_own_file(output, first, second)
        comparison = Comparison(first, second, pattern, limit, renames)
        result = comparison.run(singular_values, announce=lambda line: warn([line]), scheduler=scheduler)
    # The file comes first, because a pager may never take the rest. If it fails, the result is still printed.
    try:
        if output:
            warn([f"Wrote {reports.of_diff(result).write(output, force=force)}"])
    finally:
        if as_json:
            say_json({"a": result.a, "b": result.b}, job, rendering.document(result))
        else:
            say(rendering.lines(result))
    raise typer.Exit(1 if result.differs else FAILED if result.unchecked else 0)
