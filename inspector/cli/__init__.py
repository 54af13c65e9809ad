"""The command line, `weight-inspector`."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import MappingProxyType
from typing import Annotated

import typer

from inspector import __version__
from inspector.cli import process
from inspector.cli.console import FAILED, warn
from inspector.core import optional
from inspector.errors import InspectorError

INTERRUPTED = 130
_MODULES = MappingProxyType(
    {
        "tensors": ("ls", "show", "export"),
        "overview": ("info", "report"),
        "check": ("check",),
        "scan": ("scan",),
        "diff": ("diff",),
        "history": ("history",),
        "convert": ("convert",),
        "rules": ("rules",),
    }
)
"""Where each verb lives."""
_GROUPS = MappingProxyType(
    {
        "trace": ("Find the first layer at which a port differs from PyTorch.", ("record", "compare")),
        "cache": ("See and free the disk space in use.", ("info", "clear")),
    }
)


def serve(
    host: Annotated[str | None, typer.Option(help="Any address but loopback makes a public server.")] = None,
    port: Annotated[int | None, typer.Option(help="By default 7860, or the next free one.")] = None,
) -> None:
    """Run the web app."""
    optional.require("gradio", None, "The web app")
    from inspector.web import launch

    launch(host, port)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """See what is in a checkpoint, and whether it is right."""


def build(first_argument: str = "") -> typer.Typer:
    """If that names a plain verb, the other verbs are not even imported."""
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    needed = {module: verbs for module, verbs in _MODULES.items() if first_argument in verbs}
    for module, verbs in (needed or _MODULES).items():
        _add_verbs(app, module, verbs)
    app.command()(serve)
    for module, (summary, verbs) in () if needed else _GROUPS.items():
        group = typer.Typer(help=summary, no_args_is_help=True)
        _add_verbs(group, module, verbs)
        app.add_typer(group, name=module)
    return app


def _add_verbs(app: typer.Typer, module: str, verbs: Sequence[str]) -> None:
    for verb in verbs:
        app.command()(getattr(import_module(f"inspector.cli.{module}"), verb))


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        build(*arguments[:1])(arguments, prog_name="weight-inspector")
    except SystemExit as done:
        return done.code if isinstance(done.code, int) else 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except InspectorError as error:
        first, *rest = str(error).split("\n  ")
        warn([f"error: {first}", *(f"  {line}" for line in rest)])
        return FAILED
    except Exception as error:
        if os.environ.get("INSPECTOR_DEBUG"):
            raise
        # Left alone it would exit with 1, which scripts read as a finding.
        warn([f"error: unexpected {type(error).__name__}: {error}. Set INSPECTOR_DEBUG=1 for details, and report it."])
        return FAILED
    return 0


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    serving = "serve" in arguments[:1]
    process.guard_streams(prints_result=not serving)
    if not serving:
        process.unwind_on_signals()
    # At the default threshold the collector walks 100,000 descriptors over and over while they are being made.
    # A listing makes nothing else, so it needs no collector at all.
    gc.set_threshold(0 if sys.argv[1:2] == ["ls"] else 200_000)
    status = run(arguments)
    gc.freeze()
    if status > process.SIGNALLED:
        process.end_at_once(status)
    sys.exit(status)
