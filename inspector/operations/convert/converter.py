"""Plan a conversion, write it, and check what came of it."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.models.authority import Transformers
from inspector.models.opening import open_named
from inspector.operations.check import checker
from inspector.operations.check.result import Check
from inspector.operations.convert import destination, folder, gguf, leftovers, mending, shards, small_files
from inspector.operations.convert.delivery import deliver
from inspector.operations.convert.draft import Draft
from inspector.operations.convert.mending import Mending
from inspector.operations.convert.options import Options
from inspector.operations.convert.result import Conversion


def convert(
    source: Checkpoint,
    output: str | os.PathLike[str],
    options: Options,
    adapter: Checkpoint | None = None,
    announce: Callable[[str], None] = lambda line: None,
) -> Conversion:
    path, job, source = destination.resolved(output), source.job, source.as_stored(False)
    sources = [source] if adapter is None else [source, adapter]
    destination.refuse_source(path, *sources)
    destination.refuse_given_config(path, options.config)
    gguf.refuse_other_jobs(source, path, options, adapter is not None)
    with Transformers() as transformers:
        mended = mending.of(source, transformers) if options.fix else Mending(source)
        check: Check | None = None
        if adapter is None and not destination.is_one_file(path) and small_files.suffice(mended, options):
            files, changes = small_files.changed(mended, options)
            result = Conversion(source.source, path, changes, (), options.dry_run)
            if files:
                destination.refuse_replacing_weights(path)
                result = deliver(small_files.draft(source, files, changes), path, sources, options, announce)
            result = replace(result, advice=small_files.how_to_use(source, files))
            if not options.dry_run:
                check = checker.check(mending.overlaid(source, files), transformers)
        else:
            result = deliver(_draft(mended, path, options, adapter, transformers), path, sources, options, announce)
            if not options.dry_run:
                with open_named(path, source.access, job) as written:
                    check = checker.check(written, transformers)
    left = leftovers.among(mended.findings, mended.checkpoint, check)
    return replace(result, check=check, left=left, bytes_read=job.bytes_read)


def _draft(
    mended: Mending, path: Path, options: Options, adapter: Checkpoint | None, transformers: Transformers
) -> Draft:
    if gguf.is_gguf(mended.checkpoint):
        return gguf.draft(mended.checkpoint, path, options, mended.of_weights)
    plan = folder.plan_for(mended, options, adapter, transformers)
    if destination.is_one_file(path):
        return shards.draft_of_one_file(plan, path.name, options)
    return shards.draft(plan, options)
