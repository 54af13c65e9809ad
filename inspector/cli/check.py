"""The verb `check`."""

import typer

from inspector.cli.console import Force, Json, Output, Source, open_checkpoint, running, say, say_json, warn
from inspector.core import words
from inspector.operations.check import checker
from inspector.render import check as rendering


def check(source: Source, output: Output = None, force: Force = False, as_json: Json = False) -> None:
    """Say whether it will load and behave as meant, from headers and companion files. Exits with 1 on an error."""
    if output:
        from inspector.operations.export.origin import refuse_own_file
        from inspector.render import reports

        reports.check_destination(output := output.expanduser(), (".json",), force)
    with running() as job:
        checkpoint = open_checkpoint(source, job)
        if output:
            refuse_own_file(output, checkpoint)
        result = checker.check(checkpoint)
    if output:
        warn([f"Wrote {reports.of_check(result).write(output, force=force)}"])
    if as_json:
        say_json(result.source, job, rendering.document(result))
    else:
        say([*repr(result).split("\n"), f"Read {words.size(result.bytes_read)} from {result.source}"])
    raise typer.Exit(1 if result.count("error") else 0)
