"""The verb `rules`."""

from pathlib import Path
from typing import Annotated

import typer

from inspector.cli.console import Force, Json, say, say_json, warn
from inspector.core.job import Job
from inspector.operations import rules as registry
from inspector.render import reports
from inspector.render import rules as rendering


def rules(
    code: Annotated[str | None, typer.Argument(help="One rule, in full.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write a .json or .txt file.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """List the rules behind the findings, or explain one."""
    chosen = (registry.find(code),) if code else registry.all_rules()
    if output:
        reports.check_destination(output := output.expanduser(), (".json", ".txt"), force)
        warn([f"Wrote {reports.of_rules(chosen).write(output, force=force)}"])
    if as_json:
        say_json(None, Job(), rendering.document(chosen))
    else:
        say(rendering.lines(chosen))
