"""The verbs `cache info` and `cache clear`."""

import sys
from typing import Annotated

import typer

from inspector.cli.console import Json, say, say_json
from inspector.core import words
from inspector.core.job import Job
from inspector.errors import UsageError
from inspector.render import documents, text
from inspector.sources import disk_usage
from inspector.sources.cache import Cache


def info(as_json: Json = False) -> None:
    """Show the size of the app's exports, of our cache, and of each repo in the Hub's cache."""
    report = disk_usage.report(disk_usage.Exports.default(), Cache())
    if as_json:
        say_json(None, Job(), documents.plain(report))
    else:
        say(text.storage(report))


def clear(
    repos: Annotated[list[str] | None, typer.Option("--repo", help="Delete this repo from the Hub's cache.")] = None,
    exports: Annotated[bool, typer.Option("--exports", help="Delete the app's exports.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: Json = False,
) -> None:
    """Delete our cached headers and statistics, or instead what the options name."""
    targets = [f"{repo} from the Hub's cache" for repo in repos or ()] + (["the app's exports"] if exports else [])
    if not yes and not _confirmed(f"Delete {' and '.join(targets) or 'the cached headers and statistics'}?"):
        raise UsageError("Nothing was deleted. Answer y, or pass --yes.")
    freed = sum(map(disk_usage.clear_hub_repo, repos or ()))
    freed += disk_usage.Exports.default().clear() if exports else 0
    freed += 0 if targets else disk_usage.clear_cache(Cache())
    if as_json:
        say_json(None, Job(), {"freed": freed})
    else:
        say([f"Freed {words.size(freed)}."])


def _confirmed(question: str) -> bool:
    print(words.printable(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    return bool(sys.stdin) and sys.stdin.readline().strip().lower() in ("y", "yes")
