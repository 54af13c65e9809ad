"""The verbs `info` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from inspector import overview, publish, reports
from inspector.cli.console import Force, Json, Raw, Source, open_checkpoint, running, say, say_json
from inspector.errors import UsageError
from inspector.export import file_name
from inspector.render import documents, sections, text
from inspector.sources.access import Access

_ROWS_ON_A_TERMINAL = 60


def info(
    source: Source,
    everything: Annotated[bool, typer.Option("--all", help="Do not shorten long tables and texts.")] = False,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Explain a checkpoint's structure: files, metadata, modules, and what its format adds."""
    with running() as job:
        result = overview.overview(open_checkpoint(source, job, raw))
    if as_json:
        say_json(result.source, job, documents.overview(result))
    else:
        say(text.overview(result, sections.of_overview(result), None if everything else _ROWS_ON_A_TERMINAL))


def report(
    source: Source,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .html, .json or .txt file.")] = None,
    title: Annotated[str | None, typer.Option(help="The report's heading.")] = None,
    stats: Annotated[bool, typer.Option("--stats", help="Add statistics and values; reads every tensor.")] = False,
    push: Annotated[str | None, typer.Option(metavar="OWNER/DATASET", help="Commit it to your dataset repo.")] = None,
    raw: Raw = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write the overview and the list of tensors to a file."""
    access, url = Access(), None
    if output:
        reports.check_destination(output := output.expanduser(), reports.OVERVIEW_SUFFIXES, force)
    elif not push:
        raise UsageError("Say where the report goes: -o FILE.html, .json or .txt.")
    if push:
        publish.check(push, access.fallback_token())
    with running() as job:
        checkpoint = open_checkpoint(source, job, raw)
        result = overview.overview(checkpoint)
        details = overview.details(checkpoint, result.tensors) if stats else None
        made = reports.of_overview(result, details, title, job.bytes_read)
        if output:
            made.write(output, force=force)
        if push:
            name = output.name if output else file_name(checkpoint.title, "report", suffix=".html")
            url = publish.push(
                made.content(Path(name).suffix), name, push, access.fallback_token(), access.endpoint, job
            )
    if as_json:
        say_json(result.source, job, {"path": output and str(output), "commit_url": url})
    else:
        say([*([f"Wrote {output}"] if output else []), *([f"Pushed: {url}"] if url else [])])
