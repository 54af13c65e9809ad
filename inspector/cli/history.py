"""The verb `history`."""

from typing import Annotated

import typer

from inspector.cli.console import Budget, Force, Json, Output, Scheduler, running, warn
from inspector.cli.release import AcceptOption, FailOnOption, PolicyOption, Release
from inspector.engine import budget as budgets
from inspector.errors import OutputError
from inspector.operations import policy as policies
from inspector.operations.history import follower
from inspector.operations.history.reading import Options
from inspector.render import history as rendering
from inspector.render.check import SUFFIXES_WITH_A_TABLE
from inspector.sources.access import Access


def history(
    sources: Annotated[list[str], typer.Argument(help="A run's folder, several checkpoints, or a Hub repo.")],
    revisions: Annotated[
        str | None, typer.Option(metavar="GLOB", help="The repo's branches and tags to follow, such as 'step*'.")
    ] = None,
    commits: Annotated[
        bool, typer.Option("--commits", help="Follow the repo's commits. --revisions then matches their titles.")
    ] = False,
    only: Annotated[str | None, typer.Option(metavar="PATTERN", help="Only the tensors that match.")] = None,
    budget: Budget = None,
    fail_on: FailOnOption = None,
    accept: AcceptOption = None,
    policy: PolicyOption = None,
    output: Output = None,
    scheduler: Scheduler = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Follow a training run and name its first anomaly. Exits with 1 on an error, and 2 without two steps."""
    limit = budgets.parse(budget)
    release = Release(policies.parse(fail_on, accept or (), policy), output, SUFFIXES_WITH_A_TABLE, force, as_json)
    replaces = output is not None and output.expanduser().exists()
    if output and replaces and output.expanduser().resolve().name == "trainer_state.json":
        raise OutputError(f"{output} is a run's own log, which not even --force replaces. Choose another name.")
    options = Options(only or None, limit, lambda line: warn([line]), release.protect if replaces else None, scheduler)
    with running() as job:
        result = follower.follow(sources, revisions, commits, options, Access(), job)
    release.conclude(result, job, rendering.lines, rendering.document)
