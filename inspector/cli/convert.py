"""The verb `convert`."""

from typing import Annotated

import typer

from inspector.cli.console import Json, Source, open_checkpoint, running, say, say_json, warn
from inspector.operations.convert import converter, edits
from inspector.operations.convert.options import Options, parse_dtype, parse_only, parse_rename, parse_shard_size
from inspector.render import convert as rendering


def convert(
    source: Source,
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="Where to write. Never the source.")],
    fix: Annotated[bool, typer.Option("--fix", help="Apply each remedy that the evidence settles.")] = False,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Replace this text in tensor names. Repeatable.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Keep only the tensors that match. Repeatable.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16, float16 or float64. Quantised weights get real values.")
    ] = None,
    shard_size: Annotated[str | None, typer.Option(metavar="SIZE", help="The largest shard. 5GB by default.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Set a GGUF's or a JSON file's key; @FILE reads the value. Repeatable."
        ),
    ] = None,
    unset: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Remove such a key. Repeatable.")] = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="Write the weights too, even if only small files change.")
    ] = False,
    adapter: Annotated[str | None, typer.Option(metavar="SOURCE", help="Merge this adapter into the source.")] = None,
    config: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="A config.json, or a folder or repo with the config and tokenizer to use."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List every change, and write nothing.")] = False,
    compare: Annotated[bool, typer.Option(help="Read the output back and compare it with what was meant.")] = True,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an earlier output, and allow a cast that loses values.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Mend, reshard, cast or merge a model, or edit a GGUF. Exits with 1 if the result's check finds an error."""
    options = Options(
        renames=parse_rename(rename or ()),
        only=parse_only(only or ()),
        dtype=parse_dtype(dtype),
        shard_bytes=parse_shard_size(shard_size),
        config=config,
        edits=edits.parse(settings or (), unset or ()),
        fix=fix,
        whole=whole,
        force=force,
        dry_run=dry_run,
        compare=compare,
    )
    with running() as job:
        checkpoint = open_checkpoint(source, job)
        merged_in = None if adapter is None else open_checkpoint(adapter, job)
        result = converter.convert(checkpoint, output, options, merged_in, lambda line: warn([line]))
    if as_json:
        say_json(result.source, job, rendering.document(result))
    else:
        say(rendering.lines(result))
    if not result.passes:
        raise typer.Exit(1)
