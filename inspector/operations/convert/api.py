"""`inspector.convert`."""

from collections.abc import Iterable, Mapping
from os import PathLike, fspath

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core.job import Job
from inspector.models.opening import open_named
from inspector.operations.convert import converter
from inspector.operations.convert.options import Options, parse_dtype, parse_only, parse_rename, parse_shard_size
from inspector.operations.convert.result import Conversion
from inspector.sources import SourceLike
from inspector.sources.access import Access


def convert(
    source: Checkpoint | SourceLike,
    output: str | PathLike[str],
    *,
    rename: Mapping[str, str] | Iterable[str] = (),
    only: str | Iterable[str] = (),
    dtype: object = None,
    shard_size: str | int | None = None,
    adapter: Checkpoint | SourceLike | None = None,
    config: str | PathLike[str] | None = None,
    dry_run: bool = False,
    compare: bool = True,
    force: bool = False,
    job: Job | None = None,
) -> Conversion:
    """Write `source` as a folder that transformers loads, whole or not at all, and check the result.

    `adapter` is merged in. `config` is a config.json, or a folder or repo with the config and tokenizer to use.
    `force` replaces an earlier output, and allows a cast that loses values.
    """
    options = Options(
        renames=parse_rename(rename),
        only=parse_only(only),
        dtype=parse_dtype(dtype),
        shard_bytes=parse_shard_size(shard_size),
        config=None if config is None else fspath(config),
        force=force,
        dry_run=dry_run,
        compare=compare,
    )
    job = job or Job()
    return converter.convert(_opened(source, job), output, options, None if adapter is None else _opened(adapter, job))


def _opened(source: Checkpoint | SourceLike, job: Job) -> Checkpoint:
    return source.using(job) if isinstance(source, Checkpoint) else open_named(source, Access(), job)
