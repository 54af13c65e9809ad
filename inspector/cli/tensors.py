"""The verbs `ls`, `show` and `export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.checkpoint.tensor import Tensor
from inspector.cli import closer
from inspector.cli.console import Force, Json, Pattern, Raw, Source, open_checkpoint, running, say, say_json, warn
from inspector.core import words
from inspector.core.names import is_glob
from inspector.operations.export import writers as exporting
from inspector.operations.export.origin import refuse_own_file
from inspector.operations.show import describe
from inspector.render import documents, text

Slice = Annotated[str, typer.Option("--slice", help='A part of the tensor in NumPy syntax, such as "0:4, 8:".')]
WholeShard = Annotated[
    bool, typer.Option("--whole-shard", help="Download the tensor's shard into the Hub's cache, for use offline.")
]
Per = Annotated[
    Literal["row", "column", "head", "expert"] | None,
    typer.Option(help="Add the norm, largest magnitude, mean and std of each, with the outliers ranked."),
]
Values = Annotated[
    int | None, typer.Option(min=0, max=1_000_000, metavar="N", help="Print the first N values. JSON always has 100.")
]


def ls(source: Source, pattern: Pattern = None, raw: Raw = False, as_json: Json = False) -> None:
    """List tensors with their shapes, dtypes and sizes. Reads headers only."""
    with running() as job:
        result = open_checkpoint(source, job, raw).listing(pattern)
    if pattern and not result.tensors:
        warn([f"No tensor matches `{pattern}`."])
    if as_json:
        say_json(result.source, job, documents.listing(result))
    else:
        say(text.listing(result))


def show(
    source: Source,
    tensor: Annotated[str, typer.Argument(help="The tensor's name.")],
    part: Slice = "",
    raw: Raw = False,
    style: Annotated[
        Literal["plain", "ggml"], typer.Option(help="ggml prints as llama.cpp's debug callback.")
    ] = "plain",
    whole_shard: WholeShard = False,
    per: Per = None,
    values: Values = None,
    spectrum: closer.Spectrum = None,
    quantisation_loss: closer.Loss = False,
    along: closer.Along = None,
    token: closer.Token = None,
    nearest: closer.Nearest = None,
    tokens: closer.Tokens = None,
    as_json: Json = False,
) -> None:
    """Show one tensor's statistics and values. Reads only its bytes."""
    with running() as job:
        checkpoint = open_checkpoint(source, job, raw)
        labels = False if tokens is None and (as_json or style == "ggml") else tokens
        look = closer.Look(checkpoint, tensor, part, spectrum, quantisation_loss, token, nearest, labels, along)
        chosen = look.tensor
        if whole_shard:
            checkpoint.keep_offline(chosen)
        if per and checkpoint.is_remote:
            from inspector.checkpoint.kept import kept

            chosen = kept(chosen)  # Two passes, and one download.
        per_fields, per_lines = _per(checkpoint, chosen, per, look, as_json) if per else ({}, [])
        result = describe(chosen)
        more_fields, more_lines = look.run()
        more_fields, more_lines = per_fields | more_fields, [*per_lines, *more_lines]
        described = [] if as_json or style == "ggml" else list(text.detail(result, values))
        printed = []
        if style == "ggml":
            from inspector.operations import edges
            from inspector.render import ggml

            printed = list(ggml.lines(edges.of_tensor(chosen, result.stats)))
    if as_json:
        say_json(checkpoint.source, job, documents.detail(result) | more_fields)
    elif printed:
        warn(text.findings([chosen.caveat] if chosen.caveat else []))
        say([*printed, *more_lines])
    else:
        say([*described, *more_lines, "", f"Read {words.size(job.bytes_read)} from {checkpoint.source}"])


def _per(
    checkpoint: Checkpoint, tensor: Tensor, per: str, look: closer.Look, as_json: bool
) -> tuple[documents.Document, list[str]]:
    from inspector.operations.channels.result import channels
    from inspector.render.channels import document, lines

    found = channels(checkpoint, tensor, per)
    return (document(found), []) if as_json else ({}, ["", *lines(found, look.rows)])


def export(
    source: Source,
    tensor: Annotated[str, typer.Argument(help="A tensor's name, or a glob for several.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .pt, .safetensors or .npy file.")],
    part: Slice = "",
    raw: Raw = False,
    force: Force = False,
    whole_shard: WholeShard = False,
    as_json: Json = False,
) -> None:
    """Save a tensor, a slice or several tensors to a file."""
    exporting.check_destination(output.expanduser(), force)
    with running() as job:
        checkpoint = open_checkpoint(source, job, raw)
        chosen = [each[part] for each in checkpoint.select(tensor)]
        refuse_own_file(output.expanduser(), checkpoint)
        if whole_shard:
            for each in chosen:
                checkpoint.keep_offline(each)
        result = exporting.save(
            chosen[0] if chosen[0].name == tensor or not is_glob(tensor) else chosen, output, force=force
        )
    warn([*text.findings(each.caveat for each in chosen if each.caveat), *result.notes])
    if as_json:
        say_json(checkpoint.source, job, documents.plain(result))
    else:
        say([f"Wrote {words.plural(len(chosen), 'tensor')} to {result.path} ({words.size(result.nbytes)})"])
