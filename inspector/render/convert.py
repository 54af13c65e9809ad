"""A conversion as text and JSON."""

from collections.abc import Iterator

from inspector.core import words
from inspector.operations.convert.result import Conversion
from inspector.render import check
from inspector.render.documents import Document, plain


def lines(result: Conversion) -> Iterator[str]:
    """A dry run lists every tensor that a change touches, and every file."""
    yield result.summary
    for change in result.changes:
        yield f"  {change.message}"
        yield from (f"      {detail}" for detail in change.details if result.dry_run)
    yield from result.remarks()
    if result.files and result.dry_run:
        yield "Files:"
        for file in result.files:
            yield f"  {words.size(file.nbytes):>7}  {file.name}" + ("  (already finished)" if file.resumed else "")
    elif result.files:
        yield f"Comparison: {result.comparison or 'skipped.'}"
    if result.check:
        verdict, *rest = repr(result.check).split("\n")
        yield f"Check: {verdict}"
        yield from rest


def document(result: Conversion) -> Document:
    fields = ("output", "dry_run", "passes", "nbytes", "changes", "files", "left", "advice", "comparison")
    return {name: plain(getattr(result, name)) for name in fields} | {
        "check": result.check and check.document(result.check)
    }
