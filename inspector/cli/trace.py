"""The verbs `trace record` and `trace compare`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from inspector.cli.console import FAILED, Force, Json, running, say, say_json, warn
from inspector.core import words
from inspector.errors import UsageError
from inspector.operations import edges
from inspector.operations.trace import comparison, forward
from inspector.render import documents, ggml
from inspector.render import trace as rendering
from inspector.sources.access import Access

Trace = Annotated[str, typer.Argument(help="A recorded folder, a llama-debug folder, or a llama-eval-callback log.")]


def _token_ids(text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"\[?\s*\d{1,9}([\s,]+\d{1,9})*[\s,]*\]?", text.strip()):
        raise UsageError(f"Cannot read the token ids `{text}`. Write them as 1,261,318.")
    return None if text is None else list(map(int, re.findall(r"\d+", text)))


def record(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write into.")],
    model: Annotated[str, typer.Argument(envvar="MODEL_PATH", help="A transformers model: a Hub repo or a folder.")],
    prompt: Annotated[str | None, typer.Option(help="The text to run.")] = None,
    tokens: Annotated[
        str | None, typer.Option("--tokens", "--token-ids", help="Ids instead of a prompt: 1,261,318.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help="Run with this checkpoint's real values, such as a quantised GGUF's.")
    ] = None,
    embeddings: Annotated[bool, typer.Option("--embeddings", help="Save embeddings instead of logits.")] = False,
    pattern: Annotated[str | None, typer.Option(help="Record only the activations whose names match.")] = None,
    show: Annotated[
        bool, typer.Option("--print", help="Print each activation as llama.cpp's debug callback does.")
    ] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run a model in float32, and save its activations, logits and tokens."""

    def print_tensor(name: str, tensor: Any) -> None:
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        write = warn if as_json else say
        write(ggml.lines(edges.of_array(name, values)))

    request = forward.Request(
        model, output.expanduser(), prompt, _token_ids(tokens), embeddings, pattern, trust_remote_code, force, weights
    )
    with running() as job:
        result = forward.record(request, job, print_tensor if show else None)
    warn(rendering.of_borrowing(result.weights) if result.weights else [])
    if as_json:
        say_json(model, job, documents.plain(result))
    else:
        say(
            [
                f"Recorded {words.plural(result.activations, 'activation')} of "
                f"{words.plural(len(result.tokens), 'token')} in {output}"
            ]
        )


def compare(
    a: Trace,
    b: Trace,
    tolerance: Annotated[float | None, typer.Option(min=0, help="The relative error that precision explains.")] = None,
    as_json: Json = False,
) -> None:
    """Name the first step at which two runs differ. Exits with 1 if they do, and 2 if the trace cannot decide."""
    with running() as job:
        result = comparison.compare(a, b, Access(), job, tolerance)
    if as_json:
        say_json({"a": result.a, "b": result.b}, job, rendering.document(result))
    else:
        say(rendering.lines(result))
    if result.undecided:
        raise typer.Exit(FAILED)
    raise typer.Exit(1 if result.differs else 0)
