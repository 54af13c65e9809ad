"""The verbs `info` and `report`."""

from pathlib import Path
from typing import Annotated

import typer

from inspector.cli.console import Force, Json, Raw, Source, open_checkpoint, running, say, say_json
from inspector.errors import UsageError
from inspector.operations.export.origin import refuse_own_file
from inspector.operations.export.writers import file_name
from inspector.operations.info import expected, overview
from inspector.render import documents, reports, sections, text
from inspector.sources.access import Access
from inspector.sources.hub import publish

_ROWS_ON_A_TERMINAL = 60


def info(
    source: Source,
    everything: Annotated[bool, typer.Option("--all", help="Do not shorten long tables and texts.")] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Hold the names against transformers' model.")
    ] = False,
    raw: Raw = False,
    as_json: Json = False,
) -> None:
    """Explain a checkpoint's structure: files, metadata, modules, and what its format adds."""
    with running() as job:
        checkpoint = open_checkpoint(source, job, raw)
        result = overview.overview(checkpoint)
        names = expected.check(checkpoint) if transformers else None
    if as_json:
        say_json(
            result.source, job, documents.overview(result) | ({"transformers": documents.plain(names)} if names else {})
        )
    else:
        found = sections.of_overview(result) + ([sections.of_expectation(names)] if names else [])
        say(text.overview(result, found, None if everything else _ROWS_ON_A_TERMINAL))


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
        if output:
            refuse_own_file(output, checkpoint)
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
