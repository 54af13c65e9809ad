"""What `check`, `scan` and `diff` share as a gate for releases: options, report and exit status."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.cli.console import FAILED, say, say_json, warn
from inspector.core.job import Job
from inspector.operations import policy as policies
from inspector.operations.policy import Policy, Result
from inspector.render.documents import Document

FailOnOption = Annotated[
    str | None,
    typer.Option(
        "--fail-on", metavar="error|warning", help="With warning, also exit with 1 on a warning or an unchecked aspect."
    ),
]
AcceptOption = Annotated[
    list[str] | None,
    typer.Option("--accept", metavar="CODE[:GLOB]", help="List these findings, but do not count them. Repeatable."),
]
PolicyOption = Annotated[
    Path | None, typer.Option("--policy", metavar="FILE.toml", help="--fail-on and --accept from a file.")
]


@dataclass(frozen=True)
class Release:
    """The options of one run. They are tested when it is made, before anything is read."""

    policy: Policy
    output: Path | None
    suffixes: tuple[str, ...]
    force: bool
    as_json: bool

    def __post_init__(self) -> None:
        if self.output:
            from inspector.render import reports

            reports.check_destination(self.output.expanduser(), self.suffixes, self.force)

    def protect(self, *checkpoints: Checkpoint) -> None:
        """The report may replace none of their files."""
        if self.output:
            from inspector.operations.export.origin import refuse_own_file

            refuse_own_file(self.output.expanduser(), *checkpoints)

    def conclude(
        self,
        found: Result,
        job: Job,
        lines: Callable[[Result], Iterable[str]],
        document: Callable[[Result], Document],
    ) -> NoReturn:
        result = self.policy.applied(found)
        warn(policies.complaints(result))
        # The file comes first, because a pager may never take the rest. If it fails, the result is still printed.
        try:
            if self.output:
                from inspector.render import reports

                warn([f"Wrote {reports.of_judged(result).write(self.output.expanduser(), force=self.force)}"])
        finally:
            if self.as_json:
                say_json(result.sources, job, document(result))
            else:
                say(lines(result))
        warn([result.strict_failure] if result.strict_failure else [])
        is_undecided = result.saw_nothing and not result.is_faulty
        raise typer.Exit(FAILED if is_undecided else 0 if result.passes else 1)
