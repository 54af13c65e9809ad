"""The verb `scan`."""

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
from inspector.operations import policy as policies
from inspector.operations.scan import scanner
from inspector.render import health as rendering
from inspector.render.check import SUFFIXES_WITH_A_TABLE


def scan(
    source: Source,
    pattern: Pattern = None,
    budget: Budget = None,
    fail_on: FailOnOption = None,
    accept: AcceptOption = None,
    policy: PolicyOption = None,
    output: Output = None,
    scheduler: Scheduler = None,
    raw: Raw = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Read every tensor once and say what is wrong. Exits with 1 if there is an error, and 2 if no value was read."""
    limit = budgets.parse(budget)
    release = Release(policies.parse(fail_on, accept or (), policy), output, SUFFIXES_WITH_A_TABLE, force, as_json)
    with running() as job:
        checkpoint = open_checkpoint(source, job, raw)
        release.protect(checkpoint)
        result = scanner.scan(checkpoint, pattern, limit, announce=lambda line: warn([line]), scheduler=scheduler)
    release.conclude(result, job, rendering.lines, rendering.document)
