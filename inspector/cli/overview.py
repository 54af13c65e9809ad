"""The verbs `info` and `report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.cli.console import Force, Json, Raw, Source, introduced, open_checkpoint, running, say, say_json
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.operations.export.origin import refuse_own_file
from inspector.operations.export.writers import file_name
from inspector.operations.info import expected, overview
from inspector.render import documents, reports, sections, text
from inspector.sources.access import Access
from inspector.sources.hub import publish

if TYPE_CHECKING:
    from inspector.operations.info.quants import Quants

_ROWS_ON_A_TERMINAL = 60


def info(
    source: Source,
    everything: Annotated[bool, typer.Option("--all", help="Do not shorten long tables and texts.")] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Hold the names against transformers' model.")
    ] = False,
    raw: Raw = False,
    as_json: Json = False,
    context: Annotated[
        str | None,
        typer.Option(metavar="TOKENS", help="Will it fit? Add the memory for this context, and for each GGUF."),
    ] = None,
) -> None:
    """Explain a checkpoint's structure: files, metadata, modules, and what its format adds."""
    table = None
    with running() as job:
        if context is None:
            checkpoint = open_checkpoint(source, job, raw)
            result = overview.overview(checkpoint)
        else:
            from inspector.operations.info import memory, sizing

            tokens = memory.parse_context(context)
            opened = sizing.open_or_compare(source, tokens, Access(), job, raw)
            if isinstance(opened, Checkpoint):
                checkpoint, result = introduced(opened), sizing.sized(opened, tokens)
            else:
                table = opened
        names = expected.check(checkpoint) if transformers and not table else None
    if table:
        _say_quants(table, job, as_json)
    elif as_json:
        say_json(
            result.source, job, documents.overview(result) | ({"transformers": documents.plain(names)} if names else {})
        )
    else:
        found = sections.of_overview(result) + ([sections.of_expectation(names)] if names else [])
        say(text.overview(result, found, None if everything else _ROWS_ON_A_TERMINAL))


def _say_quants(table: "Quants", job: Job, as_json: bool) -> None:
    if as_json:
        say_json(table.source, job, {"memory": None, "quants": documents.plain(table.quants)})
    else:
        say([table.source, *text.quants(table.quants, table.context)])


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
