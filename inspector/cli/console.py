"""The terminal: results to stdout, progress and errors to stderr."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from inspector.checkpoint.checkpoint import Checkpoint
from inspector.core import words
from inspector.core.job import Job
from inspector.models.opening import open_named
from inspector.render import documents, facts, text
from inspector.sources.access import Access

FAILED = 2

Source = Annotated[
    str, typer.Argument(help="A Hub repo or URL, a file URL, s3://, gs://, az://, a local path, or `demo`.")
]
Pattern = Annotated[str | None, typer.Argument(help="A name, part of a name, or a glob such as '*.mlp.*'.")]
Json = Annotated[bool, typer.Option("--json", help="Print strict JSON.")]
Raw = Annotated[bool, typer.Option("--raw", help="Quantised weights as stored, not their real values.")]
Budget = Annotated[str | None, typer.Option(help="Read at most this much, such as 200MB, by sampling.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the work over this Dask cluster.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Also write a .html, .json, .csv or .md report.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]


def say(lines: Iterable[str]) -> None:
    print(text.joined(lines))


def warn(lines: Iterable[str]) -> None:
    if message := text.joined(lines):
        print(message, file=sys.stderr)


def say_json(source: Any, job: Job, fields: documents.Document) -> None:
    print(documents.dumps(documents.document(source, job.bytes_read, fields)))


def open_checkpoint(source: str, job: Job, raw: bool = False) -> Checkpoint:
    return introduced(open_named(source, Access(), job, raw=raw))


def introduced(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.files.source.synthetic:
        warn(["The demo is synthetic: its values are random, not trained."])
    warn(text.alternatives(checkpoint.alternatives, checkpoint.files.chosen[:1]))
    return checkpoint


@contextmanager
def running() -> Iterator[Job]:
    """A job that shows a progress bar on a terminal, and stops its threads when the block is left."""
    job = Job(on_warning=lambda line: warn([line]))
    try:
        if sys.stderr.isatty():
            with _progress_bar(job):
                yield job
        else:
            yield job
    except BaseException:
        job.cancel()
        raise


@contextmanager
def _progress_bar(job: Job) -> Iterator[None]:
    from rich.console import Console, Group, RenderableType
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def draw() -> RenderableType:
        if not (progress := job.progress):
            return Group()
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(progress.total, progress.done, width=30), Text(facts.progress_line(progress)))
        return Group(Text(words.printable(progress.label), overflow="ellipsis", no_wrap=True), line)

    with Live(console=Console(stderr=True), get_renderable=draw, transient=True, redirect_stdout=False):
        yield
