"""Plan a conversion, write it, and check what came of it."""

import os
from collections.abc import Callable
from dataclasses import replace

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.models.opening import open_named
from inspector.operations.check import checker
from inspector.operations.convert import destination, folder, shards
from inspector.operations.convert.delivery import deliver
from inspector.operations.convert.options import Options
from inspector.operations.convert.result import Conversion


def convert(
    source: Checkpoint,
    output: str | os.PathLike[str],
    options: Options,
    adapter: Checkpoint | None = None,
    announce: Callable[[str], None] = lambda line: None,
) -> Conversion:
    path, job = destination.resolved(output), source.job
    sources = [source] if adapter is None else [source, adapter]
    destination.refuse_source(path, *sources)
    draft = shards.draft(folder.plan_for(source, options, adapter), options)
    result = replace(deliver(draft, path, sources, options, announce), bytes_read=job.bytes_read)
    if options.dry_run:
        return result
    with open_named(path, source.access, job) as written:
        return replace(result, check=checker.check(written))
