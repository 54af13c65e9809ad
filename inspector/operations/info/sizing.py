"""An overview for a context length. Where a repo is nothing but quants, their table stands in for it."""

from dataclasses import replace

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.job import Job
from inspector.errors import AmbiguousSourceError
from inspector.models.opening import open_named
from inspector.operations.info import memory, quants
from inspector.operations.info.overview import Overview, overview
from inspector.operations.info.quants import Quants
from inspector.sources import SourceLike, open_source
from inspector.sources.access import Access


def open_or_compare(given: SourceLike, context: int, access: Access, job: Job, raw: bool) -> Checkpoint | Quants:
    source = open_source(given, access, job)
    try:
        return open_named(source, access, job, raw=raw)
    except AmbiguousSourceError:
        if source.quant or not quants.ggufs(source, source.target):
            raise
        return quants.compare(source, source.target, context, access, job)


def sized(checkpoint: Checkpoint, context: int) -> Overview:
    source, table = checkpoint.files.source, None
    if not source.quant and any(each.path.lower().endswith(".gguf") for each in checkpoint.alternatives):
        table = quants.compare(source, source.target, context, checkpoint.access, checkpoint.job)
    others = table.quants if table and [each.path for each in table.quants] != checkpoint.files.chosen else ()
    return replace(overview(checkpoint), memory=memory.estimate(checkpoint, context), quants=others)
