"""The verb `scan`."""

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
from inspector.core import words
from inspector.engine import budget as budgets
from inspector.operations.export.origin import refuse_own_file
from inspector.operations.scan import scanner
from inspector.render import health as rendering


def scan(
    source: Source,
    pattern: Pattern = None,
    budget: Budget = None,
    output: Output = None,
    scheduler: Scheduler = None,
    raw: Raw = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Read every tensor once and say what is wrong. Exits with 1 if there is an error, and 2 if no value was read."""
    limit = budgets.parse(budget)
    if output:
        from inspector.render import reports

        reports.check_destination(output := output.expanduser(), reports.RESULT_SUFFIXES, force)
    with running() as job:
        checkpoint = open_checkpoint(source, job, raw)
        if output:
            refuse_own_file(output, checkpoint)
        result = scanner.scan(checkpoint, pattern, limit, announce=lambda line: warn([line]), scheduler=scheduler)
    # The file comes first, because a pager may never take the rest. If it fails, the result is still printed.
    try:
        if output:
            warn([f"Wrote {reports.of_scan(result).write(output, force=force)}"])
    finally:
        if as_json:
            say_json(result.source, job, rendering.document(result))
        else:
            say([*repr(result).split("\n"), f"Read {words.size(result.bytes_read)} from {result.source}"])
    raise typer.Exit(1 if result.count("error") else 0 if result.saw_values else FAILED)
