"""The verb `check`."""

from pathlib import Path
from typing import Annotated

import typer

from inspector.cli.console import Force, Json, Source, open_checkpoint, running
from inspector.cli.release import AcceptOption, FailOnOption, PolicyOption, Release
from inspector.operations import policy as policies
from inspector.operations.check import checker
from inspector.render import check as rendering


def check(
    source: Source,
    fail_on: FailOnOption = None,
    accept: AcceptOption = None,
    policy: PolicyOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write a .html, .json or .md report.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Say whether it will load and behave as meant, from headers and companion files. Exits with 1 on an error."""
    release = Release(policies.parse(fail_on, accept or (), policy), output, rendering.SUFFIXES, force, as_json)
    with running() as job:
        checkpoint = open_checkpoint(source, job)
        release.protect(checkpoint)
        result = checker.check(checkpoint)
    release.conclude(result, job, rendering.lines, rendering.document)
